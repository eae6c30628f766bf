"""Rows as DataFrames, and choosing among them."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from probekit.claims.claim import same
from probekit.ground.errors import InputError, suggest
from probekit.results.reserved import CELL_COLUMNS, ROW_COLUMNS

METRIC_COLUMNS = (*CELL_COLUMNS, *ROW_COLUMNS)
_NUMBERS = ("step", "epoch", "value", "low", "high")
_EXACT = 2**53  # a float holds every integer up to this


def frame_of(rows: Sequence[Mapping[str, Any]], first: Sequence[str]) -> pd.DataFrame:
    """`first` are there even when no row has them. A column that mixes kinds becomes text.
    One with integers too long for a float holds Python's own, so that a gap cannot round them."""
    names = dict.fromkeys(
        [*first, *(name for keys in dict.fromkeys(map(tuple, rows)) for name in keys)]
    )
    columns = {}
    for name in names:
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


def encodable(text: str) -> str:
    """Half of a surrogate pair has no UTF-8, so it is written as its escape."""
    return text.encode(errors="backslashreplace").decode()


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


def select(frame: pd.DataFrame, selector: Mapping[str, Any], last: bool) -> pd.DataFrame:
    """Rows by their columns' values; a list means any of its values. `last` keeps only each
    cell's last step of a stage, unless the selector names the step or the epoch."""
    for column, wanted in selector.items():
        if column not in frame:
            raise InputError(f'There is no column "{column}". {suggest(column, frame.columns)}')
        choices = wanted if isinstance(wanted, list | tuple) else [wanted]
        present = frame[column].dropna().unique().tolist()
        chosen = frame[column].isin([v for v in present if any(same(v, c) for c in choices)])
        frame = frame[chosen | (frame[column].isna() & (None in choices))]
        if frame.empty:
            raise InputError(f"No row has {column}: {wanted}. {suggest(wanted, present)}")
    if last and not {"step", "epoch"} & set(selector):
        final = frame.groupby(["cell", "stage"])["step"].transform("max")
        frame = frame[frame["step"].isna() | (frame["step"] == final)]
    return frame


def partners(
    rows: pd.DataFrame, side: pd.DataFrame, ignored: Sequence[str], selector: Mapping[str, Any]
) -> pd.DataFrame:
    """`rows` with the numbers of the row of `side` that agrees in every column that `side` fills,
    but for the `ignored`. `selector` is what chose `side`."""
    numbers = ["value", "low", "high"]
    keys = [c for c in rows if c not in ("cell", *numbers, *ignored) and side[c].notna().any()]
    if side.duplicated(keys).any():
        raise InputError(f"Several rows of {side['metric'].iloc[0]} have {selector}. Name the arm.")
    found = rows[keys].merge(side[[*keys, *numbers]], on=keys, how="left").set_axis(rows.index)
    return rows.assign(**{name: found[name] for name in numbers})


def varying(frame: pd.DataFrame, within: Sequence[str]) -> list[str]:
    """The columns that tell apart rows which agree on `within`."""
    others = [c for c in frame if c not in (*within, "cell", "epoch", "value", "low", "high")]
    if not within:
        return [column for column in others if frame[column].nunique(dropna=False) > 1]
    counts = frame.groupby(list(within), dropna=False)[others].nunique(dropna=False)
    return [column for column in others if counts[column].max() > 1]


def require_one_setting(rows: pd.DataFrame, repeats: Sequence[str], what: str) -> None:
    """The rows may differ in their example and in `repeats`. Anything else is never pooled."""
    repeats = [name for name in dict.fromkeys(repeats) if name not in ("example", "group")]
    sources = rows[list(dict.fromkeys(["cell", "stage", *repeats]))].drop_duplicates()
    if rows.duplicated([*repeats, "example"]).any():
        columns = varying(rows, [*repeats, "example"])
    elif sources.duplicated(repeats).any() or rows["stage"].nunique() > 1:
        columns = varying(rows.drop(columns=["example", "group", *repeats]), [])
    else:
        return
    cure = f"They differ in {', '.join(columns)}: choose in the selector."
    raise InputError(
        f"Several rows of {rows['metric'].iloc[0]} are left for {what}. "
        + (cure if columns else "Its probe yields it more than once.")
    )
