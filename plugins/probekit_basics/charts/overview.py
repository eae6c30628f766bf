"""What a report shows when the recipe asks for nothing else."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

import probekit as pk
from probekit_basics.charts.by_token import has_token_values, shaded_texts
from probekit_basics.charts.curves import Curves
from probekit_basics.charts.heatmap import Heatmap
from probekit_basics.charts.response import CROWDED, Response
from probekit_basics.charts.series import coordinates, labelled, points, unit_of, varies

_METRICS, _TABLE_ROWS = 6, 120
_MOST_NAMES, _MOST_NUMBERS, _LARGEST = 60, 400, 20


class Overview(pk.Analysis):
    """Training curves, each metric against what was swept, and a table of the last values.

    A metric with the columns `token_position` and `token` is shown as shaded text.
    """

    metrics: pk.Many[str] | None = None
    """The metrics to show. Default: the first six."""

    def analyse(self, result: pk.Result) -> Iterator[pk.Finding]:
        measured = result.metrics
        undrawn = [name for name in measured["metric"].unique() if name not in result.pictured]
        metrics = []
        for metric in self.metrics or undrawn[:_METRICS]:
            if "token_position" in measured and has_token_values(rows := result.rows(metric)):
                yield from shaded_texts(rows, metric, result.axes)
            else:
                metrics.append(metric)
        steps = measured.groupby("metric")["step"].nunique()
        if trained := [metric for metric in metrics if steps.get(metric, 0) > 1]:
            yield from Curves(metrics=tuple(trained)).analyse(result)
        for metric in metrics:
            yield from _against_settings(result, metric)
        yield from _table(result, metrics)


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
    unswept = _unswept_mean(result, metric)
    swept: dict[tuple[str, ...], list[str]] = {}
    for arm, part in rows.groupby("arm", sort=False):
        names = coordinates(part, but=["stage"])
        names.sort(key=lambda name: (part[name].dtype.kind not in "if", -part[name].nunique()))
        if names:  # one that follows from the first, as a site from its layer, is no second axis
            names[1:] = [name for name in names[1:] if varies(part, name, names[:1])]
        wide = len(names) > 1 and (part[names[1]].nunique() > 3 or unswept is not None)
        swept.setdefault(tuple(names[:2] if wide else names[:1]), []).append(str(arm))
    plain = swept.pop((), [])
    for columns, arms in swept.items():
        if len(columns) > 1:
            tokens = result.run.get("position_axes", ())
            x, y = sorted(columns, key=lambda name: (name not in tokens, name == "layer"))
            heatmap = Heatmap(metric=metric, x=x, y=y, where={"arm": arms}, center=unswept)
            yield from _captioned(heatmap.analyse(result), rows, arms, unswept)
        else:
            values = rows[columns[0]].dropna()
            log = bool(values.dtype.kind in "if" and 0 < 30 * values.min() <= values.max())
            response = Response(metric=metric, x=columns[0], log=log, where={"arm": arms + plain})
            yield from _captioned(response.analyse(result), rows, arms + plain, unswept)
    if not swept and len(plain) > 1:
        yield from Response(metric=metric).analyse(result)


def _unswept_mean(result: pk.Result, metric: str) -> float | None:
    """The metric without the swept interventions, where `pk.measure` has found it as one number."""
    if result.unswept is None or metric not in result.unswept.metrics["metric"].to_numpy():
        return None
    rows = result.unswept.rows(metric)
    return None if coordinates(rows) else float(rows["value"].mean())


def _captioned(
    charts: Iterable[Any], rows: pd.DataFrame, arms: list[str], unswept: float | None
) -> Iterator[pk.Finding]:
    """`arms` are those that are drawn, of all that have `rows`."""
    said = "" if unswept is None else f" Without the swept intervention it is {unswept:.3g}."
    if len(arms) < rows["arm"].nunique():
        said += f" Of the arms, it has only {', '.join(arms)}."
    return (replace(chart, caption=chart.caption + said) for chart in charts)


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
            parts.append(points(rows, ["metric", "series"], unit_of(rows), result.scale(metric)))
    if parts:
        table = pd.concat(parts).rename(columns={"series": "arm", "value": "mean"})
        yield pk.Table("Last values", table, "Means, with 95% intervals.")
