"""The subspace that some directions span."""

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["orthonormal"]


def orthonormal(rows: Tensor) -> Tensor:
    """A float32 basis `[rank, width]` of what `rows` `[count, width]` span."""
    if len(rows) == 1:  # this way keeps the graph, so that a direction can be trained
        return F.normalize(rows.float())
    _, sizes, basis = torch.linalg.svd(F.normalize(rows.cpu().double()), full_matrices=False)
    spanning: Tensor = basis[sizes > 1e-6 * sizes[0]].float()
    return spanning
