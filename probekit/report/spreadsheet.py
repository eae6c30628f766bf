"""Tables as CSV that a spreadsheet opens as it was meant."""

import re
from typing import Any

import pandas as pd


def spreadsheet(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""

    def inert(value: Any) -> Any:
        risky = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
        return f"'{value}" if risky else value

    frame = table.rename(columns=inert)
    for name, column in frame.items():
        if not pd.api.types.is_numeric_dtype(column):
            frame[name] = column.map({value: inert(value) for value in column.dropna().unique()})
        elif name not in ("value", "low", "high") and column.abs().max() < 2**53:
            frame[name] = column.convert_dtypes()  # step 100, and not 100.0
    text: str = frame.to_csv(index=False, lineterminator="\r\n")
    return text if text.isascii() else "\ufeff" + text  # Excel takes UTF-8 only by this mark
