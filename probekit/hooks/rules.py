"""One edit or observer at one site, and how an edit is confined to its positions and heads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from probekit.ground.errors import InputError
from probekit.hooks.firing import Firing
from probekit.hooks.scope import Scope
from probekit.tokens.mirrors import on_device
from probekit.tokens.positions import ALL, Position, spread
from probekit.tokens.sites import Site


@dataclass(eq=False)
class Rule:
    """An observer. If it returns a tensor, which must equal the one it saw, the pass goes on with
    that one; this is how a capture gets onto the path of the gradient."""

    scope: Scope
    site: Site
    function: Callable[[Tensor, Firing], Any]
    replayed: bool = False
    """It also runs when gradient checkpointing recomputes."""

    def apply(self, x: Tensor, firing: Firing, counts: bool) -> Tensor:
        if counts:
            self.scope.fires[self.site.name] += 1
        onward = self.function(x, firing)
        return x if onward is None else onward


@dataclass(eq=False)
class EditRule(Rule):
    replayed: bool = True
    positions: Sequence[Position] = ALL
    heads: Sequence[int] | None = None
    copies: bool = True
    draws: bool = False
    """It has used the context's generator."""

    def apply(self, x: Tensor, firing: Firing, counts: bool) -> Tensor:
        """The edited tensor, in memory that belongs to neither `x` nor the plugin; or `x` itself,
        if no token is at its positions."""
        chosen, layout = None, self.site.layout
        if tuple(self.positions) != ALL:
            tokens = firing.positioned(x)
            if not (slots := tokens.host.select(self.positions)).any():
                return x
            slots = slots if tokens.mask.is_cpu else tokens.select(self.positions)
            chosen = spread(slots, x, layout.position_axis)
        if self.heads is not None:
            count = head_count(self.site, x, self.heads)
            heads = on_device(_head_mask(count, tuple(self.heads)), x.device)
            heads = spread(heads[None], x, layout.head_axis or 0)
            chosen = heads if chosen is None else chosen & heads
        if counts:
            self.scope.fires[self.site.name] += 1
        if not self.draws:
            edited = self._call(x, firing)
            self.draws = firing.generator is not None
        if self.draws:
            edited = self._row_by_row(x, firing)
        if chosen is not None:
            return torch.where(chosen, edited, x)
        return edited.clone() if self.copies else edited

    def _call(self, x: Tensor, firing: Firing) -> Tensor:
        edited = self.function(x.clone() if self.copies else x, firing)
        if not isinstance(edited, Tensor) or edited.shape != x.shape:
            returned = list(edited.shape) if isinstance(edited, Tensor) else type(edited).__name__
            raise InputError(
                f"{self.scope.name} must return a tensor of shape {list(x.shape)} at "
                f'"{self.site.name}", and returned {returned}.'
            )
        if not x.is_floating_point() and edited.is_floating_point() and edited.frac().any():
            raise InputError(
                f'"{self.site.name}" holds whole numbers, such as indices, and {self.scope.name} '
                "makes fractions of them."
            )
        return edited.to(x.dtype)

    def _row_by_row(self, x: Tensor, firing: Firing) -> Tensor:
        if not firing.aligned and (not x.ndim or len(x) != firing.call.rows):
            firing.generator = None
            return self._call(x, firing)
        edited = x.clone()
        for piece in firing.pieces(len(x)):
            assert piece.row is not None
            where: list[slice | Tensor] = [slice(piece.row, piece.row + 1)]
            if piece.slots is not None:
                where += [*[slice(None)] * (self.site.layout.position_axis - 1), piece.slots]
            edited[tuple(where)] = self._call(x[tuple(where)], piece)
        return edited


@lru_cache(maxsize=4096)
def _head_mask(count: int, heads: tuple[int, ...]) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor([head in heads or head - count in heads for head in range(count)])


def require_heads(site: Site) -> int:
    """The site's axis of heads."""
    if site.layout.head_axis is None:
        raise InputError(f'"{site.name}" has no heads: use attn.hook_z or hook_pattern.')
    return site.layout.head_axis


def head_count(site: Site, x: Tensor, heads: Sequence[int]) -> int:
    count = x.shape[require_heads(site)]
    if wrong := [head for head in heads if not -count <= head < count]:
        raise InputError(f'"{site.name}" has heads 0 to {count - 1}, so no head {wrong[0]}.')
    return count
