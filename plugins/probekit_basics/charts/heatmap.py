"""A metric over two settings."""

import json
import math
from collections.abc import Iterator
from typing import Any

import probekit as pk
from probekit import kit
from probekit_basics.charts import series

_PARTING = ["#b8324a", "#f7f7f7", "#1f5aa6"]
_FORMATS = (0.1, ".2~g"), (100, ".2f"), (1e5, ".0f"), (math.inf, ".3~s")
"""For the figures in tiles, by the size that they are all below."""


class Heatmap(series.Contrasting):
    """The mean of a metric, over examples and seeds, for each pair of two columns' values.

    Every other column that varies gives a panel for each of its values.
    """

    metric: str
    """The metric to draw."""
    x: str
    """The axis or column that runs across."""
    y: str
    """The axis or column that runs down."""
    facet: pk.Many[str] = ()
    """Columns to name first in the panels' titles."""
    center: float | dict[str, Any] | None = None
    """The value at which the two colours part, or the rows whose mean is, such as `{arm: control}`.
    Default: zero, with `minus` or if there are values on both sides of it."""

    def analyse(self, result: pk.Result) -> Iterator[pk.Finding]:
        import altair as alt

        last = series.at_last_step(self.x, self.y, *self.facet)
        rows = self.less_control(result, result.rows(self.metric, last, **self.where), last)
        series.require_columns(rows, self.x, self.y, *self.facet)
        rows = rows.dropna(subset=[self.x, self.y])
        if rows.empty:
            raise pk.InputError(f"No row has both {self.x} and {self.y}.")
        facets = list(dict.fromkeys([*self.facet, *series.coordinates(rows, [self.x, self.y])]))
        across, down = (rows[name].map(series.names_of(rows[name])) for name in (self.x, self.y))
        named = rows[["value", "seed"]].assign(across=across, down=down)
        named["series"] = series.labelled(rows, facets)["series"] if facets else ""
        tiles = named.groupby(["series", "down", "across"], sort=False)
        tiles = tiles.agg(value=("value", "mean"), seeds=("seed", "nunique")).reset_index()
        orders = [_order(rows[name]) for name in (self.x, self.y)]
        least, most = tiles["value"].min(), tiles["value"].max()
        center = 0.0 if self.center is None and (self.minus or least < 0 < most) else self.center
        if isinstance(center, dict):
            center = self._mean_of(result, center)
        caption = "Means over examples and seeds."
        if center is None:
            scale = alt.Scale(scheme="blues")
            tiles["_dark"] = tiles["value"] - least > 0.6 * (most - least)
        else:
            reach = max(most - center, center - least) or 1
            domain = [center - reach, center, center + reach]
            scale = alt.Scale(domain=domain, range=_PARTING, interpolate="lab")
            tiles["_dark"] = (tiles["value"] - center).abs() > 0.6 * reach
            caption += f" The colours part at {center:.3g}."
        panels = tiles["series"].nunique()
        side = max(4, min(46, 600 // min(panels, 2) // len(orders[0])))
        axes = [alt.Axis(labelAngle=0, labelOverlap=True), alt.Axis()]
        fields = {"series": "panel"} if panels > 1 else {}
        fields |= {"down": self.y, "across": self.x}
        for index, (field, name) in enumerate([("across", self.x), ("down", self.y)]):
            example, tokens = _tokens_along(result, rows, name)
            if tokens and "token" not in tiles:
                tiles["token"] = tiles[field].map(tokens).fillna("")
                fields["token"] = "token"
                written = f"datum.value + ' ' + ({json.dumps(tokens)}[datum.value] || '')"
                axes[index] = alt.Axis(labelExpr=written, labelAngle=0 if index else -45)
                if rows["example"].nunique() > 1:
                    caption += f" The tokens are those of example {example}."
        fields["value"] = self.measured(self.metric)
        if tiles["seeds"].nunique() > 1:
            fields["seeds"] = "seeds"
            caption += " Some tiles have fewer seeds than others, which alone may set them apart."
        base = alt.Chart(tiles).encode(
            alt.X("across:O", title=self.x, sort=orders[0], axis=axes[0]),
            alt.Y("down:O", title=self.y, sort=orders[1], axis=axes[1]),
        )
        legend = alt.Legend(format=",.4~g")  # a short one marks its two ends, which are not round
        colour = alt.Color("value:Q", title=self.measured(self.metric), scale=scale, legend=legend)
        layers = [base.mark_rect(stroke="white", strokeWidth=min(1, side / 12)).encode(colour)]
        if side >= 32:
            ink = alt.condition("datum._dark", alt.value("white"), alt.value("#1c2430"))
            digits = next(form for limit, form in _FORMATS if max(-least, most) < limit)
            text = alt.Text("value:Q", format=digits)
            layers.append(base.mark_text(fontSize=10).encode(text, color=ink))
        chart = alt.layer(*layers, width=alt.Step(side), height=alt.Step(min(side, 26)))
        if panels > 1:
            facet = alt.Facet("series:N", title=None, sort=list(tiles["series"].unique()))
            chart = chart.facet(facet, columns=2)
        title = self.title or f"{self.measured(self.metric)} by {self.y} and {self.x}"
        yield pk.Chart(title, chart, caption, list(rows["cell"].unique()), fields)

    def _mean_of(self, result: pk.Result, chosen: dict[str, Any]) -> float:
        """`where` holds here too, but for what picks among arms and their axes."""
        shared = {k: v for k, v in self.where.items() if k not in ("arm", *result.axes)}
        rows = result.rows(self.metric, **shared | chosen)
        if mixed := series.coordinates(rows):
            raise pk.InputError(f"The rows of `center` differ in {', '.join(mixed)}. Choose one.")
        return float(rows["value"].mean())


def _tokens_along(result: pk.Result, rows: Any, axis: str) -> tuple[str, dict[str, str]]:
    """For an axis of positions: the first example, and its token at each of them."""
    if axis not in result.run.get("position_axes", ()) or rows["stage"].nunique() > 1:
        return "", {}
    example, cells = rows["example"].iloc[0], set(rows["cell"])
    for view in result.run["fed"]:
        # In an encoder and a decoder, the prompt's positions may not be those that are edited.
        edited = any(token["edits"] for token in view["examples"][0]["tokens"])
        if view["cell"] in cells and edited:
            tokens = result.fed_tokens(view["cell"], example)
            known = [int(at) for at in rows[axis].unique() if at in tokens]
            return example, {str(at): kit.visible(tokens[at]) for at in known}
    return "", {}


def _order(column: Any) -> list[str]:
    """Names as they came, and numbers rising."""
    names = series.names_of(column)
    values = list(names)
    if not isinstance(values[0], str):
        values.sort()
    return [names[value] for value in values]
