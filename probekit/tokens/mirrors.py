"""Small tensors that are kept on both the host and the device, so that reading one needs no wait."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_ON_HOST, _ON_DEVICE = WeakIdKeyDictionary(), WeakIdKeyDictionary()


def on_host(x: Tensor) -> Tensor:
    """A tensor on the CPU, copied at most once. It suits masks and lengths, which nothing changes."""
    if x.is_cpu:
        return x
    if x not in _ON_HOST:
        _ON_HOST[x] = x.cpu()
    return _ON_HOST[x]


def on_device(x: Tensor, device: torch.device) -> Tensor:
    """The other way."""
    if x.device == device:
        return x
    if x not in _ON_DEVICE or _ON_DEVICE[x].device != device:
        _ON_DEVICE[x] = x.to(device)
    return _ON_DEVICE[x]


def sent(parts: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Whole numbers and masks on the device, in one copy."""
    if device.type == "cpu":
        return list(parts)
    joined = torch.cat([part.flatten().long() for part in parts]).to(device)
    pieces = joined.split([part.numel() for part in parts])
    moved = [x.view(p.shape).to(p.dtype) for x, p in zip(pieces, parts, strict=True)]
    _ON_HOST.update(zip(moved, parts, strict=True))
    return moved


def mirrored(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)`, worked out on both sides."""
    result = function(x)
    if not x.is_cpu:
        _ON_HOST[result] = function(on_host(x))
    return result
