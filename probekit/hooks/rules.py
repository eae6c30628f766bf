"""One edit or observer at one site, and how an edit is confined to its positions and heads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from probekit.errors import InputError, ProbekitError
from probekit.hooks.context import Context
from probekit.hooks.positions import ALL, Position, Tokens, spread
from probekit.hooks.sites import Site

if TYPE_CHECKING:
    from probekit.hooks.scope import Hooks


class Unshareable(ProbekitError):
    """These cells cannot run in one batch. The stage runs them one at a time instead."""


@dataclass(eq=False)
class Rule:
    hooks: "Hooks"
    site: Site
    function: Callable[[Tensor, Context], Any]
    edits: bool
    positions: Sequence[Position] = ALL
    heads: Sequence[int] | None = None
    replayed: bool = True
    """It also runs when gradient checkpointing recomputes."""
    fired: int = 0
    draws: bool = False

    def apply(self, x: Tensor, context: Context) -> Tensor:
        """The edited tensor, in memory that belongs to neither `x` nor the plugin."""
        chosen = None
        if tuple(self.positions) != ALL:
            slots = positioned(self.site, x, context).select(self.positions)
            if not slots.any():
                return x
            chosen = spread(slots, x, self.site.position_axis)
        if self.heads is not None:
            heads = torch.zeros(head_count(self.site, x, self.heads), dtype=torch.bool)
            heads[list(self.heads)] = True
            heads = spread(heads[None], x, self.site.head_axis or 0)
            chosen = heads if chosen is None else chosen & heads
        self.fired += self.hooks._manager.counting
        if not self.draws:
            edited = self._call(x, context)
            self.draws = context._generator is not None
        if self.draws:
            edited = self._row_by_row(x, context)
        return edited.clone() if chosen is None else torch.where(chosen, edited, x)

    def _call(self, x: Tensor, context: Context) -> Tensor:
        edited = self.function(x.clone(), context)
        if not isinstance(edited, Tensor) or edited.shape != x.shape:
            found = list(edited.shape) if isinstance(edited, Tensor) else type(edited).__name__
            raise InputError(
                f"{self.hooks.name} must return a tensor of shape {list(x.shape)} at "
                f'"{self.site.name}", and returned {found}.'
            )
        return edited.to(x.dtype)

    def _row_by_row(self, x: Tensor, context: Context) -> Tensor:
        if not context.has_positions and (not x.ndim or len(x) != context._frame.rows):
            context._generator = None
            return self._call(x, context)
        edited = x.clone()
        for piece in context._pieces(len(x)):
            assert piece._row is not None
            where: list[slice | Tensor] = [slice(piece._row, piece._row + 1)]
            if piece._slots is not None:
                where += [*[slice(None)] * (self.site.position_axis - 1), piece._slots]
            edited[tuple(where)] = self._call(x[tuple(where)], piece)
        return edited


def positioned(site: Site, x: Tensor, context: Context) -> Tokens:
    if not context.has_positions:
        raise InputError(
            f'`positions` cannot be used at "{site.name}": its shape {list(x.shape)} is not '
            "clearly [batch, position, ...] for this call. Leave it out, or choose another site."
        )
    return context._known


def head_count(site: Site, x: Tensor, heads: Sequence[int]) -> int:
    assert site.head_axis is not None
    count = x.shape[site.head_axis]
    if wrong := [head for head in heads if not -count <= head < count]:
        raise InputError(f'"{site.name}" has heads 0 to {count - 1}, so no head {wrong[0]}.')
    return count
