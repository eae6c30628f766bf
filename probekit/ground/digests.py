"""Content digests: the keys of stored work, and the source of every derived seed."""

import hashlib
import json
import operator
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any


def digest(*parts: object) -> str:
    """A stable digest of JSON-like values. An integer of NumPy or torch counts as Python's."""
    return hashlib.sha256(json.dumps(parts, default=operator.index).encode()).hexdigest()[:32]


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that depends on `parts` and on nothing else."""
    return int(digest(*parts)[:16], 16) >> 1


def files_under(path: Path) -> list[Path]:
    """The file itself, or a folder's files at any depth and through links, without hidden ones."""
    if not path.is_dir():
        return [path]
    return sorted(_files_in(path, (path.resolve(),)))


def _files_in(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name.startswith("."):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in above:  # a link may lead in a circle
            yield from _files_in(path, (*above, path.resolve()))


def digest_bytes(content: Any) -> str:
    """The SHA-256 of bytes, or of the memory of an array."""
    return hashlib.sha256(content).hexdigest()


def digest_path(path: Path) -> str:
    """A digest of what a file or folder holds, wherever it lies."""
    return digest([(f.relative_to(path).as_posix(), digest_file(f)) for f in files_under(path)])


def digest_file(file: Path) -> str:
    """Its SHA-256."""
    status = file.stat()
    # A small file can be rewritten within one clock tick, so only large ones are remembered.
    read = _read if status.st_size > 1 << 20 else _read.__wrapped__
    return read(file, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=1024)
def _read(file: Path, version: tuple[int, ...]) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
