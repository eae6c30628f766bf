"""Content digests: the keys of stored work, and the source of every derived seed."""

import hashlib
import json
import operator
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple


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
    for each in folder.iterdir():
        if each.name.startswith("."):
            continue
        if each.is_file():
            yield each
        elif each.is_dir() and each.resolve() not in above:  # a link may lead in a circle
            yield from _files_in(each, (*above, each.resolve()))


def digest_path(path: Path) -> str:
    """A digest of what a file or folder holds, wherever it lies."""
    return _digest_files(files_under(path), path)


class Source(NamedTuple):
    digest: str
    edited_at: int
    """In nanoseconds, as `time.time_ns` counts them."""


def read_source(package: str) -> Source:
    """The source of an imported top-level package, as it is on disk now."""
    module = sys.modules[package]
    if own := getattr(module, "__source_digest__", None):
        return Source(own, 0)
    roots = [Path(each) for each in getattr(module, "__path__", [module.__file__])]
    files = {root: sorted(root.rglob("*.py")) if root.is_dir() else [root] for root in roots}
    edited = max((file.stat().st_mtime_ns for own in files.values() for file in own), default=0)
    return Source(digest([_digest_files(own, root) for root, own in files.items()]), edited)


def _digest_files(files: Iterable[Path], root: Path) -> str:
    return digest([(file.relative_to(root).as_posix(), _digest_file(file)) for file in files])


def _digest_file(file: Path) -> str:
    status = file.stat()
    # A small file can be rewritten within one clock tick, so only large ones are remembered.
    read = _read if status.st_size > 1 << 20 else _read.__wrapped__
    return read(file, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=1024)
def _read(file: Path, version: tuple[int, ...]) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
