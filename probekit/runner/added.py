"""The modules that interventions add to a model, and when one may serve again.

A module counts as trained once it differs from what `build` returned. From then on it is never
replaced: an intervention of its name gets it, or is refused.
"""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from probekit.adapters.module_state import read
from probekit.adapters.placement import device_of
from probekit.adapters.ranks.data_parallel import shards_by_copy
from probekit.ground.changes import restored
from probekit.ground.contents import content_digest
from probekit.ground.errors import InputError
from probekit.ground.interrupts import uninterrupted
from probekit.runner.stale import guard_optimizers


class Option(NamedTuple):
    """One option's value, described in three ways that differ for tensors, files and objects."""

    outline: object
    identity: object
    contents: object

    def is_like(self, other: "Option") -> bool:
        """An equal value, or the same object, though it may have changed in place."""
        same = self.identity == other.identity or self.contents == other.contents
        return same and self.outline == other.outline


@dataclass(frozen=True)
class Origin:
    """What a module is built from."""

    item: Any
    """The intervention. Holding it keeps other objects from taking the identity of its options."""
    options: Mapping[str, Option]
    """Its `use` and its options, but for its knobs, its id and its timing."""
    knobs: object
    seed: int
    contents: str
    """What the tensors and files among those options hold, and the code of `build`."""
    data: str | None

    def differences(self, earlier: "Origin") -> list[str]:
        """The options that ask for another module than `earlier` did."""
        return [
            name
            for name, option in self.options.items()
            if name in earlier.options and not option.is_like(earlier.options[name])
        ]


@dataclass(frozen=True)
class Kept:
    origin: Origin
    module: nn.Module
    as_built: Mapping[str, str]
    """The digest of each of its tensors and attributes."""
    fitted_on: frozenset[str] | None = None
    """If its weights were loaded: digests of the inputs that they are known to be trained on."""

    @property
    def is_trained(self) -> bool:
        return self.fitted_on is not None or _digests(self.module) != self.as_built

    def other_start(self, built: Any) -> str | None:
        """A part in which a new build differs from the first. One that both share does not count,
        such as a layer that the user gave as an option."""
        if not isinstance(built, nn.Module):
            return "module"
        ours, theirs, digests = tensors_of(self.module), tensors_of(built), _digests(built)
        for name in {**self.as_built, **digests}:
            shared = name in ours and ours[name] is theirs.get(name)
            if not shared and digests.get(name) != self.as_built.get(name):
                return name
        return None

    def trained_part_of(self, built: nn.Module) -> str | None:
        """A tensor that has been trained here, and that a new build shares."""
        theirs = set(tensors_of(built).values())
        for name, tensor in tensors_of(self.module).items():
            if tensor in theirs and content_digest(tensor) != self.as_built.get(name):
                return name
        return None


class Added:
    def __init__(self, root: nn.Module) -> None:
        self.modules = nn.ModuleDict()
        self._root = root
        self._adopted: dict[str, nn.Module] = {}
        self._kept: dict[str, Kept] = {}
        self._placed = self._placement()

    @uninterrupted
    def adopt(self, name: str, module: nn.Module) -> None:
        """It takes the model's device, dtype and mode."""
        self.follow()
        self.modules[name] = module.to(*self._placed).train(self._root.training)
        self._adopted[name] = module

    @uninterrupted
    def follow(self) -> None:
        """Move the modules, if the model has been moved."""
        if (placement := self._placement()) != self._placed:
            self._placed = placement
            with self.casting():
                self.modules.to(*placement)

    @contextmanager
    def casting(self) -> Iterator[None]:
        """What the block changes in the modules is no training."""
        untrained = {name: kept for name, kept in self._kept.items() if not kept.is_trained}
        yield
        for name, kept in untrained.items():
            self._kept[name] = replace(kept, as_built=_digests(kept.module))

    def kept(self, name: str) -> Kept | None:
        """None if there is no such module, or it was built for one run."""
        if name not in self.modules:
            return None
        if self.modules[name] is not self._adopted.get(name):
            raise InputError(
                f'model.added["{name}"] is not the module that {name} built. Delete it there, enter '
                "the intervention's block, and load the weights into the module that it builds."
            )
        kept = self._kept.get(name)
        return kept if kept and kept.module is self.modules[name] else None

    def is_trained(self, name: str) -> bool:
        kept = self.kept(name)
        return kept is not None and kept.is_trained

    def note_loaded(self, name: str, fitted_on: frozenset[str]) -> None:
        self._kept[name] = replace(self._kept[name], fitted_on=fitted_on)

    @uninterrupted
    def kept_or_built(self, name: str, origin: Origin, build: Callable[[], Any]) -> Any:
        """The module of an intervention that differs at most in its knobs, with its training; else
        whatever `build` returns."""
        self.follow()
        earlier = self._weak_parameters(name)
        built = self._kept_or_built(name, origin, build)
        guard_optimizers(self.modules, name, (parameter() for parameter in earlier))
        return built

    def _weak_parameters(self, name: str) -> list[weakref.ref[nn.Parameter]]:
        parameters = self._adopted[name].parameters() if name in self._adopted else ()
        return [weakref.ref(parameter) for parameter in parameters if parameter.requires_grad]

    def _kept_or_built(self, name: str, origin: Origin, build: Callable[[], Any]) -> Any:
        kept = self.kept(name)
        if kept is None:
            return self._keep(name, origin, build())
        changes = origin.differences(kept.origin)
        if origin.seed != kept.origin.seed:
            changes.append("seed")
        redefined = type(origin.item) is not type(kept.origin.item)
        if (changes or redefined) and not kept.is_trained:
            return self._keep(name, origin, build())
        _require_unchanged(name, changes)
        same_data = origin.data in (None, kept.origin.data)
        if same_data and origin.contents == kept.origin.contents and not redefined:
            return kept.module
        return self._built_again(name, origin, build)

    def _built_again(self, name: str, origin: Origin, build: Callable[[], Any]) -> Any:
        """Only a new build shows whether other data, contents or code matter to the module."""
        kept = self._kept[name]
        with self.temporary():
            built = build()
        part = kept.other_start(built)
        if part and not kept.is_trained:
            return self._keep(name, origin, built)
        if part:
            raise InputError(
                f'{name} has a trained module, and would now build one with another "{part}", because '
                f"{_cause(origin, kept.origin)}. {_how_to_drop(name)}"
            )
        if type(origin.item) is not type(kept.origin.item):
            _hand_over(name, kept.module, built)
            self.adopt(name, built)
        self._kept[name] = replace(kept, origin=origin, module=self.modules[name])
        return self.modules[name]

    def _keep(self, name: str, origin: Origin, built: Any) -> Any:
        if isinstance(built, nn.Module):
            self.adopt(name, built)
            self._kept[name] = Kept(origin, built, _digests(built))
        return built

    def trained_for(
        self, name: str, origin: Callable[[], Origin], beside: Collection[str]
    ) -> Origin | None:
        """If a run's intervention has a trained module here, the origin under which it finds that.

        The run's seed and data do not count. `beside` names the run's other interventions.
        """
        self.require_unambiguous(name, origin, beside)
        if not self.is_trained(name):
            return None
        wanted, earlier = origin(), self._kept[name].origin
        _require_unchanged(name, wanted.differences(earlier))
        return replace(wanted, seed=earlier.seed, data=None)

    def require_unambiguous(
        self, name: str, origin: Callable[[], Origin], beside: Collection[str]
    ) -> None:
        """Without an id, an intervention is named by its place in a list, and may miss its module."""
        others = {other: kept.origin for other, kept in self._kept.items() if other != name}
        if not others:
            return
        wanted, own = origin(), self.kept(name)
        if wanted.item.id:
            return
        for other, theirs in others.items():
            if wanted.differences(theirs):
                continue
            if other in beside:  # the two may have changed places
                doubt = own is not None and own.origin.knobs != wanted.knobs == theirs.knobs
            else:
                doubt = not theirs.item.id or not self.is_trained(name)
            if doubt and self.is_trained(other):
                raise InputError(
                    f'{name} has no `id`, and may be meant to use the trained module "{other}". '
                    f'Give it the id "{other}" if so, and else the id "{name}".'
                )

    def temporary(self) -> AbstractContextManager[None]:
        """Modules that are added inside the block are gone after it."""
        return restored(self.snapshot)

    def snapshot(self) -> Callable[[], None]:
        """A function that brings back the present set of modules, but not their weights."""
        modules, adopted, kept = dict(self.modules.items()), dict(self._adopted), dict(self._kept)

        def restore() -> None:
            self.modules.clear()
            self.modules.update(modules)
            self._adopted, self._kept = dict(adopted), dict(kept)

        return restore

    def _placement(self) -> tuple[torch.device, torch.dtype]:
        tensors = chain(self._root.parameters(), self._root.buffers())
        like = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))
        return device_of(self._root), shards_by_copy(self._root).get(like, like).dtype


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(chain(module.named_parameters(), module.named_buffers()))


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """What it holds besides parameters, buffers and hooks."""
    of_every_module = vars(nn.Module())
    return {
        f"{path}.{name}".lstrip("."): value
        for path, part in module.named_modules()
        for name, value in read(part).items()
        if name not in of_every_module
    }


def _digests(module: nn.Module) -> dict[str, str]:
    parts = tensors_of(module) | attributes_of(module)
    return {name: content_digest(part) for name, part in parts.items()}


def _hand_over(name: str, trained: nn.Module, built: nn.Module) -> None:
    """A class was defined again. Its new module takes the trained one's very parameters, so that it
    runs the new code, and an optimizer of them goes on working."""
    with suppress(RuntimeError):  # they do not fit, which the digests then show
        built.load_state_dict(trained.state_dict(keep_vars=True), assign=True)
    if _digests(built) != _digests(trained):
        raise InputError(
            f"The class of {name} was defined again, and its trained module holds more than a "
            f"`state_dict` passes on. Keep such values in buffers. {_how_to_drop(name)}"
        )


def _cause(origin: Origin, earlier: Origin) -> str:
    if type(origin.item) is not type(earlier.item):
        return "its class was defined again"
    if origin.contents != earlier.contents:
        return "a tensor or file among its options has changed"
    return "it is given other `data`. To use the trained one, leave `data` out"


def _require_unchanged(name: str, changes: list[str]) -> None:
    if not changes:
        return
    message = f"{name} has a trained module, which cannot serve with another `{changes[0]}`. "
    if changes[0] == "seed":
        message += "To draw anew for other interventions, give them a block of their own. "
    elif changes[0] != "use":
        message += "If the module does not depend on that, list it in the plugin's `knobs`. "
    raise InputError(message + _how_to_drop(name))


def _how_to_drop(name: str) -> str:
    return (
        "For a second module, give the intervention another `id`. To throw the trained one away, "
        f'run: del model.added["{name}"]'
    )
