"""What a model has changed in itself, as JSON that makes a fresh one of its kind the same.

Nothing is pickled. A value is plain, a tensor, an array, a container of those, or something that the
fresh model holds too, which goes by its path.
"""

import base64
from collections import Counter, OrderedDict, deque
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from probekit.adapters.module_state import ModuleState, differing, has_values, read, readable, write
from probekit.ground.errors import InputError
from probekit.internals import BUFFER_TABLE

_SEQUENCES: dict[str, Any] = {cls.__name__: cls for cls in (list, tuple, set, torch.Size)}
_MAPPINGS: dict[str, Any] = {cls.__name__: cls for cls in (dict, OrderedDict, Counter)}
LOST = "lost"
"""The only key of what could not be stored. It holds the reason."""


class _Unstorable(Exception):
    pass


def changes_of(state: ModuleState, stored: Collection[Tensor]) -> dict[str, Any]:
    """By path. `stored` are tensors that travel by their own names, and are left out here."""
    encoder, skipped, changes = _Encoder(state), set(map(id, stored)), {}
    for path, (thing, held, _) in state.changed().items():
        if id(thing) in skipped:
            continue
        now, name = read(thing), path
        try:
            if not isinstance(held, dict):
                changes[path] = encoder.encode(now)
                continue
            entries = []
            for key in differing(now, held):
                name = f"{path}.{key}"
                by_name = path.endswith(f".{BUFFER_TABLE}") and id(now.get(key)) in skipped
                if key in now and not by_name:
                    entries.append([encoder.encode(key), encoder.encode(now[key])])
            changes[path] = [[encoder.encode(key) for key in now], entries]
        except _Unstorable as error:
            return {LOST: f'a {error} in "{readable(name)}"'}
    return changes


def apply(state: ModuleState, changes: Mapping[str, Any], device: torch.device) -> None:
    """Bring the model from wherever it is to `state` with these changes."""
    if LOST in changes:
        raise InputError(
            f"In training the model keeps {changes[LOST]}, which cannot be stored for a fork or a "
            "later stage. Keep only numbers, texts, tensors and containers of these, make it in "
            "__init__, or run with --no-share (in Python, share=False)."
        )
    state.restore()
    decode = _Decoder(state, device).decode
    for path, change in changes.items():
        thing, held, _ = state.parts[path]
        if isinstance(held, dict):
            keys, entries = change
            values = held | {decode(key): decode(value) for key, value in entries}
            write(thing, {key: values[key] for key in map(decode, keys)})
        else:
            write(thing, decode(change))


class _Encoder:
    def __init__(self, state: ModuleState) -> None:
        self._reached = state.reached
        self._numbered: dict[int, tuple[int, Any]] = {}
        """So that a value which two attributes share stays one value."""

    def encode(self, value: Any) -> Any:
        if value is None or type(value) in (str, int, float, bool):
            return value
        if id(value) in self._reached and not isinstance(value, tuple):
            return ["found", self._reached[id(value)][0]]
        if isinstance(value, tuple):
            return self._new(value)
        if id(value) in self._numbered:
            return ["again", self._numbered[id(value)][0]]
        self._numbered[id(value)] = len(self._numbered), value
        return ["first", self._numbered[id(value)][0], self._new(value)]

    def _new(self, value: Any) -> list[Any]:
        kind = type(value).__name__
        if type(value) in _SEQUENCES.values():
            return [kind, [self.encode(member) for member in value]]
        if type(value) in _MAPPINGS.values():
            return [kind, [[self.encode(k), self.encode(v)] for k, v in value.items()]]
        if type(value) is deque:
            return [kind, [self.encode(member) for member in value], value.maxlen]
        if type(value) is Tensor and has_values(value):
            content = safetensors.torch.save({"": value.detach().cpu().contiguous()})
            return [kind, base64.b64encode(content).decode(), value.is_cpu]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            text = base64.b64encode(value.tobytes()).decode()
            return ["array", text, value.dtype.str, value.shape, isinstance(value, np.generic)]
        if isinstance(value, torch.dtype | torch.device):
            return [kind, str(value).removeprefix("torch.")]
        if id(value) in self._reached:
            return ["found", self._reached[id(value)][0]]
        raise _Unstorable(kind)


class _Decoder:
    def __init__(self, state: ModuleState, device: torch.device) -> None:
        self._reached, self._device = dict(state.reached.values()), device
        self._numbered: dict[int, Any] = {}

    def decode(self, data: Any) -> Any:
        match data:
            case ["found", path]:
                return self._reached[path]
            case ["again", number]:
                return self._numbered[number]
            case ["first", number, new]:
                self._numbered[number] = self.decode(new)
                return self._numbered[number]
            case ["Tensor", text, on_cpu]:
                tensor = safetensors.torch.load(base64.b64decode(text))[""]
                return tensor.to("cpu" if on_cpu else self._device, copy=True)
            case ["array", text, dtype, shape, scalar]:
                array = np.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()
                return array[()] if scalar else array
            case ["deque", members, longest]:
                return deque(map(self.decode, members), longest)
            case ["dtype", name]:
                return getattr(torch, name)
            case ["device", name]:
                return torch.device(name)
            case [kind, pairs] if kind in _MAPPINGS:
                return _MAPPINGS[kind]({self.decode(k): self.decode(v) for k, v in pairs})
            case [kind, members]:
                return _SEQUENCES[kind]([self.decode(member) for member in members])
        return data
