"""Gradients through 4-bit layers on a CPU.

On some CPUs bitsandbytes repacks such a layer at its first call in eval mode, for a kernel that has
no backward pass. A gradient would then pass along the residual stream alone, and be wrong.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from probekit.ground.changes import Override, override


def keep_gradients(root: nn.Module) -> None:
    """For good, since the repacking is. What the layers compute does not change."""
    for layer in root.modules():
        repacks = getattr(layer, "support_avx512bf16_for_cpu", False)
        if repacks and not isinstance(vars(layer).get("forward"), Override):
            override(layer, "forward", partial(_with_gradient, layer))


def _with_gradient(layer: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    packed = getattr(getattr(layer.weight, "quant_state", None), "packing_format_for_cpu", False)
    if not (packed and x.requires_grad and torch.is_grad_enabled()):
        return forward(x)
    with torch.no_grad():
        units = torch.eye(x.shape[-1], dtype=x.dtype)
        output, matrix = forward(x), forward(units) - forward(units[:1] * 0)
    return output + (x - x.detach()) @ matrix
