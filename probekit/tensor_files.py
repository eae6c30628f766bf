"""Named tensors and a JSON header in one safetensors file.

safetensors allows its header 100 MB, so a long one of ours is stored as one more tensor.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from probekit.storage import atomic

_KEY, _LONG_HEADER = "probekit", "probekit/header.json"
_LONGEST_HEADER = 1 << 20


@dataclass(frozen=True)
class TensorFile:
    header: dict[str, Any]
    names: list[str]
    _file: Any

    def tensor(self, name: str) -> Tensor:
        found: Tensor = self._file.get_tensor(name)
        return found


def save_tensors(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    if len(text := json.dumps(header)) > _LONGEST_HEADER:
        stored[_LONG_HEADER] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        text = "{}"
    with atomic(path) as temporary:
        try:
            save_file(stored, temporary, {_KEY: text})
        except SafetensorError as error:
            raise OSError(str(error)) from error


@contextmanager
def open_tensors(path: Path) -> Iterator[TensorFile]:
    """A file that is missing or cut off raises `OSError`."""
    try:
        with safe_open(path, "pt") as file:
            names, text = file.keys(), file.metadata()[_KEY]
            if _LONG_HEADER in names:
                names.remove(_LONG_HEADER)
                text = file.get_tensor(_LONG_HEADER).numpy().tobytes()
            yield TensorFile(json.loads(text), names, file)
    except SafetensorError as error:
        raise OSError(str(error)) from error
