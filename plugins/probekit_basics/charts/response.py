"""A metric against one setting."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd

import probekit as pk
from probekit_basics.charts import series

__all__ = ["Response"]

CROWDED, _BARS = 500, 100
"""Over so many values of x, bars would fill the chart. Then about so many of them get one."""


class Response(series.Contrasting):
    """A metric at the last step against an axis, the arm or a probe's column, with 95% intervals.

    An arm without that axis is drawn as a level line.
    """

    metric: str
    """The metric to draw."""
    x: str = "arm"
    """The axis or column to draw it against."""
    by: pk.Many[str] = ()
    """Columns to name first in the legend. Every other column that varies also makes a line."""
    over: str | None = None
    """An axis of repeats, such as random directions, to take the interval over where an arm has it.
    Default: seeds if there are several, else groups, else examples."""
    log: bool = False
    """A logarithmic x."""
    units: bool = False
    """Also draw each example, faintly."""

    def analyse(self, result: pk.Result) -> Iterator[pk.Finding]:
        last = series.at_last_step(self.x, *self.by)
        rows, control = self.paired(result, result.rows(self.metric, last, **self.where), last)
        series.require_columns(rows, self.x, self.over, *self.by)
        by = dict.fromkeys([*self.by, *series.coordinates(rows, but=[self.x, self.over])])
        unit = series.unit_of(rows)
        over = self.over and f"values of {self.over}"  # its own name may be one that is taken here
        if over:
            rows[over] = rows[self.over]
        if over and control is not None:
            control[over] = control[self.over]
        rows = series.labelled(rows, list(by)).assign(at=rows[self.x])
        scale = result.scale(self.metric)
        marked = _marked(rows)
        means = series.points(rows[marked], ["series", "at"], unit, scale, over, control)
        if control is not None:
            rows = rows.assign(value=rows["value"] - control["value"])
        numeric = pd.api.types.is_numeric_dtype(means["at"]) and means["at"].dtype != bool
        colour = series.colours(rows, result)
        caption = self._caption(rows, means, unit, numeric)
        crowded = not marked.all()
        if crowded:
            caption += (
                f" On a line of over {CROWDED} points, only about {_BARS} have a (faint) bar."
            )
            others = series.bare_points(rows[~marked], ["series", "at"], unit, over)
            means = pd.concat([means, others]).sort_values("at", kind="stable", ignore_index=True)
        beside = self.beside_x(rows, result)
        for name, column in beside.items():
            firsts = column.groupby([rows["series"], rows["at"]]).first().rename(f"_{name}")
            means = means.join(firsts, on=["series", "at"])
        fields = {"series": "series"} if by or self.x != "arm" else {}
        fields |= {"at": self.x} | {f"_{name}": name for name in beside}
        fields |= self._of_values(means)
        lines = partial(self._lines, rows, crowded=crowded)
        chart = lines(means, colour) if numeric else self._dots(means, colour, bool(by))
        word = "against" if numeric else "by"
        title = self.title or f"{self.measured(self.metric)} {word} {self.x}"
        yield pk.Chart(title, chart, caption, list(rows["cell"].unique()), fields)

    def beside_x(self, rows: pd.DataFrame, result: pk.Result) -> dict[str, pd.Series]:
        """For a subclass: further things to tell of each row's point, by their names."""
        return {}

    def _of_values(self, means: pd.DataFrame) -> dict[str, str]:
        """A metric of a whole set is not one measurement, so a count of one is left out."""
        fields = {"value": self.measured(self.metric)}
        if means["low"].notna().any():
            fields |= {"low": "95% low", "high": "95% high"}
        if means["n"].max() > 1 and means["over"].nunique() > 1:
            fields |= {"n": "n", "over": "n counts"}
        elif means["n"].max() > 1:
            over = means["over"].iloc[0]
            fields["n"] = f"{over}s" if over in ("seed", "group", "example") else over
        return fields

    def _caption(self, rows: pd.DataFrame, means: pd.DataFrame, unit: str, lines: bool) -> str:
        if means["n"].max() > 1:
            crossed = unit == "seed" and rows["example"].notna().any()
            spread = "seeds and examples" if crossed else f"{unit}s"
            if self.over:
                spread += f", and over the values of {self.over} where there are some"
            caption = f"Means, with 95% intervals over {spread}."
        elif means["low"].notna().any():
            caption = "Bars are the metric's own 95% intervals."
        else:
            caption = "One measurement a point."
        if (means["low"].isna() & (means["n"] > 1)).any():
            caption += (
                " A point without a bar has values that are all alike, or too few and skewed."
            )
        if means["n"].max() > 1 and (means["low"].isna() & (means["n"] == 1)).any():
            caption += f" A point from one {unit} has no bar."
        if lines and means["at"].isna().any():
            caption += " Dashed lines are arms without this setting."
        if lines and _sideways(means).any():
            caption += " Lines are moved sideways a little, to keep their bars apart."
        if lines and self.units:
            caption += " Faint lines are single examples."
        return caption

    def _lines(self, rows: pd.DataFrame, means: pd.DataFrame, colour: Any, crowded: bool) -> Any:
        import altair as alt

        means = means.assign(_aside=_sideways(means))
        aside = {"xOffset": alt.expr("datum._aside")}
        swept, level = means.dropna(subset="at"), means[means["at"].isna()]
        ticks = sorted(swept["at"].unique().tolist())
        kind = "linear"
        if self.log:
            kind = "log" if ticks[0] > 0 else "symlog"
        axis = alt.Axis()
        if len(ticks) <= 14:
            axis = alt.Axis(values=ticks, format=",.7~g", labelOverlap="greedy")
        scale = alt.Scale(type=kind, zero=False, nice=False, padding=16)
        x = alt.X("at:Q", title=self.x, scale=scale, axis=axis)
        y = {"title": self.measured(self.metric), "scale": alt.Scale(zero=False)}
        value, bounds = alt.Y("value:Q", **y), (alt.Y("low:Q", **y), alt.Y2("high"))
        bars = alt.Chart(swept.dropna(subset="low")).mark_rule(strokeWidth=1.5, **aside)
        if crowded:  # else they would look like peaks of the line
            bars = bars.mark_rule(strokeWidth=1, opacity=0.3, **aside)
        point: Any = False if crowded else {"size": 45, **aside}
        lines = alt.Chart(swept).mark_line(point=point, strokeWidth=2, **aside)
        layers = [
            alt.Chart(level.dropna(subset="low")).mark_rect(opacity=0.12).encode(colour, *bounds),
            alt.Chart(level).mark_rule(strokeDash=[5, 4], strokeWidth=1.5).encode(colour, value),
            bars.encode(x, colour, *bounds),
            lines.encode(x, colour, value),
        ]
        if self.minus is not None:
            zero = alt.Chart(alt.Data(values=[{}])).mark_rule(color="#7a8594")
            layers.insert(1, zero.encode(y=alt.datum(0)))  # the first layer decides the grid
        if self.units:
            examples = rows.groupby(["series", "example", "at"])["value"].mean().reset_index()
            faint = alt.Chart(examples.rename(columns={"value": "own"})).encode(x, colour)
            faint = faint.mark_line(opacity=0.3, strokeWidth=0.8)
            layers.insert(0, faint.encode(alt.Y("own:Q", **y), detail="example:N"))
        return alt.layer(*layers, width=560, height=280)

    def _dots(self, means: pd.DataFrame, colour: Any, several: bool) -> Any:
        import altair as alt

        names = means["at"].map(series.names_of(means["at"]))
        means = means.assign(_row=names.where(means["at"].notna(), means["series"]))
        y = alt.Y("_row:N", title=None, sort=None, axis=alt.Axis(grid=True))
        base = alt.Chart(means).encode(y, color=colour if several else alt.value("#2563b0"))
        height = 30 * means["_row"].nunique()
        if several and means["_row"].duplicated().any():
            base = base.encode(alt.YOffset("series:N", sort=None))
            height += 8 * len(means)
        scale = alt.Scale(zero=self.minus is not None, nice=False, padding=16)
        x = {"title": self.measured(self.metric), "scale": scale, "axis": alt.Axis(tickCount=8)}
        bounded = base.transform_filter("isValid(datum.low)")
        bars = bounded.mark_rule(strokeWidth=1.5).encode(alt.X("low:Q", **x), alt.X2("high"))
        dots = base.mark_circle(size=60, opacity=1).encode(alt.X("value:Q", **x))
        return alt.layer(dots, bars, width=560, height=height)


def _marked(rows: pd.DataFrame) -> pd.Series:
    """The rows whose point gets an interval. That takes milliseconds each."""
    if rows["at"].dtype.kind not in "iuf":
        return pd.Series(True, rows.index)
    along = rows.groupby("series")["at"]
    count, rank = along.transform("nunique"), along.rank(method="dense") - 1
    spaced = (rank % (count // _BARS).clip(lower=1) == 0) | (rank == count - 1)
    return (count <= CROWDED) | spaced | rows["at"].isna()


def _sideways(means: pd.DataFrame) -> pd.Series:
    """Each point's shift in pixels. None is needed unless two bars would lie on each other."""
    bars = means.dropna(subset=["at", "low"]).sort_values("low")
    reached = bars.groupby("at")["high"].transform(lambda highs: highs.cummax().shift())
    names = bars.sort_index()["series"].unique().tolist()
    step = min(6, 26 / max(len(names) - 1, 1)) if (bars["low"] < reached).any() else 0
    shifts = {name: step * (rank - (len(names) - 1) / 2) for rank, name in enumerate(names)}
    return means["series"].map(shifts).astype(float).fillna(0)
