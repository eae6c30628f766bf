"""The files of a new result, written beside the old one, and what becomes of each old file."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from probekit.ground.digests import digest, digest_file
from probekit.ground.storage import atomic, copy_file, remove_if_empty, write_text
from probekit.ground.tensor_files import digest_tensors
from probekit.ground.words import first_few
from probekit.report.spreadsheet import spreadsheet
from probekit.report.style import Styles
from probekit.results.holdings import Holdings
from probekit.results.manifest import REPORT, checked, listing, matches, saved_modules, slug
from probekit.results.result import Result, for_page
from probekit.results.swap import KEPT, Swap, free_name
from probekit.results.tables import long_integers, storable

# JSON leaves these as they are, and some readers of lines break at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_CHUNK = 1 << 20


class Draft:
    def __init__(self, held: Holdings) -> None:
        self._held, self._folder, self._swap = held, held.folder, Swap(held.folder)
        self.files: dict[str, str] = {}
        """The digest of each file of the new result."""
        self.notes: list[str] = []
        """What the user should know about files of theirs."""
        self._weights: list[str] = []

    def add_weights(self, result: Result, cell: str, stage: str, file: Path) -> None:
        name, content = _weights_name(cell, stage), digest_file(file)
        if matches(self._folder / name, content):
            self.files[name] = content
        else:
            name = self._add(name, partial(copy_file, file))
        self._weights.append(name)
        result.run.setdefault("checkpoints", {}).setdefault(cell, {})[stage] = name

    def add_artifacts(self, result: Result) -> None:
        entries = result.run.get("artifacts", [])
        for entry, artifact in [(entry, result.read_artifact(entry)) for entry in entries]:
            entry["file"] = self._add(entry["file"], artifact.save)
            if entry.get("module"):
                self._weights.append(entry["file"])
            if entry["folder"]:
                self._list_folder(entry["folder"])

    def _list_folder(self, folder: str) -> None:
        """A probe has written it in place. What was put into it after an earlier run is not ours."""
        known = [name for name in self._held.files if name.startswith(f"{folder}/")]
        for name in known or [f"{folder}/{name}" for name in listing(self._folder / folder)]:
            self.files[name] = digest_file(self._folder / name)

    def add_tables(self, result: Result, outputs: Iterable[dict[str, Any]]) -> None:
        table = storable(result.metrics)
        if columns := long_integers(result.metrics):
            result.run["long_integers"] = columns

        def write_table(path: Path) -> None:
            with atomic(path) as temporary:
                table.to_parquet(temporary, index=False)

        self._add("metrics.parquet", write_table)
        self._add_text("metrics.csv", spreadsheet(table))
        lines = [json.dumps(output, ensure_ascii=False) + "\n" for output in outputs]
        result.run["outputs"] = len(lines)
        self._add_text("outputs.jsonl", "".join(lines).translate(_LINE_BREAKS))
        self._add_text("findings.json", json.dumps(result.findings, ensure_ascii=False))

    def add_report(self, result: Result) -> list[str]:
        """Returns what could not be drawn."""
        from probekit.report.page import render

        page = render(for_page(result))
        for number, (title, figure) in enumerate(page.figures, 1):
            for suffix in dict.fromkeys(("svg", "png", *Styles.of(result.run).formats)):
                self._add(f"figures/{number:02}-{slug(title)}.{suffix}", figure.save)
        self._add_text(REPORT, page.html)
        return page.problems

    def _add_text(self, name: str, text: str) -> None:
        self._add(name, partial(write_text, text=text))

    def _add(self, wanted: str, write: Callable[[Path], object]) -> str:
        """Returns the name that the file gets, which is another if what has that name must stay."""
        name, path = wanted, PurePosixPath(wanted)
        file = self._swap.new / wanted
        write(file)
        others = (str(path.with_stem(f"{path.stem}+{number}")) for number in count(2))
        while self._must_stay(name, file):
            name = next(others)
        if name != wanted:
            file = file.replace(self._swap.new / name)
            read = self._held.is_read(wanted)
            why = "the recipe reads it" if read else "it is not as probekit left it"
            if name not in self._held.files:
                self.notes.append(f"{wanted} stays as it is, because {why}. The new one is {name}.")
        self.files[name] = digest_file(file)
        return name

    def _must_stay(self, name: str, new: Path) -> bool:
        """A figure may have been edited for a paper. Other files are needed under their own names."""
        if name in self.files:
            return True
        if not os.path.lexists(self._folder / name):
            return False
        if self._held.is_read(name):
            return not matches(self._folder / name, digest_file(new))
        ours = self._held.is_intact(name) or name in self._held.doubtful
        return name.startswith("figures/") and not ours and not _begins(self._folder / name, new)

    def commit(self, run: dict[str, Any], replace: bool = False) -> None:
        """With `replace`, old weights are deleted even if the new result does not have them."""
        arriving = {
            name: content
            for name, content in self.files.items()
            if (self._swap.new / name).exists() and not matches(self._folder / name, content)
        }
        dropped = {*self._held.files, *self._held.doubtful} - self.files.keys()
        leaving, spared = [], []
        for name in sorted({*arriving, *dropped}):
            if not os.path.lexists(self._folder / name) or self._held.is_read(name):
                continue
            if self._is_expendable(name, replace):
                leaving.append(name)
            elif name in arriving or name in self._held.doubtful or self._held.is_intact(name):
                spared.append(name)
        text = json.dumps(run | {"files": self.files}, indent=1, ensure_ascii=False)
        self._swap.carry_out(text, arriving, leaving, spared)
        if spared:
            self.notes.append(
                f"Moved into {KEPT}/, because they may hold what the new result does not: "
                f"{first_few(spared, 3)}."
            )

    def _is_expendable(self, name: str, replace: bool) -> bool:
        file = self._folder / name
        if not self._held.is_intact(name):  # but it may only have been cut off
            alike = (other for other in self.files if PurePosixPath(other).name == file.name)
            return any(_begins(file, self._new_file(other)) for other in alike)
        if name in self._held.weights and not replace:
            try:
                return digest_tensors(file) in self._new_weights
            except OSError:
                return False
        return True

    @cached_property
    def _new_weights(self) -> set[str]:
        return {digest_tensors(self._new_file(name)) for name in self._weights}

    def _new_file(self, name: str) -> Path:
        return checked(self._folder, {"files": self.files}, name)


def set_aside(held: Holdings, result: Result, weights: Mapping[tuple[str, str], Path]) -> list[str]:
    """Put what a run has trained into `kept`, unless the folder has it. Returns the new files."""
    writers: dict[str, Callable[[Path], object]] = {}
    for (cell, stage), file in weights.items():
        writers[_weights_name(cell, stage)] = partial(copy_file, file)
    for entry in saved_modules(result.run):
        writers[entry["file"]] = result.read_artifact(entry).save
    if not writers:
        return []
    known = {digest_tensors(held.folder / name) for name in held.weights if held.is_intact(name)}
    added = []
    for name, write in writers.items():
        write(file := free_name(held.folder / KEPT / name))
        if digest_tensors(file) in known:
            file.unlink()
            remove_if_empty(file.parent, held.folder / KEPT)
        else:
            added.append(file.relative_to(held.folder).as_posix())
    return added


def _weights_name(cell: str, stage: str) -> str:
    return f"checkpoints/cell-{slug(f'{cell} {stage}')}-{digest(cell, stage)[:8]}.safetensors"


def _begins(part: Path, whole: Path) -> bool:
    """Whether `whole` begins with all that `part` holds."""
    if not part.is_file():
        return False
    with part.open("rb") as short, whole.open("rb") as long:
        chunks = iter(partial(short.read, _CHUNK), b"")
        return all(chunk == long.read(len(chunk)) for chunk in chunks)
