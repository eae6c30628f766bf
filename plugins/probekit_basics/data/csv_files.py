"""Rows from a CSV or TSV: its delimiter, its header and its quotation marks."""

import csv
import io
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import probekit as pk
from probekit import kit
from probekit_basics.data.shaping import Placed, folded

_DELIMITERS = (",", "\t", ";", "|")
_TITLE_ROWS = 20
Numbered = list[tuple[int, list[str]]]
"""The cells of each row, after the line on which it starts."""


class _Line(NamedTuple):
    """One of the first lines, as one delimiter divides it."""

    delimiter: str
    number: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(not _blank(cell) for cell in self.cells)


def csv_rows(
    text: str,
    path: Path,
    required: Sequence[str],
    columns: Sequence[str] | None,
    quoted: bool | None,
) -> Placed:
    """Each row that is not blank, with its place."""
    if not text.strip():
        return []
    limit = csv.field_size_limit(2**31 - 1)
    try:
        delimiter, start, header = _layout(text, path, required, columns)
        # A leading space is part of an answer such as " Mary", unless the header has them too.
        spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
        dialect = {"delimiter": delimiter, "skipinitialspace": spaced}
        if quoted is None and delimiter == "\t":
            rows = _tsv_rows(text, path, start, dialect)
        else:
            rows = _rows(text, path, start, quoted is not False, dialect)
    finally:
        csv.field_size_limit(limit)
    names = [name.strip() for name in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise pk.InputError(f'{path} has two columns called "{repeated[0]}".')
    records = []
    for line, cells in rows:
        if all(map(_blank, cells)):
            continue
        if not columns and [cell.strip() for cell in cells] == names:
            cure = f"If it is a row of data, give `columns: [{', '.join(names)}]`."
            if len(names) == 1:  # a list of words may well hold "word"
                problem = f"{path}, line {line} equals the header."
                raise pk.InputError(f"{problem} {cure} If not, delete it.")
            pk.note(f"{path.name}, line {line} equals the header, and was left out. {cure}")
            continue
        if not all(map(_blank, cells[len(names) :])):
            raise pk.InputError(
                f"{path}, line {line} has {len(cells)} cells for {len(names)} columns. "
                f"A text that holds {delimiter!r} must stand in double quotes."
            )
        record = {name: cell_value(cell) for name, cell in zip(names, cells, strict=False) if name}
        records.append((f"line {line}", dict.fromkeys(filter(None, names)) | record))
    return records


def cell_value(cell: str | None) -> str | None:
    """None if it is empty. A cell that starts as a number or a list does is marked as untyped."""
    if not cell:
        return None
    return kit.Untyped(cell) if cell[0] in "0123456789[" else cell


def _blank(cell: str) -> bool:
    return not cell.strip()


def _layout(
    text: str, path: Path, required: Sequence[str], columns: Sequence[str] | None
) -> tuple[str, int, Sequence[str]]:
    """The delimiter, the lines before the data, and the header."""
    order = sorted(_DELIMITERS, key=lambda d: d != ("\t" if path.suffix.lower() == ".tsv" else ","))
    written = ((n, line) for n, line in enumerate(io.StringIO(text), 1) if line.strip())
    try:
        lines = [
            _Line(delimiter, number, next(csv.reader([line], delimiter=delimiter)))
            for number, line in islice(written, _TITLE_ROWS)
            for delimiter in order
        ]
    except csv.Error as error:
        raise pk.InputError(f"{path} cannot be read as a table: {error}.") from None
    firsts = lines[: len(order)]
    if columns:
        first = min(firsts, key=lambda line: abs(len(line.cells) - len(columns)))
        has_header = list(map(folded, first.cells)) == list(map(folded, columns))
        delimiter = first.delimiter if len(columns) > 1 else order[0]
        return delimiter, first.number if has_header else 0, columns

    def fit(line: _Line) -> tuple[int, int]:
        names = [folded(cell.strip().strip('"')) for cell in line.cells]
        return sum(folded(name) in names for name in required), line.filled

    candidates = [*firsts, *(line for line in lines[len(order) :] if _follows_titles(line, lines))]
    header = max(candidates, key=fit)
    if required and not fit(header)[0]:
        raise pk.InputError(
            f'{path} has no column "{required[0]}". {kit.suggest(required[0], header.cells)} '
            "If the file has no header, name its columns in `columns`. If there are lines above "
            "the header, delete them."
        )
    return header.delimiter, header.number, [cell.replace('"', "") for cell in header.cells]


def _follows_titles(header: _Line, lines: Sequence[_Line]) -> bool:
    """Whether no line above could be a row of the same table. Only then can this be its header.

    A title is narrower than the table. It is one cell at the left, or an empty line sets it off.
    """
    alike = [line for line in lines if line.delimiter == header.delimiter and line.filled]
    above = [line for line in alike if line.number < header.number]
    below = [line for line in alike if line.number > header.number]
    if not below or (len(below[0].cells) == 1 and len(header.cells) > 1):
        return not above
    set_off = all(line.number < header.number - 1 for line in above)
    for line in above:
        one_cell = line.filled == 1 and not _blank(line.cells[0])
        if line.filled >= header.filled or not (one_cell or set_off):
            return False
    return True


def _tsv_rows(text: str, path: Path, start: int, dialect: dict[str, Any]) -> Numbered:
    """Spreadsheets quote the cells of a TSV. In corpora a quotation mark is only text."""
    plain = _rows(text, path, start, False, dialect)
    try:
        unwrapped = _rows(text, path, start, True, dialect)
    except pk.InputError:
        return plain
    if unwrapped == plain:
        return plain
    if len(unwrapped) < len(plain):
        # Two stray quotation marks in a corpus enclose whole rows, and a cell's own lines are none.
        widths = {len(cells) for _, cells in plain if cells}
        if len(widths) > 1:
            return unwrapped
        if widths != {1}:
            return plain
    pairs = zip(plain, unwrapped, strict=False)
    changed = [(line, cells) for (line, cells), (_, other) in pairs if cells != other]
    escapes = any('""' in cell.strip()[1:-1] for _, cells in changed for cell in cells)
    holds_tab = any("\t" in cell for _, cells in unwrapped for cell in cells)
    quoted_header = start > 0 and '"' in text.split("\n", start)[start - 1]
    if escapes or holds_tab or quoted_header:
        return unwrapped
    raise pk.InputError(
        f"{path}, line {changed[0][0]} has a cell in double quotes. Give `quoted: true` if they only "
        "wrap it, as a spreadsheet writes them, or `quoted: false` if they are part of its text."
    )


def _rows(text: str, path: Path, start: int, quoted: bool, dialect: dict[str, Any]) -> Numbered:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    lines = islice(io.StringIO(text), start, None)
    reader = csv.reader(lines, strict=True, quoting=quoting, **dialect)
    rows: Numbered = []
    line = start + 1
    try:
        for cells in reader:
            rows.append((line, cells))
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise pk.InputError(
            f"{path}, line {line}: {error}. A quoted text must end with a double quote, and "
            "one inside it is written twice."
        ) from None
    return rows
