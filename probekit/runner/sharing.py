"""Many cells in one batch, computing only what differs from the unedited pass.

The unedited model runs once on the examples. In the batch of all cells:

- a cell's rows join at the first block that it edits, from the recorded input of that block;
- a module that treats tokens alone computes only those whose input differs from the recorded one.
  In a causal model that spares everything before the edited position, and every edit that changed
  nothing. The test is exact equality, so no result is approximated;
- after the last block's attention, only the tokens whose logits are read are computed.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from probekit.adapters.discovery.attention import projections
from probekit.adapters.shortcuts import Shortcuts, first_rows, passed_on
from probekit.ground.changes import Hook, Shortcut, Undo, override
from probekit.ground.errors import Unshareable
from probekit.hooks.call import Donors
from probekit.runner import passes
from probekit.runner.runner import Runner
from probekit.tokens.feed import Feed
from probekit.tokens.sites import Site

Forward = Callable[[Tensor], Tensor]
_BEFORE_CLOSING = tuple(f"hook_{n}" for n in ("embed", "resid_pre", "q", "k", "v", "pattern", "z"))


class Sharing:
    """What the cells of one shared batch have in common. `sites` are all that they touch."""

    def __init__(self, runner: Runner, sites: Sequence[Site], shortcuts: bool) -> None:
        self._runner, self._sites = runner, sites
        self._shortcuts = runner.adapter.anatomy.shortcuts() if shortcuts else Shortcuts()
        self.withdrawn = self._shortcuts.withdrawn
        blocks = self._shortcuts.blocks
        self._block_of = {module: i for i, block in enumerate(blocks) for module in block.modules()}

    def first_block(self, sites: Sequence[Site]) -> int:
        """The first block in which any of the sites lies; 0 if unknown."""
        inside = (self._block_of.get(site.module, 0) for site in sites)
        return min(inside, default=len(self._shortcuts.blocks))

    def unedited_pass(self, feed: Feed, observed: Sequence[Site]) -> "PassCache":
        """Not yet recorded."""
        hooked = {site.module for site in (*self._sites, *observed)}
        rerun = {site.module for site in (*self._sites, *observed) if site.tap.reruns}
        tokenwise = [m for m in _unhooked(self._shortcuts.tokenwise, hooked) if m not in rerun]
        early = all(self._precedes_closing(site) for site in (*self._sites, *observed))
        closing = self._shortcuts.closing if early else ()
        shortcuts = replace(self._shortcuts, tokenwise=tokenwise, closing=closing)
        return PassCache(self._runner, feed, shortcuts)

    def _precedes_closing(self, site: Site) -> bool:
        """An edit at a later site could read the tokens that are left out."""
        block = self._block_of.get(site.module)
        if block is not None and block < len(self._shortcuts.blocks) - 1:
            return True
        return site.known and site.name.partition("[")[0].endswith(_BEFORE_CLOSING)

    def donors(self) -> Donors:
        return Donors(self._sites)


class PassCache:
    """The unedited pass over one batch of examples."""

    def __init__(self, runner: Runner, feed: Feed, shortcuts: Shortcuts) -> None:
        self.runner, self.feed = runner, feed
        self._blocks, self._tokenwise = shortcuts.blocks, shortcuts.tokenwise
        self._members, self._closing = shortcuts.members, set(shortcuts.closing)
        self._entering: dict[nn.Module, Tensor] = {}
        self._seen: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        def enter(block: nn.Module, args: Any) -> None:
            if block in self._entering:
                raise Unshareable("the model runs a block several times")
            self._entering[block] = args[0].clone()  # a block may add to it in place

        def record(module: nn.Module, forward: Forward, x: Tensor) -> Tensor:
            self._seen[module] = x, forward(x)
            return self._seen[module][1].clone()

        manager = self.runner.manager
        with manager.opened() as scope:
            for block in self._blocks:
                manager.change(scope, partial(_before, block, enter))
            for module in self._tokenwise:
                manager.change(scope, partial(override, module, "forward", partial(record, module)))
            yield

    def record(self, inputs: Mapping[str, Any]) -> None:
        if self._blocks or self._tokenwise:
            with self.recording():
                passes.run_for(self.runner, self.feed, inputs, [])

    @contextmanager
    def reused(self, joins: Sequence[int] = (), read: Tensor | None = None) -> Iterator[None]:
        """`joins` gives each cell's first block, in rising order. Without it all rows start at 0,
        as they must when the pass also fills a key/value cache. `read` has the only slots `[batch, n]` whose
        logits count."""
        every = self.feed.mask if self.feed.source is None else None  # no real token reads a pad
        last = every
        if read is not None and every is not None:
            last = torch.zeros_like(every).scatter(1, read, True)
        skipped = partial(passed_on, self._members)
        with self.runner.manager.opened() as scope:
            change = partial(self.runner.manager.change, scope)
            for module in self._seen:
                needed = last if module in self._closing else every
                changed_only = Shortcut(self._changed_only, module, needed)
                change(partial(override, module, "forward", changed_only))
            if joins:
                for index, block in enumerate(self._blocks):
                    cells = sum(min(join, len(self._blocks) - 1) <= index for join in joins)
                    if not cells:
                        change(partial(override, block, "forward", skipped))
                    join = partial(self._join, index, cells, len(joins))
                    change(partial(_before, block, join, prepend=True, with_kwargs=True))
            yield

    def _join(
        self, index: int, cells: int, total: int, block: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        size, call = len(self.feed), self.runner.manager.calls.call
        assert call is not None
        rows = call.rows = cells * size
        hidden = args[0][:rows]  # block 0 gets every row, and later blocks those that have joined
        if index and len(hidden) < rows:
            joining = self._entering[block].repeat(cells - len(hidden) // size, 1, 1)
            hidden = torch.cat([hidden, joining])
        cut = partial(first_rows, rows, total * size)
        return (hidden, *cut(args[1:])), {name: cut(value) for name, value in kwargs.items()}

    def _changed_only(
        self, module: nn.Module, needed: Tensor | None, forward: Forward, x: Tensor
    ) -> Tensor:
        before, after = self._seen[module]
        changed = (x.unflatten(0, (-1, len(before))) != before).any(-1)
        if needed is not None:
            changed = changed & needed.to(x.device)
        changed = changed.flatten(0, 1)
        count = int(changed.sum())
        if count > 0.9 * changed.numel():
            return forward(x)
        output = after.repeat(len(x) // len(before), 1, 1)
        if count:
            output[changed] = forward(x[changed][None])[0]
        return output


def _before(module: nn.Module, hook: Any, **options: bool) -> Undo:
    return module.register_forward_pre_hook(Hook(hook), **options).remove


def _unhooked(modules: Sequence[nn.Module], hooked: set[nn.Module]) -> Iterator[nn.Module]:
    """A hook inside a module must see every token, so there only the layers in it are spared."""
    for module in modules:
        if hooked.intersection(list(module.modules())[1:]):
            layers = projections(list(module.children()))
            yield from (m for m in layers if not hooked.intersection(list(m.modules())[1:]))
        else:
            yield module
