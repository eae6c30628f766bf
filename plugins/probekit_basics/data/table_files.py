"""Reading CSV, TSV, JSON, Parquet and text files as people save them."""

import codecs
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import probekit as pk
from probekit import kit
from probekit_basics.data.cells import Record
from probekit_basics.data.csv_files import LINE_END, csv_rows
from probekit_basics.data.sheet import Sheet, Written

__all__ = ["read_table"]

_Placed = list[tuple[str, Any]]
"""Values, each after the place where it was written."""


def read_table(
    path: Path,
    required: Sequence[str] = (),
    optional: Sequence[str] = (),
    columns: Sequence[str] | None = None,
    quoted: bool | None = None,
) -> list[Record]:
    """As `read_rows`, for a table in which every row needs a value in each `required` column."""
    rows = read_rows(path, required, columns, quoted=quoted)
    sheet = Sheet(str(path), rows, [*required, *optional], path.parent)
    for name in required:
        sheet.column(name)
    return list(sheet.records)


def read_rows(
    path: Path,
    expected: Sequence[str],
    columns: Sequence[str] | None,
    field: str | None = None,
    quoted: bool | None = None,
    origin: str | None = None,
) -> Written:
    """The rows that are not blank. An empty cell is None. Errors call the file `origin`.

    The cells of a CSV or TSV stay text, so `NA`, `no` and `007` are kept as they are. Its header is
    the row that has the `expected` columns; `columns` names those of a file without one.
    """
    suffix, origin = path.suffix.lower(), origin or str(path)
    if path.is_dir():
        raise pk.InputError(f"{origin} is a folder. For one from `save_to_disk`, write `use: hf`.")
    if suffix in (".xlsx", ".xls", ".ods", ".gz", ".zip"):
        raise pk.InputError(f"{origin} is not a CSV, TSV, JSON or Parquet file. Save it as one.")
    if suffix == ".parquet":
        refuse_unread(origin, columns=columns, field=field, quoted=quoted)
        return Written.numbered(_parquet(path, origin), origin)
    data = _bytes(path)
    try:
        if suffix in (".jsonl", ".ndjson", ".json"):
            refuse_unread(origin, quoted=quoted)
            text = data.decode().replace("\r\n", "\n").replace("\r", "\n")
            values, outer = _json_values(text, origin, suffix, field, expected)
            return _json_rows(values, origin, columns)._replace(outer=outer)
        refuse_unread(origin, field=field)
        return csv_rows(data, origin, suffix, expected, columns, quoted)
    except UnicodeDecodeError as error:  # it is of the whole file, or of a piece
        line = len(LINE_END.findall(data, 0, data.find(error.object) + error.start)) + 1
        raise pk.InputError(
            f'{origin}, line {line}: this is not UTF-8. Save it as UTF-8 (in Excel, "CSV UTF-8").'
        ) from None


def refuse_unread(origin: object, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise pk.InputError(f"`{name}` does not apply to {origin}. Leave it out.")


def _bytes(path: Path) -> bytes:
    """Without byte order marks. Files that were joined have one at the start of each part."""
    try:
        data = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise pk.InputError(f"Could not read {path}: {error.strerror}.") from None
    if codecs.BOM_UTF8 in data:
        for end in (b"\n", b"\r"):
            data = data.replace(end + codecs.BOM_UTF8, end)
    return data


def _parquet(path: Path, origin: str) -> list[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.read_table(path)
    except (pyarrow.ArrowException, OSError) as error:
        raise pk.InputError(f"{origin} is not a readable Parquet file: {error}") from None
    if b"huggingface" in (table.schema.metadata or {}):  # it has features, such as class names
        import datasets

        return kit.as_rows(datasets.Dataset(table, fingerprint="unused"))
    return table.to_pylist()


def _json_rows(values: _Placed, origin: str, columns: Sequence[str] | None) -> Written:
    if columns and values and not any(isinstance(value, list) for _, value in values):
        raise pk.InputError(
            f"`columns` names the members of rows that are lists, and {origin} has none. Leave it out."
        )
    records = []
    for place, value in values:
        if isinstance(value, list) and columns and len(value) == len(columns):
            records.append(dict(zip(columns, value, strict=True)))
        elif isinstance(value, list) and columns:
            raise pk.InputError(
                f"{origin}, {place} has {len(value)} members for {len(columns)} `columns`."
            )
        elif (record := as_record(value)) is not None:
            records.append(record)
        else:
            raise pk.InputError(
                f"{origin}, {place} is not an object, a text, a chat or token ids: {value!r:.60}. "
                "For rows that are lists, name their members in `columns`."
            )
    return Written.of(records, [f"{origin}, {place}" for place, _ in values])


def as_record(value: Any) -> Record | None:
    if isinstance(value, dict):
        return value
    kinds = {*map(type, value)} if isinstance(value, list) else {type(value)}
    if isinstance(value, str) or kinds == {dict}:
        return {"text": value}
    return {"ids": value} if isinstance(value, list) and kinds == {int} else None


def _json_values(
    text: str, origin: str, suffix: str, field: str | None, expected: Sequence[str]
) -> tuple[_Placed, list[str]]:
    """`field` leads to the rows inside a file that is one object. Also returns the names of that
    object's other members that were added to each row."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        return [], []
    named = {path.partition(".")[0] for path in expected}
    by_line = False
    with suppress(ValueError, RecursionError):  # a document of several lines has no whole first one
        first = json.loads(lines[0][1])
        holds_rows = isinstance(first, list) or (_is_keyed(first) and not named & first.keys())
        by_line = len(lines) > 1 or suffix != ".json" or not holds_rows
    by_line |= suffix != ".json" and lines[0][1].strip() not in ("[", "{")
    if by_line and not field:
        advice = " JSONL has one object on each line."
        return [(f"line {n}", _parsed(line, origin, n, advice)) for n, line in lines], []
    whole = _parsed(text, origin, 1, "")
    if field and isinstance(whole, list):
        raise pk.InputError(f"{origin} is an array itself, so it has no `field`. Leave that out.")
    rows = kit.Column(field).of(whole) if field and isinstance(whole, dict) else whole
    if _is_keyed(rows):
        values = _keyed_rows(rows, origin)
    elif isinstance(rows, list):
        values = [(f"row {number}", row) for number, row in enumerate(rows, 1)]
    else:
        members = whole if isinstance(whole, dict) else {}
        cure = "Save it as one, or as an object of records."
        if parts := [k for k, v in members.items() if isinstance(v, list) or _is_keyed(v)]:
            cure = f"Name its array of rows in `field`. {kit.suggest(field or '', parts)}"
        raise pk.InputError(f"{origin} is not an array of rows. {cure}")
    if field and all(isinstance(row, dict) for _, row in values):
        # What the file says once for all its rows, such as their template, is a column if named.
        own = {key.casefold() for _, row in values for key in row}
        outer = {k: v for k, v in whole.items() if k in named and k.casefold() not in own}
        return [(place, row | outer) for place, row in values], list(outer)
    return values, []


def _is_keyed(value: Any) -> bool:
    """Whether it is an object of records."""
    return isinstance(value, dict) and {*map(type, value.values())} == {dict}


def _keyed_rows(records: dict[str, Record], origin: str) -> _Placed:
    if any(str(record.get("id", key)) != key for key, record in records.items()):
        pk.note(f'{Path(origin).name}: each record\'s key is its "id", in place of its own.')
    return [(f'record "{key}"', record | {"id": key}) for key, record in records.items()]


def _parsed(text: str, origin: str, line: int, advice: str) -> Any:
    try:
        return json.loads(text, parse_constant=lambda _: None)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        raise pk.InputError(
            f"{origin}, line {line} is not valid JSON: {getattr(error, 'msg', error)}.{advice}"
        ) from None
