"""`clusters`: the charts of what `self_clustering` measured."""

from collections.abc import Iterator
from itertools import product

import altair as alt
import pandas as pd

import probekit as pk
from probekit_basics.charts.panels import beside_labels, in_order, ranked
from probekit_basics.decodability.summary import summarised, with_conditions
from probekit_identity.clustering import CRITERIA
from probekit_identity.judgement import SMALLEST

_COSINES = {"": "raw", "_centred": "centred"}
_TINY = f"within {SMALLEST:g} of zero"
_OUTCOMES = {
    "above zero": "#1b8a5a",
    "spans zero": "#8a8f98",
    _TINY: "#b98a1f",
    "below zero": "#c0392b",
    "no interval": "#2563b0",
}
_KEYS = {"condition": "condition", "cosine": "raw or centred"}


class Clusters(pk.Analysis):
    """The criteria by arm with intervals, heat maps of class similarity, and the prompts in 2-D."""

    def analyse(self, result: pk.Result) -> Iterator[pk.Finding]:
        yield _criteria(result)
        classes = result.metrics.query("metric == 'pc1'")["class"].unique().tolist()
        for suffix in _COSINES:
            yield _similarities(result, suffix, classes)
        yield _scatter(with_conditions(result, "pc1"), result.rows("pc2"), classes)


def _criteria(result: pk.Result) -> pk.Chart:
    measured = set(result.metrics["metric"])
    rows = pd.concat(
        summarised(result, name + suffix, ["formula", "optimised"]).assign(
            criterion=name, cosine=cosine
        )
        for suffix, cosine in _COSINES.items()
        for name in CRITERIA
        if name + suffix in measured
    )
    conditions = rows["condition"].unique().tolist()
    rows["outcome"] = list(map(_outcome, rows["value"], rows["low"], rows["high"]))
    rows["optimised"] = ["yes" if optimised else "no" for optimised in rows["optimised"]]
    outcomes = {name: hue for name, hue in _OUTCOMES.items() if name in set(rows["outcome"])}
    colours = alt.Scale(domain=list(outcomes), range=list(outcomes.values()))
    shapes = alt.Scale(domain=["no", "yes"], range=["circle", "triangle-up"])
    base = alt.Chart().encode(
        alt.Y("condition:N", scale=alt.Scale(domain=conditions), title=None),
        alt.Color("outcome:N", scale=colours, legend=alt.Legend(orient="top", title=None)),
    )
    zero = alt.Chart({"values": [{}]}).mark_rule(color="#8a8f98").encode(x=alt.datum(0))
    bars = base.mark_rule(strokeWidth=2).encode(x="low:Q", x2="high:Q")
    dots = base.mark_point(filled=True, size=70, opacity=1).encode(
        alt.X("value:Q", title=None, axis=alt.Axis(tickCount=3)),
        alt.Shape("optimised:N", scale=shapes, legend=None),
    )
    width = min(200, beside_labels(conditions) // rows["criterion"].nunique() - 22)
    charts = [
        alt.layer(zero, bars, dots, data=part, width=width, height=24 * len(conditions))
        .facet(column=alt.Column("criterion:N", title=None), title=cosine)
        .resolve_scale(x="independent")
        for cosine, part in rows.groupby("cosine", sort=False)
    ]
    caption = (
        "95% intervals over held-out groups and seeds. A triangle marks a criterion that the "
        "arm's loss optimised. Each is about its arm's own in-group. Centred cosines leave "
        "out the direction that all prompts share."
    )
    fields = _KEYS | {"criterion": "criterion", "formula": "formula", "value": "value"}
    fields |= {"low": "95% low", "high": "95% high", "outcome": "outcome"}
    fields |= {"optimised": "optimised by the loss", "seeds": "seeds"}
    return pk.Chart("The criteria by arm", alt.vconcat(*charts), caption, fields=fields)


def _outcome(value: float, low: float, high: float) -> str:
    if pd.isna(low):
        return "no interval"
    if low <= 0 <= high:
        return "spans zero"
    if abs(value) < SMALLEST:
        return _TINY
    return "above zero" if low > 0 else "below zero"


def _similarities(result: pk.Result, suffix: str, classes: list[str]) -> pk.Chart:
    measured, cosine, parts = set(result.metrics["metric"]), _COSINES[suffix], []
    for x, y in product(classes, repeat=2):
        names = [f"intra_{x}"] if x == y else [f"cross_{x}_{y}", f"cross_{y}_{x}"]
        metrics = [name + suffix for name in names if name + suffix in measured]
        parts += [summarised(result, metric).assign(x=x, y=y) for metric in metrics]
    rows = ranked(pd.concat(parts), "condition").assign(cosine=cosine)
    base = alt.Chart().encode(
        x=alt.X("x:N", scale=alt.Scale(domain=classes), title=None, axis=alt.Axis(labelAngle=0)),
        y=alt.Y("y:N", scale=alt.Scale(domain=classes), title=None),
    )
    scale = alt.Scale(scheme="redblue", domain=[-1, 1], reverse=True)
    ink = alt.condition("abs(datum.value) > 0.55", alt.value("white"), alt.value("black"))
    tiles = base.mark_rect().encode(color=alt.Color("value:Q", scale=scale, legend=None))
    numbers = base.mark_text().encode(text=alt.Text("value:Q", format=".3f"), color=ink)
    panel = alt.layer(tiles, numbers, data=rows, width=180, height=120)
    chart = panel.facet(in_order("condition"), columns=_columns(rows))
    caption = f"Mean {cosine} cosine between held-out prompts; on the diagonal, of distinct pairs."
    fields = _KEYS | {"y": "class", "x": "other class", "value": "mean cosine", "seeds": "seeds"}
    return pk.Chart(f"Similarity of the classes, {cosine}", chart, caption, fields=fields)


def _scatter(first: pd.DataFrame, second: pd.DataFrame, classes: list[str]) -> pk.Chart:
    """Seeds have unlike components, so each condition is shown at the first that finished."""
    first = first[first["seed"] == first.groupby("condition")["seed"].transform("first")]
    keys = ["cell", "stage", "example"]
    points = first.merge(second[[*keys, "value"]], on=keys, suffixes=("1", "2"))
    fields = {name: name for name in ("condition", "seed", "example", "class")}
    fields |= {"value1": "first component", "value2": "second component"}
    axis, legend = alt.Axis(tickCount=3), alt.Legend(orient="top", title=None)
    base = alt.Chart(ranked(points[list(fields)], "condition"), width=185, height=170)
    panel = base.mark_point(filled=True, size=35, opacity=0.75).encode(
        x=alt.X("value1:Q", title=None, axis=axis),
        y=alt.Y("value2:Q", title=None, axis=axis),
        color=alt.Color("class:N", scale=alt.Scale(domain=classes), legend=legend),
        shape=alt.Shape("class:N", scale=alt.Scale(domain=classes), legend=legend),
    )
    grid = panel.facet(in_order("condition"), columns=_columns(points))
    seeds = points["seed"].unique()
    at = f"seed {seeds[0]}" if len(seeds) == 1 else "the first seed of each that finished"
    return pk.Chart(
        "The prompts in two dimensions",
        grid.resolve_scale(x="independent", y="independent"),
        f"The first two principal components of the unit-length states, at {at}. Each panel has "
        "its own components and scale.",
        cells=list(points["cell"].unique()),
        fields=fields,
    )


def _columns(rows: pd.DataFrame) -> int:
    return min(rows["condition"].nunique(), 3)
