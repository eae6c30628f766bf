"""Attention patterns over their tokens."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import AfterValidator, Field, PositiveInt
from torch import Tensor

import probekit as pk
from probekit import kit
from probekit_circuits.names import Part

_MOST_TOKENS, _MOST_CHARTS = 64, 48
_FIELDS = {
    "query": "position",
    "query_token": "token",
    "key": "attends to position",
    "key_token": "attends to token",
    "attention": "attention",
}


def _head(name: str) -> str:
    if re.fullmatch(r"(a\d+|[\w.]+\.hook_pattern)\.h\d+", name) is None:
        raise ValueError(
            "write head 5 of layer 9 as a9.h5, or after its pattern's site as in "
            f'encoder_blocks.9.attn.hook_pattern.h5, not "{name}"'
        )
    return name


Head = Annotated[str, AfterValidator(_head)]


class _Pattern(NamedTuple):
    """The corner of one head's pattern that is drawn. Each token comes with its position."""

    weights: list[list[float]]
    queries: list[tuple[int, str]]
    keys: list[tuple[int, str]]

    def tiles(self) -> Iterator[tuple[tuple[int, str], tuple[int, str], float]]:
        for query, row in zip(self.queries, self.weights, strict=True):
            for key, weight in zip(self.keys, row, strict=True):
                if weight:
                    yield query, key, weight


class Attention(pk.Probe):
    """Show in the report what some heads attend to, on the last 64 tokens of the first examples.

    `attention` is the weight that a query gives to a key. A weight of zero has no row.
    """

    metrics: ClassVar = ("attention",)
    metric_scales: ClassVar = {"attention": pk.Scale(0, 1)}
    metric_definitions: ClassVar = {
        "attention": (
            "The weight that a head gives to a key token, at a query token. A query's weights add "
            "up to 1."
        ),
    }
    columns: ClassVar = (
        "attention_head",
        "query_position",
        "query_token",
        "key_position",
        "key_token",
    )
    makes: ClassVar = ()
    pictured: ClassVar = ("attention",)

    heads: Annotated[pk.Many[Head], Field(min_length=1, max_length=_MOST_CHARTS)] | None = None
    """The heads to draw, such as `a9.h9` or `decoder_blocks.1.cross_attn.hook_pattern.h2`. Default:
    those of the first layer."""
    count: PositiveInt = 1
    """How many examples to draw."""

    def check(self, cell: pk.Cell) -> None:
        _sites(cell.model, self.heads)

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row | pk.Finding]:
        for index in range(min(self.count, len(cell.examples))):
            example = cell.examples.take([index])
            name = example[0]["id"]
            patterns = _patterns(cell.model, example, self.heads, cell.inputs)
            yield _charts(patterns, f"Attention on example {name}", bool(self.heads))
            for head, pattern in patterns.items():
                for query, key, weight in pattern.tiles():
                    place = dict(zip(self.columns, (head, *query, *key), strict=True))
                    yield {"metric": "attention", "example": name, "value": weight} | place

    def draw(self, rows: Any, result: pk.Result) -> Iterable[pk.Finding]:
        return ()  # `measure` has yielded the charts, which have a place for every token


def _sites(model: pk.Model, heads: Sequence[str] | None) -> dict[str, str]:
    """The site of each head's pattern. Without `heads`, that of the first head."""
    two_sided, sites = model.traits.encoder_decoder, {}
    for head in heads or ["encoder_blocks.0.attn.hook_pattern.h0" if two_sided else "a0.h0"]:
        layer, _, number = head.rpartition(".")
        sites[head] = layer
        if not layer.endswith("hook_pattern"):
            sites[head] = site = f"blocks.{Part.of(head).layer}.attn.hook_pattern"
            if two_sided:
                raise pk.InputError(
                    f'This model has an encoder and a decoder. In place of "{head}", write '
                    f'"encoder_{site}.{number}" or "decoder_{site}.{number}".'
                )
    model.find_sites(list(sites.values()))
    return sites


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

    checked = kit.validate(Attention, "draw_attention", {"heads": heads}).heads
    drawn = _charts(_patterns(model, text, checked, inputs), title, bool(checked))
    charts = {
        head: alt.Chart(**spec | {"data": pd.DataFrame(spec["data"]["values"])})
        for head, spec in drawn.charts.items()
    }
    return replace(drawn, charts=charts)


def _patterns(
    model: pk.Model, text: Any, heads: Sequence[str] | None, inputs: Mapping[str, Any]
) -> dict[str, _Pattern]:
    feed, sites = model.feed(text), _sites(model, heads)
    if len(feed) != 1:
        raise pk.InputError(f"Attention is drawn for one text, and these are {len(feed)}.")
    patterns: dict[str, _Pattern] = {}

    def tokens(of_encoder: bool, length: int) -> list[tuple[int, str]]:
        """A prefix, a patch of a picture and a frame of sound have no text."""
        fed = feed.source if of_encoder else feed.main
        pieces = model.pieces(fed.ids[0]) if fed and fed.ids is not None else []
        return list(enumerate(([""] * length + pieces)[-length:]))[-_MOST_TOKENS:]

    def keep(head: str, x: Tensor, context: pk.Context) -> None:
        (layer, _, number), count = head.rpartition(".h"), x.shape[1]
        if int(number) >= count:
            raise pk.InputError(f"There is no head {head}: that layer has heads 0 to {count - 1}.")
        if context.call:
            raise pk.InputError(f'attention cannot draw "{context.site}": it fires repeatedly.')
        in_encoder = layer.startswith("encoder_")
        queries = tokens(in_encoder, x.shape[2])
        keys = tokens(True, x.shape[3]) if "cross_attn" in layer else queries
        whole_layer = {f"{layer}.h{n}": n for n in range(min(count, _MOST_CHARTS))}
        for name, index in ({head: int(number)} if heads else whole_layer).items():
            corner = x[0, index, -len(queries) :, -len(keys) :]
            patterns[name] = _Pattern(corner.float().tolist(), queries, keys)

    with model.evaluating(), model.attaching("attention_probe") as hooks:
        for head, site in sites.items():
            hooks.observe(site, partial(keep, head))
        model.run_to(text, list(sites.values()), **inputs)
    return {head: patterns[head] for head in heads or patterns}


def _charts(patterns: Mapping[str, _Pattern], title: str, chosen: bool) -> pk.Charts:
    caption = "Each row is a token, and shows how its attention is spread over the columns."
    if not chosen:
        caption += f" For other heads, give the probe `heads`, such as {list(patterns)[-1]}."
    length = 1 + max(max(one.queries[-1][0], one.keys[-1][0]) for one in patterns.values())
    if length > _MOST_TOKENS:
        caption += f" Only the last {_MOST_TOKENS} of {length} are drawn."
    charts = {head: _chart(head, pattern) for head, pattern in patterns.items()}
    return pk.Charts(title, "Head", charts, caption, fields=_FIELDS)


def _chart(head: str, pattern: _Pattern) -> dict[str, Any]:
    """Vega-Lite as a dict, which costs a measurement next to nothing."""
    shown = {token: kit.visible(token) for _, token in (*pattern.queries, *pattern.keys)}
    tiles = [
        dict(zip(_FIELDS, (query, shown[asking], key, shown[asked], weight), strict=True))
        for (query, asking), (key, asked), weight in pattern.tiles()
    ]

    def along(field: str, title: str, tokens: list[tuple[int, str]], angle: int) -> dict[str, Any]:
        positions = [position for position, _ in tokens]
        labels = json.dumps([f"{position} {shown[token]}" for position, token in tokens])
        axis = {"labelExpr": f"{labels}[datum.value - {positions[0]}]", "labelAngle": angle}
        scale = {"domain": positions}
        return {"field": field, "type": "ordinal", "title": title, "scale": scale, "axis": axis}

    shades = {"domain": [0, 1], "range": ["#f7f7f7", "#1f5aa6"]}
    encoding = {
        "x": along("key", "attends to", pattern.keys, -45),
        "y": along("query", "token", pattern.queries, 0),
        "color": {"field": "attention", "type": "quantitative", "scale": shades},
    }
    step = {"step": max(12, min(24, 520 // len(pattern.keys)))}
    size = {"width": step, "height": step}
    return {"data": {"values": tiles}, "mark": "rect", "encoding": encoding, "title": head, **size}
