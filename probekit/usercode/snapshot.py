"""Local Python files as one run first saw them.

While a snapshot is active, Python imports local modules from it and not from the disk. So a file
that is saved in mid-run changes nothing, here or in a worker, and what is keyed is what runs.
"""

import os
import sys
import sysconfig
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from probekit.ground.errors import InputError
from probekit.ground.interrupts import restoring
from probekit.ground.notes import note

_STDLIB = sysconfig.get_path("stdlib") + os.sep
EXECUTED: dict[str, set[bytes]] = {}
"""By path, every version of a file that this process has imported from a snapshot."""


def is_local(path: str) -> bool:
    """Whether a user may edit it: neither Python's own, nor copied there by an installer."""
    installed = {"site-packages", "dist-packages"} & set(Path(path).parts)
    return not installed and not path.startswith(_STDLIB)


class SnapshotLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, code: bytes, snapshot: str, own: bool) -> None:
        super().__init__(name, path)
        self.code, self.snapshot = code, snapshot
        self.own = own
        """A recipe's own code asked for it, so another run imports it anew."""

    def get_code(self, fullname: str) -> CodeType:
        """No bytecode is read, since that misses an edit of equal length within one second."""
        EXECUTED.setdefault(self.path, set()).add(self.code)
        return compile(self.code, self.path, "exec", dont_inherit=True)


class Snapshot:
    def __init__(self) -> None:
        self.id = uuid.uuid4().hex
        self.files: dict[str, bytes] = {}
        self.folders: list[str] = []
        """Where the recipe's own code lies. A module that is found nowhere else may be there."""
        self.fingerprints: dict[object, str] = {}
        self.pins: dict[str, str] = {}
        """What names on the hub and files outside stood for when the run first asked."""
        self.answers: set[str] = set()
        self.asked: dict[str, list[str]] = {}
        """For each model that was made, the answers among `pins` that it got."""
        self.libraries: set[str] = set()
        """The optional packages that are in some key."""
        self.imported: set[str] | None = None
        """While a recipe's own code is being run, the local modules that it has imported."""
        self.keyed = False
        """The keys are made, so a file that is read from now on is in none of them."""

    def read(self, path: Path | str) -> bytes:
        if str(path) not in self.files:
            self.files[str(path)] = Path(path).read_bytes()
        return self.files[str(path)]

    @restoring
    def active(self) -> Iterator["Snapshot"]:
        """`find_spec` makes it a finder for Python's import system."""
        sys.meta_path.insert(0, self)
        try:
            yield self
        finally:
            sys.meta_path.remove(self)

    @contextmanager
    def sealed(self, keyed: bool) -> Iterator[None]:
        self.keyed = keyed
        try:
            yield
        finally:
            self.keyed = False

    def locate(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> tuple[ModuleSpec | None, bool]:
        """A module as Python would find it, else in `folders`, and whether it was the latter."""
        for finder in sys.meta_path:
            usable = hasattr(finder, "find_spec") and not isinstance(finder, Snapshot)
            if usable and (spec := finder.find_spec(name, path, target)):
                return spec, False
        return PathFinder.find_spec(name, self.folders if path is None else []), True

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec, beside = self.locate(name, path, target)
        own = beside or self.imported is not None
        if spec and spec.origin and type(spec.loader) is SourceFileLoader and is_local(spec.origin):
            if self.keyed and spec.origin not in self.files:
                message = (
                    f"{spec.origin} was imported in mid-run by a computed name, so stored work would "
                    "not notice when it changes. Name it in an import statement too."
                )
                if path is None:
                    raise InputError(message)
                note(message)  # a part of a library that is installed from its checkout
            if self.imported is not None:
                self.imported.add(name)
            spec.loader = SnapshotLoader(name, spec.origin, self.read(spec.origin), self.id, own)
        return spec


def current() -> Snapshot:
    """That of the run in progress; outside a run, a new one."""
    for finder in sys.meta_path:
        if isinstance(finder, Snapshot):
            return finder
    return Snapshot()


def in_run() -> bool:
    return any(isinstance(finder, Snapshot) for finder in sys.meta_path)
