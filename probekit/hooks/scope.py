"""The reversible operations that an intervention is made of."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from probekit.errors import InputError
from probekit.hooks.changes import Undo, assign
from probekit.hooks.context import Context
from probekit.hooks.positions import ALL, Position, as_tuple
from probekit.hooks.rules import Rule, Unshareable
from probekit.randomness import generator

if TYPE_CHECKING:
    from probekit.hooks.manager import Host, Manager
    from probekit.models.model import Model


@dataclass(frozen=True)
class Prefix:
    """What stands before every prompt. Give one of the two; it is called at each pass."""

    length: int
    embeddings: Callable[[], Tensor] | None = None
    """Soft tokens, `[length, width]`."""
    cache: Callable[[], Sequence[tuple[Tensor, Tensor]]] | None = None
    """Keys and values of each layer, `[1, key/value heads, length, head width]`."""


@dataclass(eq=False)
class Hooks:
    """One scope of changes to a model. Closing it undoes them, and leaves other scopes alone."""

    _manager: "Manager"
    name: str = "capture"
    built: Any = None
    """What the intervention's `build` returned."""
    seed: int = 0
    stage: str = ""
    _rows: slice | None = None
    """This cell's rows of a shared batch."""
    structural: bool = False
    """Part of the model and not of the experiment, so it stays on in `model.unedited()`."""
    write: Callable[[Tensor, Tensor], None] | None = None
    """In a `train` stage an overwrite is for good, and the trainer makes it."""
    _rules: list[Rule] = field(default_factory=list)
    _input_edits: list[Callable[[dict[str, Any], Context], dict[str, Any]]] = field(
        default_factory=list
    )
    _prefix: Prefix | None = None
    _passes: int = 0
    _level: int = 0

    @property
    def model(self) -> "Model":
        return self._manager.host  # type: ignore[return-value]

    @property
    def _host(self) -> "Host":
        return self._manager.host

    def generator(self) -> torch.Generator:
        """A generator of the seed and the intervention's id: the same in every stage and fork."""
        return generator(self.seed, "attach", self.name)

    def edit(
        self,
        site: str | Sequence[str],
        function: Callable[[Tensor, Context], Tensor],
        positions: Position | Sequence[Position] = ALL,
        heads: int | Sequence[int] | None = None,
    ) -> None:
        """Replace a site's tensor with `function(x, context)`, at every call of its module.

        `function` gets a copy of the whole tensor; only the chosen positions and heads are kept.
        """
        self._add(site, function, True, as_tuple(positions), as_tuple(heads), True)

    def observe(
        self,
        site: str | Sequence[str],
        function: Callable[[Tensor, Context], object],
        replayed: bool = False,
    ) -> None:
        """Show `function` a site's tensor after all edits. It must copy what it keeps.

        One that feeds an edit must be `replayed`: shown it again when checkpointing recomputes.
        """
        self._add(site, function, False, ALL, None, replayed)

    def edit_inputs(self, function: Callable[[dict[str, Any], Context], dict[str, Any]]) -> None:
        """Replace the arguments of each call of the model, which `function` gets by name."""
        self._alone()
        self._input_edits.append(function)

    def prepend(self, prefix: Prefix) -> None:
        """Put a prefix before every prompt. Positions and logits still refer to the prompt."""
        self._alone()
        if self._manager.prefix():
            raise InputError(f"{self.name} cannot add a prefix: the model already has one.")
        self._prefix = prefix

    def freeze(self, parameters: str | Iterable[str | nn.Parameter]) -> None:
        """Take the gradient from parameters, given as patterns or as themselves, so that an
        optimizer skips them. Tied parameters are one parameter, and freeze together."""
        self._alone()
        for each in [parameters] if isinstance(parameters, str) else parameters:
            found = self._host.find_parameters(each).values() if isinstance(each, str) else [each]
            for parameter in found:
                self.set(parameter, "requires_grad", False, lifts=False)
                self.set(parameter, "grad", None, lifts=False)

    def overwrite(self, tensor: Tensor, value: Tensor) -> None:
        """Give a parameter or buffer another value."""
        self._alone()
        if self.write:
            return self.write(tensor, value)
        held = [value.detach().to(tensor).expand_as(tensor).clone()]

        def swap() -> Undo:
            tensor.data, held[0] = held[0], tensor.data
            return swap

        self.change(swap)

    def set(self, target: object, name: str, value: object, lifts: bool = True) -> None:
        """Set an attribute of any object."""
        self.change(lambda: assign(target, name, value), lifts)

    def change(self, do: Callable[[], Undo], lifts: bool = True) -> None:
        """Any other reversible change: `do` makes it and returns the function that undoes it."""
        self._alone()
        self._manager.changes.add(self, do, lifts and not self.structural)

    def _fires(self) -> dict[str, int]:
        """How often each site fired; for a scope without sites, how many passes it saw."""
        counts: dict[str, int] = {}
        for rule in self._rules:
            counts[rule.site.name] = counts.get(rule.site.name, 0) + rule.fired
        return counts or {"": self._passes}

    def __enter__(self) -> Self:
        self._manager.open(self)
        return self

    def __exit__(self, *error: object) -> None:
        self._manager.close(self)

    def _add(
        self, names: Any, function: Any, edits: bool, positions: Any, heads: Any, replayed: bool
    ) -> None:
        for site in self._host.find_sites(names):
            if heads is not None and site.head_axis is None:
                raise InputError(f'"{site.name}" has no heads: use attn.hook_z or hook_pattern.')
            self._rules.append(Rule(self, site, function, edits, positions, heads, replayed))
            self._manager.add(self._rules[-1])

    def _alone(self) -> None:
        if self._rows is not None:
            raise Unshareable(f"{self.name} changes the model for every row.")


def require_fired(name: str, fires: dict[str, int]) -> None:
    """An intervention that did nothing must not pass for one that had no effect."""
    if silent := [site for site, count in fires.items() if site and not count]:
        raise InputError(
            f'{name} never fired at "{silent[0]}": the model did not call that module, or no '
            "token was at the chosen positions. `probekit sites MODEL` lists the sites that fire."
        )
