"""What could change outside while a run lasts, held to one answer in all its processes.

The answers lie in the run's snapshot, which every worker and node gets. Outside a run none is kept.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from probekit.ground.digests import digest, digest_path, files_under
from probekit.ground.errors import ProbekitError
from probekit.usercode.snapshot import current


def pinned(name: str, resolve: Callable[[], str]) -> str:
    """What `resolve` gave when `name` was first asked for in this run, such as a branch's commit."""
    snapshot = current()
    if name not in snapshot.pins:
        snapshot.pins[name] = resolve()
    snapshot.answers.add(snapshot.pins[name])
    return snapshot.pins[name]


@contextmanager
def asked_by(maker: str) -> Iterator[None]:
    """Note what the user's code pins inside the block, for the key of what it makes."""
    snapshot = current()
    snapshot.answers = set()
    yield
    snapshot.asked.setdefault(maker, sorted(snapshot.answers))


def unchanged(name: str, digest: str) -> str:
    """`digest`, for what cannot be pinned. It is an error if `name` had another earlier in the run."""
    if pinned(name, lambda: digest) != digest:
        raise ProbekitError(
            f"{name} changed during the run, or is another revision on this machine. Run the "
            "command again once nothing writes to it."
        )
    return digest


def held_digest(path: Path) -> str:
    """Of a file or folder, which must stay `unchanged`. Files may appear in a folder's sub-folders,
    where the run's own results may be."""
    path, snapshot = path.resolve(), current()
    for file in files_under(path):
        if not snapshot.keyed or str(file) in snapshot.pins:
            unchanged(str(file), digest_path(file))
    if path.is_dir():
        unchanged(str(path), digest([f.name for f in files_under(path) if f.parent == path]))
    return digest_path(path)


def used_versions(libraries: Iterable[str]) -> dict[str, str]:
    """Of those that are installed. The run records them, and requires them of its nodes."""
    versions = installed_versions(libraries)
    current().libraries.update(versions)
    return versions


def installed_versions(libraries: Iterable[str]) -> dict[str, str]:
    versions = {}
    for name in sorted(libraries):
        with suppress(PackageNotFoundError):
            versions[name.replace("_", "-")] = version(name.replace("_", "-"))
    return versions
