"""`clusters`: the charts of what `self_clustering` measured."""

from collections.abc import Iterator
from itertools import product

import altair as alt
import pandas as pd

import probekit as pk
from probekit_basics.decodability.summary import summarised, with_conditions
from probekit_identity.clustering import CRITERIA
from probekit_identity.judgement import SMALLEST

_COSINES = {"": "raw", "_centred": "centred"}
_TINY = f"within {SMALLEST:g} of zero"
_OUTCOMES = {
    "above zero": "#1b8a5a",
    "spans zero": "#8a8f98",
    _TINY: "#c3c7ce",
    "below zero": "#c0392b",
}


class Clusters(pk.Analysis):
    """The criteria by arm with intervals, heat maps of class similarity, and the prompts in 2-D."""

    def analyse(self, result: pk.Result) -> Iterator[pk.Finding]:
        points = with_conditions(result, "pc1")
        order, classes = list(points["condition"].unique()), list(points["class"].unique())
        yield pk.Chart(
            "The criteria by arm",
            _criteria(result, order),
            "95% intervals over held-out groups and seeds. A triangle marks a criterion that the "
            "arm's loss optimised. Each is about its arm's own in-group. Centred cosines leave "
            "out the direction that all prompts share.",
        )
        for suffix, cosine in _COSINES.items():
            yield pk.Chart(
                f"Similarity of the classes, {cosine}",
                _similarities(result, suffix, order, classes),
                f"Mean {cosine} cosine between held-out prompts; on the diagonal, of distinct pairs.",
            )
        points = points[points["seed"] == points["seed"].iloc[0]]
        second = result.rows("pc2")[["cell", "stage", "example", "value"]]
        points = points.merge(second, on=["cell", "stage", "example"], suffixes=("1", "2"))
        yield pk.Chart(
            "The prompts in two dimensions",
            _scatter(points[["condition", "class", "value1", "value2"]], order, classes),
            f"The first two principal components of the unit-length states, at seed "
            f"{points['seed'].iloc[0]}. Each panel has its own components and scale.",
            cells=list(points["cell"].unique()),
        )


def _criteria(result: pk.Result, order: list[str]) -> alt.VConcatChart:
    measured, charts = set(result.metrics["metric"]), []
    y = alt.Y("condition:N", sort=order, title=None)
    colours = alt.Scale(domain=list(_OUTCOMES), range=list(_OUTCOMES.values()))
    color = alt.Color("interval:N", scale=colours, legend=alt.Legend(orient="top", title=None))
    shapes = alt.Scale(domain=[False, True], range=["circle", "triangle-up"])
    shape = alt.Shape("optimised:N", scale=shapes, legend=None)
    for suffix, cosine in _COSINES.items():
        names = [name for name in CRITERIA if name + suffix in measured]
        if not names:
            continue
        frame = pd.concat(
            summarised(result, name + suffix, ["optimised"]).assign(criterion=name)
            for name in names
        )
        frame["interval"] = "spans zero"
        frame.loc[frame["low"] > 0, "interval"] = "above zero"
        frame.loc[frame["high"] < 0, "interval"] = "below zero"
        tiny = (frame["interval"] != "spans zero") & (frame["value"].abs() < SMALLEST)
        frame.loc[tiny, "interval"] = _TINY
        x = alt.X("value:Q", title=None, axis=alt.Axis(tickCount=4))
        zero = alt.Chart().mark_rule(color="#999").encode(x=alt.datum(0))
        bars = alt.Chart().mark_rule(strokeWidth=2).encode(y, color, x="low:Q", x2="high:Q")
        dots = alt.Chart().mark_point(filled=True, size=70, opacity=1).encode(x, y, color, shape)
        layers = alt.layer(zero, bars, dots, data=frame, width=160, height=24 * len(order))
        facets = layers.facet(column=alt.Column("criterion:N", title=None), title=cosine)
        charts.append(facets.resolve_scale(x="independent"))
    return alt.vconcat(*charts)


def _similarities(
    result: pk.Result, suffix: str, order: list[str], classes: list[str]
) -> alt.FacetChart:
    measured, parts = set(result.metrics["metric"]), []
    for x, y in product(classes, repeat=2):
        names = [f"intra_{x}"] if x == y else [f"cross_{x}_{y}", f"cross_{y}_{x}"]
        metrics = [name + suffix for name in names if name + suffix in measured]
        parts += [summarised(result, metric).assign(x=x, y=y) for metric in metrics]
    base = alt.Chart().encode(
        x=alt.X("x:N", sort=classes, title=None, axis=alt.Axis(labelAngle=0)),
        y=alt.Y("y:N", sort=classes, title=None),
    )
    scale = alt.Scale(scheme="redblue", domain=[-1, 1], reverse=True)
    ink = alt.condition("abs(datum.value) > 0.55", alt.value("white"), alt.value("black"))
    side = 111 if len(order) > 4 else 150
    tiles = base.mark_rect().encode(color=alt.Color("value:Q", scale=scale, legend=None))
    numbers = base.mark_text(fontSize=10).encode(text=alt.Text("value:Q", format=".3f"), color=ink)
    panel = alt.layer(tiles, numbers, data=pd.concat(parts), width=side, height=side)
    return panel.facet(alt.Facet("condition:N", sort=order, title=None), columns=min(len(order), 6))


def _scatter(points: pd.DataFrame, order: list[str], classes: list[str]) -> alt.FacetChart:
    axis, legend = alt.Axis(tickCount=3), alt.Legend(orient="top", title=None)
    base = alt.Chart(points, width=215, height=180)
    panel = base.mark_point(filled=True, size=35, opacity=0.75).encode(
        x=alt.X("value1:Q", title=None, axis=axis),
        y=alt.Y("value2:Q", title=None, axis=axis),
        color=alt.Color("class:N", scale=alt.Scale(domain=classes), legend=legend),
        shape=alt.Shape("class:N", scale=alt.Scale(domain=classes), legend=legend),
    )
    grid = panel.facet(alt.Facet("condition:N", sort=order, title=None), columns=min(len(order), 3))
    return grid.resolve_scale(x="independent", y="independent")
