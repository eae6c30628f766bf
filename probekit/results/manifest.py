"""`run.json` lists the files of a result with their digests. Here they are found and checked."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from probekit.ground.digests import digest_file
from probekit.ground.errors import InputError

FORMAT = 1
TABLES = ("metrics.parquet", "metrics.csv", "outputs.jsonl", "findings.json")
REPORT = "report.html"
ARRIVING, LEAVING, SPARED = ".replacing/new", ".replacing/old", ".replacing/kept"
"""Where files wait while one result replaces another."""

_NESTED = re.compile(r"(figures|checkpoints|artifacts|files)(/(?!\.\.?(/|$))[^/\\]+)+")


class Damaged(InputError):
    """A file of a result folder is missing, or is not the one that the run wrote."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Damaged:
        raise
    except (OSError, ValueError) as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, why: object) -> Damaged:
    return Damaged(f"{path} is missing or damaged ({why}). Run the recipe again to repair it.")


def read_run(folder: Path) -> dict[str, Any]:
    if not (folder / "run.json").is_file():
        raise InputError(f"{folder} is not a result folder: it has no readable run.json.")
    with reading(folder / "run.json"):
        run = json.loads((folder / "run.json").read_bytes())
    if not isinstance(run, dict) or "format" not in run or "complete" not in run:
        raise InputError(f"{folder} is not a result folder: its run.json is not probekit's.")
    if run["format"] != FORMAT:
        raise InputError(f"{folder} has format {run['format']}, which needs a newer probekit.")
    return run


def weight_files(run: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """The cell and the stage of each checkpoint and each saved module."""
    saved = run.get("checkpoints", {}).items()
    files = {name: (cell, stage) for cell, stages in saved for stage, name in stages.items()}
    return files | {e["file"]: (e["cells"][0], e["stage"]) for e in saved_modules(run)}


def saved_modules(run: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The entries of the artifacts that `save_weights: added` made."""
    return [entry for entry in run.get("artifacts", ()) if entry.get("module")]


def is_own_name(name: str) -> bool:
    """A `run.json` may come from anyone, so it cannot lay claim to any other place."""
    return name in (*TABLES, REPORT) or bool(_NESTED.fullmatch(name))


def slug(title: str) -> str:
    """For a file's name."""
    return re.sub(r"[\W_]+", "-", title.lower()).strip("-")[:60]


def matches(file: Path, digest: str) -> bool:
    return file.is_file() and digest_file(file) == digest


def checked(folder: Path, run: Mapping[str, Any], name: str) -> Path:
    """Where that file of the result is, also while the result is being replaced."""
    digest = run.get("files", {}).get(name)
    if digest is None:
        aside = (folder / place / name for place in (LEAVING, SPARED))
        return next((file for file in aside if file.exists()), folder / name)
    with reading(folder / name):
        for place in ("", LEAVING, SPARED, ARRIVING):
            if matches(folder / place / name, digest):
                return folder / place / name
    if (folder / name).exists():
        raise _damaged(folder / name, "its digest is not the one in run.json")
    raise _damaged(folder / name, "there is no such file")


def checked_if_listed(file: Path) -> Path:
    """For a file that was named by its path, and may be an artifact of some result."""
    folder = file.absolute().parent.parent
    try:
        run = read_run(folder)
    except InputError:
        return file
    try:
        return checked(folder, run, file.absolute().relative_to(folder).as_posix())
    except Damaged as error:
        raise Damaged(f"{error} If you changed it yourself, give it another name.") from None


def listing(folder: Path) -> list[str]:
    """The names of the files and links at any depth."""
    files = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(file.relative_to(folder).as_posix() for file in files)
