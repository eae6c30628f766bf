"""In one pass over like prompts, computing once what is the same in several rows.

The rows are taken in the order of their tokens. A module that treats each token alone then computes
only those whose input differs from that of the row before. The test is exact equality, and every hook
sees the whole batch, so this holds under any edit. It spares the layers below a sweep's edit, and in
rows that are padded alike, the tokens before the first that differs.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from probekit.ground.changes import override
from probekit.runner.runner import Runner
from probekit.tokens.feed import Feed
from probekit.tokens.mirrors import on_host

_LEAST_TOKENS, _LEAST_SHARE = 32, 0.25  # the comparisons take time too


@contextmanager
def sparing_twins(runner: Runner, feed: Feed, keywords: Mapping[str, Any]) -> Iterator[None]:
    manager = runner.manager
    ids, mask = (on_host(x)[:, feed.text.past :] for x in (feed.ids, feed.mask))
    order = sorted(range(len(ids)), key=ids.tolist().__getitem__)
    ids, mask = ids[order], mask[order]
    alike = int(((ids[1:] == ids[:-1]).cumprod(1) * mask[1:]).sum())
    pays = alike >= max(_LEAST_TOKENS, _LEAST_SHARE * int(mask.sum()))
    with manager.opened() as scope:
        if pays and feed.values is None and runner.holds_under({**runner.inputs, **keywords}):
            # A convolution may read the padding before a row, and count on its being zero.
            needed = mask.flip(1).cumsum(1).flip(1) > 0
            twins = _Twins(order, None if feed.source else needed.tolist())
            hooked = {site.module for site in manager.sites()}
            rerun = {site.module for site in manager.sites() if site.tap.reruns}
            for module in runner.adapter.anatomy.shortcuts().tokenwise:
                if module not in rerun and not hooked.intersection(list(module.modules())[1:]):
                    manager.change(scope, partial(override, module, "forward", twins.once))
        yield


class _Twins:
    def __init__(self, order: list[int], real: list[list[bool]] | None) -> None:
        """`real` is false after the end of each row in that order, where no token reads."""
        self._order, self._real = order, real

    @cached_property
    def _tensors(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Made during the pass, since a trace of it concludes nothing once it meets a stranger."""
        order = torch.tensor(self._order)
        return order, order.argsort(), None if self._real is None else torch.tensor(self._real)

    def once(self, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if x.ndim != 3 or len(x) != len(self._order):  # an edit has called it
            return forward(x)
        order, back, real = (None if t is None else t.to(x.device) for t in self._tensors)
        ordered = x[order]
        new = F.pad((ordered[1:] != ordered[:-1]).any(2), (0, 0, 1, 0), value=True)
        if real is not None and real.shape == new.shape:
            new = real & (new | ~real.roll(1, 0))
        distinct = ordered[new]
        if len(distinct) > 0.9 * new.numel():
            return forward(x)
        numbers = (new.flatten().cumsum(0) - 1).view_as(new).where(new, 0)
        return F.embedding(numbers.cummax(0).values[back], forward(distinct[None])[0])
