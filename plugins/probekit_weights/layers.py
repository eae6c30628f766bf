"""Linear layers, and the subspaces that are at present kept out of a layer's output."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from probekit import kit

_REMOVED: WeakKeyDictionary[nn.Module, list[Tensor]] = WeakKeyDictionary()


def is_transposed(layer: nn.Module) -> bool:
    """Whether it is transformers' `Conv1D`: a linear layer whose weight is `[inputs, outputs]`."""
    return type(layer).__name__ == "Conv1D"


def is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or is_transposed(layer)


def without(x: Tensor, basis: Tensor, axis: int = -1) -> Tensor:
    """`x` less its part in the orthonormal `basis` `[rank, width]`, along `axis`."""
    with torch.autocast(x.device.type, enabled=False):
        rows = x.movedim(axis, -1).to(torch.promote_types(x.dtype, torch.float32))
        basis = basis.to(rows)
        return (rows - rows @ basis.T @ basis).to(x.dtype).movedim(-1, axis)


def keep_out(layer: nn.Module, basis: Tensor) -> Callable[[], None]:
    """Have the layer compute as if its weights wrote nothing into `basis`. Returns the undoing."""

    def projected(forward: Callable[..., Tensor], /, *args: Any, **named: Any) -> Tensor:
        return without(forward(*args, **named), basis)

    restore_forward = kit.override(layer, "forward", projected)
    _REMOVED.setdefault(layer, []).append(basis)

    def undo() -> None:
        _REMOVED[layer] = [other for other in _REMOVED[layer] if other is not basis]
        restore_forward()

    return undo


def removed_from(layer: nn.Module) -> list[Tensor]:
    """The bases that `keep_out` holds out of this layer now."""
    return list(_REMOVED.get(layer, ()))
