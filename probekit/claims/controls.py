"""The one rule by which rows, or cells, are paired with those of a control."""

from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd

from probekit.ground.errors import InputError

NUMBERS = ("value", "low", "high")
_ROW = " row"  # no column's name


def fills(rows: pd.DataFrame, column: str) -> bool:
    """Whether the rows have that setting at all. An arm may lack an axis."""
    return column in rows and bool(rows[column].notna().any())


def partners(
    rows: pd.DataFrame,
    control: pd.DataFrame,
    chosen_by: Mapping[str, Any],
    ignored: Collection[str] = (),
    several: bool = False,
) -> pd.DataFrame:
    """For each of `rows`, under its index, its partner among the rows of `control`.

        control = result.rows("loss", arm="plain")
        rows["value"] - kit.partners(rows, control, {"arm": "plain"})["value"]

    A partner has the same seed, step, example and other settings, as far as the control has them.
    The columns that the control was `chosen_by` do not count, nor do the `ignored`. A row without a
    partner gets NaN. Several partners are an error; with `several`, the row's index is repeated.
    """
    free = {"cell", *NUMBERS, *chosen_by, *ignored}
    keys = [column for column in rows if column not in free and fills(control, column)]
    if not several and control.duplicated(keys).any():
        metric = control["metric"].iloc[0]
        raise InputError(f"Several rows of {metric} have {chosen_by}. Name the arm.")
    wanted = rows[keys].assign(**{_ROW: range(len(rows))})
    joined = wanted.merge(control, how="left" if keys else "cross", on=keys or None)
    positions = joined.pop(_ROW)
    return joined.set_axis(rows.index[positions])
