"""What a report shows when the recipe asks for nothing else."""

import math
from collections.abc import Iterator

import pandas as pd

import probekit as pk
from probekit_basics.charts.curves import Curves
from probekit_basics.charts.heatmap import Heatmap
from probekit_basics.charts.response import CROWDED, Response
from probekit_basics.charts.series import coordinates, labelled, points, unit_of

_METRICS, _TABLE_ROWS = 6, 120
_MOST_NAMES, _MOST_NUMBERS, _LARGEST = 60, 400, 20


class Overview(pk.Analysis):
    """Training curves, each metric against what was swept, and a table of the last values."""

    metrics: pk.Many[str] | None = None
    """The metrics to show. Default: the first six."""

    def analyse(self, result: pk.Result) -> Iterator[pk.Finding]:
        measured = result.metrics
        metrics = self.metrics or list(measured["metric"].unique()[:_METRICS])
        steps = measured.groupby("metric")["step"].nunique()
        if trained := [metric for metric in metrics if steps.get(metric, 0) > 1]:
            yield from Curves(metrics=tuple(trained)).analyse(result)
        for metric in metrics:
            yield from _against_settings(result, metric)
        yield from _table(result, list(metrics))


def _against_settings(result: pk.Result, metric: str) -> Iterator[pk.Finding]:
    rows = result.rows(metric)
    for name in coordinates(rows):
        numbers = rows[name].dtype.kind in "if"
        most: float = _MOST_NUMBERS if numbers else _MOST_NAMES
        if name in ("arm", *result.axes):
            most = math.inf if numbers else CROWDED
        if rows[name].nunique() > most:
            yield _largest(rows, metric)
            return
    swept: dict[tuple[str, ...], list[str]] = {}
    for arm, part in rows.groupby("arm", sort=False):
        names = coordinates(part, but=["stage"])
        names.sort(key=lambda name: (part[name].dtype.kind not in "if", -part[name].nunique()))
        wide = len(names) > 1 and part[names[1]].nunique() > 3
        swept.setdefault(tuple(names[:2] if wide else names[:1]), []).append(str(arm))
    plain = swept.pop((), [])
    for columns, arms in swept.items():
        if len(columns) > 1:
            heatmap = Heatmap(metric=metric, x=columns[0], y=columns[1], where={"arm": arms})
            yield from heatmap.analyse(result)
        else:
            values = rows[columns[0]].dropna()
            log = bool(values.dtype.kind in "if" and 0 < 30 * values.min() <= values.max())
            response = Response(metric=metric, x=columns[0], log=log, where={"arm": arms + plain})
            yield from response.analyse(result)
    if not swept and len(plain) > 1:
        yield from Response(metric=metric).analyse(result)


def _largest(rows: pd.DataFrame, metric: str) -> pk.Table:
    """For a probe's edges or units, which are too many for a chart."""
    means = rows.groupby(coordinates(rows), dropna=False, sort=False)["value"].mean()
    top = means.iloc[(-means.abs()).argsort()[:_LARGEST]].rename(metric).reset_index()
    caption = f"Means: the largest in size of {len(means):,}."
    return pk.Table(f"The largest of {metric}", top, caption)


def _table(result: pk.Result, metrics: list[str]) -> Iterator[pk.Finding]:
    parts = []
    for metric in metrics:
        rows = result.rows(metric)
        rows = labelled(rows, coordinates(rows))
        if rows["series"].nunique() * len(metrics) <= _TABLE_ROWS:
            unit = unit_of(rows)
            means = points(rows, ["metric", "series"], unit, result.scale(metric))
            parts.append(means.assign(over=unit))
    if parts:
        table = pd.concat(parts).rename(columns={"series": "arm", "value": "mean"})
        yield pk.Table("Last values", table, "Means, with 95% intervals.")
