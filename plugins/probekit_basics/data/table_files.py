"""Reading CSV, TSV, JSON and Parquet files as people save them."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import probekit as pk
from probekit import kit
from probekit_basics.data.csv_files import csv_rows
from probekit_basics.data.shaping import Placed, Record, Sheet

__all__ = ["read_table"]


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
    return sheet.records


def read_rows(
    path: Path,
    expected: Sequence[str],
    columns: Sequence[str] | None,
    field: str | None = None,
    quoted: bool | None = None,
) -> Placed:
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
        refuse_unread(path, columns=columns, field=field, quoted=quoted)
        return _parquet(path)
    if suffix in (".jsonl", ".ndjson", ".json"):
        refuse_unread(path, quoted=quoted)
        return list(_json_rows(_text(path), path, field, columns))
    refuse_unread(path, field=field)
    return csv_rows(_text(path), path, expected, columns, quoted)


def refuse_unread(origin: object, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise pk.InputError(f"`{name}` does not apply to {origin}. Leave it out.")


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


def _parquet(path: Path) -> Placed:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.read_table(path)
    except (pyarrow.ArrowException, OSError) as error:
        raise pk.InputError(f"{path} is not a readable Parquet file: {error}") from None
    if b"huggingface" in (table.schema.metadata or {}):  # it has features, such as class names
        import datasets

        return numbered(kit.as_rows(datasets.Dataset(table, fingerprint="unused")))
    return numbered(table.to_pylist())


def numbered(rows: Sequence[Any]) -> list[tuple[str, Any]]:
    return [(f"row {number}", row) for number, row in enumerate(rows, 1)]


def _json_rows(
    text: str, path: Path, field: str | None, columns: Sequence[str] | None
) -> Iterator[tuple[str, Record]]:
    """Each row with its place. `field` leads to the array inside a file that is one object."""
    values = _json_values(text, path, field)
    if columns and values and not any(isinstance(value, list) for _, value in values):
        raise pk.InputError(
            f"`columns` names the members of rows that are lists, and {path} has none. Leave it out."
        )
    for place, value in values:
        if isinstance(value, list) and columns and len(value) == len(columns):
            yield place, dict(zip(columns, value, strict=True))
        elif isinstance(value, list) and columns:
            raise pk.InputError(
                f"{path}, {place} has {len(value)} members for {len(columns)} `columns`."
            )
        elif (record := as_record(value)) is not None:
            yield place, record
        else:
            raise pk.InputError(
                f"{path}, {place} is not an object, a text, a chat or token ids: {value!r:.60}. "
                "For rows that are lists, name their members in `columns`."
            )


def as_record(value: Any) -> Record | None:
    if isinstance(value, dict):
        return value
    kinds = {*map(type, value)} if isinstance(value, list) else {type(value)}
    if isinstance(value, str) or kinds == {dict}:
        return {"text": value}
    return {"ids": value} if isinstance(value, list) and kinds == {int} else None


def _json_values(text: str, path: Path, field: str | None) -> list[tuple[str, Any]]:
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        return []
    by_line = False
    with suppress(ValueError, RecursionError):  # a document of several lines has no whole first one
        first = json.loads(lines[0][1])
        by_line = len(lines) > 1 or path.suffix.lower() != ".json" or not isinstance(first, list)
    by_line |= path.suffix.lower() != ".json" and lines[0][1].strip() not in ("[", "{")
    if by_line and not field:
        advice = " JSONL has one object on each line."
        return [(f"line {n}", _parsed(line, path, n, advice)) for n, line in lines]
    whole = _parsed(text, path, 1, "")
    if field and isinstance(whole, list):
        raise pk.InputError(f"{path} is an array itself, so it has no `field`. Leave that out.")
    rows = kit.Column(field).of(whole) if field and isinstance(whole, dict) else whole
    if not isinstance(rows, list):
        members = whole if isinstance(whole, dict) else {}
        cure = "Save it as one."
        if arrays := [name for name, value in members.items() if isinstance(value, list)]:
            cure = f"Name its array of rows in `field`. {kit.suggest(field or '', arrays)}"
        raise pk.InputError(f"{path} is not an array of rows. {cure}")
    return numbered(rows)


def _parsed(text: str, path: Path, line: int, advice: str) -> Any:
    try:
        return json.loads(text, parse_constant=lambda _: None)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        raise pk.InputError(
            f"{path}, line {line} is not valid JSON: {getattr(error, 'msg', error)}.{advice}"
        ) from None
