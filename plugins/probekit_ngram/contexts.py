"""What a context is, and its hash. Tables, counts and masks all take both from here."""

import torch
import torch.nn.functional as F
from torch import Tensor

START = -1
"""The reserved id that stands before a row's first token."""
SEEDS = 1 << 62
"""Seeds lie below it, so the sum of two does not overflow."""

# SplitMix64's constants, as signed 64-bit integers. Products wrap around.
_STRIDE, _FIRST, _SECOND = (
    constant - (1 << 64)
    for constant in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def contexts(ids: Tensor, order: int) -> Tensor:
    """`[batch, position, order]`: the tokens that end at each position of `ids`, oldest first.

    Padding must hold `START`, and so counts as standing before the row.
    """
    return F.pad(ids.long(), (order - 1, 0), value=START).unfold(1, order, 1)


def hash_rows(ngrams: Tensor, rows: int, seed: int | Tensor) -> Tensor:
    """The row of each context `[..., order]`. Every bit of every token reaches every bit of it."""
    state = seed
    for tokens in ngrams.unbind(-1):
        state = _mix(tokens * _STRIDE + state)
    assert isinstance(state, Tensor)
    return state % rows


def draw_seed(generator: torch.Generator | None = None) -> int:
    return int(torch.randint(SEEDS, (), generator=generator, device="cpu"))


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shift(x, 30)) * _FIRST
    x = (x ^ _shift(x, 27)) * _SECOND
    return x ^ _shift(x, 31)


def _shift(x: Tensor, bits: int) -> Tensor:
    """Right, filling with zeros as an unsigned shift does."""
    return (x >> bits) & ((1 << (64 - bits)) - 1)
