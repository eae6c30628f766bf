"""Files that appear whole or not at all, and the cache that is shared between runs.

Whatever is not finished lies in a folder whose name says which process owns it. So a later run can
tell what a killed one left behind from what a living one still needs.
"""

import os
import platform
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs
import psutil

from probekit.ground.digests import digest, digest_file
from probekit.ground.errors import StorageError

_OWNED = re.compile(
    r"(probekit)?\.(?P<kind>unfinished|in-use)-(?P<machine>[0-9a-f]{8})-(?P<process>\d{1,9})-\w+"
)
_LONGEST = {"unfinished": 3600, "in-use": 30 * 86400}  # seconds
_CACHE_KINDS = ("checkpoints", "data")
_SEALS = (".digest-", ".size-")  # the first release noted only a file's size


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """A failure of the disk in the block becomes an error that names `path`."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Could not write {path}: {error.strerror or error}. Finished work is kept: "
            "mend the cause and run the same command again."
        ) from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary name to write to, and rename it to `path` once the block succeeds.

    The name is in a folder of its own, which also catches the temporary files of a library.
    """
    folder = path.with_name(_owned_name("unfinished"))
    try:
        with writing(path):
            folder.mkdir(parents=True)
            clear_abandoned(path.parent)
            yield (temporary := folder / path.name)
            with temporary.open("rb+") as stream:
                os.fsync(stream.fileno())
            with suppress(OSError):  # not every file system has modes
                temporary.chmod(folder.stat().st_mode & 0o666)  # a new folder shows the umask
            temporary.replace(path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    """Half of a surrogate pair has no UTF-8. It is written as its escape, which JSON reads back."""
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def copy_file(source: Path, target: Path) -> None:
    with atomic(target) as temporary:
        shutil.copyfile(source, temporary)


def remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


@contextmanager
def temporary_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=f"probekit{_owned_name('unfinished')}") as name:
        yield Path(name)


def unfinished(folder: Path) -> list[Path]:
    """What processes, alive or dead, have in that folder for the time that they run."""
    try:
        return [path for path in folder.iterdir() if _OWNED.fullmatch(path.name)]
    except OSError:
        return []


def discard(path: Path) -> None:
    with suppress(OSError):  # another run may clear it first, or another user own it
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def clear_abandoned(folder: Path) -> None:
    for path in filter(_abandoned, unfinished(folder)):
        discard(path)


def clear_leftovers() -> None:
    """Remove what killed runs left in the cache, and their temporary folders."""
    cache = cache_folder()
    for folder in (cache, *(cache / kind for kind in _CACHE_KINDS), Path(tempfile.gettempdir())):
        clear_abandoned(folder)


def _owned_name(kind: str) -> str:
    return f".{kind}-{_machine()}-{os.getpid()}-{uuid.uuid4().hex}"


def _machine() -> str:
    return digest(platform.node())[:8]


def _abandoned(path: Path) -> bool:
    """A cache may be shared with other machines, whose processes cannot be asked."""
    owner = _OWNED.fullmatch(path.name)
    assert owner is not None
    try:
        if owner["machine"] == _machine():
            return bool(psutil.Process(int(owner["process"])).status() == psutil.STATUS_ZOMBIE)
        changed = max(part.stat().st_mtime for part in (path, *path.rglob("*")))
        return time.time() - changed > _LONGEST[owner["kind"]]
    except psutil.NoSuchProcess:
        return True
    except (OSError, psutil.AccessDenied):
        return False


def cache_folder() -> Path:
    return Path(os.environ.get("PROBEKIT_CACHE") or platformdirs.user_cache_dir("probekit"))


def cached_files() -> list[Path]:
    """Those that probekit wrote. `PROBEKIT_CACHE` may name a folder with more in it."""
    checkpoints = (cache_folder() / "checkpoints").glob("[0-9a-f]" * 32 + ".safetensors")
    data = (cache_folder() / "data").glob("[0-9a-f]" * 32 + "-*")
    sealed = (file for file in data if any(seal.exists() for seal in _seals(file)))
    return sorted([*filter(_is_checkpoint, checkpoints), *sealed])


def _is_checkpoint(file: Path) -> bool:
    try:
        with file.open("rb") as stream:
            return b'{"__metadata__":{"probekit":' in stream.read(64)
    except OSError:
        return False


def clear_cache() -> tuple[int, int]:
    """Returns how many files it has deleted, and how many it has left because a run uses them."""
    clear_leftovers()
    files, deleted = cached_files(), 0
    for file in files:
        if not in_use(file):
            for path in (file, *_seals(file)):
                path.unlink(missing_ok=True)
            deleted += 1
    if not unfinished(cache_folder()):  # else a run may be about to write into them
        remove_if_empty(*(cache_folder() / kind for kind in _CACHE_KINDS))
    return deleted, len(files) - deleted


@contextmanager
def cache_lease() -> Iterator[Path]:
    """A folder in which a run names the cached files that it uses. It is made when first needed."""
    lease = cache_folder() / _owned_name("in-use")
    try:
        yield lease
    finally:
        discard(lease)


def in_use(file: Path) -> bool:
    leases = (lease for lease in unfinished(cache_folder()) if not _abandoned(lease))
    return any(os.path.lexists(lease / file.name) for lease in leases)


@dataclass(frozen=True)
class Cache:
    """Where a run keeps what later runs may reuse.

    A run that must leave no trace writes to a temporary `folder` and may still read `fallback`.
    """

    folder: Path = field(default_factory=cache_folder)
    fallback: Path | None = None
    _lease: Path | None = None

    def find(self, kind: str, name: str) -> Path:
        """The stored file of that name, or the place where it should be written."""
        if self.fallback and (self.fallback / kind / name).exists():
            return self._held(self.fallback / kind / name)
        return self._held(self.folder / kind / name)

    def file(self, name: str, key: object, write: Callable[[Path], object]) -> Path:
        """The file that `write` makes, made once for each `key` (JSON-like: all that decides it).
        One that has changed since is made again."""
        if path := self.stored(name, key):
            return path
        path = self._held(self.folder / "data" / f"{digest(key)}-{name}")
        if not _is_sealed(path):
            with atomic(path) as temporary:
                write(temporary)
                write_text(_seals(path)[0], digest_file(temporary))
        return path

    def stored(self, name: str, key: object) -> Path | None:
        """What `file` has made for that key, if it is still as it was."""
        path = self.find("data", f"{digest(key)}-{name}")
        return path if _is_sealed(path) else None

    def _held(self, path: Path) -> Path:
        if self._lease and path.is_relative_to(self._lease.parent):
            with suppress(OSError):  # a cache that is only read need not be writable
                self._lease.mkdir(parents=True, exist_ok=True)
                (self._lease / path.name).touch()
        return path


def _seals(file: Path) -> list[Path]:
    return [file.with_name(prefix + file.name) for prefix in _SEALS]


def _is_sealed(file: Path) -> bool:
    try:
        return _seals(file)[0].read_bytes() == digest_file(file).encode()
    except OSError:
        return False
