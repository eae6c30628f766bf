"""A function that a recipe names: `package.module:function` or `file.py:function`."""

import importlib
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import ValidationInfo

from probekit.errors import InputError
from probekit.options import beside_recipe
from probekit.usercode.importing import OwnCode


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
        """Of its package, of every local module that this imports, and of the code beside it."""
        self.load()
        return self._code.fingerprint()

    @property
    def _code(self) -> OwnCode:
        top = self.module.partition(".")[0]
        return OwnCode((top,), folder=self.folder, first=self.folder is not None)
