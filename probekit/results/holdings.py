"""What a result folder holds before a run, and whether that run may replace it."""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from probekit.ground.errors import InputError
from probekit.ground.storage import write_text
from probekit.ground.words import first_few
from probekit.results import older
from probekit.results.manifest import (
    REPORT,
    TABLES,
    is_own_name,
    matches,
    read_run,
    saved_modules,
    weight_files,
)
from probekit.results.origin import Origin

NOTE = "work/origin.json"
"""A copy of what `run.json` says of its files and origin, for when that is lost or not yet there."""
_MOST_NAMED = 5
_WAYS_OUT = "Choose another folder, or pass --replace (in Python, replace=True)."


@dataclass(frozen=True)
class Newcomer:
    """A run that is about to write into a folder."""

    origin: Origin
    path: Path | None
    written: Mapping[str, Any]
    """Its recipe."""
    weights: Mapping[tuple[str, str], str]
    """By cell and stage, a digest of the settings that decide the weights that it will save."""
    reads: Collection[Path]
    """The files and folders that it names, without links."""
    replace: bool


class Holdings:
    def __init__(self, folder: Path, reads: Collection[Path] = ()) -> None:
        self.folder, self._reads = folder, reads
        self._run = self._best_record()
        listed = self._run.get("files", {})
        self.files: dict[str, str] = {n: d for n, d in listed.items() if is_own_name(n)}
        """Those that probekit wrote, with their digests."""
        self.doubtful: list[str] = []
        """Those that it wrote, but that may have been edited without a trace."""
        if self._run.get("complete") and "files" not in self._run:
            self.files, self.doubtful = older.own_files(folder, self._run), older.figures(folder)
        self.weights = weight_files(self._run)
        self.has_result = any(cell["status"] == "ok" for cell in self._run.get("cells", ()))
        self.has_result |= self._run.get("has_result", False)

    def _best_record(self) -> dict[str, Any]:
        note = _read_note(self.folder)
        try:
            run = read_run(self.folder)
        except InputError:
            return note
        if not run["complete"] or (self._describes_table(note) and not self._describes_table(run)):
            return note
        return run

    def _describes_table(self, record: Mapping[str, Any]) -> bool:
        return matches(self.folder / TABLES[0], record.get("files", {}).get(TABLES[0], ""))

    def is_intact(self, name: str) -> bool:
        return name in self.files and matches(self.folder / name, self.files[name])

    def is_read(self, name: str) -> bool:
        file = (self.folder / name).resolve()
        return file.exists() and any(path in self._reads for path in (file, *file.parents))

    def require_room(self, new: Newcomer) -> None:
        for name in (*TABLES, REPORT):
            if self.is_read(name):
                raise InputError(
                    f"The recipe reads {self.folder / name}, which this run would replace. "
                    "Choose another folder, or let the recipe read a copy."
                )
        if new.replace:
            return
        lost = [name for name in self.weights if self._would_lose(name, new)]
        named = first_few(lost, _MOST_NAMED)
        if self._is_anothers(new):
            what = "result" if self.has_result else "unfinished work"
            title = self._run.get("question") or self._run.get("name")
            whose = f'another recipe ("{title}")' if title else "another recipe"
            saved = f", with the saved weights {named}" if lost else ""
            raise InputError(f"{self.folder} holds the {what} of {whose}{saved}. {_WAYS_OUT}")
        if lost:
            raise InputError(
                f"{self.folder} holds saved weights that this run will not make again: {named}. "
                + _WAYS_OUT
            )

    def _is_anothers(self, new: Newcomer) -> bool:
        has_work = any(self.folder.glob("work/*/*"))
        if "origin" in self._run:
            stored = self._run["origin"]
            old = Origin(**{field.name: stored[field.name] for field in fields(Origin)})
            if self.has_result:
                return not new.origin.goes_on_from(old)
            return new.origin.is_apart_from(old) and has_work
        copied = bool(new.path and other_recipe_file(self.folder, new.path))
        if self.has_result and "recipe" in self._run:
            return not older.is_same_recipe(self._run, new.written, new.origin.outline, copied)
        return copied and has_work

    def _would_lose(self, name: str, new: Newcomer) -> bool:
        if "origin" in self._run:
            again = self._run["origin"]["weights"].get(name) in new.weights.values()
        else:
            again = self.weights[name] in new.weights
        return not again and self.is_intact(name) and not self.is_read(name)


def origin_entry(new: Newcomer, run: Mapping[str, Any]) -> dict[str, Any]:
    saved = weight_files(run).items()
    return asdict(new.origin) | {"weights": {name: new.weights[whose] for name, whose in saved}}


def write_note(folder: Path, run: Mapping[str, Any], recipe: Path | None) -> None:
    note = {key: run[key] for key in ("name", "origin", "files", "checkpoints") if key in run}
    if modules := saved_modules(run):
        note["artifacts"] = modules
    note["has_result"] = any(cell["status"] == "ok" for cell in run.get("cells", ()))
    note["recipe"] = _way(folder, recipe) if recipe else None
    write_text(folder / NOTE, json.dumps(note))


def _way(folder: Path, recipe: Path) -> str | None:
    """From the folder to the recipe, if that way stays in the project and so says nothing of the
    machine."""
    project, start = Path.cwd().resolve(), folder.resolve()
    inside = start.is_relative_to(project) and recipe.is_relative_to(project)
    if inside and project not in Path.home().resolve().parents:
        return os.path.relpath(recipe, start)
    return None


def other_recipe_file(folder: Path, recipe: Path) -> Path | None:
    """The file that the folder's last run came from, if it is still there and is not `recipe`."""
    way = _read_note(folder).get("recipe")
    other = (folder / way).resolve() if way else None
    return other if other and other != recipe and other.exists() else None


def _read_note(folder: Path) -> dict[str, Any]:
    try:
        note = json.loads((folder / NOTE).read_bytes())
    except (OSError, ValueError):
        return {}
    if isinstance(note, str):  # an earlier release noted only the recipe's whole path
        return {"recipe": note}
    return note if isinstance(note, dict) else {}
