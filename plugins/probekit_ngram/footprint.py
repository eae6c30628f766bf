"""How much memory training `ngram_gpt` takes, estimated before anything is allocated."""

from collections.abc import Sequence
from dataclasses import dataclass

import psutil
import torch

import probekit as pk

GIB = 1 << 30


@dataclass(frozen=True)
class Footprint:
    """Bytes, for float32 weights, AdamW on the backbone and `table_rmsprop` on the tables."""

    backbone: int
    tables: int
    activations: int

    @classmethod
    def of(
        cls,
        backbone_parameters: int,
        tables: Sequence[tuple[int, int]],
        layers: int,
        width: int,
        vocabulary: int,
        step_tokens: int,
        accumulate: int,
        autocast: bool,
    ) -> "Footprint":
        """`tables` are the tables' shapes."""
        # A block keeps two float32 inputs of its norms, and 14 widths in the working precision.
        # The loss has the logits, their log-softmax, and a gradient of each.
        working = 2 if autocast else 4
        token = layers * width * (8 + 14 * working) + vocabulary * (8 + working) + 16 * width
        # Each table has weights, v and a sparse gradient. One at a time has three working copies.
        read = [4 * min(rows, step_tokens) * row_width for rows, row_width in tables]
        held = sum((8 * rows + 4 * step_tokens) * row_width for rows, row_width in tables)
        return cls(
            16 * backbone_parameters,
            held + 3 * max(read, default=0),
            token * -(-step_tokens // accumulate),
        )

    @property
    def total(self) -> int:
        return self.backbone + self.tables + self.activations

    def require(self, device: torch.device) -> None:
        if device.type == "cuda":
            idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            free = torch.cuda.mem_get_info(device)[0] + idle
        else:
            free = psutil.virtual_memory().available
        if self.total > free:
            raise pk.InputError(
                f"Training needs about {self.total / GIB:.1f} GiB, and {device} has "
                f"{free / GIB:.1f} GiB free: {self.tables / GIB:.1f} for the tables, "
                f"{self.backbone / GIB:.1f} for the backbone, {self.activations / GIB:.1f} for "
                "activations. A larger `accumulate` shrinks the activations and gives the same "
                "result. Fewer `rows` or a smaller `row_width` shrink the tables."
            )
