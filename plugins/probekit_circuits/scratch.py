"""Large buffers that serve one pass after another.

A CPU takes about as long to map fresh memory as to compute what goes into it. Other devices have
allocators that keep their memory themselves.
"""

import math
from collections import deque
from contextlib import suppress

import torch
from torch import Tensor

_MOST_BYTES = 2**27
_spare: deque[Tensor] = deque(maxlen=2)


class Scratch:
    def __init__(self) -> None:
        self._held = torch.empty(0)

    def shaped(self, like: Tensor, *shape: int) -> Tensor:
        """Its contents are undefined, and what it gave before is overwritten."""
        size = math.prod(shape)
        if torch.is_grad_enabled() or not like.is_cpu:
            return like.new_empty(shape)
        if len(self._held) < size or self._held.dtype != like.dtype:
            with suppress(IndexError):
                self._held = _spare.popleft()
        if len(self._held) < size or self._held.dtype != like.dtype:
            with torch.inference_mode(False):
                self._held = torch.empty(size, dtype=like.dtype)
        return self._held[:size].view(shape)

    def release(self) -> None:
        """Nothing that it gave is used any more."""
        if 0 < self._held.nbytes <= _MOST_BYTES:
            _spare.append(self._held)
        self._held = torch.empty(0)
