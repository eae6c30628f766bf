"""Files that appear whole or not at all, and the cache that is shared between runs."""

import os
import platform
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs
import psutil

from probekit.digests import digest
from probekit.errors import StorageError

UNFINISHED = ".unfinished-"
CACHE_KINDS = ("checkpoints", "data")
_LONGEST_WRITE = 3600  # seconds
_SIZE = ".size-"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary name to write to, and rename it to `path` once the block succeeds."""
    temporary = path.with_name(f"{UNFINISHED}{_owner()}-{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with temporary.open("rb+") as stream:
            os.fsync(stream.fileno())
        temporary.replace(path)
    except OSError as error:
        raise StorageError(
            f"Could not write {path}: {error.strerror or error}. Finished work is kept: "
            "mend the cause and run the same command again."
        ) from error
    finally:
        if temporary.exists():
            temporary.unlink()


@contextmanager
def temporary_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=f"probekit{UNFINISHED}{_owner()}-") as name:
        yield Path(name)


def clear_leftovers() -> None:
    """Remove what killed runs left half-written in the cache, and their temporary folders."""
    files = [f for kind in CACHE_KINDS for f in (cache_folder() / kind).glob(f"{UNFINISHED}*")]
    for path in [*files, *Path(tempfile.gettempdir()).glob(f"probekit{UNFINISHED}*")]:
        with suppress(OSError):  # another run may clear it first, or another user own it
            if _abandoned(path):
                (shutil.rmtree if path.is_dir() else os.unlink)(path)


def _owner() -> str:
    return f"{digest(platform.node())[:8]}-{os.getpid()}"


def _abandoned(path: Path) -> bool:
    """A cache may be shared with other machines, whose processes cannot be asked."""
    machine = _owner().partition("-")[0]
    if owner := re.search(rf"{UNFINISHED}{machine}-(\d{{1,9}})-", path.name):
        return not psutil.pid_exists(int(owner[1]))
    return path.is_file() and time.time() - path.stat().st_mtime > _LONGEST_WRITE


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def cache_folder() -> Path:
    return Path(os.environ.get("PROBEKIT_CACHE") or platformdirs.user_cache_dir("probekit"))


def cached_files() -> list[Path]:
    files = (file for kind in CACHE_KINDS for file in (cache_folder() / kind).glob("*"))
    return sorted(file for file in files if not file.name.startswith(_SIZE))


def clear_cache() -> None:
    """Remove probekit's own subfolders only: `PROBEKIT_CACHE` may name a folder with more in it."""
    for kind in CACHE_KINDS:
        if (cache_folder() / kind).exists():
            shutil.rmtree(cache_folder() / kind)


@dataclass(frozen=True)
class Cache:
    """Where a run keeps what later runs may reuse.

    A run that must leave no trace writes to a temporary `folder` and may still read `fallback`.
    """

    folder: Path
    fallback: Path | None = None

    def find(self, kind: str, name: str) -> Path:
        """The stored file of that name, or the place where it should be written."""
        if self.fallback and (found := self.fallback / kind / name).exists():
            return found
        return self.folder / kind / name

    def file(self, name: str, key: object, write: Callable[[Path], object]) -> Path:
        """The file that `write` makes, made once for each `key` (JSON-like: all that decides it).
        One that has lost its end is made again."""
        name = f"{digest(key)}-{name}"
        for path in (each / "data" / name for each in (self.fallback, self.folder) if each):
            with suppress(FileNotFoundError):
                if str(path.stat().st_size).encode() == _size_file(path).read_bytes():
                    return path
        with atomic(path) as temporary:
            write(temporary)
            write_text(_size_file(path), str(temporary.stat().st_size))
        return path


def _size_file(path: Path) -> Path:
    return path.with_name(f"{_SIZE}{path.name}")
