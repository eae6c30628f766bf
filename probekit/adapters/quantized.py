"""Gradients through 4-bit layers on a CPU.

On some CPUs bitsandbytes repacks such a layer at its first call in eval mode, for a kernel that has
no backward pass. A gradient would then pass along the residual stream alone, and be wrong.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from probekit.ground.changes import Override, override
from probekit.internals import is_repacked, may_repack


def keep_gradients(root: nn.Module) -> None:
    """For good, since the repacking is. What the layers compute does not change."""
    for layer in root.modules():
        if may_repack(layer) and not isinstance(vars(layer).get("forward"), Override):
            override(layer, "forward", partial(_with_gradient, layer))


def _with_gradient(layer: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if not (is_repacked(layer) and x.requires_grad and torch.is_grad_enabled()):
        return forward(x)
    with torch.no_grad():
        units = torch.eye(x.shape[-1], dtype=x.dtype)
        output, matrix = forward(x), forward(units) - forward(units[:1] * 0)
    return output + (x - x.detach()) @ matrix
