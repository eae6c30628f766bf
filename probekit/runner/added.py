"""The modules that interventions add to a model, and when one may serve again."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import nn

from probekit.adapters.placement import device_of
from probekit.ground.changes import restored
from probekit.ground.contents import content_digest
from probekit.ground.interrupts import uninterrupted


@dataclass(frozen=True)
class Origin:
    """What a module was built from."""

    cls: type
    options: object
    """The options and the seed. Other ones ask for another module."""
    contents: str
    """What the tensors and files among the options hold, and the code of `build`."""
    data: str | None


@dataclass(frozen=True)
class _Kept:
    origin: Origin
    module: nn.Module
    as_built: str
    holder: object
    """The intervention, so that no other object takes the identity of one of its options."""


class Added:
    def __init__(self, root: nn.Module) -> None:
        self.modules = nn.ModuleDict()
        self._root = root
        self._kept: dict[str, _Kept] = {}
        self._placed = self._placement()

    @uninterrupted
    def adopt(self, name: str, module: nn.Module) -> None:
        """It takes the model's device, dtype and mode."""
        self.follow()
        self.modules[name] = module.to(*self._placed).train(self._root.training)

    @uninterrupted
    def follow(self) -> None:
        """Move the modules, if the model has been moved."""
        if (placement := self._placement()) != self._placed:
            self._placed = placement
            trained = {name for name, kept in self._kept.items() if _trained(kept)}
            self.modules.to(*placement)
            for name in self._kept.keys() - trained:
                kept = self._kept[name]
                self._kept[name] = replace(kept, as_built=content_digest(kept.module))

    @uninterrupted
    def kept_or_built(
        self, name: str, holder: object, origin: Origin, build: Callable[[], Any]
    ) -> Any:
        """The module of an equal intervention, with its training; else whatever `build` returns."""
        self.follow()
        kept = self._kept.get(name)
        if kept is None or getattr(self.modules, name, None) is not kept.module:
            return self._built(name, holder, origin, build)
        if kept.origin.cls is not origin.cls or kept.origin.options != origin.options:
            if kept.origin.options == origin.options and _trained(kept):
                cause = f"The class of {name} was defined again"
                warnings.warn(f"{cause}, so its trained module is built anew.", stacklevel=5)
            return self._built(name, holder, origin, build)
        if kept.origin.contents == origin.contents and origin.data in (None, kept.origin.data):
            return kept.module
        built = self._built(name, holder, origin, build)
        if content_digest(built) != kept.as_built:  # else the difference does not matter to it
            if not _trained(kept):
                return built
            warnings.warn(
                f"{name} keeps its trained module, which was built from other data or tensors. "
                f'To build it anew, first run: del model.added["{name}"]',
                stacklevel=5,
            )
        self.modules[name], self._kept[name] = kept.module, replace(kept, origin=origin)
        return kept.module

    def temporary(self) -> AbstractContextManager[None]:
        """Modules that are added inside the block are gone after it."""
        return restored(self.snapshot)

    def snapshot(self) -> Callable[[], None]:
        """A function that brings back the present set of modules, but not their weights."""
        modules, kept = dict(self.modules.items()), dict(self._kept)

        def restore() -> None:
            self.modules.clear()
            self.modules.update(modules)
            self._kept = dict(kept)

        return restore

    def _built(self, name: str, holder: object, origin: Origin, build: Callable[[], Any]) -> Any:
        built = build()
        if isinstance(built, nn.Module):
            self._kept[name] = _Kept(origin, built, content_digest(built), holder)
        return built

    def _placement(self) -> tuple[torch.device, torch.dtype]:
        tensors = chain(self._root.parameters(), self._root.buffers())
        like = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))
        return device_of(self._root), like.dtype


def _trained(kept: _Kept) -> bool:
    return content_digest(kept.module) != kept.as_built
