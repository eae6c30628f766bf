"""Finished work, kept so that the same command goes on where it stopped.

It is written in lots, so that a cell costs far less than a file. The name of each lot ends in its
digest.
"""

import json
import os
import time
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

from probekit.ground import storage
from probekit.ground.digests import digest_bytes
from probekit.results.work import Work
from probekit.stages.journal import TEXTS, Piece
from probekit.stages.record import Record

_PERIOD = 1.0


def checkpoint_seconds() -> float:
    """How long a job works before it stores what it has."""
    return float(os.environ.get("PROBEKIT_CHECKPOINT_SECONDS", 120))


class Store:
    """Without `work` it keeps nothing."""

    def __init__(self, work: Work | None) -> None:
        self._records = _Lots(work.records if work else None)
        self._pieces = _Lots(work.pieces if work else None)
        self._texts = _Lots(work.texts if work else None)
        self._all = self._records, self._pieces, self._texts

    def records(self, wanted: Container[str]) -> dict[str, Record]:
        return {key: Record(**fields) for key, fields in self._records.read(wanted)}

    def pieces(self, wanted: Container[str]) -> dict[str, list[Piece]]:
        pieces: dict[str, list[Piece]] = {}
        for key, listed in (*self._pieces.read(wanted), *self._texts.read(wanted)):
            pieces.setdefault(key, []).extend(Piece(**fields) for fields in listed)
        return pieces

    def add(self, key: str, record: Record) -> None:
        if self._records.folder:
            self._records.waiting[key] = vars(record)
            self._records.seconds += record.seconds
            self._records.flush_after(_PERIOD)

    def add_pieces(self, pieces: Iterable[tuple[str, Piece]]) -> None:
        for key, piece in pieces:
            lots = self._texts if piece.task == TEXTS else self._pieces
            if lots.folder:
                lots.waiting.setdefault(key, []).append(vars(piece))
                lots.seconds += piece.seconds
        for lots in (self._texts, self._pieces):
            lots.flush_after(min(_PERIOD, checkpoint_seconds()))

    def settle(self) -> None:
        """A job has ended, and the next record may be long in coming."""
        for lots in self._all:
            if lots.seconds >= _PERIOD / 10:
                lots.flush()

    def flush(self) -> None:
        for lots in self._all:
            lots.flush()


class _Lots:
    def __init__(self, folder: Path | None) -> None:
        self.folder, self._written = folder, time.monotonic()
        self.waiting: dict[str, Any] = {}
        self.seconds = 0.0
        """The time that the waiting work took."""

    def read(self, wanted: Container[str]) -> Iterator[tuple[str, Any]]:
        if not self.folder:
            return
        for file in sorted(self.folder.glob("*.json")):
            content = file.read_bytes()
            if file.stem.endswith(digest_bytes(content)[:32]):  # damaged work is done again
                yield from (pair for pair in json.loads(content).items() if pair[0] in wanted)

    def flush_after(self, period: float) -> None:
        if max(time.monotonic() - self._written, self.seconds) >= period:
            self.flush()

    def flush(self) -> None:
        if self.folder and self.waiting:
            text = json.dumps(self.waiting)
            name = f"{time.time_ns()}-{digest_bytes(text.encode())[:32]}.json"
            storage.write_text(self.folder / name, text)
            self.waiting, self.seconds = {}, 0
        self._written = time.monotonic()
