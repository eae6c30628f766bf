"""Linear layers, and the subspaces that are at present kept out of a layer's output."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

import probekit as pk
from probekit import kit

_REMOVED: WeakKeyDictionary[nn.Module, list[Tensor]] = WeakKeyDictionary()


def is_transposed(layer: nn.Module) -> bool:
    """Whether it is transformers' `Conv1D`: a linear layer whose weight is `[inputs, outputs]`."""
    return type(layer).__name__ == "Conv1D"


def is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or is_transposed(layer)


def keep_unfused(layer: nn.Module) -> Callable[[], None]:
    """In inference, torch's encoder layer calls its parts only if one of them has a hook."""
    return layer.register_forward_pre_hook(_nothing).remove


def _nothing(*_: Any) -> None:
    pass


def require_called(layer: nn.Module, parent: nn.Module, message: str) -> Callable[[], None]:
    """Make it an error if `parent` returns before `layer` has ever run. Returns the undoing."""
    called = False

    def of_layer(forward: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
        nonlocal called
        called = True
        return forward(*args, **named)

    def of_parent(forward: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
        output = forward(*args, **named)
        if not called:
            raise pk.InputError(message)
        return output

    stack = ExitStack()
    stack.callback(kit.override(layer, "forward", of_layer))
    stack.callback(kit.override(parent, "forward", of_parent))
    return stack.close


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
