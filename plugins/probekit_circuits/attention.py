"""Attention patterns over their tokens."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar

from pydantic import Field, PositiveInt
from torch import Tensor

import probekit as pk
from probekit import kit
from probekit_circuits.names import Head, Part

_MOST_TOKENS, _MOST_CHARTS = 64, 48


class Attention(pk.Probe):
    """Show in the report what some heads attend to, on the first examples."""

    metrics: ClassVar = ()
    makes: ClassVar = ()

    heads: Annotated[pk.Many[Head], Field(min_length=1, max_length=_MOST_CHARTS)] | None = None
    """The heads to draw, such as `a9.h9`. Default: those of the first layer."""
    count: PositiveInt = 1
    """How many examples to draw."""

    def check(self, cell: pk.Cell) -> None:
        cell.model.find_sites([_site(head) for head in self.heads or ["a0.h0"]])

    def measure(self, cell: pk.Cell) -> Iterator[pk.Finding]:
        for index in range(min(self.count, len(cell.examples))):
            example = cell.examples.take([index])
            title = f"Attention on example {example[0]['id']}"
            yield _patterns(cell.model, example, self.heads, title, cell.inputs)


def _site(head: str) -> str:
    return f"blocks.{Part.of(head).layer}.attn.hook_pattern"


def draw_attention(
    model: pk.Model,
    text: Any,
    heads: Sequence[str],
    title: str = "Attention",
    inputs: Mapping[str, Any] = {},
) -> pk.Charts:
    """The patterns of `heads` on one text, under what is attached. It shows itself in a notebook."""
    import altair as alt
    import pandas as pd

    drawn = _patterns(model, text, Attention(heads=heads).heads, title, inputs)  # type: ignore[arg-type]
    charts = {
        head: alt.Chart(**spec | {"data": pd.DataFrame(spec["data"]["values"])})
        for head, spec in drawn.charts.items()
    }
    return replace(drawn, charts=charts)


def _patterns(
    model: pk.Model, text: Any, heads: Sequence[str] | None, title: str, inputs: Mapping[str, Any]
) -> pk.Charts:
    feed = model.feed(text)
    if len(feed) != 1:
        raise pk.InputError(f"Attention is drawn for one text, and these are {len(feed)}.")
    named = heads or ["a0.h0"]
    sites = [_site(head) for head in named]
    patterns: dict[str, Tensor] = {}
    lengths: list[int] = []

    def keep(head: str, x: Tensor, context: pk.Context) -> None:
        """Only the corner that is drawn."""
        number, count = Part.of(head).head or 0, x.shape[1]
        if number >= count:
            raise pk.InputError(f"There is no head {head}: that layer has heads 0 to {count - 1}.")
        if context.call:
            raise pk.InputError(f'attention cannot draw "{context.site}": it fires repeatedly.')
        drawn = min(x.shape[2], _MOST_TOKENS)
        first_layer = {f"a0.h{n}": n for n in range(min(count, _MOST_CHARTS))}
        for name, index in ({head: number} if heads else first_layer).items():
            patterns[name] = x[0, index, -drawn:, -drawn:].clone()
        lengths.append(x.shape[2])

    with model.evaluating(), model.attaching("attention_probe") as hooks:
        for head, site in zip(named, sites, strict=True):
            hooks.observe(site, partial(keep, head))
        model.run_to(text, sites, **inputs)
    length = lengths[0]
    pieces = model.pieces(feed.ids[0]) if feed.main else []
    pieces = [""] * (length - len(pieces)) + pieces
    labels = [f"{at} {kit.visible(piece)}" for at, piece in enumerate(pieces)][-_MOST_TOKENS:]
    charts = {head: _chart(head, patterns[head], labels) for head in heads or patterns}
    caption = "Each row is a token, and shows how its attention is spread over the columns."
    if not heads:
        caption += " For other heads, give the probe `heads`, such as a5.h1."
    if length > _MOST_TOKENS:
        caption += f" Only the last {_MOST_TOKENS} of {length} are drawn."
    return pk.Charts(title, "Head", charts, caption)


def _chart(head: str, pattern: Tensor, labels: list[str]) -> dict[str, Any]:
    """Vega-Lite as a dict, which costs a measurement next to nothing."""
    tiles = [
        {"query": query, "key": key, "attention": weight}
        for query, row in zip(labels, pattern.float().tolist(), strict=True)
        for key, weight in zip(labels, row, strict=True)
        if weight
    ]
    step = {"step": max(12, min(24, 720 // len(labels)))}
    query = {"field": "query", "type": "nominal", "title": "token"}
    key = {"field": "key", "type": "nominal", "title": "attends to"}
    weight = {"field": "attention", "type": "quantitative"}
    encoding = {
        "x": key | {"scale": {"domain": labels}, "axis": {"labelAngle": -45}},
        "y": query | {"scale": {"domain": labels}},
        "color": weight | {"scale": {"domain": [0, 1], "range": ["#f7f7f7", "#1f5aa6"]}},
        "tooltip": [query, key, weight],
    }
    size = {"width": step, "height": step}
    return {"data": {"values": tiles}, "mark": "rect", "encoding": encoding, "title": head, **size}
