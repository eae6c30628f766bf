"""The focal plane: measures along a knob, with the zones drawn on them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import altair as alt
import pandas as pd

import probekit as pk
from probekit_basics.decoding.sweep import Value, label

_ZONE_COLOURS = {"focal": "#d97706", "quality": "#15803d"}


@dataclass(frozen=True)
class Plane:
    knob: str
    means: pd.DataFrame
    """`line`, `setting`, `measure`, `mean`."""
    zones: pd.DataFrame
    """`line`, `zone`, `low`, `high`."""
    native: Value | None

    @property
    def lines(self) -> list[str]:
        return list(self.means["line"].unique())

    def charts(self, score: str | None) -> Iterator[pk.Chart]:
        maps = [self._heat_map("formed", "focal")]
        caption = "Boxes are zones: focal on formed"
        if score:
            maps.append(self._heat_map(score, "quality"))
            caption += f", quality on {score}"
        caption += ". Each figure is the mean over a setting's outputs."
        chart = alt.vconcat(*maps).resolve_scale(color="independent")
        yield pk.Chart(f"The focal plane of {self.knob}", chart, caption)
        caption = "Means over each setting's outputs. The bars above them are the zones"
        caption += "." if self.native is None else ", and the dashed line is the native setting."
        yield pk.Chart(f"Ways of failing along {self.knob}", self._curves(), caption)

    def _heat_map(self, measure: str, zone: str) -> Any:
        """Settings and lines are drawn at their ranks, so that a box can span several."""
        grid = sorted(map(float, self.means["setting"].unique()))
        names = [f"{label(v)} (native)" if v == self.native else label(v) for v in grid]

        def boxes(frame: pd.DataFrame, first: str, last: str, inset: float) -> Any:
            row = frame["line"].map(self.lines.index).astype(float)
            left, right = (frame[end].map(grid.index).astype(float) for end in (first, last))
            half = 0.5 - inset
            placed = frame.assign(x=left - 0.5, x2=right + 0.5, y=row - half, y2=row + half)
            return alt.Chart(placed.assign(column=left, row=row))

        def axis(kind: Any, labels: list[str], title: str | None, **scale: Any) -> Any:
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
        corners = {"x": x, "y": y, "x2": "x2", "y2": "y2"}
        means = self.means[self.means["measure"] == measure]
        low, high = min(0.0, means["mean"].min()), max(1.0, means["mean"].max())
        shades = alt.Scale(domain=[low, high], range=["#ffffff", "#9ec5e8"], interpolate="rgb")
        cells = boxes(means, "setting", "setting", 0)
        shade = alt.Color("mean:Q", scale=shades, legend=None)
        figure = alt.Text("mean:Q", format=".2f")
        zones = boxes(self.zones[self.zones["zone"] == zone], "low", "high", 0.08)
        outline = {"stroke": _ZONE_COLOURS[zone], "strokeWidth": 2, "cornerRadius": 3}
        return alt.layer(
            cells.mark_rect(stroke="white").encode(shade, **corners),
            cells.mark_text(color="#1f2937").encode(figure, x="column:Q", y="row:Q"),
            zones.mark_rect(filled=False, **outline).encode(**corners),
        ).properties(title=measure, width=min(660, 76 * len(grid)), height=28 * len(self.lines))

    def _curves(self) -> Any:
        top = max(1.0, self.means["mean"].max())
        heights = self.zones["zone"].map({"focal": 1.14 * top, "quality": 1.07 * top})
        frame = pd.concat([self.means, self.zones.assign(height=heights)], ignore_index=True)
        base = alt.Chart()
        by_zone = alt.Scale(domain=list(_ZONE_COLOURS), range=list(_ZONE_COLOURS.values()))
        measures = list(self.means["measure"].unique())
        colours = ["#2563eb", "#bfdbfe", "#d1d5db", "#dc2626", "#111827"]
        curves = base.transform_filter("isValid(datum.measure)").encode(
            alt.X("setting:Q", title=self.knob, scale=alt.Scale(zero=False, nice=False)),
            alt.Y("mean:Q", title=None, axis=alt.Axis(tickCount=3)),
            alt.Color("measure:N", scale=alt.Scale(domain=measures, range=colours)),
        )
        # These two often lie under another curve, so they are drawn first and broad.
        broad = alt.FieldOneOfPredicate(field="measure", oneOf=["eos", "empty"])
        dots = alt.OverlayMarkDef(size=16)
        bars = base.transform_filter("isValid(datum.zone)").mark_rule(strokeWidth=5)
        layers = [
            curves.transform_filter(broad).mark_line(strokeWidth=5),
            curves.transform_filter({"not": broad}).mark_line(point=dots, strokeWidth=1.5),
            bars.encode(alt.Stroke("zone:N", scale=by_zone), x="low:Q", x2="high", y="height:Q"),
        ]
        if self.native is not None:
            mark = base.transform_aggregate(n="count()").mark_rule(strokeDash=[3, 3], color="gray")
            layers.append(mark.encode(x=alt.datum(self.native)))
        columns = min(3, len(self.lines))
        chart = alt.layer(*layers, data=frame, width=min(420, 630 // columns), height=160)
        facet = alt.Facet("line:N", sort=self.lines, title=None)
        return chart.facet(facet, columns=columns).resolve_axis(x="independent")
