"""One run at a time in a result folder.

`flock` ends with its process, so it is used wherever the file system has it. Elsewhere the run holds
a lease: a file that it keeps touching, and that another run takes over once that has stopped.
"""

import errno
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, SoftFileLease, Timeout

from probekit.ground.errors import InputError, StorageError

LOCK, LEASE = ".lock", ".lease"
_LEASE_SECONDS = 60.0
_ENOTSUPP = 524  # the Linux kernel's own, which some network file systems let out
_NO_FLOCK = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, _ENOTSUPP}


@contextmanager
def locked(folder: Path) -> Iterator[Callable[[], bool]]:
    """Yields a test of whether the folder is still this run's. A lease is lost by sleeping."""
    with ExitStack() as stack:
        lease = None
        try:
            # Whoever left a lease may be on a machine that has no `flock`.
            if not _flock(folder, stack) or (folder / LEASE).exists():
                lease = _lease(folder)
                stack.callback(lease.release)
        except Timeout:
            raise InputError(
                f"Another run is using {folder}. Wait for it, or choose another folder."
            ) from None
        except OSError as error:
            raise StorageError(f"Could not write in {folder}: {error.strerror}.") from error
        yield lambda: lease is None or (lease.compromise is None and lease.is_lock_held_by_us)


def _flock(folder: Path, stack: ExitStack) -> bool:
    """Whether the file system has it."""
    try:
        stack.enter_context(FileLock(folder / LOCK, timeout=0, fallback_to_soft=False))
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return False
    return True


def _lease(folder: Path) -> SoftFileLease:
    """It waits for as long as it cannot tell whether the holder is alive."""
    file, deadline = folder / LEASE, time.monotonic() + 2 * _LEASE_SECONDS
    beat = _LEASE_SECONDS / 30
    lease = SoftFileLease(file, lease_duration=_LEASE_SECONDS, heartbeat_interval=beat)
    touched: set[int] = set()
    while len(touched) < 2 and time.monotonic() < deadline:
        with suppress(Timeout):
            lease.acquire(timeout=beat / 2)
            return lease
        with suppress(FileNotFoundError):
            touched.add(file.stat().st_mtime_ns)
    raise Timeout(str(file))
