"""Which local modules some code reaches, at any depth, and whether their code is what runs."""

import ast
import sys
import time
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from pathlib import Path

import psutil

from probekit.ground.digests import digest, digest_bytes
from probekit.ground.notes import note
from probekit.usercode.snapshot import EXECUTED, Snapshot, is_local


@dataclass(frozen=True)
class ReachedCode:
    """Top-level modules by name. A package counts whole, until it is `narrowed`."""

    snapshot: Snapshot
    files: Mapping[str, list[Path]]
    names: Mapping[Path, str]
    """The dotted name of each file."""

    @classmethod
    def reached(
        cls,
        snapshot: Snapshot,
        roots: Iterable[str],
        imported: Iterable[str] = (),
        folder: Path | None = None,
    ) -> "ReachedCode":
        """`roots` count even if they are installed; of the rest, only what is local. A module in
        `folder` wins over any other of its name."""
        roots, packages = list(roots), dict[str, list[Path]]()
        waiting, seen, names = [*roots, *imported], set[str](), dict[Path, str]()
        while waiting:
            name = waiting.pop()
            if name in seen or name == "__main__":
                continue
            seen.add(name)
            places = locations(snapshot, name, folder)
            places = [place for place in places if name in roots or is_local(str(place))]
            files = {f: _dotted(name, place, f) for place in places for f in python_files(place)}
            if files:
                packages[name] = list(files)
                names |= files
            for file in files:
                if name != "probekit" and is_local(str(file)):
                    waiting += imports_of(snapshot.read(file))
        return cls(snapshot, dict(sorted(packages.items())), names)

    @property
    def digest(self) -> str:
        """Of names and contents, wherever they lie."""
        return digest({name: [*map(self._digest, files)] for name, files in self.files.items()})

    def narrowed(self, modules: Iterable[str], whole: Container[str]) -> "ReachedCode":
        """Only the files that importing `modules` runs, and all those of the packages `whole`."""
        known = {name: file for file, name in self.names.items()}
        waiting, seen = list(modules), set[str]()
        while waiting:
            name = waiting.pop()
            if not name or name in seen:
                continue
            seen.add(name)
            parent, _, last = name.rpartition(".")
            waiting.append(parent)
            if last == "*" or name in whole:
                waiting += [other for other in known if other.startswith(f"{parent or name}.")]
            file = known.get(name)
            if file and is_local(str(file)) and name.partition(".")[0] != "probekit":
                package = name if file.stem == "__init__" else parent
                waiting += modules_in(self.snapshot.read(file), package)
        used = {file for file, name in self.names.items() if name in seen}
        kept = {top: [file for file in files if file in used] for top, files in self.files.items()}
        return replace(self, files={top: files for top, files in kept.items() if files})

    def edited_at(self, name: str) -> int:
        return max((file.stat().st_mtime_ns for file in self.files.get(name, ())), default=0)

    def outdated(self, name: str) -> bool:
        """Whether this process may be running another version of it than the snapshot's."""
        for file in filter(is_local, map(str, self.files[name])):
            if file in EXECUTED:
                if EXECUTED[file] != {self.snapshot.read(file)}:
                    return True
            elif Path(file).stat().st_mtime > _started() and file in _loaded_files(name):
                return True
        return False

    def _digest(self, file: Path) -> tuple[str, str]:
        local = is_local(str(file))
        return file.name, digest_bytes(self.snapshot.read(file)) if local else _installed(file)


def note_outdated(name: str) -> None:
    note(
        f'This Python may hold an older version of "{name}" than the one on disk, so work that '
        "rests on it cannot be resumed or reused. Restart Python to change that."
    )


def locations(snapshot: Snapshot, name: str, folder: Path | None = None) -> list[Path]:
    """A top-level module's file or folders."""
    spec = PathFinder.find_spec(name, [str(folder)]) if folder else None
    if spec is None or not spec.has_location:  # a bare folder gives way to any real module
        spec = _known(snapshot, name) or spec
    if spec is None:
        return []
    if spec.submodule_search_locations is not None:
        return [Path(place) for place in spec.submodule_search_locations]
    return [Path(spec.origin)] if spec.has_location and spec.origin else []


def python_files(place: Path) -> list[Path]:
    files = sorted(place.rglob("*.py")) if place.is_dir() else [place]
    return [file for file in files if file.suffix == ".py" and file.is_file()]


def imports_of(code: bytes) -> frozenset[str]:
    """The top-level names in its import statements, wherever they stand."""
    return frozenset(name.partition(".")[0] for name in modules_in(code))


@lru_cache(maxsize=4096)
def modules_in(code: bytes, package: str = "") -> frozenset[str]:
    """The dotted names that its import statements may stand for. `package` is the one it lies in."""
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except (SyntaxError, ValueError):  # it is reported if it is ever imported
        return frozenset()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import that leads out of the package
                base = resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{base}.{alias.name}" for alias in node.names]
    return frozenset(names)


def _dotted(top: str, place: Path, file: Path) -> str:
    inside = () if file == place else (*file.parent.relative_to(place).parts, file.stem)
    return ".".join((top, *inside)).removesuffix(".__init__")


def _known(snapshot: Snapshot, name: str) -> ModuleSpec | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    return snapshot.locate(name)[0]


@cache
def _started() -> float:
    """When this process began. On Linux psutil counts from a boot time that is cut to whole
    seconds, so a file that was saved just before the start would seem to be newer."""
    started: float = psutil.Process().create_time()
    if sys.platform == "linux":
        cut = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
        if 0 < cut < 1:  # else a container has a boot time of its own
            started += cut
    return started


def _loaded_files(top: str) -> set[str | None]:
    modules = [sys.modules.get(name) for name in list(sys.modules) if name.partition(".")[0] == top]
    return {getattr(module, "__dict__", {}).get("__file__") for module in modules}


@lru_cache(maxsize=1 << 16)
def _installed(file: Path) -> str:
    """Read once, as the package is imported once."""
    return digest_bytes(file.read_bytes())
