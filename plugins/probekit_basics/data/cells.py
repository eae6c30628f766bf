"""Columns that cost no Python object for each row, so that a file of millions of rows fits."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from probekit import kit

Record = dict[str, Any]
Indices = Sequence[int] | np.ndarray
BLOCK = 8192
"""How many rows are turned into Python objects at a time."""


def cell_value(cell: str | None) -> str | None:
    """None if it is empty. A cell that starts as a number or a list does is marked as untyped."""
    if not cell:
        return None
    return kit.Untyped(cell) if cell[0] in "0123456789[" else cell


class Cells(Sequence[Any]):
    """A column of a CSV, held by Arrow. Each member is what `read` makes of its text."""

    def __init__(self, texts: Any, read: Callable[[str], Any] = cell_value) -> None:
        self.texts, self.read = texts, read

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(map(self.read, self.texts[index].to_pylist()))
        return self.read(self.texts[index].as_py())

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(_blocks(self))

    def has_blanks(self) -> bool:
        import pyarrow.compute as pc

        empty = pc.min(pc.binary_length(self.texts)).as_py() == 0
        return empty or bool(pc.any(pc.utf8_is_space(self.texts)).as_py())

    def is_stripped(self) -> bool:
        import pyarrow.compute as pc

        return bool(pc.utf8_trim_whitespace(self.texts).equals(self.texts))

    def starting_with(self, text: str) -> list[int]:
        import pyarrow.compute as pc

        return np.flatnonzero(pc.starts_with(self.texts, text).to_numpy()).tolist()

    def are_distinct(self) -> bool:
        return len(self.texts.unique()) == len(self)

    def digest(self) -> str:
        """It does not depend on where Arrow has cut the column into chunks."""
        lengths, letters = hashlib.sha256(), hashlib.sha256()
        for chunk in filter(len, self.texts.chunks):
            _, offsets, data = chunk.buffers()
            ends = np.frombuffer(offsets, np.int64, len(chunk) + 1, 8 * chunk.offset)
            lengths.update(np.diff(ends).data)
            letters.update(data[ends[0] : ends[-1]])
        return lengths.hexdigest() + letters.hexdigest()


class Numbered(Sequence[Any]):
    """Texts that differ only in the number at their end, such as `facts.csv, line 7`."""

    def __init__(self, prefix: str, numbers: np.ndarray) -> None:
        self.prefix, self.numbers = prefix, numbers

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [f"{self.prefix}{number}" for number in self.numbers[index].tolist()]
        return f"{self.prefix}{self.numbers[index]}"

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(_blocks(self))

    def digest(self) -> str:
        return self.prefix + hashlib.sha256(self.numbers.astype(np.int64).data).hexdigest()


class Records(Sequence[Any]):
    """The rows of some columns. Each is made when it is asked for, so a change to one is lost."""

    def __init__(self, columns: Mapping[str, Sequence[Any]], length: int) -> None:
        self._columns, self._length = dict(columns), length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        rows = range(self._length)[index]
        parts = [column[index] for column in self._columns.values()]
        if not isinstance(index, slice):
            return dict(zip(self._columns, parts, strict=True))
        if not parts:
            return [{} for _ in rows]
        return [dict(zip(self._columns, row, strict=True)) for row in zip(*parts, strict=True)]

    def __iter__(self) -> Iterator[Record]:
        return chain.from_iterable(_blocks(self))

    def digest(self) -> str:
        total = hashlib.sha256()
        for name, column in self._columns.items():
            total.update(repr(name).encode())
            for part in (
                [column.digest()] if isinstance(column, Cells | Numbered) else _blocks(column)
            ):
                total.update(repr(part).encode())
        return total.hexdigest()[:32]


def taken(column: Sequence[Any], indices: Indices) -> Sequence[Any]:
    """The members at `indices`, as a column of the same kind."""
    if isinstance(column, Numbered):
        return Numbered(column.prefix, column.numbers[np.asarray(indices, np.int64)])
    if not isinstance(column, Cells):
        return [column[index] for index in indices]
    if isinstance(indices, range) and indices.step == 1:  # Arrow's `take` first joins all chunks
        return Cells(column.texts[indices.start : indices.stop], column.read)
    return Cells(column.texts.take(np.asarray(indices, np.int64)), column.read)


def _blocks(column: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (column[start : start + BLOCK] for start in range(0, len(column), BLOCK))
