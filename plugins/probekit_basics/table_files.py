"""Reading CSV, TSV, JSON and Parquet files as people save them."""

import csv
import io
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import probekit as pk
from probekit_basics.json_files import json_rows
from probekit_basics.shaping import Record, Sheet

_DELIMITERS = (",", "\t", ";", "|")
_TITLE_ROWS = 20


def read_table(
    path: Path,
    required: Sequence[str] = (),
    optional: Sequence[str] = (),
    columns: Sequence[str] | None = None,
) -> list[Record]:
    """As `read_rows`, for a table in which every row needs a value in each `required` column."""
    rows = respelt(read_rows(path, required, columns), [*required, *optional], str(path))
    sheet = Sheet.of(str(path), rows)
    for name in required:
        sheet.column(name)
    return sheet.records


def read_rows(
    path: Path, expected: Sequence[str], columns: Sequence[str] | None, field: str | None = None
) -> list[tuple[str, Record]]:
    """The place and the dict of each row that is not blank. An empty cell is None.

    The cells of a CSV or TSV stay text, so `NA`, `no` and `007` are kept as they are. Its header is
    the row that has the `expected` columns; `columns` names those of a file without one.
    """
    suffix = path.suffix.lower()
    if path.is_dir():
        raise pk.InputError(f"{path} is a folder. For one from `save_to_disk`, write `use: hf`.")
    if suffix in (".xlsx", ".xls", ".ods", ".gz", ".zip"):
        raise pk.InputError(f"{path} is not a CSV, TSV, JSON or Parquet file. Save it as one.")
    if suffix == ".parquet":
        return list(_parquet(path))
    if suffix in (".jsonl", ".ndjson", ".json"):
        return list(json_rows(_text(path), path, field, columns))
    return list(_delimited(path, expected, columns))


def respelt(
    rows: Sequence[tuple[str, Record]], wanted: Sequence[str], name: str
) -> list[tuple[str, Record]]:
    """Give all rows the same keys. Those `wanted` are found in any letter case, and spelt as asked."""
    if not rows:
        raise pk.InputError(f"{name} has no rows.")
    found = list(dict.fromkeys(key for _, record in rows for key in record))
    source = {key: key for key in found}
    for each in wanted:
        alike = [each] if each in found else [k for k in found if _fold(str(k)) == _fold(each)]
        if len(alike) > 1:
            raise pk.InputError(f'{name}: "{each}" could be "{alike[0]}" or "{alike[1]}".')
        if alike:
            source[each] = alike[0]
    return [(at, {key: record.get(own) for key, own in source.items()}) for at, record in rows]


def _fold(name: str) -> str:
    return name.strip().casefold()


def _blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise pk.InputError(
            f'{path}, line {line}: this is not UTF-8. Save it as UTF-8 (in Excel, "CSV UTF-8").'
        ) from None
    except OSError as error:
        raise pk.InputError(f"Could not read {path}: {error.strerror}.") from None


def _parquet(path: Path) -> Iterator[tuple[str, Record]]:
    import pyarrow
    import pyarrow.parquet

    try:
        records = pyarrow.parquet.read_table(path).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise pk.InputError(f"{path} is not a readable Parquet file: {error}") from None
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


def _delimited(
    path: Path, required: Sequence[str], columns: Sequence[str] | None
) -> Iterator[tuple[str, Record]]:
    text = _text(path)
    if not text.strip():
        return
    delimiter, start, header = _layout(text, path, required, columns)
    names = [name.strip() for name in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise pk.InputError(f'{path} has two columns called "{repeated[0]}".')
    # A leading space is part of an answer such as " Mary", unless the header has them too.
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    for line, cells in _rows(text, path, start, delimiter=delimiter, skipinitialspace=spaced):
        if all(map(_blank, cells)):
            continue
        if not columns and [cell.strip() for cell in cells] == names:
            pk.note(
                f"{path.name}, line {line} equals the header, and was left out. If it is a row of "
                f"data, give `columns: [{', '.join(names)}]`."
            )
            continue
        if not all(map(_blank, cells[len(names) :])):
            raise pk.InputError(
                f"{path}, line {line} has {len(cells)} cells for {len(names)} columns. "
                f"A text that holds {delimiter!r} must stand in double quotes."
            )
        record = {name: cell or None for name, cell in zip(names, cells, strict=False) if name}
        yield f"line {line}", dict.fromkeys(filter(None, names)) | record


def _layout(
    text: str, path: Path, required: Sequence[str], columns: Sequence[str] | None
) -> tuple[str, int, Sequence[str]]:
    """The delimiter, the lines before the data, and the header: the row that has the columns."""
    lines = list(islice(io.StringIO(text), _TITLE_ROWS))
    order = sorted(_DELIMITERS, key=lambda d: d != ("\t" if path.suffix.lower() == ".tsv" else ","))
    try:
        tries = [
            (delimiter, number, next(csv.reader([line], delimiter=delimiter)))
            for number, line in enumerate(lines, 1)
            if line.strip()
            for delimiter in order
        ]
    except csv.Error as error:
        raise pk.InputError(f"{path} cannot be read as a table: {error}.") from None
    if columns:
        first = tries[: len(order)]
        delimiter, number, cells = min(first, key=lambda t: abs(len(t[2]) - len(columns)))
        has_header = list(map(_fold, cells)) == list(map(_fold, columns))
        return delimiter if len(columns) > 1 else order[0], number if has_header else 0, columns

    def fit(attempt: tuple[str, int, list[str]]) -> tuple[int, int]:
        names = [_fold(cell.strip().strip('"')) for cell in attempt[2]]
        return sum(_fold(name) in names for name in required), sum(map(bool, names))

    best = max(tries, key=fit, default=(order[0], 0, []))
    if not required or not fit(best)[0]:
        best = next((t for t in tries if fit(t)[1] > 1), tries[0] if tries else best)
    delimiter, number, cells = best
    if required and not fit(best)[0]:
        raise pk.InputError(
            f'{path} has no column "{required[0]}". {pk.suggest(required[0], cells)} '
            "If the file has no header, name its columns in `columns`."
        )
    return delimiter, number, [cell.replace('"', "") for cell in cells]


def _rows(text: str, path: Path, start: int, **dialect: Any) -> list[tuple[int, list[str]]]:
    reader = csv.reader(islice(io.StringIO(text), start, None), strict=True, **dialect)
    rows: list[tuple[int, list[str]]] = []
    line = start + 1
    try:
        for cells in reader:
            rows.append((line, cells))
            line = start + reader.line_num + 1
    except csv.Error as error:
        if dialect["delimiter"] == "\t" and "quoting" not in dialect:
            # Spreadsheets quote the cells of a TSV. In corpora a quotation mark is only text.
            return _rows(text, path, start, quoting=csv.QUOTE_NONE, **dialect)
        raise pk.InputError(
            f"{path}, line {line}: {error}. A quoted text must end with a double quote, and "
            "one inside it is written twice."
        ) from None
    if dialect["delimiter"] == "\t" and any("\n" in cell for _, cells in rows for cell in cells):
        # Two stray quotation marks in a corpus enclose whole rows, and a cell's own lines are none.
        plain = _rows(text, path, start, **dialect | {"quoting": csv.QUOTE_NONE})
        widths = {len(cells) for _, cells in plain if cells}
        if len(widths) == 1 and widths != {1}:
            return plain
    return rows
