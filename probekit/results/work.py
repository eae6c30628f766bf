"""The part of a result folder that a run writes while it works, and clears when it has finished."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from probekit.ground.storage import discard, remove_if_empty, unfinished, write_text

_STORED = re.compile(r"\d+-[0-9a-f]+\.json|[0-9a-f]{32}\.(safetensors|partial)|fresh")


class Work:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.records = folder / "work" / "records"
        self.texts = folder / "work" / "texts"
        """What `generate` stages wrote, apart from what their probes made of it."""
        self.pieces = folder / "work" / "pieces"
        """The finished batches of cells that are not finished."""
        self.scratch = folder / "work" / "forks"
        self.files = folder / "files"
        """Where probes make their folders."""
        self._settled = folder / "work" / "files.json"
        """Names the folders in `files` that were there before the work began."""
        self._fresh = self.scratch / "fresh"

    @property
    def is_fresh(self) -> bool:
        """It began under `--fresh`, so a run that goes on from it takes nothing from the cache."""
        return self._fresh.exists()

    def begin(self, fresh: bool, listed: Collection[str]) -> None:
        """`listed` are the files of the result that the folder holds."""
        self._clear_unfinished()
        if fresh:
            write_text(self._fresh, "")
            self._clear(self.records, self.texts, self.pieces)
            self._clear(self.scratch / "checkpoints", self.scratch, but=self._fresh)
        loose = self._loose() - {name.split("/")[1] for name in listed if name.startswith("files/")}
        write_text(self._settled, json.dumps(sorted(self._folders() - loose)))

    def finish(self, used: Collection[str], retry: bool) -> None:
        """`used` names the folders that finished work refers to. With `retry`, a cell has failed,
        and what its next try can go on from is kept."""
        self._clear_unfinished()
        for name in self._loose() - set(used):
            discard(self.files / name)
        remove_if_empty(self.files)
        if not retry:
            self._clear(self.pieces, self.scratch / "checkpoints", self.scratch)
            self._settled.unlink(missing_ok=True)

    def _folders(self) -> set[str]:
        return {path.name for path in self.files.glob("[0-9a-f]" * 12)}

    def _loose(self) -> set[str]:
        """The folders that probes have made since the work began."""
        with suppress(OSError, ValueError):
            return self._folders() - set(json.loads(self._settled.read_bytes()))
        return set()

    def _clear_unfinished(self) -> None:
        """The folder is locked, so whoever was writing these has ended."""
        names = ("", "figures", "checkpoints", "artifacts", "work")
        places = (self.records, self.texts, self.pieces, self.scratch, self.scratch / "checkpoints")
        for folder in (*(self._folder / name for name in names), *places):
            for path in unfinished(folder):
                discard(path)

    def _clear(self, *folders: Path, but: Path | None = None) -> None:
        for folder in folders:
            for file in list(folder.glob("*")):
                if _STORED.fullmatch(file.name) and file != but:
                    file.unlink()
        remove_if_empty(*folders)
