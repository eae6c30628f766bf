"""Files that appear whole or not at all, and the cache that is shared between runs."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from probekit.digests import digest
from probekit.errors import StorageError

UNFINISHED = ".unfinished-"
CACHE_KINDS = ("checkpoints", "data")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary name to write to, and rename it to `path` once the block succeeds."""
    temporary = path.with_name(f"{UNFINISHED}{uuid.uuid4().hex}")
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


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def cache_folder() -> Path:
    return Path(os.environ.get("PROBEKIT_CACHE") or platformdirs.user_cache_dir("probekit"))


def cached_files() -> list[Path]:
    return sorted(file for kind in CACHE_KINDS for file in (cache_folder() / kind).glob("*"))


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
        """The file that `write` makes, made once for each `key` (JSON-like: all that decides it)."""
        path = self.find("data", f"{digest(key)}-{name}")
        if not path.exists():
            with atomic(path) as temporary:
                write(temporary)
        return path
