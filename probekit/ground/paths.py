"""Absolute paths name a user and their projects, so what is sent to others holds none."""

import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

ELIDED = "…"
_START, _PART = r"(?<![\w.~…/\\:>)\]-])", r"[^/\\\s\"'<>]+"
_ABSOLUTE = re.compile(rf"{_START}((?:[A-Za-z]:)?[/\\]{_PART})(?:[/\\]+{_PART})*(?=[/\\]{_PART})")
_BELOW_ELIDED = re.compile(rf"{ELIDED}(?:[/\\]+{_PART})+(?=[/\\]{_PART})")
_QUERY = re.compile(r"\A(https?://[^\s?]+\?)\S+\Z")  # that of an address may hold a key
_INSTALLED = re.compile(r'(?<=File ")[^"]*[/\\](?:site|dist)-packages[/\\]')


class Paths:
    """A path becomes relative to one of `bases` if it lies there, and else `…/` and its last part."""

    def __init__(self, bases: Iterable[Path] = (), others: Iterable[Path] = ()) -> None:
        """`others` are folders that texts may name. Knowing them matters if they have spaces."""
        home, package = Path.home(), Path(__file__).parents[2]
        self._bases = [base for base in (*bases, Path.cwd(), package) if base not in home.parents]
        hidden = {*others, home, home.resolve(), Path(tempfile.gettempdir()), *self._bases}
        self._hidden = sorted((str(p) for p in hidden if p.parent != p), key=len, reverse=True)

    def in_text(self, text: str) -> str:
        if "/" not in text and os.sep not in text:
            return text
        text = _INSTALLED.sub("", text)
        for base in self._bases:
            text = re.sub(_START + re.escape(f"{base}{os.sep}"), "", text)
        for folder in self._hidden:
            text = re.sub(rf"{_START}{re.escape(folder)}(?![\w-])", ELIDED, text)
        text = _ABSOLUTE.sub(lambda path: ELIDED if _is_folder(path[1]) else path[0], text)
        return _BELOW_ELIDED.sub(ELIDED, text)

    def in_option(self, value: str | os.PathLike[str]) -> str:
        """Only a value that is a path as a whole, since a prompt may speak of `/usr/bin`."""
        if not is_absolute(value):
            return _QUERY.sub(rf"\1{ELIDED}", os.fspath(value))
        path = Path(value)
        for base in self._bases:
            if path.is_relative_to(base):
                return path.relative_to(base).as_posix()
        return ELIDED if path == Path.home() else f"{ELIDED}/{path.name}"


def is_absolute(value: object) -> bool:
    """Whether it is a path on this machine, and not some text that starts with a slash."""
    if not isinstance(value, str | os.PathLike) or not Path(value).is_absolute():
        return False
    parts = Path(value).parts
    return len(parts) > 2 and _is_folder(str(Path(*parts[:2])))


def _is_folder(path: str) -> bool:
    return os.path.isdir(path)  # noqa: PTH112  (Path.is_dir raises for a name that is too long)
