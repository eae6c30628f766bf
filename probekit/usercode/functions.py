"""A function that a recipe names: `package.module:function` or `file.py:function`."""

import importlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import ValidationInfo

from probekit.ground.digests import digest
from probekit.ground.errors import InputError
from probekit.ground.options import beside_recipe
from probekit.usercode.importing import OwnCode
from probekit.usercode.pins import held_digest

_FOLDER_KEY = re.compile("dir|folder|path|root")


@dataclass(frozen=True)
class NamedFunction:
    """Call it as the function itself, and return its `fingerprint` from your plugin's."""

    written: str
    """Its name as the recipe gives it."""
    module: str
    """The dotted name of its module."""
    folder: Path | None
    """Where its module lies, unless that is installed."""

    @classmethod
    def locate(cls, written: str, info: ValidationInfo) -> "NamedFunction":
        """In an option's validator, the function that `written` names. Nothing is imported yet."""
        if not (info.context or {}).get("trusted", True):
            raise ValueError(
                f'"{written}" is code that the recipe names. If you trust that code, pass '
                "--trust-code (in Python, trust_code=True)"
            )
        module, _, function = written.rpartition(":")
        if not module or not function:
            raise ValueError(f'write file.py:function or package.module:function, not "{written}"')
        if module.endswith(".py"):
            file = beside_recipe(module, info)
            if not file.is_file():
                raise ValueError(f"there is no file {file}")
            return cls(written, file.stem, file.parent)
        stem = module.replace(".", "/")
        for name in (f"{stem}/__init__.py", f"{stem}.py"):
            if (file := beside_recipe(name, info)).is_file():
                return cls(written, module, file.parents[name.count("/")])
        return cls(written, module, None)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with self._code.running():
            return self.load()(*arguments, **keywords)

    def load(self) -> Any:
        """Import the function. Call this in `check`, so that a wrong name is reported early."""
        with self._code.running():
            try:
                module = importlib.import_module(self.module)
                return reduce(getattr, self.written.rpartition(":")[2].split("."), module)
            except (ImportError, AttributeError) as error:
                raise InputError(f'Could not import "{self.written}": {error}.') from error

    def digest_files(self, arguments: Any, folder: Path) -> str:
        """A hash of the files and folders that `arguments` name, from here, from `folder` or from
        its own. It is an error if one has changed since it was first asked for in this run."""
        bases = [Path.cwd(), folder, self.folder or folder]
        named = (_files_named(text, bases) for text in _texts(arguments))
        return digest([[held_digest(path) for path in paths] for paths in named])

    def fingerprint(self) -> str:
        """A hash of its module, and of every local module that this imports."""
        self.load()
        return self._code.fingerprint()

    def used_libraries(self) -> set[str]:
        """The installed packages that those modules import. Return them from your plugin's."""
        return self._code.libraries()

    @property
    def _code(self) -> OwnCode:
        top = self.module.partition(".")[0]
        return OwnCode((top,), frozenset([self.module]), self.folder, self.folder is not None)


def _texts(value: Any, key: str = "") -> Iterator[str]:
    """Those that may be paths. Punctuation alone, such as ".", is one only if its key says so."""
    if isinstance(value, Mapping):
        for name, member in value.items():
            yield from _texts(member, str(name))
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _texts(member, key)
    elif isinstance(value, os.PathLike):
        yield os.fspath(value)
    elif isinstance(value, str) and value and (re.search(r"\w", value) or _FOLDER_KEY.search(key)):
        yield value


def _files_named(text: str, bases: Sequence[Path]) -> list[Path]:
    """What a path, or a pattern with `*`, leads to from any of `bases`."""
    named: list[Path] = []
    with suppress(OSError, ValueError, RuntimeError):  # a text that can be no path
        for base in bases:
            path = base / Path(text).expanduser()
            paths = [path]
            if "*" in text:
                paths += sorted(Path(path.anchor).glob(str(path.relative_to(path.anchor))))
            named += [one.resolve() for one in paths if one.is_file() or one.is_dir()]
    return list(dict.fromkeys(named))
