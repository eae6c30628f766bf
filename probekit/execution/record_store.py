"""Finished records, kept in the result folder so that the same command goes on where it stopped."""

import json
import time
from collections.abc import Container
from pathlib import Path

from probekit.ground.digests import digest_bytes
from probekit.ground.storage import write_text
from probekit.stages.record import Record

_PERIOD = 1.0


class RecordStore:
    """Records are written in lots, so that a cell costs far less than a file. The name of
    each lot ends in its digest."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._written = folder, time.monotonic()
        self._waiting: dict[str, object] = {}
        self._seconds = 0.0

    def read(self, wanted: Container[str]) -> dict[str, Record]:
        records: dict[str, Record] = {}
        if not self._folder:
            return records
        for file in sorted(self._folder.glob("*.json")):
            content = file.read_bytes()
            if file.stem.endswith(digest_bytes(content)[:32]):  # damaged work is done again
                stored = json.loads(content)
                records |= {
                    key: Record(**fields) for key, fields in stored.items() if key in wanted
                }
        return records

    def add(self, key: str, record: Record) -> None:
        if self._folder:
            self._waiting[key] = vars(record)
            self._seconds += record.seconds
            if time.monotonic() - self._written >= _PERIOD or record.seconds >= _PERIOD:
                self.flush()

    def settle(self) -> None:
        """A job has ended, and the next record may be long in coming."""
        if self._seconds >= _PERIOD / 10:
            self.flush()

    def flush(self) -> None:
        if self._folder and self._waiting:
            text = json.dumps(self._waiting)
            name = f"{time.time_ns()}-{digest_bytes(text.encode())[:32]}.json"
            write_text(self._folder / name, text)
            self._waiting, self._seconds = {}, 0
        self._written = time.monotonic()
