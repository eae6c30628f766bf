"""Tables as CSV that a spreadsheet opens as it was meant."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]*[1-9])?")


def spreadsheet(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""

    def inert(value: Any) -> Any:
        risky = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
        return f"'{value}" if risky else value

    frame = table.rename(columns=inert)
    for place, (name, column) in enumerate(frame.items()):
        if not pd.api.types.is_numeric_dtype(column):
            frame.isetitem(place, column.map({v: inert(v) for v in column.dropna().unique()}))
        elif name not in ("value", "low", "high") and column.abs().max() < 2**53:
            frame.isetitem(place, column.convert_dtypes())  # step 100, and not 100.0
    text: str = frame.to_csv(index=False, lineterminator="\r\n")
    return text if text.isascii() else "\ufeff" + text  # Excel takes UTF-8 only by this mark


def spreadsheet_of(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Of stored rows, whose names may repeat and whose values may be nested."""
    flat = [[str(v) if isinstance(v, list | dict) else v for v in row] for row in rows]
    table = pd.DataFrame(flat, columns=range(len(names)))
    for number, column in table.items():  # an axis of labels holds -1 as a text, and no formula
        if all(isinstance(text, str) and _NUMBER.fullmatch(text) for text in column):
            table[number] = pd.to_numeric(column)
    return spreadsheet(table.set_axis(list(names), axis=1))
