"""Attention patterns over their tokens."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar

from pydantic import Field, PositiveInt
from torch import Tensor

import probekit as pk
from probekit_circuits.names import Head, Part

_MOST_TOKENS, _MOST_CHARTS = 64, 48


class Attention(pk.Probe):
    """Show in the report what some heads attend to, on the first examples."""

    metrics: ClassVar = ()
    makes: ClassVar = ()

    heads: Annotated[pk.Many[Head], Field(min_length=1, max_length=_MOST_CHARTS)]
    """The heads to draw, such as `a9.h9`."""
    count: PositiveInt = 1
    """How many examples to draw."""

    def check(self, cell: pk.Cell) -> None:
        cell.model.find_sites([_site(head) for head in self.heads])

    def measure(self, cell: pk.Cell) -> Iterator[pk.Finding]:
        for index in range(min(self.count, len(cell.examples))):
            example = cell.examples.take([index])
            title = f"Attention on example {example[0]['id']}"
            yield draw_attention(cell.model, example, self.heads, title, cell.inputs)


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
    heads = Attention(heads=heads).heads  # type: ignore[arg-type]
    feed = model.feed(text)
    if len(feed) != 1:
        raise pk.InputError(f"Attention is drawn for one text, and these are {len(feed)}.")
    sites = [_site(head) for head in heads]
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
        patterns[head] = x[0, number, -drawn:, -drawn:].clone()
        lengths.append(x.shape[2])

    with model.evaluating(), model.attaching("attention_probe") as hooks:
        for head, site in zip(heads, sites, strict=True):
            hooks.observe(site, partial(keep, head))
        model.run_to(text, sites, **inputs)
    length = lengths[0]
    ids = feed.ids[0].tolist() if feed.main else []
    pieces = [str(token) if model.tokenizer is None else model.codec.piece(token) for token in ids]
    pieces = [""] * (length - len(pieces)) + [piece.replace("\n", "\\n") for piece in pieces]
    labels = [f"{number} {piece}" for number, piece in enumerate(pieces)][-_MOST_TOKENS:]
    charts = {head: _chart(patterns[head], labels).properties(title=head) for head in heads}
    caption = "Each row is a token, and shows how its attention is spread over the columns."
    if length > _MOST_TOKENS:
        caption += f" Only the last {_MOST_TOKENS} of {length} are drawn."
    return pk.Charts(title, "Head", charts, caption)


def _chart(pattern: Tensor, labels: list[str]) -> Any:
    import altair as alt
    import pandas as pd

    tiles = pd.DataFrame(
        {"query": query, "key": key, "attention": weight}
        for query, row in zip(labels, pattern.float().tolist(), strict=True)
        for key, weight in zip(labels, row, strict=True)
        if weight
    )
    step, tokens = alt.Step(max(12, min(24, 720 // len(labels)))), alt.Scale(domain=labels)
    chart = alt.Chart(tiles, width=step, height=step).mark_rect()
    return chart.encode(
        alt.X("key:N", scale=tokens, title="attends to"),
        alt.Y("query:N", scale=tokens, title="token"),
        alt.Color("attention:Q", scale=alt.Scale(domain=[0, 1], range=["#f7f7f7", "#1f5aa6"])),
    )
