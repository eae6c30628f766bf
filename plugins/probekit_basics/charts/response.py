"""A metric against one setting."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import probekit as pk
from probekit_basics.charts.series import (
    Contrasting,
    at_last_step,
    colours,
    coordinates,
    labelled,
    points,
    require_columns,
    short,
    unit_of,
)

if TYPE_CHECKING:
    import pandas as pd


class Response(Contrasting):
    """A metric at the last step against an axis, the arm or a probe's column, with 95% intervals.

    An arm without that axis is drawn as a level line.
    """

    metric: str
    x: str = "arm"
    by: pk.Many[str] = ()
    """Columns to name first in the legend. Every other column that varies also makes a line."""
    over: str | None = None
    """An axis of repeats, such as random directions, to take the interval over where an arm has it.
    Default: seeds if there are several, else groups, else examples."""
    log: bool = False
    """A logarithmic x."""
    units: bool = False
    """Also draw each example, faintly."""
    where: dict[str, Any] = {}
    """Keep only the rows with these values; a list means any of its values."""
    title: str | None = None

    def analyse(self, result: pk.Result) -> Iterator[pk.Finding]:
        import pandas as pd

        last = at_last_step(self.x, *self.by)
        rows, control = self.paired(result, result.rows(self.metric, last, **self.where), last)
        require_columns(rows, self.x, self.over, *self.by)
        by = dict.fromkeys([*self.by, *coordinates(rows, but=[self.x, self.over])])
        unit = unit_of(rows)
        rows = labelled(rows, list(by)).assign(at=rows[self.x])
        found = points(rows, ["series", "at"], unit, result.scale(self.metric), self.over, control)
        if control is not None:
            rows = rows.assign(value=rows["value"] - control["value"])
        numeric = pd.api.types.is_numeric_dtype(found["at"]) and found["at"].dtype != bool
        colour = colours(rows, result)
        chart = self._lines(rows, found, colour) if numeric else self._dots(found, colour, bool(by))
        caption = (
            "Bars are the metric's own 95% intervals."
            if found["low"].notna().any()
            else "One measurement a point."
        )
        if found["n"].max() > 1:
            crossed = unit == "seed" and rows["example"].notna().any()
            spread = ("seeds and examples" if crossed else f"{unit}s") + (
                f", and over the values of {self.over} where there are some" if self.over else ""
            )
            caption = f"Means, with 95% intervals over {spread}."
        if (found["low"].isna() & (found["n"] > 1)).any():
            caption += (
                " A point without a bar has values that are all alike, or too few and skewed."
            )
        caption += " Dashed lines are arms without this setting." * (
            numeric and bool(found["at"].isna().any())
        )
        caption += " Lines are moved sideways a little, to keep their bars apart." * (
            numeric and bool(_sideways(found).any())
        )
        caption += " Faint lines are single examples." * (self.units and numeric)
        title = (
            self.title or f"{self.measured(self.metric)} {'against' if numeric else 'by'} {self.x}"
        )
        yield pk.Chart(title, chart, caption, list(rows["cell"].unique()))

    def _lines(self, rows: "pd.DataFrame", found: "pd.DataFrame", colour: Any) -> Any:
        import altair as alt

        found = found.assign(_aside=_sideways(found))
        aside = {"xOffset": alt.expr("datum._aside")}
        swept, level = found.dropna(subset="at"), found[found["at"].isna()]
        ticks = sorted(swept["at"].unique().tolist())
        kind = "linear" if not self.log else "log" if ticks[0] > 0 else "symlog"
        axis = (
            alt.Axis(values=ticks, format=",.7~g", labelOverlap="greedy")
            if len(ticks) <= 14
            else alt.Axis()
        )
        scale = alt.Scale(type=kind, zero=False, nice=False, padding=16)
        x = alt.X("at:Q", title=self.x, scale=scale, axis=axis)
        y = {"title": self.measured(self.metric), "scale": alt.Scale(zero=False)}
        value, bounds = alt.Y("value:Q", **y), (alt.Y("low:Q", **y), alt.Y2("high"))
        layers = [
            alt.Chart(level.dropna(subset="low")).mark_rect(opacity=0.12).encode(colour, *bounds),
            alt.Chart(level).mark_rule(strokeDash=[5, 4], strokeWidth=1.5).encode(colour, value),
            alt.Chart(swept.dropna(subset="low"))
            .mark_rule(strokeWidth=1.5, **aside)
            .encode(x, colour, *bounds),
            alt.Chart(swept)
            .mark_line(point={"size": 45, **aside}, strokeWidth=2, **aside)
            .encode(x, colour, value),
        ]
        if self.minus is not None:
            zero = alt.Chart(alt.Data(values=[{}])).mark_rule(color="#7a8594")
            layers.insert(1, zero.encode(y=alt.datum(0)))  # the first layer decides the grid
        if self.units:
            each = rows.groupby(["series", "example", "at"])["value"].mean().reset_index()
            faint = alt.Chart(each).mark_line(opacity=0.25, strokeWidth=0.8)
            layers.insert(0, faint.encode(x, colour, value, detail="example:N"))
        return alt.layer(*layers, width=560, height=280)

    def _dots(self, found: "pd.DataFrame", colour: Any, several: bool) -> Any:
        import altair as alt

        found = found.assign(at=found["at"].map(short).where(found["at"].notna(), found["series"]))
        crossed = several and found["at"].duplicated().any()
        base = alt.Chart(found).encode(
            alt.Y("at:N", title=None, sort=None, axis=alt.Axis(grid=True))
        )
        base = base.encode(colour) if several else base.encode(color=alt.value("#2563b0"))
        base = base.encode(alt.YOffset("series:N", sort=None)) if crossed else base
        x = {
            "title": self.measured(self.metric),
            "scale": alt.Scale(zero=self.minus is not None, padding=16),
        }
        bars = (
            base.transform_filter("isValid(datum.low)")
            .mark_rule(strokeWidth=1.5)
            .encode(alt.X("low:Q", **x), alt.X2("high"))
        )
        dots = base.mark_circle(size=60, opacity=1).encode(alt.X("value:Q", **x))
        height = 30 * found["at"].nunique() + 8 * len(found) * int(crossed)
        return alt.layer(dots, bars, width=560, height=height)


def _sideways(found: "pd.DataFrame") -> "pd.Series[float]":
    """Each point's shift in pixels. None is needed unless two bars would lie on each other."""
    bars = found.dropna(subset=["at", "low"]).sort_values("low")
    reached = bars.groupby("at")["high"].transform(lambda highs: highs.cummax().shift())
    names = bars.sort_index()["series"].unique().tolist()
    step = min(6, 26 / max(len(names) - 1, 1)) * bool((bars["low"] < reached).any())
    shifts = {name: step * (rank - (len(names) - 1) / 2) for rank, name in enumerate(names)}
    return found["series"].map(shifts).astype(float).fillna(0)
