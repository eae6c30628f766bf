"""The focal plane: measures along a knob, with the zones drawn on them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import altair as alt
import pandas as pd

import probekit as pk
from probekit_basics.charts.panels import beside_labels
from probekit_basics.decoding.sweep import Value, label

_ZONE_COLOURS = {"focal": "#d97706", "quality": "#15803d"}
_MEASURE_COLOURS = ["#2563eb", "#74aae8", "#9aa3af", "#dc2626", "#111827"]


@dataclass(frozen=True)
class Plane:
    knob: str
    means: pd.DataFrame
    """`line`, `setting`, `measure`, `mean`, and the number of `outputs` that it is over."""
    zones: pd.DataFrame
    """`line`, `zone`, `low`, `high`."""
    native: Value | None

    @property
    def lines(self) -> list[str]:
        return list(self.means["line"].unique())

    def charts(self, score: str | None) -> Iterator[pk.Chart]:
        fields = {"line": "cells", "setting": self.knob, "measure": "measure"}
        fields |= {"mean": "mean", "outputs": "outputs"}
        maps = [self._heat_map("formed", "focal")]
        caption = "Boxes are zones: focal on formed"
        if score:
            maps.append(self._heat_map(score, "quality"))
            caption += f", quality on {score}"
        caption += ". Each figure is the mean over a setting's outputs."
        if score == "unchanged":
            caption += " An output is unchanged if its tokens are those of the native one."
        chart = alt.vconcat(*maps).resolve_scale(color="independent")
        zoned = fields | self._zone_fields
        yield pk.Chart(f"The focal plane of {self.knob}", chart, caption, fields=zoned)
        caption = "Means over each setting's outputs. The bars above them are the zones"
        caption += "." if self.native is None else ", and the dashed line is the native setting."
        yield pk.Chart(f"Ways of failing along {self.knob}", self._curves(), caption, fields=fields)

    @property
    def _zone_fields(self) -> dict[str, str]:
        return {"zone": "zone", "low": f"from {self.knob}", "high": f"to {self.knob}"}

    @property
    def _zone_tooltip(self) -> list[alt.Tooltip]:
        fields = {"line": "cells"} | self._zone_fields
        return [alt.Tooltip(f"{column}:N", title=name) for column, name in fields.items()]

    def _zoned(self, measure: str, zones: pd.DataFrame) -> pd.DataFrame:
        """A measure's means, each with the one of `zones` that it lies in."""
        means = self.means[self.means["measure"] == measure]
        inside = means.merge(zones, on="line").query("low <= setting <= high")
        return means.merge(inside, how="left")

    def _heat_map(self, measure: str, zone: str) -> Any:
        """Settings and lines are drawn at their ranks, so that a box can span several."""
        grid = sorted(map(float, self.means["setting"].unique()))
        names = [[label(v), "(native)"] if v == self.native else label(v) for v in grid]

        def boxes(frame: pd.DataFrame, first: str, last: str, inset: float) -> Any:
            row = frame["line"].map(self.lines.index).astype(float)
            left, right = (frame[end].map(grid.index).astype(float) for end in (first, last))
            half = 0.5 - inset
            placed = frame.assign(x=left - 0.5, x2=right + 0.5, y=row - half, y2=row + half)
            return alt.Chart(placed.assign(column=left, row=row))

        def axis(kind: Any, labels: list[Any], title: str | None, **scale: Any) -> Any:
            ticks = alt.Axis(
                values=list(range(len(labels))),
                labelExpr=f"{json.dumps(labels)}[datum.value]",
                labelOverlap=False,
                tickCount=len(labels),
                grid=False,
                ticks=False,
                domain=False,
                labelPadding=6,
            )
            ranks = alt.Scale(domain=[-0.5, len(labels) - 0.5], nice=False, zero=False, **scale)
            return kind(f"{kind.__name__.lower()}:Q", axis=ticks, scale=ranks, title=title)

        x, y = axis(alt.X, names, self.knob), axis(alt.Y, self.lines, None, reverse=True)
        corners = {"x": x, "y": y, "x2": "x2:Q", "y2": "y2:Q"}
        zones = self.zones[self.zones["zone"] == zone]
        means = self._zoned(measure, zones)
        low, high = min(0.0, means["mean"].min()), max(1.0, means["mean"].max())
        shades = alt.Scale(domain=[low, high], range=["#ffffff", "#9ec5e8"], interpolate="rgb")
        cells = boxes(means, "setting", "setting", 0)
        shade = alt.Color("mean:Q", scale=shades, legend=None)
        figure = alt.Text("mean:Q", format=".2f")
        outlines = boxes(zones, "low", "high", 0.08).mark_rect(
            filled=False, stroke=_ZONE_COLOURS[zone], strokeWidth=2, cornerRadius=3
        )
        step = max(34, min(76, beside_labels(self.lines) // len(grid)))
        return alt.layer(
            cells.mark_rect(stroke="white").encode(shade, **corners),
            cells.mark_text(color="#1f2937").encode(figure, x="column:Q", y="row:Q"),
            outlines.encode(tooltip=self._zone_tooltip, **corners),
        ).properties(title=measure, width=step * len(grid), height=28 * len(self.lines))

    def _curves(self) -> Any:
        top = max(1.0, self.means["mean"].max())
        heights = self.zones["zone"].map({"focal": 1.14 * top, "quality": 1.07 * top})
        zones = self.zones.assign(height=heights)
        by_zone = alt.Scale(domain=list(_ZONE_COLOURS), range=list(_ZONE_COLOURS.values()))
        by_measure = alt.Scale(domain=list(self.means["measure"].unique()), range=_MEASURE_COLOURS)
        legend = alt.Legend(orient="top")
        # These two often lie under another curve, so they are drawn first and broad.
        broad = alt.FieldOneOfPredicate(field="measure", oneOf=["eos", "empty"])
        dots = alt.OverlayMarkDef(size=16)
        headings = 720 // (7 * max(map(len, self.lines)) + 40)  # how many fit side by side
        columns = max(1, min(3, len(self.lines), headings))
        width, panels = min(420, 720 // columns - 50), []
        for line, means in self.means.groupby("line", sort=False):
            curves = alt.Chart(means).encode(
                alt.X("setting:Q", title=self.knob, scale=alt.Scale(zero=False, nice=False)),
                alt.Y("mean:Q", title=None, axis=alt.Axis(tickCount=3)),
                alt.Color("measure:N", scale=by_measure, legend=legend),
            )
            bars = alt.Chart(zones[zones["line"] == line]).mark_rule(strokeWidth=5)
            bars = bars.encode(alt.Stroke("zone:N", scale=by_zone, legend=legend))
            layers = [
                curves.transform_filter(broad).mark_line(strokeWidth=5),
                curves.transform_filter({"not": broad}).mark_line(point=dots, strokeWidth=1.5),
                bars.encode(x="low:Q", x2="high:Q", y="height:Q", tooltip=self._zone_tooltip),
            ]
            if self.native is not None:
                native = alt.Chart({"values": [{}]}).mark_rule(strokeDash=[3, 3], color="gray")
                layers.append(native.encode(x=alt.datum(self.native)))
            panels.append(alt.layer(*layers, title=line, width=width, height=160))
        return alt.concat(*panels, columns=columns).resolve_scale(x="shared", y="shared")
