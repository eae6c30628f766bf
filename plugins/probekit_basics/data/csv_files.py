"""Rows from a CSV, a TSV or a file of lines: its delimiter, its header and its quotation marks.

Arrow reads the cells of a file that follows RFC 4180. Python's reader takes all others, such as one
with short rows or stray quotation marks, since it can say on which line one goes wrong.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import probekit as pk
from probekit import kit
from probekit_basics.data.cells import BLOCK, Cells, Numbered
from probekit_basics.data.sheet import Written, folded

_DELIMITERS = (",", "\t", ";", "|")
_TITLE_ROWS = 20
_PIECE = 1 << 18  # bytes that are searched at a time, so that no mask has the size of the file
LINE_END = re.compile(rb"\r\n?|\n")
_Row = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""
_Grid = tuple[list[Any], np.ndarray]
"""Arrow's columns, and the line on which each row starts."""


class _Line(NamedTuple):
    """One of the first lines, as one delimiter divides it."""

    delimiter: str
    number: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(not _blank(cell) for cell in self.cells)


class _Body(NamedTuple):
    """A file whose rows follow its first `start` lines."""

    data: bytes
    origin: str
    start: int
    delimiter: str
    spaced: bool
    """Whether a space follows each delimiter."""

    @property
    def offset(self) -> int:
        ends = [0, *(end.end() for end in islice(LINE_END.finditer(self.data), self.start))]
        return ends[-1] if len(ends) > self.start else len(self.data)


def csv_rows(
    data: bytes,
    origin: str,
    suffix: str,
    required: Sequence[str],
    columns: Sequence[str] | None,
    quoted: bool | None,
) -> Written:
    """Each row that is not blank."""
    if not any(line.strip() for line in _lines(data)):
        return Written({}, [])
    limit = csv.field_size_limit(2**31 - 1)
    try:
        delimiter, start, header = _layout(data, origin, suffix, required, columns)
        # A leading space is part of an answer such as " Mary", unless the header has them too.
        spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
        body = _Body(data, origin, start, delimiter, spaced)
        names = [name.strip() for name in header]
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise pk.InputError(f'{origin} has two columns called "{repeated[0]}".')
        if columns and len(columns) == 1 and _is_lines(body, suffix, names[0], quoted):
            lines = islice(enumerate(_lines(data), 1), start, None)
            grid = _gathered(body, ((n, [line.removesuffix("\n")]) for n, line in lines), 1)
        else:
            grid = _cells(body, len(names), quoted)
    finally:
        csv.field_size_limit(limit)
    texts, numbers = _without_filler(grid, names, origin, has_header=not columns)
    cells = {name: Cells(column) for name, column in zip(names, texts, strict=True) if name}
    return Written(cells, Numbered(f"{origin}, line ", numbers))


def _lines(data: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8")


def _is_lines(body: _Body, suffix: str, name: str, quoted: bool | None) -> bool:
    """Whether a file of one column has whole lines for cells. A `.csv` or `.tsv` has not if it shows
    that it was saved as a table: by quoted cells, by empty ones, or by a header of several names."""
    if quoted is not None or suffix not in (".csv", ".tsv"):
        return not quoted
    lines = [line.strip(" \n") for line in islice(_lines(body.data), _TITLE_ROWS) if line.strip()]
    header = re.split("[,;\t|]", lines[0]) if lines else []
    if len(header) > 1 and folded(name) in map(folded, header):
        return False
    padded = all(line.endswith(body.delimiter) for line in lines)
    return not padded and not _quotes_a_cell(body.data, rb"[\r\n]")


def _quotes_a_cell(data: bytes, cell_start: bytes) -> bool:
    return b'"' in data and (data.startswith(b'"') or bool(re.search(cell_start + b'"', data)))


def _cells(body: _Body, width: int, quoted: bool | None) -> _Grid:
    if quoted is None and body.delimiter == "\t":
        if _quotes_a_cell(body.data, rb"[\t\r\n] *"):
            return _gathered(body, _tsv_rows(body), width)
        quoted = False
    quoted = quoted is not False
    return _read_by_arrow(body, width, quoted) or _gathered(body, _rows(body, quoted), width)


def _read_by_arrow(body: _Body, width: int, quoted: bool) -> _Grid | None:
    """None unless Python's reader would find the same cells."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv

    rows = memoryview(body.data)[body.offset :]
    letters = np.frombuffer(rows, np.uint8)
    quoted = quoted and b'"' in body.data
    if body.spaced or (quoted and not _quotes_only_wrap(letters, body.delimiter)):
        return None
    names = [str(number) for number in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(rows),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=body.delimiter,
                quote_char='"' if quoted else False,
                newlines_in_values=quoted,
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except pa.ArrowInvalid:
        return None
    columns, numbers = table.columns, np.arange(len(table)) + body.start + 1
    if quoted and _count_lines(letters) > len(table):  # some cells have several
        if b"\r" in body.data:
            columns = [pc.replace_substring_regex(column, "\r\n?", "\n") for column in columns]
        breaks = sum(pc.count_substring(column, "\n").to_numpy() for column in columns)
        numbers += np.cumsum(breaks) - breaks
    return columns, numbers


def _count_lines(letters: np.ndarray) -> int:
    lines = 1
    for start in range(0, len(letters), _PIECE):
        piece = letters[start : start + _PIECE + 1]
        feeds = piece == ord("\n")
        lines += int(np.count_nonzero(feeds[:-1] | ((piece[:-1] == ord("\r")) & ~feeds[1:])))
    return lines


def _quotes_only_wrap(letters: np.ndarray, delimiter: str) -> bool:
    """Whether each quotation mark starts a cell, ends one, or is doubled inside one."""
    starts = range(0, len(letters) + 1, _PIECE)
    marks = np.concatenate(
        [np.flatnonzero(letters[n : n + _PIECE] == ord('"')) + n for n in starts]
    )
    before, after = marks[0::2] - 1, marks[1::2] + 1
    beside = np.concatenate([letters[before[before >= 0]], letters[after[after < len(letters)]]])
    allowed = list(f'{delimiter}\r\n"'.encode())
    return len(marks) % 2 == 0 and bool(np.isin(beside, allowed).all())


def _gathered(body: _Body, rows: Iterable[_Row], width: int) -> _Grid:
    """A short row is filled up with empty cells."""
    import pyarrow as pa

    rows, numbers = iter(rows), []
    chunks: list[list[Any]] = [[] for _ in range(width)]
    while block := list(islice(rows, BLOCK)):
        for line, cells in block:
            if len(cells) != width:
                if not all(map(_blank, cells[width:])):
                    raise pk.InputError(
                        f"{body.origin}, line {line} has {len(cells)} cells for {width} columns. "
                        f"A text that holds {body.delimiter!r} must stand in double quotes."
                    )
                cells += [""] * width
        numbers += [line for line, _ in block]
        for index, column in enumerate(chunks):
            column.append(pa.array([cells[index] for _, cells in block], pa.large_string()))
    columns = [pa.chunked_array(column, pa.large_string()) for column in chunks]
    return columns, np.array(numbers, np.int64)


def _without_filler(grid: _Grid, names: list[str], origin: str, has_header: bool) -> _Grid:
    """Leave out the blank rows, and those that repeat the header."""
    import pyarrow as pa
    import pyarrow.compute as pc

    columns, numbers = grid
    suspects = np.arange(len(numbers))
    for name, column in sorted(zip(names, columns, strict=True), key=lambda pair: pair[1].nbytes):
        if len(suspects):
            cells = column if len(suspects) == len(column) else column.take(suspects)
            filler = pc.is_in(pc.utf8_trim_whitespace(cells), pa.array(["", name], cells.type))
            suspects = suspects[filler.to_numpy()]
    kept = np.ones(len(numbers), bool)
    for index in suspects.tolist():
        cells = [column[index].as_py().strip() for column in columns]
        repeats = has_header and any(cells) and cells == names
        kept[index] = any(cells) and not repeats
        if repeats:
            cure = f"If it is a row of data, give `columns: [{', '.join(names)}]`."
            where = f"line {numbers[index]} equals the header"
            if len(names) == 1:  # a list of words may well hold "word"
                raise pk.InputError(f"{origin}, {where}. {cure} If not, delete it.")
            pk.note(f"{Path(origin).name}, {where}, and was left out. {cure}")
    if kept.all():
        return grid
    return [column.filter(kept) for column in columns], numbers[kept]


def _blank(cell: str) -> bool:
    return not cell.strip()


def _layout(
    data: bytes, origin: str, suffix: str, required: Sequence[str], columns: Sequence[str] | None
) -> tuple[str, int, Sequence[str]]:
    """The delimiter, the lines before the data, and the header."""
    order = sorted(_DELIMITERS, key=lambda d: d != ("\t" if suffix == ".tsv" else ","))
    written = ((n, line) for n, line in enumerate(_lines(data), 1) if line.strip())
    try:
        lines = [
            _Line(delimiter, number, next(csv.reader([line], delimiter=delimiter)))
            for number, line in islice(written, _TITLE_ROWS)
            for delimiter in order
        ]
    except csv.Error as error:
        raise pk.InputError(f"{origin} cannot be read as a table: {error}.") from None
    firsts = lines[: len(order)]
    if columns:
        first = min(firsts, key=lambda line: abs(len(line.cells) - len(columns)))
        has_header = list(map(folded, first.cells)) == list(map(folded, columns))
        has_header &= len(columns) > 1 or suffix in (".csv", ".tsv")  # a list of words has none
        delimiter = first.delimiter if len(columns) > 1 else order[0]
        return delimiter, first.number if has_header else 0, columns

    def fit(line: _Line) -> tuple[int, int]:
        names = [folded(cell.strip().strip('"')) for cell in line.cells]
        return sum(folded(name) in names for name in required), line.filled

    candidates = [*firsts, *(line for line in lines[len(order) :] if _follows_titles(line, lines))]
    header = max(candidates, key=fit)
    if required and not fit(header)[0]:
        raise pk.InputError(
            f'{origin} has no column "{required[0]}". {kit.suggest(required[0], header.cells)} '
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


def _tsv_rows(body: _Body) -> list[_Row]:
    """Spreadsheets quote the cells of a TSV. In corpora a quotation mark is only text."""
    plain = list(_rows(body, False))
    try:
        unwrapped = list(_rows(body, True))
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
    quoted_header = body.start > 0 and b'"' in body.data[: body.offset].splitlines()[-1]
    if escapes or holds_tab or quoted_header:
        return unwrapped
    raise pk.InputError(
        f"{body.origin}, line {changed[0][0]} has a cell in double quotes. Give `quoted: true` if "
        "they only wrap it, as a spreadsheet writes them, or `quoted: false` if they are part of its "
        "text."
    )


def _rows(body: _Body, quoted: bool) -> Iterator[_Row]:
    reader = csv.reader(
        islice(_lines(body.data), body.start, None),
        strict=True,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        delimiter=body.delimiter,
        skipinitialspace=body.spaced,
    )
    line = body.start + 1
    try:
        for cells in reader:
            yield line, cells
            line = body.start + reader.line_num + 1
    except csv.Error as error:
        raise pk.InputError(
            f"{body.origin}, line {line}: {error}. A quoted text must end with a double quote, and "
            "one inside it is written twice."
        ) from None
