"""Many cells in one batch, computing only what differs from the unedited pass.

The unedited model runs once on the examples. In the batch of all cells:

- a cell's rows join at the first block that it edits, from the recorded input of that block;
- a module that treats tokens alone computes only those whose input differs from the recorded one.
  In a causal model that spares everything before the edited position, and every edit that changed
  nothing. The test is exact equality, so no result is approximated.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from probekit.hooks.changes import Undo
from probekit.hooks.scope import Hooks
from probekit.hooks.sites import Site
from probekit.models import passes
from probekit.models.feed import Feed

if TYPE_CHECKING:
    from probekit.models.model import Model


def block_finder(model: "Model") -> Callable[[Sequence[Site]], int]:
    """A function that gives the first block in which any of some sites lies; 0 if unknown."""
    blocks = model.adapter.blocks()
    index = {module: i for i, block in enumerate(blocks) for module in block.modules()}
    return lambda sites: min((index.get(s.module, 0) for s in sites), default=len(blocks))


class Baseline:
    """The unedited pass over one batch of examples."""

    def __init__(self, model: "Model", feed: Feed, sites: Sequence[Site]) -> None:
        self.model, self.feed = model, feed
        self._blocks = model.adapter.blocks()
        self._tokenwise = list(_unhooked(model.adapter.tokenwise(), {s.module for s in sites}))
        self._entering: dict[nn.Module, Tensor] = {}
        self._seen: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        def enter(block: nn.Module, args: Any) -> None:
            self._entering[block] = args[0]

        def record(module: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            self._seen[module] = x, forward(x)
            return self._seen[module][1].clone()

        with Hooks(self.model._manager) as hooks:
            for block in self._blocks:
                hooks.change(partial(_before, block, enter))
            for module in self._tokenwise:
                hooks.set(module, "forward", partial(record, module, module.forward))
            yield

    def record(self, inputs: Mapping[str, Any]) -> None:
        if self._blocks or self._tokenwise:
            with self.recording():
                passes.run_for(self.model, self.feed, inputs, [])

    @contextmanager
    def reused(self, joins: Sequence[int] = ()) -> Iterator[None]:
        """`joins` gives each cell's first block, in rising order. Without it all rows start at 0,
        as they must when the pass also fills a cache."""
        with Hooks(self.model._manager) as hooks:
            for module in self._seen:
                hooks.set(module, "forward", partial(self._changed_only, module, module.forward))
            for index, block in enumerate(self._blocks if joins else ()):
                cells = sum(min(join, len(self._blocks) - 1) <= index for join in joins)
                if not cells:
                    hooks.set(block, "forward", lambda x, *_, **__: x)
                join = partial(self._join, index, cells, len(joins))
                hooks.change(partial(_before, block, join, prepend=True, with_kwargs=True))
            yield

    def _join(
        self, index: int, cells: int, total: int, block: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        size, frame = len(self.feed), self.model._manager.frame
        assert frame is not None
        rows = frame.rows = cells * size
        hidden = args[0][:rows]  # block 0 gets every row, and later blocks those that have joined
        if index and len(hidden) < rows:
            hidden = torch.cat(
                [hidden, self._entering[block].repeat(cells - len(hidden) // size, 1, 1)]
            )

        def cut(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(cut, value))
            by_row = isinstance(value, Tensor) and value.ndim > 1 and len(value) == total * size
            return value[:rows] if by_row else value

        return (hidden, *cut(args[1:])), {name: cut(value) for name, value in kwargs.items()}

    def _changed_only(
        self, module: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor
    ) -> Tensor:
        before, after = self._seen[module]
        changed = (x.unflatten(0, (-1, len(before))) != before).any(-1)
        if self.feed.source is None:  # no real token reads what stands at a pad
            changed &= self.feed.mask
        changed = changed.flatten(0, 1)
        count = int(changed.sum())
        if count > 0.9 * changed.numel():
            return forward(x)
        output = after.repeat(len(x) // len(before), 1, 1)
        if count:
            output[changed] = forward(x[changed][None])[0]
        return output


def _before(module: nn.Module, hook: Any, **options: bool) -> Undo:
    return module.register_forward_pre_hook(hook, **options).remove


def _unhooked(modules: Sequence[nn.Module], hooked: set[nn.Module]) -> Iterator[nn.Module]:
    """A hook inside a module must see every token, so there only the layers in it are spared."""
    for module in modules:
        inside = list(module.modules())[1:]
        if any(m in hooked or m._forward_hooks or m._forward_pre_hooks for m in inside):
            yield from (
                m for m in module.children() if getattr(m, "weight", torch.empty(0)).ndim == 2
            )
        else:
            yield module
