"""A table while it is shaped: its columns, and where each row was written."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import probekit as pk
from probekit import kit
from probekit_basics.data.cells import Cells, Indices, Numbered, Records, taken
from probekit_basics.data.origins import Origins

_LARGE = 100_000  # rows; a CSV with more is left in its columns
_FED = {"ids", "input"}


class Written(NamedTuple):
    """Rows as their source gives them."""

    columns: Mapping[str, Sequence[Any]]
    places: Sequence[str]
    """How an error names each row: `facts.csv, line 2`. No two are equal."""
    outer: Collection[str] = ()
    """The columns that the source has once for all its rows."""

    @classmethod
    def of(cls, records: Sequence[Mapping[str, Any]], places: Sequence[str]) -> "Written":
        """A key that a record lacks is None there."""
        keys = dict.fromkeys(key for record in records for key in record)
        return cls({key: [record.get(key) for record in records] for key in keys}, places)

    @classmethod
    def numbered(cls, records: Sequence[Mapping[str, Any]], origin: object) -> "Written":
        return cls.of(records, Numbered(f"{origin}, row ", np.arange(1, len(records) + 1)))


def folded(name: str) -> str:
    return name.strip().casefold()


class Sheet:
    """The columns `wanted` are found in any letter case, and spelt as asked. The paths in its cells
    start at `folder`. A row without an id is called by `prefix` and its number."""

    def __init__(
        self,
        origin: str,
        rows: Written,
        wanted: Sequence[str] = (),
        folder: Path = Path(),
        prefix: str = "",
    ) -> None:
        if not rows.places:
            raise pk.InputError(f"{origin} has no rows.")
        self.origin, self.folder, self.places = origin, folder, rows.places
        self.columns: dict[str, Sequence[Any]] = dict(rows.columns)
        for column in (name for name in wanted if name not in rows.columns):
            alike = [key for key in rows.columns if folded(str(key)) == folded(column)]
            if len(alike) > 1:
                raise pk.InputError(f'{origin}: "{column}" could be "{alike[0]}" or "{alike[1]}".')
            if alike:
                self.columns[column] = rows.columns[alike[0]]
        self._written = {k: v for k, v in rows.columns.items() if k not in rows.outer}
        self.is_csv = any(isinstance(column, Cells) for column in self.columns.values())
        self.marks: dict[str, Sequence[Any]] = {"number": Numbered(prefix, np.arange(len(self)))}
        """What follows each row, and is no column of its example. Rows that `repeat` has made of one
        have the same `number`, and each its own `copy`, from 0."""
        self.present: dict[str, set[str]] = {}
        """The values that `select` found in each column, kept or not."""

    def __len__(self) -> int:
        return len(self.places)

    @property
    def records(self) -> Records:
        return Records(self.columns, len(self))

    def reading(self, paths: Iterable[str]) -> Records:
        """The rows, with only the columns at which these dotted paths can start."""
        paths = list(paths)
        starts = [key for key in self.columns if any(f"{p}.".startswith(f"{key}.") for p in paths)]
        return Records({key: self.columns[key] for key in starts}, len(self))

    def keep(self, indices: Indices) -> None:
        self.places = taken(self.places, indices)
        tables = self.columns, self.marks, self._written
        distinct = {id(column): column for table in tables for column in table.values()}
        kept = {key: taken(column, indices) for key, column in distinct.items()}
        self.columns, self.marks, self._written = (
            {name: kept[id(column)] for name, column in table.items()} for table in tables
        )

    def part(self, indices: Indices) -> "Sheet":
        other = copy.copy(self)
        other.keep(indices)
        return other

    def keep_first(self, limit: int | None) -> None:
        """The rows that were made of one count as one."""
        if limit is not None and "copy" in self.marks:
            firsts = set(list(dict.fromkeys(self.marks["number"]))[:limit])
            limit = sum(number in firsts for number in self.marks["number"])
        if limit is not None and limit < len(self):
            self.keep(range(limit))

    def repeat(self, counts: Sequence[int]) -> None:
        """Make so many rows of each."""
        self.keep(np.repeat(np.arange(len(self)), counts))
        made: dict[str, int] = {}
        copies = []
        for number in self.marks["number"]:
            made[number] = made.get(number, -1) + 1
            copies.append(made[number])
        self.marks["copy"] = copies

    def column(self, name: str) -> Sequence[Any]:
        """Every row's value of a column, a path or a template. One that is blank counts as missing."""
        whole = self.columns.get(name)
        if isinstance(whole, Cells) and not whole.has_blanks():
            return whole
        column = kit.Column(name)
        try:
            values = column.values(self.reading([name, *column.fields]), self.places.__getitem__)
        except pk.InputError:  # the message's hint needs all the columns
            values = column.values(self.records, self.places.__getitem__, self.origin)
        for index, value in enumerate(values):
            if isinstance(value, str) and not value.strip():
                raise pk.InputError(f'{self.places[index]}: there is no value in "{name}".')
        return values

    def select(self, where: Mapping[str, Any]) -> None:
        """Keep the rows that have these values."""
        kept = np.ones(len(self), bool)
        for name, wanted in where.items():
            column = kit.Column(name)
            rows = self.reading([name, *column.fields])
            if not any(map(column.exists, rows)):
                self.column(name)  # to say that there is no such column
            spellings, choices = [_spelling(column.of(row)) for row in rows], _choices(wanted)
            self.present[name] = set(spellings)
            kept &= np.array([text in choices for text in spellings])
        if not kept.any():
            require_present(where, [self], self.origin)
            raise pk.InputError(
                f"No row of {self.origin} has all the values that `where` asks for."
            )
        if not kept.all():
            self.keep(np.flatnonzero(kept))

    def examples(self) -> pk.Examples:
        """Of a sheet that has the column `id`."""
        if len(self) <= _LARGE or not self._needs_no_checks():
            return pk.Examples(self.records, self.places, self._origins())
        ids, places = self.columns["id"], self.places
        plain = {"id": Cells(ids.texts, str)} if isinstance(ids, Cells) else {}
        records = Records(self.columns | plain, len(self))
        return kit.LazyExamples(lambda: (records, places), records.digest, self._origins())

    def _origins(self) -> Origins:
        written = self._written
        if "folder" in self.marks:  # equal paths in two folders are other pictures
            written = written | {"(folder)": self.marks["folder"]}
        return Origins(Records(written, len(self)), self.marks.get("without_shots"))

    def _needs_no_checks(self) -> bool:
        """Whether `pk.Examples` would take every row as it is: with a text, and an id of its own."""
        ids, texts = self.columns["id"], self.columns.get("text", [None])
        if not self.is_csv or "input_ids" in self.columns:
            return False
        if not all(isinstance(self.columns[name], Cells) for name in self.columns.keys() & _FED):
            return False
        if not isinstance(texts, Cells) and not all(isinstance(text, str) for text in texts):
            return False
        if isinstance(ids, Cells):
            return ids.are_distinct()
        return isinstance(ids, Numbered)


def require_present(where: Mapping[str, Any], sheets: Iterable[Sheet], origin: str) -> None:
    """Refuse a value of `where` that none of the sheets had. It asks no more of them than it must."""
    present: dict[str, set[str]] = {name: set() for name in where}
    for sheet in sheets:
        for name in where:
            present[name] |= sheet.present[name]
        if all(_choices(wanted) <= present[name] for name, wanted in where.items()):
            return
    for name, wanted in where.items():
        if missing := _choices(wanted) - present[name]:
            hint = kit.suggest(min(missing), sorted(present[name]))
            raise pk.InputError(f'No row of {origin} has "{min(missing)}" in "{name}". {hint}')


def _choices(wanted: Any) -> set[str]:
    return {_spelling(value) for value in (wanted if isinstance(wanted, list) else [wanted])}


def _spelling(value: Any) -> str:
    """The same for a value as JSON has it, and as a CSV or a spreadsheet writes it."""
    text = "null" if value is None else str(value).strip()
    if text.lower() in ("true", "false"):
        return text.lower()
    return text.removesuffix(".0") if text.removesuffix(".0").lstrip("-").isdecimal() else text
