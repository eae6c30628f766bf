"""Putting one result in the place of another, so that one of them is whole at every moment.

The new files are written beside the old. Then the old ones step aside, where readers still find
them, and the new ones move in. The last to move is `run.json`, and that one rename decides: a swap
that was stopped before it is undone, and one that was stopped after it is finished.
"""

import errno
import json
import os
import shutil
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from probekit.ground.storage import copy_file, remove_if_empty, write_text, writing
from probekit.results.manifest import ARRIVING, LEAVING, SPARED, is_own_name, listing, matches

KEPT = "kept"


class Swap:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.new = folder / ARRIVING
        """Where the files of the new result are written."""
        self._arrivals = self.new.with_name("arrivals.json")

    def carry_out(
        self, run: str, arriving: dict[str, str], leaving: Iterable[str], spared: Iterable[str]
    ) -> None:
        """`run` is the new `run.json`, and `arriving` has the digests of the files in `new`. Those
        that are `leaving` will be deleted, and the `spared` will go into the folder `kept`."""
        write_text(self._arrivals, json.dumps(arriving))
        write_text(self.new / "run.json", run)
        with writing(self._folder):
            for place, names in ((LEAVING, leaving), (SPARED, spared)):
                for name in names:
                    _move(self._folder / name, self._folder / place / name)
            for name in (*arriving, "run.json"):
                _move(self.new / name, self._folder / name)

    def settle(self) -> None:
        """Undo or finish a swap, at whatever moment it was stopped. This too may be stopped."""
        if not self.new.parent.exists():
            return
        with writing(self._folder):
            if (self.new / "run.json").exists():
                self._undo()
            for name in listing(self._folder / SPARED):
                _move(self._folder / SPARED / name, free_name(self._folder / KEPT / name))
            for name in listing(self._folder / LEAVING):
                remove_if_empty(*(self._folder / above for above in Path(name).parents[:-1]))
            shutil.rmtree(self.new.parent)

    def _undo(self) -> None:
        for name, digest in json.loads(self._arrivals.read_bytes()).items():
            arrived = is_own_name(name) and not (self.new / name).exists()
            if arrived and matches(self._folder / name, digest):
                _move(self._folder / name, self.new / name)
        for place in (LEAVING, SPARED):
            for name in listing(self._folder / place):
                home = self._folder / name
                if os.path.lexists(home):  # someone has put a file there since
                    _move(home, free_name(self._folder / KEPT / name))
                _move(self._folder / place / name, home)
        (self.new / "run.json").unlink()


def _move(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        file.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:  # `checkpoints` may be a link to a larger disk
            raise
        copy_file(file, target)
        file.unlink()


def free_name(path: Path) -> Path:
    if not os.path.lexists(path):
        return path
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(other for other in numbered if not os.path.lexists(other))
