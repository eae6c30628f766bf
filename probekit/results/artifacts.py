"""Tensors that a probe makes, for a later stage, another recipe or Python to use."""

import base64
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors import torch as stored
from torch import Tensor

from probekit.errors import InputError, suggest
from probekit.storage import atomic


@dataclass(frozen=True, eq=False)
class Artifact(Mapping[str, Tensor]):
    """A mapping from names to tensors. With several sites, name each tensor by its site."""

    name: str
    tensors: Mapping[str, Tensor]
    about: Mapping[str, Any] = field(default_factory=dict)
    """JSON-like facts, such as its site and method. A run adds the model."""
    folder: Path | None = None
    """For what is too large to hold: files that the probe wrote into `cell.new_folder()`."""

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise KeyError(f'{self.name} has no tensor "{name}". {suggest(name, self.tensors)}')
        return self.tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __repr__(self) -> str:
        shapes = {name: list(torch.as_tensor(each).shape) for name, each in self.items()}
        return f"Artifact({self.name}, {self.folder or shapes})"

    def save(self, path: str | PathLike[str]) -> None:
        """As safetensors. Each fact is a text in its metadata; one that is no text is JSON."""
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in self.about.items()}
        own = json.dumps({"name": self.name, "about": dict(self.about), "order": list(self)})
        with atomic(Path(path).expanduser()) as temporary:
            temporary.write_bytes(stored.save(_on_cpu(self), texts | {"probekit": own}))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Artifact":
        """Any safetensors file."""
        try:
            with safe_open(Path(path).expanduser(), "pt") as file:
                own = json.loads((file.metadata() or {}).get("probekit", "{}"))
                tensors = {
                    name: file.get_tensor(name).clone() for name in own.get("order", file.keys())
                }
        except (OSError, ValueError, SafetensorError) as error:
            raise InputError(
                f"{path} is missing, or is no whole safetensors file ({error})."
            ) from error
        return cls(own.get("name", Path(path).stem), tensors, own.get("about", {}))


def pack(artifact: Artifact) -> dict[str, Any]:
    """JSON-like, so that it is stored, resumed and sent wherever its cell's rows are."""
    return {
        "tensors": base64.b64encode(stored.save(_on_cpu(artifact))).decode(),
        "order": list(artifact),
        "about": dict(artifact.about),
        "folder": artifact.folder and artifact.folder.name,
    }


def unpack(name: str, packed: Mapping[str, Any], files: Path | None) -> Artifact:
    tensors = stored.load(base64.b64decode(packed["tensors"]))
    folder = files / packed["folder"] if files and packed["folder"] else None
    return Artifact(name, {key: tensors[key] for key in packed["order"]}, packed["about"], folder)


def _on_cpu(artifact: Artifact) -> dict[str, Tensor]:
    given = {name: torch.as_tensor(each) for name, each in artifact.items()}
    return {name: x.detach().to("cpu", copy=True).contiguous() for name, x in given.items()}
