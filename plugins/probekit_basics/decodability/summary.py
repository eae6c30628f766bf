"""From the rows of a whole-set metric, one for each seed, to one estimate for each condition."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

import probekit as pk
from probekit import kit
from probekit_basics.charts.series import labelled

__all__ = ["Estimate", "over_seeds", "summarised", "with_conditions"]


class Estimate(NamedTuple):
    """A 95% interval. Its bounds are NaN where there is none."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        size = np.nanmax(np.abs(self))
        places = 3 if not 0 < size < 0.01 else min(1 - int(np.floor(np.log10(size))), 7)
        value, low, high = (f"{number:.{places}f}" for number in self)
        return f"{value} (no interval)" if np.isnan(self.low) else f"{value} ({low} to {high})"


def over_seeds(rows: pd.DataFrame) -> Estimate:
    """The mean of `value`, with the rows' own interval widened by the spread of the seeds."""
    low, high = rows[["low", "high"]].astype(float).mean(skipna=False)
    return Estimate(*kit.interval(rows["value"], own=(low, high)))


def with_conditions(result: pk.Result, metric: str) -> pd.DataFrame:
    """A metric's rows, with a `condition` that names the arm, axes and stage of each."""
    rows = result.rows(metric)
    by = list(result.axes)
    if result.cells["arm"].nunique() > 1:
        by.insert(0, "arm")
    if rows["stage"].nunique() > 1:
        by.append("stage")
    return labelled(rows, by).rename(columns={"series": "condition"})


def summarised(result: pk.Result, metric: str, by: Sequence[str] = ()) -> pd.DataFrame:
    """`condition`, the columns `by`, the `value`, `low` and `high` of a claim, and how many `seeds`."""
    keys = ["condition", *by]
    estimates = []
    for key, rows in with_conditions(result, metric).groupby(keys, sort=False, dropna=False):
        if rows["seed"].duplicated().any():
            raise pk.InputError(f'Several probes of one stage yield "{metric}". Give each a stage.')
        estimate = Estimate(*pk.mean_interval(rows, scale=result.scale(metric)))._asdict()
        estimates.append(dict(zip(keys, key, strict=True)) | estimate | {"seeds": len(rows)})
    return pd.DataFrame(estimates)
