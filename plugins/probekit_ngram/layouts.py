"""The orders in which a tensor may hold a table's look-ups.

Each sequence has one slot for each of its tokens, give or take a fixed number. In each slot the table
is looked up once for each hash head.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """In memory, whatever the tensor's axes: `[before, sequence, between, slot, after]`, or the
    same with `slots_first`. The other three count heads."""

    before: int
    between: int
    after: int
    slots_first: bool
    extra: int
    """Slots minus tokens: -1 if the model drops a sequence's last token."""

    @property
    def heads(self) -> int:
        return self.before * self.between * self.after

    def grid(self, flat: Tensor, rows: int) -> Tensor:
        """`[..., look-up]` to `[..., sequence, slot, head]`."""
        return rearrange(flat, f"... ({self._order}) -> ... r s (a b c)", r=rows, **self._sizes)

    def flat(self, grid: Tensor) -> Tensor:
        """`[sequence, slot, head, ...]` to `[look-up, ...]`."""
        return rearrange(grid, f"r s (a b c) ... -> ({self._order}) ...", **self._sizes)

    @property
    def _order(self) -> str:
        return "a s b r c" if self.slots_first else "a r b s c"

    @property
    def _sizes(self) -> dict[str, int]:
        return {"a": self.before, "b": self.between, "c": self.after}


def layouts(shape: torch.Size, rows: int, length: int) -> Iterator[Layout]:
    """All that fit look-ups of this shape for `rows` sequences of `length` tokens, plainest first."""
    counts = {*range(length // 2 + 1, 2 * length), *(size for size in shape if size > length)}
    for slots in sorted(counts, key=lambda count: abs(count - length)):
        heads, rest = divmod(shape.numel(), rows * slots)
        if rest:
            continue
        for before in _divisors(heads):
            for between in _divisors(heads // before):
                for slots_first in (False, True):
                    yield Layout(
                        before, between, heads // before // between, slots_first, slots - length
                    )


def is_stepwise(reads: Sequence[Tensor], length: int) -> bool:
    """Whether a loop over the positions may have made these reads, one for each slot."""
    alike = len({read.shape for read in reads}) == 1
    return alike and length // 2 < len(reads) and not any(n >= length for n in reads[0].shape[:-1])


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
