"""Rows as named series, and fits that are repeated over seeds."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

import probekit as pk

INTERVALS = "Fitted for each seed: the mean and its 95% t interval."


def with_series(result: pk.Result, rows: pd.DataFrame, without: Sequence[str] = ()) -> pd.DataFrame:
    """Add `series`: the arm, and whichever stage and axes, but for `without`, tell rows apart."""
    varying = [c for c in ("stage", *result.axes) if rows[c].nunique(dropna=False) > 1]
    columns = [column for column in varying if column not in without]
    named = rows["arm"].nunique() > 1 or not columns

    def name(row: pd.Series) -> str:
        values = [(column, row[column]) for column in columns if pd.notna(row[column])]
        parts = [f"{c} {v:.10g}" if isinstance(v, float) else f"{c} {v}" for c, v in values]
        return ", ".join([row["arm"]] * named + parts)

    keys = ["cell", "stage"]
    cells = rows.drop_duplicates(keys)
    return rows.merge(cells[keys].assign(series=cells.apply(name, axis=1)), on=keys)


def wide(result: pk.Result, *metrics: str) -> pd.DataFrame:
    """The last step's rows by order and frequency, with a column for each metric."""
    keys = ["cell", "stage", "order", "frequency"]
    rows = result.rows(metrics[0]).rename(columns={"value": metrics[0]})
    for metric in metrics[1:]:
        other = result.rows(metric)[[*keys, "value"]].rename(columns={"value": metric})
        rows = rows.merge(other, on=keys, how="left", validate="1:1")
    return with_series(result, rows).astype({"order": int, "frequency": int})


def groups(rows: pd.DataFrame, *keys: str) -> Iterator[tuple[dict[str, object], pd.DataFrame]]:
    for values, group in rows.groupby(list(keys), sort=False):
        yield dict(zip(keys, values, strict=True)), group


def fit_each_seed(
    rows: pd.DataFrame, keys: Sequence[str], fit: Callable[[pd.DataFrame], Mapping[str, float]]
) -> pd.DataFrame:
    """A row for each group and quantity. Where a seed gives no fit, the row says why instead."""
    found = []
    for names, group in groups(rows, *keys):
        try:
            fits = pd.DataFrame([fit(each) for _, each in group.groupby("seed")])
        except pk.InputError as error:
            found.append({**names, "quantity": f"No fit. {error}"})
            continue
        for quantity, values in fits.items():
            finite = np.isfinite(values).all()
            found.append({**names, "quantity": quantity, **(bounds(values) if finite else {})})
    return pd.DataFrame(found, columns=[*keys, "quantity", "estimate", "low", "high"])


def bounds(values: pd.Series) -> dict[str, float]:
    return dict(zip(("estimate", "low", "high"), pk.interval(values), strict=True))


def centres(edges: pd.Series) -> pd.Series:
    """Of the bins [lo, 2 lo): sqrt(lo (hi - 1))."""
    return (edges * (2 * edges - 1)) ** 0.5
