"""`accuracy_by_layer`: what `decodability` found, over its baselines."""

from collections.abc import Iterator

import altair as alt
import pandas as pd

import probekit as pk
from probekit_basics.decodability.summary import Estimate, summarised, with_conditions

_SERIES = {
    "site_accuracy": ("each site", "#2a6fb0"),
    "accuracy": ("site chosen in training", "#1b8a5a"),
    "bag_of_tokens_accuracy": ("bag of tokens", "#d9822b"),
    "majority_accuracy": ("majority class", "#333333"),
    "shuffled_accuracy": ("shuffled labels", "#b5b5b5"),
}
_LEVELS = ("accuracy", "bag_of_tokens_accuracy", "majority_accuracy")


class AccuracyByLayer(pk.Analysis):
    """The accuracy of `decodability` at each site, over its baselines, and a table of the scores."""

    def analyse(self, result: pk.Result) -> Iterator[pk.Finding]:
        measured = set(result.metrics["metric"])
        sites = summarised(result, "site_accuracy", ["site"]).assign(metric="site_accuracy")
        parts = [summarised(result, m).assign(metric=m) for m in _LEVELS if m in measured]
        if "shuffled_accuracy" in measured:
            scores = with_conditions(result, "shuffled_accuracy").groupby("condition")["value"]
            spread = scores.agg(value="mean", low="min", high="max").reset_index()
            parts.append(spread.assign(metric="shuffled_accuracy"))
        levels = pd.concat(parts)
        yield pk.Chart(
            "Accuracy by layer",
            _chart(result, sites, levels),
            "Held-out accuracy with 95% intervals. Grey spans the lowest and the highest score on "
            "shuffled labels. Quote the site chosen in training: the highest point is flattered "
            "by having been picked afterwards.",
        )
        levels["text"] = [str(Estimate(*row)) for row in levels[list(Estimate._fields)].values]
        table = levels.pivot(index="condition", columns="metric", values="text")
        table = table.loc[sites["condition"].unique(), levels["metric"].unique()]
        table = table.rename(columns=lambda metric: _SERIES[metric][0]).reset_index()
        caption = "In brackets, the 95% interval; for shuffled labels, the range."
        yield pk.Table("Decodability and its controls", table, caption)


def _chart(result: pk.Result, sites: pd.DataFrame, levels: pd.DataFrame) -> alt.FacetChart:
    places = result.rows("site_accuracy").reindex(columns=["site", "layer"]).drop_duplicates()
    layered = places["layer"].notna().all() and places["layer"].is_unique
    if layered:
        sites = sites.merge(places.astype({"layer": int}), on="site")
    frame = pd.concat([sites, levels], ignore_index=True)
    frame["series"] = [_SERIES[metric][0] for metric in frame["metric"]]
    conditions = list(sites["condition"].unique())
    names, colours = zip(*_SERIES.values(), strict=True)
    x = alt.X("site:N", sort=list(places["site"]), title=None)
    if layered:
        x = alt.X("layer:O", title="layer", axis=alt.Axis(labelAngle=0, labelOverlap=True))
    scale = alt.Scale(domain=[0, 1], clamp=True)
    y, low = (alt.Y(f"{name}:Q", title="accuracy", scale=scale) for name in ("value", "low"))
    legend = alt.Legend(title=None, orient="top", symbolOpacity=1)
    colour = alt.Color("series:N", scale=alt.Scale(domain=names, range=colours), legend=legend)
    base = alt.Chart().encode(colour)

    def only(*metrics: str) -> alt.Chart:
        return base.transform_filter(alt.FieldOneOfPredicate("metric", list(metrics)))

    columns = min(len(conditions), 3)
    layers = [
        only("shuffled_accuracy").mark_rect(opacity=0.45).encode(y=low, y2="high:Q"),
        only(*_LEVELS).mark_rule(strokeDash=[5, 3], strokeWidth=1.5).encode(y=y),
        only("site_accuracy").mark_rule(opacity=0.6).encode(x=x, y=low, y2="high:Q"),
        only("site_accuracy").mark_line(point=True).encode(x=x, y=y),
    ]
    chart = alt.layer(*layers, data=frame, width=700 // columns, height=280 if columns < 3 else 190)
    return chart.facet(alt.Facet("condition:N", sort=conditions, title=None), columns=columns)
