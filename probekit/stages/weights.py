"""What a cell has changed in its model. Only that is stored, and only that needs putting back.

Parameters and buffers go by their names. The rest, such as a counter or a buffer that is made in the
first pass, are the model's attributes.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from probekit.ground.changes import Undo
from probekit.ground.contents import content_digest
from probekit.ground.errors import InputError
from probekit.ground.interrupts import restoring
from probekit.ground.patterns import ADDED
from probekit.model import Model, runner_of
from probekit.runner import carrying


class Weights:
    def __init__(self, model: Model) -> None:
        self.model = model
        if lazy := [name for name, tensor in self.named().items() if is_lazy(tensor)]:
            raise InputError(
                f'"{lazy[0]}" gets its values in the first pass, so they would depend on which cell '
                "runs first. Call the model once where you make it."
            )
        self._originals: dict[str, Tensor] = {}
        self._watched: set[str] = set()
        """Those of them that the model may change by itself, or may not."""
        self._state = runner_of(model).state()
        self._first_buffers = set(self._buffers())

    def include(self, name: str, module: nn.Module) -> None:
        """A module that was just added to the model."""
        for replaced in [n for n in self._watched if n.startswith(f"{ADDED}{name}.")]:
            self._watched.remove(replaced)
            self._originals.pop(replaced, None)
        self._state.include(ADDED + name, module)
        self._first_buffers |= dict(module.named_buffers(ADDED + name)).keys()

    def named(self) -> dict[str, Tensor]:
        """Parameters and buffers. Tied ones come once, so writing into them keeps the tie."""
        return dict(self.model.named_parameters()) | self._buffers()

    def _buffers(self) -> dict[str, Tensor]:
        added = {ADDED + name: buffer for name, buffer in self.model.added.named_buffers()}
        return dict(self.model.traits.root.named_buffers()) | added

    def own_buffers(self) -> dict[str, str]:
        """A digest of each buffer that the model's own `state_dict` holds."""
        root = self.model.traits.root
        stored = root.state_dict()
        return {name: content_digest(x) for name, x in root.named_buffers() if name in stored}

    def touch(self, name: str, tensor: Tensor) -> None:
        """Call this before a tensor changes."""
        self._keep(name, tensor)
        if isinstance(tensor, nn.Parameter):
            self._watched.discard(name)

    def _keep(self, name: str, tensor: Tensor) -> None:
        if name not in self._originals:
            self._watched.add(name)
            self._originals[name] = tensor.detach().to("cpu", copy=True)

    def watch(self) -> None:
        """A model changes buffers by itself, as batch norm does. The user's code may also write into
        its layers' parameters, as into a codebook that follows a running mean."""
        writable: set[Tensor] = set()
        for module in runner_of(self.model).modules():
            if self._state.is_own(type(module)) or getattr(module, "max_norm", None):
                for layer in (module, *module.children()):
                    writable.update(p for p in layer.parameters(False) if not p.is_meta)
        for name, tensor in self.named().items():
            if name in self._first_buffers or tensor in writable:
                self._keep(name, tensor)

    def write(self, tensor: Tensor, value: Tensor) -> None:
        name = next((name for name, held in self.named().items() if held is tensor), None)
        if name is None:
            raise InputError("In training, only a parameter or buffer can be overwritten.")
        self.touch(name, tensor)
        tensor.detach().copy_(value)

    def changed(self) -> dict[str, Tensor]:
        return {
            name: tensor
            for name, tensor in self.named().items()
            if name in self._originals
            if name not in self._watched or not torch.equal(tensor.cpu(), self._originals[name])
        }

    def any_differs(self, tensors: Iterable[Tensor]) -> bool:
        """Whether the cell has given one of these another value."""
        wanted = set(tensors)
        return any(
            not torch.equal(tensor.cpu(), self._originals[name])
            for name, tensor in self.named().items()
            if tensor in wanted and name in self._originals
        )

    def attributes(self) -> dict[str, Any]:
        """The changes that `changed` does not show, as JSON."""
        by_name = [x for name, x in self.changed().items() if name in self._first_buffers]
        return carrying.changes_of(self._state, by_name)

    def whole(self) -> dict[str, Tensor]:
        """What `state_dict` would hold, with tied tensors once."""
        stored = self.state_dict()
        buffers = {name: buffer for name, buffer in self._buffers().items() if name in stored}
        return dict(self.model.named_parameters()) | buffers | self.changed()

    def tied(self) -> dict[str, str]:
        """The names in `state_dict` that `whole` has under another name, with that name."""
        first = {tensor: name for name, tensor in self.whole().items()}
        stored = self.state_dict()
        return {name: first[t] for name, t in stored.items() if first.get(t, name) != name}

    def state_dict(self) -> dict[str, Tensor]:
        """The model's and its added modules', with the tensors themselves."""
        added = self.model.added.state_dict(prefix=ADDED, keep_vars=True)
        return self.model.traits.root.state_dict(keep_vars=True) | added

    def load(self, values: Mapping[str, Tensor], attributes: Mapping[str, Any]) -> None:
        """Both are counted from the model as it was made."""
        carrying.apply(self._state, attributes, self.model.device)
        named = self.named()
        for name, value in values.items():
            self.touch(name, named[name])
            _assign(named[name], value)

    @restoring
    def as_loaded(self) -> Iterator[None]:
        """A block in which the model is the baseline that it was before the cell changed it."""
        runner = runner_of(self.model)
        with runner.bare():
            undo = self._rewind()
        try:
            with runner.baseline(), runner.evaluating():
                yield
        finally:
            with runner.bare():
                undo()

    def _rewind(self) -> Undo:
        """Nothing is written into a trained tensor, which a graph may have saved."""
        now, named = runner_of(self.model).state(), self.named()
        trained = {name: named[name].data for name in self._originals if name in named}
        for name, data in trained.items():
            may_be_written = name in self._watched or not isinstance(named[name], nn.Parameter)
            named[name].data = self._originals[name].to(data.device, copy=may_be_written)
        self._state.restore()

        def undo() -> None:
            for name, data in trained.items():
                named[name].data = data
            now.restore()

        return undo

    def restore(self) -> None:
        self._state.restore()
        restored = {id(part.thing) for part in self._state.parts.values()}
        named = self.named()
        while self._originals:
            name, original = self._originals.popitem()
            if name in named and id(named[name]) not in restored:
                _assign(named[name], original)


def _assign(tensor: Tensor, value: Tensor) -> None:
    if tensor.shape != value.shape:  # a buffer that grows
        tensor.data = value.to(tensor.device, copy=True)
    elif tensor.is_contiguous() or not torch.equal(tensor.cpu(), value):
        tensor.detach().copy_(value)  # an expanded constant cannot be written into
