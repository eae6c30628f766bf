"""Rows as DataFrames that keep every value, also in a Parquet file."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import pandas as pd

from probekit.ground.words import encodable

_NUMBERS = ("step", "epoch", "value", "low", "high")
_EXACT = 2**53  # a float holds every integer up to this


def frame_of(rows: Sequence[Mapping[str, Any]], first: Sequence[str]) -> pd.DataFrame:
    """`first` are there even when no row has them. A column that mixes kinds becomes text.
    One with integers too long for a float holds Python's own, so that a gap cannot round them."""
    layouts = dict.fromkeys(map(tuple, rows))
    columns = {}
    for name in dict.fromkeys(chain(first, *layouts)):
        values = [row.get(name) for row in rows]
        kinds = set(map(type, values)) - {type(None)}
        long = int in kinds and any(type(v) is int and abs(v) > _EXACT for v in values)
        if len(kinds) > 1 and (long or kinds != {int, float}):
            values, kinds = [None if value is None else str(value) for value in values], {str}
        dtype: Any = None
        if kinds == {str}:
            values = [v if v is None or v.isascii() else encodable(v) for v in values]
        elif long:
            dtype = object
        elif not kinds:
            dtype = float if name in _NUMBERS else "str"
        columns[encodable(name)] = pd.Series(values, dtype=dtype)
    return pd.DataFrame(columns)


def long_integers(frame: pd.DataFrame) -> list[str]:
    """The columns that hold Python's integers."""
    loose = (str(name) for name, column in frame.items() if column.dtype == object)
    return [name for name in loose if pd.api.types.infer_dtype(frame[name]) == "integer"]


def storable(frame: pd.DataFrame) -> pd.DataFrame:
    """With long integers in 64 bits where they fit, and else as their digits."""
    stored = frame.copy(deep=False)
    for name in long_integers(frame):
        values = _integers(frame[name])
        least, most = min(frame[name].dropna()), max(frame[name].dropna())
        if least >= -(2**63) and most < 2**63:
            stored[name] = pd.array(values, dtype="Int64")
        elif least >= 0 and most < 2**64:
            stored[name] = pd.array(values, dtype="UInt64")
        else:
            stored[name] = [None if value is None else str(value) for value in values]
    return stored


def restored(frame: pd.DataFrame, long: Sequence[str]) -> pd.DataFrame:
    """The reverse of `storable`."""
    for name in long:
        frame[name] = pd.Series(_integers(frame[name]), index=frame.index, dtype=object)
    return frame


def _integers(column: "pd.Series[Any]") -> list[int | None]:
    return [None if pd.isna(value) else int(value) for value in column]
