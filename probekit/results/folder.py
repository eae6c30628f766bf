"""Writing a result folder. `run.json` says `complete` only when every other file is in place."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from probekit.digests import digest
from probekit.errors import InputError, StorageError
from probekit.report.spreadsheet import spreadsheet
from probekit.report.style import FORMATS, Styles
from probekit.results.result import FORMAT, Damaged, Result, read_run
from probekit.storage import UNFINISHED, atomic, write_text

_FINALS = (
    "metrics.parquet",
    "metrics.csv",
    "outputs.jsonl",
    "findings.json",
    "report.html",
    "checkpoints/cell-*.safetensors",
    "artifacts/*.safetensors",
)
_FIGURES = tuple(f"figures/[0-9][0-9]*-*.{each}" for each in FORMATS)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self.records = self.path / "work" / "records"
        self.scratch = self.path / "work" / "forks"
        self.files = self.path / "files"
        self._origin = self.path / "work" / "origin.json"

    def require_usable(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Results need a folder.")
        if (self.path / "run.json").exists():
            try:
                read_run(self.path)
            except Damaged:
                if not self._looks_ours():
                    raise InputError(
                        f"{self.path} is not a result folder: it has no readable run.json."
                    ) from None
            return
        if self._origin.exists():
            return
        names = (each.name for each in self.path.glob("*"))
        if others := sorted(
            n for n in names if n not in (".lock", ".DS_Store") and not n.startswith(UNFINISHED)
        ):
            raise InputError(
                f'{self.path} holds other things, such as "{others[0]}". Choose a new or empty folder.'
            )

    def _looks_ours(self) -> bool:
        """Then a run may replace its damaged `run.json`."""
        tables = all((self.path / name).exists() for name in ("metrics.parquet", "findings.json"))
        return tables or self._origin.exists()

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(
                f"Another run is using {self.path}. Wait for it, or choose another folder."
            ) from None
        except OSError as error:
            raise StorageError(f"Could not write in {self.path}: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def writing(self, fresh: bool, recipe: Path | None) -> Iterator[None]:
        """Hold the folder for a run. An earlier run's tables go at once, lest they pass for new."""
        with self.locked():
            self.require_usable()
            write_text(self.path / "run.json", json.dumps({"format": FORMAT, "complete": False}))
            self._remove(*_FINALS, *_FIGURES, f"**/{UNFINISHED}*")
            if fresh and self.records.parent.exists():
                shutil.rmtree(self.records.parent)
            write_text(self._origin, json.dumps(recipe and str(recipe)))
            yield

    def require_same_origin(self, recipe: Path | None) -> None:
        """Two recipes of one name would get the same folder by default."""
        try:
            other = json.loads(self._origin.read_bytes())
        except (OSError, ValueError):
            return
        if other and Path(other) != recipe and Path(other).exists():
            raise InputError(f"{self.path} holds the results of {other}. Give --out.")

    def _remove(self, *patterns: str) -> None:
        for file in [file for pattern in patterns for file in self.path.glob(pattern)]:
            file.unlink()

    def keep_checkpoint(self, result: Result, cell: str, stage: str, source: Path) -> None:
        name = f"checkpoints/cell-{_slug(f'{cell} {stage}')}-{digest(cell, stage)[:8]}.safetensors"
        with atomic(self.path / name) as temporary:
            shutil.copyfile(source, temporary)
        result.run.setdefault("checkpoints", {}).setdefault(cell, {})[stage] = name

    def write(self, result: Result, outputs: Iterable[dict[str, Any]]) -> None:
        result.folder, entries = self.path, result.run.get("artifacts", [])
        for entry in entries:
            result.read_artifact(entry).save(self.path / entry["file"])
        kept = {self.path / entry["folder"] for entry in entries if entry["folder"]}
        if all(cell["status"] == "ok" for cell in result.run["cells"]):  # else kept for a retry
            for unused in set(self.files.glob("[0-9a-f]" * 12)) - kept:
                shutil.rmtree(unused)
        with atomic(self.path / "metrics.parquet") as temporary:
            result.metrics.to_parquet(temporary, index=False)
        write_text(self.path / "metrics.csv", spreadsheet(result.metrics))
        lines = [json.dumps(output, ensure_ascii=False) + "\n" for output in outputs]
        result.run["outputs"] = len(lines)
        write_text(self.path / "outputs.jsonl", "".join(lines).translate(_LINE_BREAKS))
        write_text(self.path / "findings.json", json.dumps(result.findings, ensure_ascii=False))
        failed = [
            f"{f['title']}: {f['caption']}" for f in result.findings if f["kind"] == "problem"
        ]
        result.run["problems"] += failed + self.write_report(result)
        result.run["complete"] = True
        write_text(self.path / "run.json", json.dumps(result.run, indent=1, ensure_ascii=False))

    def write_report(self, result: Result) -> list[str]:
        """Returns what could not be drawn."""
        from probekit.report.page import render

        page = render(result)
        self._remove(*_FIGURES)
        for number, (title, figure) in enumerate(page.figures, 1):
            for suffix in dict.fromkeys(("svg", "png", *Styles.of(result.run).formats)):
                figure.save(self.path / f"figures/{number:02}-{_slug(title)}.{suffix}")
        write_text(self.path / "report.html", page.html)
        return page.problems


# JSON leaves these as they are, and some readers of lines break at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def _slug(text: str) -> str:
    return re.sub(r"[\W_]+", "-", text.lower()).strip("-")[:60]
