"""Content digests: the keys of stored work, and the source of every derived seed."""

import hashlib
import json
import sys
from collections.abc import Iterable
from functools import cache, lru_cache
from pathlib import Path


def digest(*parts: object) -> str:
    """A stable digest of JSON-like values."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that depends on `parts` and on nothing else."""
    return int(digest(*parts)[:16], 16) >> 1


def files_under(path: Path) -> list[Path]:
    """The file itself, or a folder's files in a fixed order, without hidden ones."""
    if not path.is_dir():
        return [path]
    return sorted(
        file
        for file in path.rglob("*")
        if file.is_file() and not any(part[0] == "." for part in file.relative_to(path).parts)
    )


def digest_path(path: Path) -> str:
    """A digest of what a file or folder holds, wherever it lies."""
    return _digest_files(files_under(path), path)


@cache
def digest_source(module: str) -> str:
    """A digest of the source of the imported top-level package that holds `module`."""
    package = sys.modules[module.partition(".")[0]]
    if folders := list(getattr(package, "__path__", [])):
        roots = map(Path, folders)
        return digest([_digest_files(sorted(root.rglob("*.py")), root) for root in roots])
    return digest_path(Path(str(package.__file__)))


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
