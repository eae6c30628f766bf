"""Reading CSV, TSV, JSONL and Parquet files as people save them."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import probekit as pk

Record = dict[str, Any]
_DELIMITERS = (",", "\t", ";", "|")
_TITLE_ROWS = 20


def read_table(
    path: Path,
    required: Sequence[str] = (),
    optional: Sequence[str] = (),
    columns: Sequence[str] | None = None,
) -> list[Record]:
    """One dict for each row that is not blank. An empty cell is None.

    The cells of a CSV or TSV stay text, so `NA`, `no` and `007` are kept as they are. Columns in
    `required` and `optional` are found in any letter case, and come back as spelt there. Every row
    needs a value in each required one. `columns` names the columns of a file without a header.
    """
    suffix = path.suffix.lower()
    if path.is_dir() or suffix in (".xlsx", ".xls", ".ods", ".gz", ".zip"):
        raise pk.InputError(f"{path} is not a CSV, TSV, JSONL or Parquet file. Save it as one.")
    if suffix == ".parquet":
        rows = _parquet(path)
    elif suffix in (".jsonl", ".ndjson", ".json"):
        rows = _json_lines(path)
    else:
        rows = _delimited(path, required, columns)
    return named_columns(list(rows), required, optional, str(path))


def named_columns(
    rows: Sequence[tuple[str, Record]], required: Sequence[str], optional: Sequence[str], name: str
) -> list[Record]:
    """Give (place, record) pairs the same keys, spelt as asked for, and check the required ones."""
    if not rows:
        raise pk.InputError(f"{name} has no rows.")
    found = list(dict.fromkeys(key for _, record in rows for key in record))
    source = {key: key for key in found}
    for wanted in (*required, *optional):
        alike = [wanted] if wanted in found else [k for k in found if _fold(k) == _fold(wanted)]
        if len(alike) > 1:
            raise pk.InputError(f'{name}: "{wanted}" could be "{alike[0]}" or "{alike[1]}".')
        if alike:
            source[wanted] = alike[0]
        elif wanted in required:
            raise pk.InputError(f'{name} has no column "{wanted}". {pk.suggest(wanted, found)}')
    for place, record in rows:
        for wanted in required:
            if _blank(record.get(source[wanted])):
                raise pk.InputError(f'{name}, {place}: there is no value in "{wanted}".')
    return [{key: record.get(own) for key, own in source.items()} for _, record in rows]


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


def _json_lines(path: Path) -> Iterator[tuple[str, Record]]:
    for number, line in enumerate(_text(path).split("\n"), 1):
        if not line.strip():
            continue
        advice = "JSONL has one object on each line."
        try:
            record = json.loads(line, parse_constant=lambda _: None)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise pk.InputError(f"{path}, line {number}: {reason}. {advice}") from None
        if not isinstance(record, dict):
            raise pk.InputError(f"{path}, line {number} is not an object. {advice}")
        yield f"line {number}", record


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
        if all(map(_blank, cells)) or (not columns and [c.strip() for c in cells] == names):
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
    return rows
