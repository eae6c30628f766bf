"""Rows from JSON lines, or from one JSON array."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import probekit as pk
from probekit import kit
from probekit_basics.data.shaping import Record


def json_rows(
    text: str, path: Path, field: str | None, columns: Sequence[str] | None
) -> Iterator[tuple[str, Record]]:
    """Each row with its place. `field` leads to the array inside a file that is one object."""
    values = list(_values(text, path, field))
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


def _values(text: str, path: Path, field: str | None) -> Iterator[tuple[str, Any]]:
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        return
    by_line = False
    with suppress(ValueError, RecursionError):  # a document of several lines has no whole first one
        first = json.loads(lines[0][1])
        by_line = len(lines) > 1 or path.suffix.lower() != ".json" or not isinstance(first, list)
    by_line |= path.suffix.lower() != ".json" and lines[0][1].strip() not in ("[", "{")
    if by_line and not field:
        advice = " JSONL has one object on each line."
        yield from ((f"line {n}", _parsed(line, path, n, advice)) for n, line in lines)
        return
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
    yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _parsed(text: str, path: Path, line: int, advice: str) -> Any:
    try:
        return json.loads(text, parse_constant=lambda _: None)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        raise pk.InputError(
            f"{path}, line {line} is not valid JSON: {getattr(error, 'msg', error)}.{advice}"
        ) from None
