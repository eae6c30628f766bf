"""What each node of a window's tree stands for, and the label that a read of it must give."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

LEAVES = 8
NODES = 2 * LEAVES - 1
TOKENS = 513
"""Ids 1 to 512, and 0 for padding."""

Target = Literal["ordered", "bag", "length", "first", "last", "phrase"]


def spans(tokens: Tensor) -> Tensor:
    """`[batch, 15, 8]`: the tokens under each node of `[batch, 8]` windows, padded with 0."""
    sizes = [LEAVES >> level for level in range(LEAVES.bit_length())]
    return torch.cat([F.pad(tokens.unflatten(1, (-1, n)), (0, LEAVES - n)) for n in sizes], 1)


def labels(under: Tensor, target: Target, buckets: int) -> Tensor:
    """`[batch, 15]` from `spans`. A leaf's label is its token. `phrase` has none at inner nodes."""
    length = under.count_nonzero(-1)
    match target:
        case "ordered":
            weights = torch.arange(1, LEAVES + 1, device=under.device)
            inner = TOKENS + (under * weights).sum(-1) % buckets
        case "bag":
            inner = TOKENS + under.sum(-1) % buckets
        case "length":
            inner = TOKENS + length - 1
        case "last":
            inner = under.gather(-1, (length[..., None] - 1).clamp(min=0))[..., 0]
        case "first" | "phrase":
            inner = under[..., 0]
    return torch.cat([inner[:, : LEAVES - 1], under[:, LEAVES - 1 :, 0]], 1)
