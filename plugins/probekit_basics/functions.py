"""A function that a recipe names: `package.module:function` or `file.py:function`."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationInfo

import probekit as pk


def beside_recipe(name: str, info: ValidationInfo) -> Path:
    found: Path = (info.context or {}).get("locate", Path.resolve)(Path(name).expanduser())
    return found


@dataclass(frozen=True)
class NamedFunction:
    written: str
    module: str
    folder: Path | None
    """Where its module lies, unless that is installed."""

    @classmethod
    def locate(cls, written: str, info: ValidationInfo) -> "NamedFunction":
        module, _, function = written.rpartition(":")
        if not module or not function:
            raise ValueError(f'write file.py:function or package.module:function, not "{written}"')
        if module.endswith(".py"):
            if not (file := beside_recipe(module, info)).is_file():
                raise ValueError(f"there is no file {file}")
            return cls(written, file.stem, file.parent)
        stem = module.replace(".", "/")
        for name in (f"{stem}/__init__.py", f"{stem}.py"):
            if (found := beside_recipe(name, info)).is_file():
                return cls(written, module, found.parents[name.count("/")])
        return cls(written, module, None)

    def fingerprint(self) -> object:
        """The source of the function's package, and of the code beside a local one."""
        top = self.module.partition(".")[0]
        return _digests(_local_sources(self.folder, top)) if self.folder else _installed(top)

    def load(self) -> Any:
        with self.importable():
            try:
                function: Any = importlib.import_module(self.module)
                for part in self.written.rpartition(":")[2].split("."):
                    function = getattr(function, part)
            except (ImportError, AttributeError) as error:
                raise pk.InputError(f'Could not import "{self.written}": {error}.') from error
        return function

    @contextmanager
    def importable(self) -> Iterator[None]:
        if self.folder is None:
            yield
            return
        # Import it all anew: a file may have been edited, or another recipe's may have had its name.
        files = _local_sources(self.folder, self.module.partition(".")[0])
        tops = {file.relative_to(self.folder).parts[0].removesuffix(".py") for file in files}
        for name, module in list(sys.modules.items()):
            path = Path(getattr(module, "__dict__", {}).get("__file__") or "")
            library = (
                "site-packages" in path.parts or name.partition(".")[0] in sys.stdlib_module_names
            )
            if name.partition(".")[0] in tops - {"__main__"} and not library:
                del sys.modules[name]
        for file in files:  # bytecode misses an edit of equal length within the same second
            with suppress(OSError):
                Path(importlib.util.cache_from_source(str(file))).unlink()
        importlib.invalidate_caches()
        sys.path.insert(0, str(self.folder))
        try:
            yield
        finally:
            sys.path.remove(str(self.folder))


def _local_sources(folder: Path, top: str) -> list[Path]:
    """The scripts and packages in a folder. probekit is left out: the folder may be its checkout."""
    packages = {file.parent for file in folder.glob("*/*.py")} | {folder / top}
    packages = {p for p in packages if p.name.isidentifier() and p.name != "probekit"}
    return [*folder.glob("*.py"), *(file for each in packages for file in each.rglob("*.py"))]


@cache
def _installed(top: str) -> list[str]:
    """Read once, as the package is imported once: a later edit does not reach this process."""
    spec = importlib.util.find_spec(top)
    if spec is None:
        raise pk.InputError(f'The factory\'s module "{top}" is not beside the recipe or installed.')
    roots = spec.submodule_search_locations or ()
    files = {file for root in roots for file in Path(root).rglob("*.py")}
    return _digests(files | ({Path(spec.origin)} if spec.has_location and spec.origin else set()))


def _digests(files: Iterable[Path]) -> list[str]:
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(files)]
