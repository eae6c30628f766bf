"""The one kind of chart that these analyses draw."""

import math
from typing import Any

import altair as alt
import pandas as pd

BANDS = "Lines are means over seeds, and bands their range."
COUNT = "f", "f, the context's count in training"


def centres(edges: pd.Series) -> pd.Series:
    """Of the bins [lo, 2 lo): sqrt(lo (hi - 1))."""
    return (edges * (2 * edges - 1)) ** 0.5


def lines(
    rows: pd.DataFrame,
    x: tuple[str, str],
    y: tuple[str, str],
    log: str = "",
    colour: alt.Color | str = "series",
    panel: str | None = None,
    dash: str | None = None,
    free: str = "",
) -> Any:
    """`x` and `y` are a column and its title. `colour` is a column, or the `colours` of the series.

    `log` names the logarithmic axes, and `free` those that differ between panels. A mean that a
    logarithmic axis cannot show is left out.
    """
    by = colour if isinstance(colour, str) else "series"
    parts = {"x": x[0], "series": by, "panel": panel, "dash": dash}
    keys = {name: rows[column] for name, column in parts.items() if column}
    frame = pd.DataFrame(keys | {"y": rows[y[0]]}).groupby(list(keys), sort=False)["y"]
    frame = frame.agg(y="mean", low="min", high="max").reset_index().dropna()
    for axis in log:
        frame = frame[frame[axis] > 0]
    if "y" in log:
        frame["low"] = frame["low"].clip(lower=frame["y"].min() / 2)
    if panel == "order":
        frame["panel"] = [f"order {order:g}" for order in frame["panel"]]
    if isinstance(colour, str):
        colour = _colour_by(colour, list(frame["series"].unique()))
    horizontal = alt.X("x:Q", **_axis(frame["x"], x[1], "x" in log))
    vertical = _axis(frame["y"], y[1], "y" in log)
    base = alt.Chart().encode(horizontal, colour, detail="dash:N" if dash else alt.Undefined)
    line = base.mark_line().encode(alt.Y("y:Q", **vertical))
    points = base.mark_circle(size=22, opacity=1).encode(alt.Y("y:Q", **vertical))
    if dash:
        styles = list(frame["dash"].unique())
        line = line.encode(alt.StrokeDash("dash:N", title=None, sort=styles))
        points = points.transform_filter(alt.datum.dash == styles[0])
    band = base.mark_area(opacity=0.15).encode(alt.Y("low:Q", **vertical), y2="high:Q")
    layers = [band, line, points] if frame["x"].nunique() <= 80 else [band, line]
    if not panel:
        return alt.layer(*layers, data=frame).properties(width=560, height=280)
    panels = list(frame["panel"].unique())
    columns = min(3, max(1, len(panels)))
    chart = alt.layer(*layers, data=frame).properties(width=690 // columns, height=240)
    chart = chart.facet(alt.Facet("panel:N", title=None, sort=panels), columns=columns)
    return chart.resolve_scale(**dict.fromkeys(free, "independent"))


def _colour_by(column: str, values: list[Any]) -> alt.Color:
    legend = alt.Legend(title=column, symbolOpacity=1) if len(values) > 1 else None
    if column == "pass":  # more than a palette tells apart
        return alt.Color("series:O", sort=values, legend=legend, scale=alt.Scale(scheme="viridis"))
    return alt.Color("series:N", sort=values, legend=legend)


def _axis(values: pd.Series, title: str, log: bool) -> dict[str, Any]:
    """A logarithmic axis has ticks at powers of ten, and at 2 and 5 where those are few."""
    if not log:
        return {"title": title, "axis": alt.Axis(tickCount=6)}
    scale = alt.Scale(type="log", nice=False, padding=8)
    if values.empty:
        return {"title": title, "scale": scale, "axis": alt.Axis()}
    low, high = math.floor(math.log10(values.min())), math.ceil(math.log10(values.max()))
    steps = (1, 2, 5) if high - low <= 3 else (1,)
    ticks = [step * 10.0**power for power in range(low, high + 1) for step in steps]
    label = "format(datum.value, datum.value < 1000 ? '~f' : '~s')"
    axis = alt.Axis(values=ticks, labelExpr=label, labelOverlap="greedy")
    return {"title": title, "scale": scale, "axis": axis}
