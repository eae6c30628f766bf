"""Attribution's estimates beside the effects of real patching."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import probekit as pk


class Estimate(NamedTuple):
    columns: dict[str, Any]
    value: float
    patch: pk.Intervention
    examples: set[str]
    """Those that have its position."""

    @property
    def label(self) -> str:
        site = self.columns["at_site"].replace("*", str(self.columns["at_layer"]), 1)
        return ", ".join([site, *(f"{k[3:]} {v}" for k, v in list(self.columns.items())[2:])])


def beside_real_patching(
    cell: pk.Cell, metric: pk.Metric, estimates: Sequence[Estimate], batch_tokens: int
) -> Iterator[pk.Row | pk.Finding]:
    def measured(examples: pk.Split) -> dict[str, float]:
        by_id: dict[str, float] = {}
        for batch in cell.model.batches(examples, batch_tokens):
            values = metric(cell.model, batch, **cell.inputs).tolist()
            by_id |= zip(batch.column("id"), values, strict=True)
        return by_id

    ids, before, pairs = cell.examples.column("id"), measured(cell.examples), []
    for estimate in estimates:
        having = [index for index, name in enumerate(ids) if name in estimate.examples]
        with cell.model.intervene(estimate.patch):
            after = measured(cell.examples.take(having))
        effects = {name: value - before[name] for name, value in after.items()}
        for name, effect in effects.items():
            yield estimate.columns | {"metric": "patching_effect", "example": name, "value": effect}
        pairs.append((estimate.label, estimate.value, sum(effects.values()) / len(effects)))
    yield _chart(pairs, metric.name)


def _chart(pairs: Sequence[tuple[str, float, float]], metric: str) -> pk.Chart:
    import altair as alt
    import pandas as pd

    kinds = ["attribution", "real patching"]
    table = pd.DataFrame(pairs, columns=["patch", *kinds])
    y = alt.Y("patch:N", title=None, sort=None, axis=alt.Axis(grid=True))
    title, methods = f"change in {metric}", alt.Scale(domain=kinds)
    ticks = alt.Axis(tickCount=6, labelFlush=False)
    gaps = alt.Chart(table).mark_rule(color="#7a8594", strokeWidth=2)
    dots = alt.Chart(table.melt("patch", var_name="method")).mark_point(
        filled=True, size=70, opacity=1
    )
    chart = alt.layer(
        gaps.encode(y, alt.X("attribution:Q", title=title, axis=ticks), alt.X2("real patching")),
        dots.encode(
            y,
            alt.X("value:Q", title=title, axis=ticks),
            alt.Color("method:N", scale=methods, title=None),
            alt.Shape("method:N", scale=methods, title=None),
        ),
        width=480,
        height=alt.Step(22),
    )
    label, estimated, real = max(pairs, key=lambda pair: abs(pair[1] - pair[2]))
    caption = f"Means over examples. The estimate is furthest off at {label}: {estimated:.3g} for {real:.3g}."
    return pk.Chart("Attribution beside real patching", chart, caption)
