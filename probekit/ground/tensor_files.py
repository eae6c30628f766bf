"""Named tensors and a JSON header in one safetensors file.

safetensors allows its header 100 MB, so a long one of ours is stored as one more tensor. The
header also holds a digest of the file's name and contents.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save, save_file
from torch import Tensor

from probekit.ground.digests import digest
from probekit.ground.errors import InputError
from probekit.ground.storage import atomic

_KEY, _LONG_HEADER = "probekit", "probekit/header.json"
_LONGEST_HEADER = 1 << 20
_SEAL, _PAIRS = "digest", "complex_as_pairs"
_READERS: dict[str, Callable[[Path], Any]] = {
    ".safetensors": load_file,
    ".npy": np.load,
    ".pt": partial(torch.load, map_location="cpu", weights_only=True),
    ".pth": partial(torch.load, map_location="cpu", weights_only=True),
}


@dataclass(frozen=True)
class TensorFile:
    header: dict[str, Any]
    names: list[str]
    _file: Any

    def tensor(self, name: str) -> Tensor:
        found: Tensor = self._file.get_tensor(name)
        return torch.view_as_complex(found) if name in self.header.get(_PAIRS, ()) else found

    def is_intact(self, name: str) -> bool:
        """Whether it was saved under that name, and has not changed since. This reads all of it."""
        header = {key: value for key, value in self.header.items() if key != _SEAL}
        tensors = ((key, self._file.get_tensor(key)) for key in sorted(self.names))
        return self.header.get(_SEAL) == digest(name, header, _digest(tensors))


def require_storable(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided or tensor.is_nested or not _is_known(tensor.dtype):
            raise InputError(
                f'The tensor "{name}" ({tensor.dtype}, {tensor.layout}) cannot be stored. '
                "Make it a dense tensor of an ordinary dtype."
            )


@cache
def _is_known(dtype: torch.dtype) -> bool:
    if dtype.is_complex:
        return True
    try:
        save({"": torch.zeros(16, dtype=torch.uint8).view(dtype)})
    except (KeyError, RuntimeError, SafetensorError):
        return False
    return True


def separate(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """As safetensors takes them: on the CPU, laid out in order, and no two in the same memory."""
    require_storable(tensors)
    found, taken = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        memory = tensor.untyped_storage().data_ptr()
        found[name] = tensor.clone() if memory in taken else tensor
        taken.add(memory)
    return found


def digest_tensors(path: Path) -> str:
    """Of the tensors in a file, whatever its header says."""
    with open_tensors(path) as file:
        return _digest((name, file.tensor(name)) for name in sorted(file.names))


def digest_as_stored(tensors: Mapping[str, Any]) -> str:
    """The same before they are saved and after they are read."""
    return _digest(sorted(separate({n: torch.as_tensor(x) for n, x in tensors.items()}).items()))


def _digest(tensors: Iterable[tuple[str, Tensor]]) -> str:
    total = hashlib.sha256()
    for name, tensor in tensors:
        total.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        if tensor.numel():
            total.update(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
    return total.hexdigest()


def save_tensors(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    stored = separate(tensors)
    # Of the complex dtypes, safetensors has only complex64.
    pairs = [name for name, x in stored.items() if x.is_complex() and x.itemsize != 8]
    stored |= {name: torch.view_as_real(stored[name]) for name in pairs}
    header = {**header, _PAIRS: pairs}
    header[_SEAL] = digest(path.name, header, _digest(sorted(stored.items())))
    if len(text := json.dumps(header)) > _LONGEST_HEADER:
        stored[_LONG_HEADER] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        text = "{}"
    with atomic(path) as temporary:
        try:
            save_file(stored, temporary, {_KEY: text})
        except SafetensorError as error:
            raise OSError(str(error)) from error


@contextmanager
def open_tensors(path: Path, anyones: bool = False) -> Iterator[TensorFile]:
    """A file that is missing or cut off raises `OSError`. So does another's, without `anyones`."""
    try:
        with safe_open(path, "pt") as file:
            names, metadata = file.keys(), file.metadata() or {}
            text = metadata.get(_KEY, "{}") if anyones else metadata[_KEY]
            if _LONG_HEADER in names:
                names.remove(_LONG_HEADER)
                text = file.get_tensor(_LONG_HEADER).numpy().tobytes()
            yield TensorFile(json.loads(text), names, file)
    except (SafetensorError, KeyError, ValueError) as error:
        raise OSError(str(error)) from error


def to_bytes(tensors: Mapping[str, Any], metadata: dict[str, str] | None = None) -> bytes:
    """A plain safetensors file, for anyone's tools. Equal contents give equal bytes."""
    content = save(separate({name: torch.as_tensor(t) for name, t in tensors.items()}), metadata)
    if metadata is None:
        return content
    # safetensors writes the metadata in a random order.
    length = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + length])
    header["__metadata__"] = dict(sorted(metadata.items()))
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + content[8 + length :]


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The tensors of anyone's .safetensors, .npy or .pt file. One without a name gets the file's.

    Nested lists of tensors are stacked. No code in the file is run.
    """
    suffix = path.suffix.lower()
    if suffix not in _READERS:
        raise InputError(f"{path} should end in one of {', '.join(_READERS)}.")
    try:
        held = _READERS[suffix](path)
        named = held if isinstance(held, Mapping) else {path.stem: held}
        return {str(name): _stacked(value).detach() for name, value in named.items()}
    except Exception as error:  # each format fails in its own ways
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(f"Could not read a tensor from {path}: {reason}") from error


def _stacked(value: Any) -> Tensor:
    if isinstance(value, list | tuple):
        return torch.stack([_stacked(part) for part in value])
    return torch.as_tensor(value)
