"""Which slots of a padded, possibly cached batch a list of positions means.

Positions count each row's real tokens from 0. The last prompt token belongs to `prompt`, although
it is the one that predicts the first new token; `generated` are the tokens fed after it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from probekit.errors import InputError

Position = int | Literal["prefix", "prompt", "generated", "all"]
ALL: tuple[Position, ...] = ("all",)


@dataclass(eq=False)
class Tokens:
    """The sequence so far. A call of the model sees `prefix` soft tokens, then slots `past` on."""

    ids: Tensor | None
    """`[batch, slots]`; None where the model was given embeddings, or an unseen cache."""
    mask: Tensor
    prompt: Tensor
    """`[batch]`: how many of a row's real tokens are its prompt."""
    past: int = 0
    prefix: int = 0
    growing: bool = False
    """More tokens may follow, so a position beyond the end is not yet an error."""

    @property
    def width(self) -> int:
        return self.prefix + self.mask.shape[1] - self.past

    @cached_property
    def numbers(self) -> Tensor:
        """`[batch, slots]`: each slot's position among its row's real tokens; -1 at pads."""
        return torch.where(self.mask, self.mask.cumsum(1) - 1, -1)

    def visible(self, values: Tensor, fill: int) -> Tensor:
        """`[batch, slots]` to `[batch, width]`, with `fill` at the prefix."""
        values = values[:, self.past :]
        return F.pad(values, (self.prefix, 0), value=fill) if self.prefix else values

    def rows(self, rows: slice) -> "Tokens":
        ids = None if self.ids is None else self.ids[rows]
        return replace(self, ids=ids, mask=self.mask[rows], prompt=self.prompt[rows])

    def select(self, positions: Sequence[Position]) -> Tensor:
        """`[batch, width]`, true at the chosen positions."""
        chosen = self._one(positions[0])
        for position in positions[1:]:
            chosen = chosen | self._one(position)
        return chosen

    def gather(self, positions: Sequence[Position]) -> tuple[Tensor, Tensor]:
        """Slot numbers `[batch, n]` in the order written, and which of them a row really has."""
        parts = [compact(self._one(position)) for position in positions]
        return torch.cat([p[0] for p in parts], 1), torch.cat([p[1] for p in parts], 1)

    def _one(self, position: Position) -> Tensor:
        if position == "all":
            return self.visible(self.mask, True)
        if position == "prefix":
            return self.visible(torch.zeros_like(self.mask), True)
        numbers, prompt = self.visible(self.numbers, -1), self.prompt[:, None]
        if position == "prompt":
            return (numbers >= 0) & (numbers < prompt)
        if position == "generated":
            return numbers >= prompt
        if not isinstance(position, Integral):
            raise InputError(
                f"{position!r} is not a position. Give a token's number, prefix, prompt, generated or all."
            )
        if position < 0 or not self.growing:
            shortest = int((self.prompt if position < 0 else self.mask.sum(1)).min())
            if not -shortest <= position < shortest:
                raise InputError(
                    f"Position {position} lies outside an input of {shortest} tokens. "
                    "Positions count from 0, or from -1 at the end of each prompt."
                )
        return numbers == (prompt + position if position < 0 else position)


def compact(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """A `[batch, width]` mask as slot numbers `[batch, most]`, and which of those are real."""
    slots = (~chosen).to(torch.uint8).argsort(dim=1, stable=True)[:, : int(chosen.sum(1).max())]
    return slots, chosen.gather(1, slots)


def take(x: Tensor, slots: Tensor, axis: int = 1) -> Tensor:
    """Each row's own `slots` `[batch, n]` of `x`, along `axis`."""
    rows = torch.arange(len(x), device=x.device)[:, None]
    return x.movedim(axis, 1)[rows, slots.to(x.device)].movedim(1, axis)


def spread(chosen: Tensor, x: Tensor, axis: int = 1) -> Tensor:
    """A `[batch, position]` mask, shaped to broadcast against `x`."""
    return chosen.to(x.device).view(*chosen.shape, *[1] * (x.ndim - 2)).movedim(1, axis)
