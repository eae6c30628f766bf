"""Corpora of text files."""

import os
import platform
import sysconfig
import tokenize
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

import probekit as pk
from probekit import kit
from probekit_basics.data.corpora.documents import Documents

__all__ = ["Text"]


class Text(Documents):
    """A UTF-8 text file, or a folder of them, as a corpus. Each file is one document."""

    path: Path
    """The file or folder."""
    files: Annotated[str, Field(pattern=r"^[^/]")] = "*"
    """In a folder, the names to read, at any depth: `*.txt`. Hidden files are left out."""

    @model_validator(mode="after")
    def _files_of_a_folder(self) -> Self:
        if self.files != "*" and not self.path.is_dir():
            raise ValueError("`files` chooses among the files of a folder, and `path` is one file")
        return self

    def origin(self) -> str:
        return self.path.name

    def read(self) -> Sequence[str]:
        if not self.path.is_dir():
            return [self._read(self.path)]
        files = kit.files_under(self.path)
        return [self._read(file) for file in files if self._is_named(file.relative_to(self.path))]

    def _is_named(self, file: Path) -> bool:
        """At any depth. A `**` in the pattern stands for any number of folders."""
        above, _, below = self.files.rpartition("**/")
        inside = not above or any(part.match(above.removeprefix("**/")) for part in file.parents)
        return inside and file.match(below)

    def _read(self, file: Path) -> str:
        try:
            text = file.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise self._not_text(file, f"byte {error.start:,} is invalid") from None
        except OSError as error:
            raise pk.InputError(f"Could not read {file}: {error.strerror}.") from None
        if "\0" in text:
            raise self._not_text(file, "it holds NUL bytes")
        return text

    def _not_text(self, file: Path, why: str) -> pk.InputError:
        other = ', or leave it out with `files: "*.txt"`' if self.path.is_dir() else ""
        return pk.InputError(f"{file} is not UTF-8 text: {why}. Save it as UTF-8{other}.")


class PythonStdlib(Documents):
    """The code of the running Python's standard library, without its tests and encodings.

    It needs no download. It differs between Python versions, so results record its digest.
    """

    def origin(self) -> str:
        return f"The standard library of Python {platform.python_version()} (PSF licence)"

    def fingerprint(self) -> object:
        return [platform.python_version(), [file.stat().st_size for file in _library_files()]]

    def read(self) -> Sequence[str]:
        texts = []
        for file in _library_files():
            with tokenize.open(file) as stream:
                texts.append(stream.read())
        return texts


_LEFT_OUT = {"test", "tests", "idle_test", "encodings", "site-packages", "dist-packages"}


def _library_files() -> list[Path]:
    files = []
    for folder, inside, names in os.walk(sysconfig.get_path("stdlib")):
        inside[:] = [name for name in inside if name not in _LEFT_OUT and name.isidentifier()]
        # _sysconfigdata describes the machine on which Python was built.
        names = [name for name in names if not name.startswith("_sysconfigdata")]
        files += [Path(folder, name) for name in names if name.endswith(".py")]
    return sorted(files)
