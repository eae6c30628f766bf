"""`accuracy_by_layer`: what `decodability` found, over its baselines."""

from collections.abc import Iterator

import altair as alt
import pandas as pd

import probekit as pk
from probekit_basics.charts.panels import in_order, ranked
from probekit_basics.decodability.summary import Estimate, summarised, with_conditions

_SERIES = {
    "site_accuracy": ("each site", "#2a6fb0"),
    "accuracy": ("site chosen in training", "#1b8a5a"),
    "bag_of_tokens_accuracy": ("bag of tokens", "#d9822b"),
    "majority_accuracy": ("majority class", "#333333"),
    "shuffled_accuracy": ("shuffled labels", "#8f97a3"),
}
_LEVELS = ("accuracy", "bag_of_tokens_accuracy", "majority_accuracy")
_FIELDS = {
    "condition": "condition",
    "series": "classifier",
    "site": "site",
    "layer": "layer",
    "value": "accuracy",
    "low": "low",
    "high": "high",
    "bounds": "low and high are",
    "seeds": "seeds",
}


class AccuracyByLayer(pk.Analysis):
    """The accuracy of `decodability` at each site, over its baselines, and a table of the scores."""

    def analyse(self, result: pk.Result) -> Iterator[pk.Finding]:
        measured = set(result.metrics["metric"])
        sites = _accuracies(result, "site_accuracy", "site")
        parts = [_accuracies(result, metric) for metric in _LEVELS if metric in measured]
        if "shuffled_accuracy" in measured:
            parts.append(_shuffled(result))
        levels = pd.concat(parts)
        caption = "Held-out accuracy with 95% intervals. "
        if "shuffled_accuracy" in measured:
            caption += "Grey spans the lowest and the highest score on shuffled labels. "
        caption += (
            "Quote the site chosen in training: the highest point is flattered by having been "
            "picked afterwards."
        )
        yield pk.Chart("Accuracy by layer", _chart(result, sites, levels), caption, fields=_FIELDS)
        levels["text"] = [str(Estimate(*row)) for row in levels[list(Estimate._fields)].values]
        table = levels.pivot(index="condition", columns="metric", values="text")
        table = table.loc[sites["condition"].unique(), levels["metric"].unique()]
        table = table.rename(columns=lambda metric: _SERIES[metric][0]).reset_index()
        caption = "In brackets, the 95% interval; for shuffled labels, the range."
        yield pk.Table("Decodability and its controls", table, caption)


def _accuracies(result: pk.Result, metric: str, *by: str) -> pd.DataFrame:
    return summarised(result, metric, by).assign(metric=metric, bounds="the 95% interval")


def _shuffled(result: pk.Result) -> pd.DataFrame:
    scores = with_conditions(result, "shuffled_accuracy").groupby("condition")
    rows = scores["value"].agg(value="mean", low="min", high="max")
    rows = rows.assign(seeds=scores["seed"].nunique()).reset_index()
    return rows.assign(metric="shuffled_accuracy", bounds="the range of the shuffles")


def _chart(result: pk.Result, sites: pd.DataFrame, levels: pd.DataFrame) -> alt.FacetChart:
    places = result.rows("site_accuracy").reindex(columns=["site", "layer"]).drop_duplicates()
    layered = places["layer"].notna().all() and places["layer"].is_unique
    sites = sites.merge(places.astype({"layer": float}), on="site")
    frame = ranked(pd.concat([sites, levels], ignore_index=True), "condition")
    frame["series"] = [_SERIES[metric][0] for metric in frame["metric"]]
    drawn = set(frame["metric"])
    names, colours = zip(*(_SERIES[metric] for metric in _SERIES if metric in drawn), strict=True)
    x = alt.X("site:N", scale=alt.Scale(domain=list(places["site"])), title=None)
    if layered:
        x = alt.X("layer:O", title="layer", axis=alt.Axis(labelAngle=0, labelOverlap=True))
    scale = alt.Scale(domain=[0, 1])
    y, low = (alt.Y(f"{name}:Q", title="accuracy", scale=scale) for name in ("value", "low"))
    legend = alt.Legend(title=None, orient="top", symbolOpacity=1)
    colour = alt.Color("series:N", scale=alt.Scale(domain=names, range=colours), legend=legend)
    base = alt.Chart().encode(colour)

    def only(*metrics: str) -> alt.Chart:
        return base.transform_filter(alt.FieldOneOfPredicate("metric", list(metrics)))

    columns = min(frame["condition"].nunique(), 3)
    layers = [
        only("shuffled_accuracy").mark_rect(opacity=0.35).encode(y=low, y2="high:Q"),
        only(*_LEVELS).mark_rule(strokeDash=[5, 3], strokeWidth=1.5).encode(y=y),
        only("site_accuracy").mark_rule(opacity=0.6).encode(x=x, y=low, y2="high:Q"),
        only("site_accuracy").mark_line(point=True).encode(x=x, y=y),
    ]
    chart = alt.layer(*layers, data=frame, width=630 // columns, height=280 if columns < 3 else 190)
    return chart.facet(in_order("condition"), columns=columns).resolve_axis(x="independent")
