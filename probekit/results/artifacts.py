"""Tensors that a probe makes, for a later stage, another recipe or Python to use."""

import base64
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from probekit.ground.digests import digest, digest_file
from probekit.ground.errors import InputError, suggest
from probekit.ground.storage import atomic
from probekit.ground.tensor_files import digest_as_stored, open_tensors, read_tensors, to_bytes
from probekit.ground.words import encodable
from probekit.results.manifest import checked_if_listed, listing, matches


@dataclass(frozen=True, eq=False)
class Artifact(Mapping[str, Tensor]):
    """Named tensors that a probe yields, and that an intervention takes.

        artifact = pk.Artifact("direction", {"vector": vector}, about={"method": "means"})
        artifact["vector"]
        artifact.save("direction.safetensors")

    Yield it from a probe's `measure`, and a later stage takes it as `{from: STAGE.direction}`. A saved
    one is taken as `{path: direction.safetensors}`. In Python, give the option the artifact itself.
    """

    name: str
    """What `from` and `result.artifact` call it."""
    tensors: Mapping[str, Tensor]
    """A single tensor serves every site, whatever its name. Name each of several by its site."""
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
        shapes = {name: list(torch.as_tensor(tensor).shape) for name, tensor in self.items()}
        return f"Artifact({self.name}, {self.folder or shapes})"

    def save(self, path: str | PathLike[str]) -> None:
        """As safetensors. Each fact is a text in its metadata; one that is no text is JSON."""
        texts = {
            k: encodable(v) if isinstance(v, str) else json.dumps(v) for k, v in self.about.items()
        }
        header = {"name": self.name, "about": dict(self.about), "order": list(self)}
        texts["probekit"] = json.dumps(header | {"contents": _digest(self)})
        with atomic(Path(path).expanduser()) as temporary:
            temporary.write_bytes(to_bytes(self, texts))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Artifact":
        """From anyone's .safetensors, .npy or .pt file. A tensor without a name gets the file's.

        No code in the file is run. A file that probekit wrote must be as it was written.
        """
        file = Path(path).expanduser()
        if file.suffix.lower() in (".npy", ".pt", ".pth"):
            return Artifact(file.stem, read_tensors(file))
        return read(checked_if_listed(file))


def read(path: Path) -> Artifact:
    try:
        with open_tensors(path, anyones=True) as file:
            header = file.header
            tensors = {name: file.tensor(name).clone() for name in header.get("order", file.names)}
    except OSError as error:
        raise InputError(
            f"{path} is missing, or is no whole safetensors file ({error})."
        ) from error
    artifact = Artifact(header.get("name", path.stem), tensors, header.get("about", {}))
    if "contents" in header and header["contents"] != _digest(artifact):
        raise InputError(
            f"{path} is damaged: it does not hold what was saved in it. Copy it or make it again. "
            "To change an artifact's tensors, save a new pk.Artifact."
        )
    return artifact


def _digest(artifact: Artifact) -> str:
    return digest(artifact.name, dict(artifact.about), digest_as_stored(artifact))


def pack(artifact: Artifact) -> dict[str, Any]:
    """JSON-like, so that it is stored, resumed and sent wherever its cell's rows are."""
    try:
        json.dumps(dict(artifact.about))
    except TypeError as error:
        raise InputError(
            f"`about` of the artifact {artifact.name} must be JSON-like: {error}."
        ) from error
    folder = artifact.folder
    return {
        "tensors": base64.b64encode(to_bytes(artifact)).decode(),
        "order": list(artifact),
        "about": dict(artifact.about),
        "folder": folder.name if folder else None,
        "files": {name: digest_file(folder / name) for name in listing(folder)} if folder else {},
    }


def has_its_files(packed: Mapping[str, Any], files: Path | None) -> bool:
    """Whether the folder of a packed artifact is as its probe left it."""
    if not packed["folder"]:
        return True
    if files is None or not (files / packed["folder"]).is_dir():
        return False
    folder = files / packed["folder"]
    return all(matches(folder / name, content) for name, content in packed["files"].items())


def unpack(name: str, packed: Mapping[str, Any], files: Path | None) -> Artifact:
    tensors = safetensors.torch.load(base64.b64decode(packed["tensors"]))
    folder = files / packed["folder"] if files and packed["folder"] else None
    return Artifact(name, {key: tensors[key] for key in packed["order"]}, packed["about"], folder)
