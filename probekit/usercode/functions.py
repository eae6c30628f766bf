"""A function that a recipe names: `package.module:function` or `file.py:function`."""

import importlib
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import ValidationInfo

from probekit.digests import digest, digest_bytes
from probekit.errors import InputError
from probekit.options import beside_recipe
from probekit.usercode.importing import OwnCode
from probekit.usercode.snapshot import current
from probekit.usercode.sources import python_files


@dataclass(frozen=True)
class NamedFunction:
    """Call it as the function itself, and return its `fingerprint` from your plugin's."""

    written: str
    module: str
    folder: Path | None
    """Where its module lies, unless that is installed."""

    @classmethod
    def locate(cls, written: str, info: ValidationInfo) -> "NamedFunction":
        """For a validator of an option."""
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

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with self._code.running():
            return self.load()(*arguments, **keywords)

    def load(self) -> Any:
        with self._code.running():
            try:
                module = importlib.import_module(self.module)
                return reduce(getattr, self.written.rpartition(":")[2].split("."), module)
            except (ImportError, AttributeError) as error:
                raise InputError(f'Could not import "{self.written}": {error}.') from error

    def fingerprint(self) -> str:
        """Of its package, of every local module that this imports, and of the code beside it, which
        may be loaded in ways that no import statement shows."""
        snapshot = current()
        if self not in snapshot.fingerprints:
            self.load()
            beside = [digest_bytes(snapshot.read(file)) for file in self._beside()]
            snapshot.fingerprints[self] = digest(self._code.fingerprint(), beside)
        return snapshot.fingerprints[self]

    @property
    def _code(self) -> OwnCode:
        top = self.module.partition(".")[0]
        return OwnCode((top,), folder=self.folder, first=self.folder is not None)

    def _beside(self) -> list[Path]:
        """probekit is left out: the folder may be its checkout."""
        if self.folder is None:
            return []
        packages = {file.parent for file in self.folder.glob("*/*.py")}
        places = [each for each in packages if each.name.isidentifier() and each.name != "probekit"]
        return [
            f for each in sorted([*self.folder.glob("*.py"), *places]) for f in python_files(each)
        ]
