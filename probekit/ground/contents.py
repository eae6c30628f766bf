"""A digest of what a live value holds now, by which a change in place is noticed."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from probekit.ground.digests import digest, digest_bytes, digest_path


def content_digest(value: Any) -> str:
    """Of its tensors and plain values. Other objects count by their type alone."""
    return digest(contents(value, lambda other: type(other).__name__))


def contents(value: Any, other: Callable[[Any], object] = repr) -> object:
    """JSON-like, with digests in place of tensors and files, and `other(value)` of the unknown."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Tensor):
        flat = value.detach().cpu().contiguous().view(-1)
        return [list(value.shape), str(value.dtype), digest_bytes(flat.view(torch.uint8).numpy())]
    if isinstance(value, np.ndarray) and value.dtype != object:
        return [value.shape, str(value.dtype), digest_bytes(value.tobytes())]
    if isinstance(value, Path):
        return digest_path(value) if value.exists() else str(value)
    if isinstance(value, nn.Module):  # its tensors, children and attributes, but not its mode
        value = {k: v for k, v in vars(value).items() if k != "training" and "hooks" not in k}
    if isinstance(value, Mapping):
        return {str(key): contents(part, other) for key, part in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [contents(part, other) for part in value]
    return other(value)
