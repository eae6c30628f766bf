"""The tensors that a cell has changed. Only they are stored, and only they need putting back."""

from collections.abc import Mapping

import torch
from torch import Tensor

from probekit.errors import InputError
from probekit.model import Model


class Weights:
    def __init__(self, model: Model) -> None:
        self.model = model
        self._originals: dict[str, Tensor] = {}

    def named(self) -> dict[str, Tensor]:
        """Parameters and buffers. Tied ones come once, so writing into them keeps the tie."""
        return dict(self.model.named_parameters()) | self._buffers()

    def _buffers(self) -> dict[str, Tensor]:
        return dict(self.model.adapter.root.named_buffers()) | dict(
            self.model.added.named_buffers("added")
        )

    def touch(self, name: str, tensor: Tensor) -> None:
        """Call this before a tensor changes."""
        if name not in self._originals:
            self._originals[name] = tensor.detach().to("cpu", copy=True)

    def touch_buffers(self) -> None:
        """A model changes these by itself, as batch norm does."""
        for name, buffer in self._buffers().items():
            self.touch(name, buffer)

    def write(self, tensor: Tensor, value: Tensor) -> None:
        name = next((name for name, each in self.named().items() if each is tensor), None)
        if name is None:
            raise InputError("In training, only a parameter or buffer can be overwritten.")
        self.touch(name, tensor)
        tensor.detach().copy_(value)

    def changed(self) -> dict[str, Tensor]:
        named, buffers = self.named(), self._buffers()
        return {
            name: named[name]
            for name, original in self._originals.items()
            if name not in buffers or not torch.equal(buffers[name].cpu(), original)
        }

    def whole(self) -> dict[str, Tensor]:
        """What `state_dict` would hold, with tied tensors once."""
        stored = {
            *self.model.adapter.root.state_dict(),
            *self.model.added.state_dict(prefix="added."),
        }
        buffers = {name: each for name, each in self._buffers().items() if name in stored}
        return dict(self.model.named_parameters()) | buffers | self.changed()

    def tied(self) -> dict[str, str]:
        """The names in `state_dict` that `whole` has under another name, with that name."""
        first = {tensor: name for name, tensor in self.whole().items()}
        stored = self.model.adapter.root.state_dict(keep_vars=True)
        stored |= self.model.added.state_dict(prefix="added.", keep_vars=True)
        return {name: first[t] for name, t in stored.items() if first.get(t, name) != name}

    def load(self, values: Mapping[str, Tensor]) -> None:
        named = self.named()
        for name, value in values.items():
            self.touch(name, named[name])
            _assign(named[name], value)

    def restore(self) -> None:
        named = self.named()
        while self._originals:
            name, original = self._originals.popitem()
            if name in named:
                _assign(named[name], original)


def _assign(tensor: Tensor, value: Tensor) -> None:
    if tensor.shape != value.shape:  # a buffer that grows
        tensor.data = value.to(tensor.device, copy=True)
    elif tensor.is_contiguous() or not torch.equal(tensor.cpu(), value):
        tensor.detach().copy_(value)  # an expanded constant cannot be written into
