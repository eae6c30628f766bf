"""Running a recipe's own code, so that every local module under it is the snapshot's version."""

import importlib
import re
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ExtensionFileLoader
from importlib.metadata import entry_points
from pathlib import Path

from probekit.ground.digests import digest, digest_bytes
from probekit.usercode.reach import ReachedCode, imports_of, locations, note_outdated, python_files
from probekit.usercode.snapshot import Snapshot, SnapshotLoader, current, is_local

_LOADS_CODE = re.compile(
    rb"import_module|__import__|runpy|spec_from_|SourceFileLoader|(?<![\w.])exec\(|hub\.load"
    rb"|import pickle|weights_only=False"
)
"""The ways to run a file that no import statement names."""
_IMPORTED: dict["OwnCode", set[str]] = {}  # what each was seen to import, by whatever means


@dataclass(frozen=True)
class OwnCode:
    """Some top-level modules, and all that they import."""

    roots: tuple[str, ...]
    """They count even if they are installed."""
    imports: frozenset[str] = frozenset()
    """Dotted names."""
    folder: Path | None = None
    first: bool = False
    """Modules in `folder` win over installed ones, as beside a script."""
    text: bytes = b""
    """Code that is run with these, and is no module of theirs."""

    def fingerprint(self) -> str:
        """It is new each time if a module that cannot be imported anew has been edited."""
        snapshot = current()
        if self not in snapshot.fingerprints:
            snapshot.fingerprints[self] = self._digest(snapshot)
        return snapshot.fingerprints[self]

    def libraries(self) -> set[str]:
        """The names of the installed packages that it imports."""
        reached = self._reached(current())
        imported = {name for text in self._texts(reached) for name in imports_of(text)}
        return imported - reached.files.keys() - sys.stdlib_module_names

    def _digest(self, snapshot: Snapshot) -> str:
        reached, beside = self._reached(snapshot), []
        if any(map(_LOADS_CODE.search, self._texts(reached))):  # so any file may be the one
            beside = [digest_bytes(snapshot.read(file)) for file in self._beside()]
        else:
            reached = self._used(reached)
        held = (_fixed(reached.files) & reached.files.keys()) - {"probekit"}
        stale = sorted(filter(reached.outdated, held))
        for name in stale:
            note_outdated(name)
        return digest(reached.digest, beside, uuid.uuid4().hex if stale else False)

    def _used(self, reached: ReachedCode) -> ReachedCode:
        modules = {*self.roots, *self.imports, *_IMPORTED.get(self, ())}
        return reached.narrowed(modules, _fixed(reached.files))

    def _texts(self, reached: ReachedCode) -> list[bytes]:
        """The text of what it runs, without probekit, plugin packages and libraries."""
        used = self._used(reached).files
        files = [file for top in used.keys() - _fixed(used) for file in used[top]]
        return [self.text, *map(reached.snapshot.read, files)]

    @contextmanager
    def running(self) -> Iterator[None]:
        snapshot = current()
        if snapshot.imported is not None:  # inside another such block
            yield
            return
        importlib.invalidate_caches()
        if self.folder and str(self.folder) not in snapshot.folders:
            snapshot.folders.append(str(self.folder))
        self._forget_other_versions(snapshot)
        snapshot.imported = _IMPORTED.setdefault(self, set())
        if self.first:
            sys.path.insert(0, str(self.folder))
        try:
            with snapshot.active():
                yield
        finally:
            snapshot.imported = None
            if self.first:
                sys.path.remove(str(self.folder))

    def _reached(self, snapshot: Snapshot) -> ReachedCode:
        modules = {*self.imports, *_IMPORTED.get(self, ())}
        imported = {name.partition(".")[0] for name in modules}
        folder = self.folder if self.first else None
        return ReachedCode.reached(snapshot, self.roots, imported, folder)

    def _beside(self) -> list[Path]:
        """The code in its folder. probekit is left out: the folder may be its checkout."""
        if self.folder is None:
            return []
        folders = {file.parent for file in self.folder.glob("*/*.py")} - {self.folder / "probekit"}
        places = [*self.folder.glob("*.py"), *(one for one in folders if one.name.isidentifier())]
        return [file for place in sorted(places) for file in python_files(place)]

    def _forget_other_versions(self, snapshot: Snapshot) -> None:
        """A file may have been edited, or another recipe's may have had its name."""
        loaders = {name: _loader(module) for name, module in list(sys.modules.items())}
        pinned = {name: x for name, x in loaders.items() if isinstance(x, SnapshotLoader)}
        _forget(name for name, x in pinned.items() if x.own and x.snapshot != snapshot.id)
        reached = self._reached(snapshot)
        loaded = (reached.files.keys() & sys.modules.keys()) - _fixed(reached.files)

        def doubtful(name: str) -> bool:
            places = locations(snapshot, name, self.folder if self.first else None)
            if places != locations(snapshot, name):
                return True
            if name in pinned and pinned[name].snapshot == snapshot.id:
                return False
            return reached.outdated(name) or any(path.parent == self.folder for path in places)

        if any(map(doubtful, loaded)):
            _forget(loaded)  # all, since one may hold parts of another


def _loader(module: object) -> object:
    return getattr(getattr(module, "__dict__", {}).get("__spec__"), "loader", None)


def _forget(names: Iterable[str]) -> None:
    tops = {name.partition(".")[0] for name in names}
    tops -= _fixed(tops)
    for name in [name for name in sys.modules if name.partition(".")[0] in tops]:
        del sys.modules[name]


def _fixed(tops: Iterable[str]) -> set[str]:
    """Those that must not be imported twice: libraries, plugin packages and compiled code."""
    wanted = set(tops)
    fixed = wanted & {"probekit", "__main__", *sys.stdlib_module_names, *_plugin_packages()}
    if fixed == wanted:
        return fixed
    for name, module in list(sys.modules.items()):
        if (top := name.partition(".")[0]) in wanted:
            file = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(_loader(module), ExtensionFileLoader) or (file and not is_local(file)):
                fixed.add(top)
    return fixed


@cache
def _plugin_packages() -> set[str]:
    points = entry_points()
    groups = (group for group in points.groups if group.startswith("probekit."))
    return {point.module.partition(".")[0] for g in groups for point in points.select(group=g)}
