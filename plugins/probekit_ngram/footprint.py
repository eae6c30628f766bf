"""How much memory training `ngram_gpt` takes, and whether the device has that much."""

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
