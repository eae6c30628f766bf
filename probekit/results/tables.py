"""Rows as DataFrames, and choosing among them."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from probekit.errors import InputError, suggest
from probekit.results.claim import same
from probekit.results.columns import CELL_COLUMNS, ROW_COLUMNS

METRIC_COLUMNS = (*CELL_COLUMNS, *ROW_COLUMNS)
_NUMBERS = ("step", "epoch", "value", "low", "high")


def frame_of(rows: Sequence[Mapping[str, Any]], first: Sequence[str]) -> pd.DataFrame:
    """`first` are there even when no row has them. A column that mixes kinds becomes text."""
    names = dict.fromkeys(
        [*first, *(name for keys in dict.fromkeys(map(tuple, rows)) for name in keys)]
    )
    columns = {}
    for name in names:
        values = [row.get(name) for row in rows]
        kinds = {float if kind is int else kind for kind in set(map(type, values))} - {type(None)}
        if len(kinds) > 1:
            values = [None if value is None else str(value) for value in values]
        columns[name] = pd.Series(
            values, dtype=None if kinds else float if name in _NUMBERS else "str"
        )
    return pd.DataFrame(columns)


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
