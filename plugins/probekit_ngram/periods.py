"""Under which reseeds a model was last trained."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

Move = Tensor | int
"""What a reseed does: it sends each id to a row, or adds a number to the hash's seed."""
Moves = tuple[Move, ...]


class Period:
    """A time in which the same reseeds are `on`, after training under those `before`.

    Under a reseed, any change of the weights is training. Without one it also takes a backward pass
    after a look-up, so that pruning a weight, say, does not cost the model its hash.
    """

    def __init__(self, parameters: Sequence[Tensor], on: Moves, before: Moves) -> None:
        self.on, self._before = on, before
        self._columns = _first_columns(parameters)
        self._backward = False
        self._waiting: dict[int, RemovableHandle] = {}

    def trained_under(self, parameters: Sequence[Tensor]) -> Moves:
        if not self.on and not self._backward:
            return self._before
        same = all(map(_same_but_for_dtype, self._columns, _first_columns(parameters)))
        return self._before if same else self.on

    def await_backward(self, parameters: Sequence[Tensor]) -> None:
        """Call it at a look-up. The table itself may be frozen, so any weight's gradient counts."""
        if self.on or self._backward or not self._before:
            return
        for index, weight in enumerate(parameters):
            if weight.requires_grad and index not in self._waiting:
                self._waiting[index] = weight.register_post_accumulate_grad_hook(self._arrived)

    def _arrived(self, _: Tensor) -> None:
        self._backward = True
        while self._waiting:
            self._waiting.popitem()[1].remove()


def first_column(tensor: Tensor) -> Tensor:
    return tensor[..., 0] if tensor.ndim > 1 else tensor


def _first_columns(parameters: Sequence[Tensor]) -> list[Tensor]:
    """A step of training changes one of them."""
    held = (_own_part(p.detach()) for p in parameters if not p.is_meta)
    return [first_column(weight).to("cpu", copy=True) for weight in held if weight.numel()]


def _own_part(weight: Any) -> Tensor:
    """Of a sharded weight, what this rank holds."""
    part: Tensor = weight.to_local() if hasattr(weight, "device_mesh") else weight
    return part


def _same_but_for_dtype(then: Tensor, now: Tensor) -> bool:
    dtypes = now.dtype, torch.float32, torch.float16, torch.bfloat16
    return any(torch.equal(then.to(dtype).to(now.dtype), now) for dtype in dtypes)
