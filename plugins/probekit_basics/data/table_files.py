"""Reading CSV, TSV, JSON and Parquet files as people save them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import probekit as pk
from probekit import kit
from probekit_basics.data.csv_files import csv_rows, folded
from probekit_basics.data.json_files import json_rows
from probekit_basics.data.shaping import Record, Sheet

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
    rows = respelt(rows, [*required, *optional], str(path))
    sheet = Sheet.of(str(path), rows)
    for name in required:
        sheet.column(name)
    return sheet.records


def read_rows(
    path: Path,
    expected: Sequence[str],
    columns: Sequence[str] | None,
    field: str | None = None,
    quoted: bool | None = None,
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
        refuse_unread(path, columns=columns, field=field, quoted=quoted)
        return list(_parquet(path))
    if suffix in (".jsonl", ".ndjson", ".json"):
        refuse_unread(path, quoted=quoted)
        return list(json_rows(_text(path), path, field, columns))
    refuse_unread(path, field=field)
    return csv_rows(_text(path), path, expected, columns, quoted)


def refuse_unread(origin: object, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise pk.InputError(f"`{name}` does not apply to {origin}. Leave it out.")


def respelt(
    rows: Sequence[tuple[str, Record]], wanted: Sequence[str], name: str
) -> list[tuple[str, Record]]:
    """Give all rows the same keys. Those `wanted` are found in any letter case, and spelt as asked."""
    if not rows:
        raise pk.InputError(f"{name} has no rows.")
    keys = list(dict.fromkeys(key for _, record in rows for key in record))
    written = {key: key for key in keys}
    for column in wanted:
        alike = (
            [column] if column in keys else [k for k in keys if folded(str(k)) == folded(column)]
        )
        if len(alike) > 1:
            raise pk.InputError(f'{name}: "{column}" could be "{alike[0]}" or "{alike[1]}".')
        if alike:
            written[column] = alike[0]
    return [(at, {key: record.get(old) for key, old in written.items()}) for at, record in rows]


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
        table = pyarrow.parquet.read_table(path)
    except (pyarrow.ArrowException, OSError) as error:
        raise pk.InputError(f"{path} is not a readable Parquet file: {error}") from None
    if b"huggingface" in (table.schema.metadata or {}):  # it has features, such as class names
        import datasets

        records = kit.as_rows(datasets.Dataset(table, fingerprint="unused"))
    else:
        records = table.to_pylist()
    return ((f"row {number}", record) for number, record in enumerate(records, 1))
