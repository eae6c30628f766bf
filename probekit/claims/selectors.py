"""Which cells and which rows a selector names. A selector gives values of columns."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Protocol, TypeVar

import pandas as pd

from probekit.ground.errors import InputError, suggest
from probekit.ground.paths import ELIDED


class Located(Protocol):
    @property
    def coordinates(self) -> dict[str, Any]:
        """A cell's arm, its seed and its axes."""


C = TypeVar("C", bound=Located)


def same(value: Any, wanted: Any) -> bool:
    """Whether a column's value is the one written. A column of mixed types holds text, and
    one of absolute paths their ends."""
    if value is None or wanted is None:
        return value is wanted or value == "null"
    if isinstance(value, str) or isinstance(wanted, str):
        shortened = str(value).startswith(f"{ELIDED}/") and str(wanted).endswith(str(value)[1:])
        return shortened or str(value) == str(wanted)
    if isinstance(value, Integral) and isinstance(wanted, Integral):
        return int(value) == int(wanted)  # two ids may differ in only their last digit
    return math.isclose(value, wanted, rel_tol=1e-12)


def select_cells(cells: Sequence[C], selector: Mapping[str, Any]) -> list[C]:
    """By arm, seed and axes. The selector's other columns choose among a cell's rows."""
    chosen = [(cell, cell.coordinates) for cell in cells]
    known = {name for _, at in chosen for name in at}
    for column, wanted in selector.items():
        if column not in known:
            continue
        present = [at[column] for _, at in chosen if column in at]
        chosen = [(cell, at) for cell, at in chosen if same(at.get(column), wanted)]
        if not chosen:
            hint = suggest(wanted, present)
            raise InputError(f"No cell of this claim has {column}: {wanted}. {hint}")
    return [cell for cell, _ in chosen]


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
    origins = rows[list(dict.fromkeys(["cell", "stage", *repeats]))].drop_duplicates()
    if rows.duplicated([*repeats, "example"]).any():
        columns = varying(rows, [*repeats, "example"])
    elif origins.duplicated(repeats).any() or rows["stage"].nunique() > 1:
        columns = varying(rows.drop(columns=["example", "group", *repeats]), [])
    else:
        return
    cure = f"They differ in {', '.join(columns)}: choose in the selector."
    raise InputError(
        f"Several rows of {rows['metric'].iloc[0]} are left for {what}. "
        + (cure if columns else "Its probe yields it more than once.")
    )
