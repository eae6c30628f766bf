"""Rows as named series, and fits that are repeated over seeds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

import probekit as pk
from probekit import kit
from probekit_basics.charts.series import labelled

INTERVALS = "Fitted for each seed: the mean and its 95% t interval."


def with_series(result: pk.Result, rows: pd.DataFrame, without: Sequence[str] = ()) -> pd.DataFrame:
    """Add `series`: the arm, and whichever stage and axes, but for `without`, tell rows apart."""
    columns = [name for name in ("arm", "stage", *result.axes) if name not in without]
    return labelled(rows, [name for name in columns if rows[name].nunique(dropna=False) > 1])


def wide(result: pk.Result, *metrics: str, **where: Any) -> pd.DataFrame:
    """The last step's rows by order and frequency, with a column for each metric."""
    keys = ["cell", "stage", "order", "frequency"]
    rows = result.rows(metrics[0], **where).rename(columns={"value": metrics[0]})
    for metric in metrics[1:]:
        other = result.rows(metric, **where)[[*keys, "value"]].rename(columns={"value": metric})
        rows = rows.merge(other, on=keys, how="left", validate="1:1")
    return with_series(result, rows).astype({"order": int, "frequency": int})


def groups(rows: pd.DataFrame, *keys: str) -> Iterator[tuple[dict[str, object], pd.DataFrame]]:
    for values, group in rows.groupby(list(keys), sort=False):
        yield dict(zip(keys, values, strict=True)), group


def fit_each_seed(
    rows: pd.DataFrame, keys: Sequence[str], fit: Callable[[pd.DataFrame], Mapping[str, float]]
) -> pd.DataFrame:
    """A row for each group and quantity. Where a seed gives no fit, the row says why instead."""
    table = []
    for names, group in groups(rows, *keys):
        try:
            fits = pd.DataFrame([fit(part) for _, part in group.groupby("seed")])
        except pk.InputError as error:
            table.append({**names, "quantity": f"No fit. {error}"})
            continue
        for quantity, values in fits.items():
            finite = np.isfinite(values).all()
            table.append({**names, "quantity": quantity, **(bounds(values) if finite else {})})
    return pd.DataFrame(table, columns=[*keys, "quantity", "estimate", "low", "high"])


def bounds(values: pd.Series) -> dict[str, float]:
    return dict(zip(("estimate", "low", "high"), kit.interval(values), strict=True))
