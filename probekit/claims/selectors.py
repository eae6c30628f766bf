"""Finding rows: those that a selector names by values of columns, and their partners in a control."""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any

import pandas as pd

from probekit.ground.errors import InputError, suggest
from probekit.ground.paths import ELIDED

NUMBERS = ("value", "low", "high")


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


def fills(rows: pd.DataFrame, column: str) -> bool:
    """Whether the rows have that setting at all. An arm may lack an axis."""
    return column in rows and bool(rows[column].notna().any())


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
    rows: pd.DataFrame,
    control: pd.DataFrame,
    chosen_by: Mapping[str, Any],
    ignored: Collection[str] = (),
) -> pd.DataFrame:
    """For each of `rows`, under its index, its partner among the rows of `control`.

        control = result.rows("loss", arm="plain")
        rows["value"] - kit.partners(rows, control, {"arm": "plain"})["value"]

    A partner has the same seed, step, example and other settings, as far as the control has them.
    The columns that the control was `chosen_by` do not count, nor do the `ignored`. A row without a
    partner gets NaN. Several partners are an error.
    """
    if control.empty:
        return control.reindex(rows.index)
    free = {"cell", *NUMBERS, *chosen_by, *ignored}
    keys = [column for column in rows if column not in free and fills(control, column)]
    if control.duplicated(keys).any():
        metric = control["metric"].iloc[0]
        raise InputError(f"Several rows of {metric} have {chosen_by}. Name the arm.")
    return rows[keys].merge(control, how="left", on=keys).set_axis(rows.index)


def varying(frame: pd.DataFrame, within: Sequence[str]) -> list[str]:
    """The columns that tell apart rows which agree on `within`."""
    others = [c for c in frame if c not in (*within, "cell", "epoch", *NUMBERS)]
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
