"""Writing a result folder. What it holds stays whole until a new result is complete."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from probekit.ground.errors import InputError, StorageError
from probekit.ground.storage import unfinished, write_text
from probekit.ground.words import first_few
from probekit.results.draft import Draft, set_aside
from probekit.results.holdings import (
    NOTE,
    Holdings,
    Newcomer,
    origin_entry,
    other_recipe_file,
    write_note,
)
from probekit.results.lock import LEASE, LOCK, locked
from probekit.results.manifest import FORMAT, REPORT, Damaged, read_run
from probekit.results.result import Result, load
from probekit.results.swap import Swap
from probekit.results.work import Work


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self.work = Work(self.path)

    def require_usable(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Results need a folder.")
        noted = (self.path / NOTE).exists()
        if (self.path / "run.json").exists():
            try:
                read_run(self.path)
            except Damaged:  # a run may replace it, if the folder looks like ours
                tables = (self.path / name for name in ("metrics.parquet", "findings.json"))
                if not noted and not all(table.exists() for table in tables):
                    raise InputError(
                        f"{self.path} is not a result folder: it has no readable run.json."
                    ) from None
            return
        if noted:
            return
        harmless = [self.path / name for name in (LOCK, LEASE, ".DS_Store")] + unfinished(self.path)
        if others := sorted(path.name for path in self.path.glob("*") if path not in harmless):
            raise InputError(
                f'{self.path} holds other things, such as "{others[0]}". Choose a new or empty folder.'
            )

    def require_same_file(self, recipe: Path | None) -> None:
        """Two recipes of one name would get the same folder by default."""
        if recipe and (other := other_recipe_file(self.path, recipe)):
            raise InputError(f"{self.path} holds the results of {other}. Give --out, or --replace.")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with locked(self.path) as self._is_held:
            Swap(self.path).settle()
            try:
                yield
            finally:
                if self._is_held():
                    Swap(self.path).settle()

    def _require_held(self) -> None:
        if not self._is_held():
            raise StorageError(
                f"Another run took over {self.path} while this one was suspended, so this one has "
                "written no result. Run the command again."
            )

    @contextmanager
    def held_for(self, new: Newcomer, fresh: bool) -> Iterator[None]:
        """Hold the folder for a run, or refuse the run if it would cost what the folder has."""
        with self._locked():
            self.require_usable()
            held = Holdings(self.path, new.reads)
            held.require_room(new)
            if not held.files:
                if not (self.path / "run.json").exists():
                    unfinished_run = {"format": FORMAT, "complete": False}
                    write_text(self.path / "run.json", json.dumps(unfinished_run))
                write_note(self.path, {"origin": origin_entry(new, {})}, new.path)
            self.work.begin(fresh, held.files)
            yield

    def write(
        self,
        new: Newcomer,
        result: Result,
        outputs: Iterable[dict[str, Any]],
        weights: Mapping[tuple[str, str], Path],
        resumable: bool,
    ) -> None:
        """`weights` has the checkpoints to save, by cell and stage. With `resumable`, the next run
        goes on from what this one has finished."""
        self._require_held()
        held, run = Holdings(self.path, new.reads), result.run
        if held.has_result and all(cell["status"] == "failed" for cell in run["cells"]):
            run["complete"] = False
            run["notes"].append("Every cell failed, so the folder keeps its earlier result.")
            if not resumable and (files := set_aside(held, result, weights)):
                run["notes"].append(f"What this run trained is in {first_few(files, 3)}.")
            return
        draft = Draft(held)
        result.folder, run["files"] = self.path, draft.files  # analyses may read what is there
        for (cell, stage), file in weights.items():
            draft.add_weights(result, cell, stage, file)
        draft.add_artifacts(result)
        draft.add_tables(result, outputs)
        failed = [
            f"{f['title']}: {f['caption']}" for f in result.findings if f["kind"] == "problem"
        ]
        run["problems"] += failed + draft.add_report(result)
        run |= {"origin": origin_entry(new, run), "complete": True}
        self._require_held()
        draft.commit(run, new.replace)
        write_note(self.path, run, new.path)
        run["notes"] += draft.notes

    def rebuild_report(self) -> Result:
        read_run(self.path)  # so that no lock is left in a folder that is no result
        with self._locked():
            result, held = load(self.path), Holdings(self.path)
            draft = Draft(held)
            for name, digest in held.files.items():
                if name != REPORT and not name.startswith("figures/"):
                    draft.files[name] = digest
            result.run["problems"] = draft.add_report(result)
            self._require_held()
            draft.commit(read_run(self.path))
        result.run["notes"] += draft.notes
        return result
