"""Tensors that are given as options, and how they line up with a site."""

from typing import Annotated, Any

import torch
from pydantic import AfterValidator, WithJsonSchema
from torch import Tensor

import probekit as pk


def as_tensor(value: Any) -> Tensor:
    """In float32 or better. A tensor keeps its graph, so that a vector can be trained."""
    tensor = torch.as_tensor(value)
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _numbers(value: Any) -> Any:
    try:
        tensor = as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError("should be numbers, in lists of equal length") from None
    if not tensor.numel() or not tensor.isfinite().all():
        raise ValueError("should be one or more finite numbers")
    return value


Values = Annotated[Any, AfterValidator(_numbers), WithJsonSchema({"type": ["array", "number"]})]


def fitted(value: Tensor, x: Tensor, context: pk.Context, name: str) -> Tensor:
    """`value`, checked to stand for one token's (or one input's) part of `x`, the same for all."""
    part = x.shape[2 if context.has_positions else 1 :]
    while value.ndim > len(part) and len(value) == 1:
        value = value[0]
    sizes = zip(reversed(value.shape), reversed(part), strict=False)
    if value.ndim > len(part) or any(ours not in (1, theirs) for ours, theirs in sizes):
        raise pk.InputError(
            f'{name} has the shape {list(value.shape)}, and "{context.site}" needs {list(part)}.'
        )
    return value.to(x.device)
