"""The model and its added modules, behind the methods of one `nn.Module`."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from probekit.adapters.placement import keeping_float32
from probekit.ground.errors import InputError
from probekit.ground.interrupts import uninterrupted
from probekit.ground.patterns import ADDED
from probekit.runner.runner import Runner

_CASTS = "to", "cpu", "cuda", "float", "double", "half", "bfloat16"
_FOR_ADDED_TOO = {*_CASTS, "zero_grad", "requires_grad_"}


class AsModule:
    """The part of `pk.Model` that lets it stand where a module is expected."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.module = runner.module
        """The torch module, as it was given or loaded."""
        self.added = runner.added.modules
        """Modules that interventions built, by the intervention's id."""

    def named_parameters(self, remove_duplicate: bool = True) -> Iterator[tuple[str, nn.Parameter]]:
        """The module's, and then the added modules' as `added.<id>.<name>`."""
        return self._runner.named_parameters(remove_duplicate)

    def parameters(self) -> Iterator[nn.Parameter]:
        """The module's and the added modules'."""
        return (parameter for _, parameter in self.named_parameters())

    @property
    def device(self) -> torch.device:
        """Where its inputs go."""
        return self._runner.device

    @uninterrupted
    def train(self, mode: bool = True) -> Self:
        """Set the mode of the module and of the added ones."""
        self.module.train(mode)
        self.added.train(mode)
        return self

    def eval(self) -> Self:
        """As `train(False)`."""
        return self.train(False)

    def state_dict(self, *args: Any, added: bool = False, **options: Any) -> dict[str, Any]:
        """The module's own. With `added`, also the added modules', as `added.<id>.<name>`."""
        state: dict[str, Any] = self.module.state_dict(*args, **options)
        if added:
            options |= {"destination": state, "prefix": options.get("prefix", "") + ADDED}
            self.added.state_dict(**options)
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Either kind of `state_dict`. An added module must have been built first."""
        known = self.module.state_dict()
        extra = {k: v for k, v in state_dict.items() if k.startswith(ADDED) and k not in known}
        if not extra:
            return self.module.load_state_dict(state_dict, strict, assign)
        names = dict.fromkeys(key.split(".")[1] for key in extra)
        if absent := [name for name in names if name not in self.added]:
            raise InputError(
                f'These weights hold the added module "{absent[0]}", which this model does not have. '
                "Load them inside the `with model.intervene(...)` block that builds it."
            )
        rest = {key: value for key, value in state_dict.items() if key not in extra}
        report = self.module.load_state_dict(rest, strict, assign)
        for name in names:
            prefix = f"{ADDED}{name}."
            weights = {k.removeprefix(prefix): v for k, v in extra.items() if k.startswith(prefix)}
            missing, unexpected = self.added[name].load_state_dict(weights, strict, assign)
            report.missing_keys.extend(prefix + key for key in missing)
            report.unexpected_keys.extend(prefix + key for key in unexpected)
        return report

    def __getattr__(self, name: str) -> Any:
        if name == "module" or name.startswith("_"):
            raise AttributeError(name)
        if name in _FOR_ADDED_TOO:
            return partial(self._on_all, name)
        return getattr(
            self.module if hasattr(self.module, name) else self._runner.adapter.root, name
        )

    def _on_all(self, method: str, /, *args: Any, **options: Any) -> Self | None:
        with self._runner.added.casting() if method in _CASTS else nullcontext():
            getattr(self.added, method)(*args, **options)
        with keeping_float32(self.module) if method in _CASTS else nullcontext():
            return None if getattr(self.module, method)(*args, **options) is None else self
