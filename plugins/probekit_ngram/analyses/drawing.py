"""The one kind of chart that these analyses draw."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import altair as alt
import numpy as np
import pandas as pd

import probekit as pk
from probekit_basics.charts.panels import in_order, ranked

SHARE = pk.Scale(0, 1)
_MOST_DOTS = 80
_OF_A_ROW = "metric", "seed", "example", "group", "value", "low", "high"


class Axis(NamedTuple):
    column: str
    title: str
    log: bool = False


BIN = Axis("f", "f, at the centre of its bin", log=True)
BIN_ENDS = {"frequency": "least count", "greatest": "greatest count"}
SERIES = {"series": "series"}
ORDERS = SERIES | {"order": "order"}


def binned(rows: pd.DataFrame) -> pd.DataFrame:
    """For the bins [frequency, 2 frequency): their `greatest` count, and `f`, their geometric centre."""
    greatest = 2 * rows["frequency"] - 1
    return rows.assign(greatest=greatest, f=(rows["frequency"] * greatest) ** 0.5)


@dataclass(frozen=True)
class Lines:
    """Means of `y` against `x`. A point that a logarithmic axis cannot show is left out."""

    x: Axis
    y: Axis
    keys: Mapping[str, str]
    """The other columns that name a point, and what the reader calls them."""
    colour: alt.Color | str
    """One of the keys, or the `colours` of the series."""
    panel: str | None = None
    """The column that heads the panels. It follows from the keys."""
    dash: str | None = None
    """One of the keys."""
    fits: Mapping[str, str] = field(default_factory=dict)
    """Columns that hold a law's value, where one was fitted, and their names. They are dashed."""
    bands: pk.Scale | None = None
    """The scale of `y`, if the rows are those of single seeds and so give intervals."""
    free: bool = False
    """Each panel has axes of its own."""

    def chart(self, title: str, rows: pd.DataFrame, caption: str = "") -> pk.Chart:
        points = self._points(rows)
        shown = points
        for name, axis in {"x": self.x, "y": self.y}.items():
            if axis.log:
                shown = shown[shown[name] > 0]
        said = [caption, _over_seeds(shown) if self.bands else ""]
        if self.bands:
            floor = shown["y"].min() / 2 if self.y.log else None
            shown = shown.assign(foot=shown["low"].clip(lower=floor))
            if (shown["foot"] > shown["low"]).any():
                said.append("A band that reaches the foot of the chart goes on below it.")
        if len(shown) < len(points):
            said.append(
                f"Of {len(points):,} points, the {len(shown):,} above zero are drawn: a "
                "logarithmic axis has no place for the others."
            )
        fields = {f"key{n}": name for n, name in enumerate(self.keys.values())}
        fields |= {"x": self.x.title, "y": self.y.title}
        if self.bands:
            fields |= {"low": "95% low", "high": "95% high", "seeds": "seeds"}
        fits = {column: name for column, name in self.fits.items() if shown[column].notna().any()}
        caption = " ".join(filter(None, said))
        return pk.Chart(title, self._drawn(shown, fits), caption, fields=fields | fits)

    def _points(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Under names of their own, since an axis may be called anything."""
        by = self.colour if isinstance(self.colour, str) else "series"
        columns = {f"key{n}": key for n, key in enumerate(self.keys)}
        columns |= {"x": self.x.column, "series": by}
        columns |= {k: v for k, v in {"heading": self.panel, "dash": self.dash}.items() if v}
        rows = rows.dropna(subset=self.y.column).reset_index(drop=True)
        keys = [rows[column].rename(name) for name, column in columns.items()]
        if self.y.column != "value":  # a metric's own interval is not one of what is made from it
            rows = rows.assign(value=rows[self.y.column], low=math.nan, high=math.nan)
        groups = rows.reindex(columns=[*_OF_A_ROW, *self.fits]).groupby(keys, sort=False)
        points = groups[["value", *self.fits]].mean().rename(columns={"value": "y"})
        if self.bands:
            intervals = [pk.mean_interval(part, scale=self.bands) for _, part in groups]
            points[["y", "low", "high"]] = np.reshape(intervals, (-1, 3))
            points["seeds"] = groups["seed"].nunique()
        points = points.reset_index()
        if self.panel == "order":
            points["heading"] = [f"order {order:g}" for order in points["heading"]]
        return points

    def _drawn(self, points: pd.DataFrame, fits: Mapping[str, str]) -> Any:
        colour = self.colour
        if isinstance(colour, str):
            colour = _colour_by(self.keys[colour], points["series"].unique().tolist())
        base = alt.Chart().encode(alt.X("x:Q", **_axis(points["x"], self.x)), colour)
        vertical = _axis(points["y"], self.y)
        styles = points["dash"].unique().tolist() if self.dash else ["measured", *fits.values()]
        dashes = {
            "scale": alt.Scale(domain=styles),
            "legend": alt.Legend(orient="bottom", title=None),
        }
        line = base.mark_line().encode(alt.Y("y:Q", **vertical))
        dots = base.mark_circle(size=22, opacity=1).encode(alt.Y("y:Q", **vertical))
        if self.dash:
            line = line.encode(alt.StrokeDash("dash:N", **dashes))
            dots = dots.transform_filter(alt.FieldOneOfPredicate("dash", styles[:1]))
        layers = [line, dots] if points["x"].nunique() <= _MOST_DOTS else [line]
        for column, name in fits.items():
            law = base.mark_line().encode(alt.Y(f"{column}:Q", **vertical))
            law = law.encode(alt.StrokeDashDatum(name, type="nominal", **dashes))
            drawable = alt.datum[column] > 0 if self.y.log else alt.expr.isValid(alt.datum[column])
            layers.append(law.transform_filter(drawable))
        if self.bands:
            band = base.mark_area(opacity=0.15).encode(alt.Y("foot:Q", **vertical), y2="high:Q")
            layers.insert(0, band.encode(detail="dash:N") if self.dash else band)
        if not self.panel:
            return alt.layer(*layers, data=points, width=560, height=280)
        columns = min(3, max(1, points["heading"].nunique()))
        width = (700 // columns - 70) if self.free else 620 // columns
        chart = alt.layer(*layers, data=ranked(points, "heading"), width=width, height=240)
        panels = chart.facet(in_order("heading"), columns=columns)
        if self.free:
            return panels.resolve_scale(x="independent", y="independent")
        return panels.resolve_axis(x="independent")


def _over_seeds(points: pd.DataFrame) -> str:
    least, most = points["seeds"].min(), points["seeds"].max()
    if not most > 1:
        return "Each point is of one seed."
    count = most if least == most else f"{least} to {most}"
    if points["low"].isna().all():
        return f"Points are means over {count} seeds, which do not differ."
    return f"Points are means over {count} seeds, and bands their 95% intervals."


def _colour_by(name: str, values: list[Any]) -> alt.Color:
    legend = alt.Legend(title=name, orient="top", columns=10, symbolOpacity=1)
    scale = alt.Scale(domain=values)
    if name == "pass":  # more than a palette tells apart
        scale.scheme = alt.SchemeParams("viridis", extent=[0, 0.8])
    kind = "O" if name == "pass" else "N"
    return alt.Color(f"series:{kind}", scale=scale, legend=legend if len(values) > 1 else None)


def _axis(values: pd.Series, of: Axis) -> dict[str, Any]:
    """A logarithmic axis has ticks at powers of ten, and at 2 and 5 where those are few."""
    if not of.log:
        return {"title": of.title, "axis": alt.Axis(tickCount=6)}
    scale = alt.Scale(type="log", nice=False, padding=8)
    if values.empty:
        return {"title": of.title, "scale": scale, "axis": alt.Axis()}
    low, high = math.floor(math.log10(values.min())), math.ceil(math.log10(values.max()))
    steps = (1, 2, 5) if high - low <= 3 else (1,)
    ticks = [step * 10.0**power for power in range(low, high + 1) for step in steps]
    label = "format(datum.value, datum.value < 1000 ? '~f' : '~s')"
    axis = alt.Axis(values=ticks, labelExpr=label, labelOverlap="greedy")
    return {"title": of.title, "scale": scale, "axis": axis}
