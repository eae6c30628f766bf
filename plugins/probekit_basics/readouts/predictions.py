"""Probes that name tokens: the likeliest next ones, and those that each layer would predict."""

import re
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import torch
from pydantic import Field, PositiveInt

import probekit as pk
from probekit import kit
from probekit_basics.readouts.logits import (
    Positions,
    layer_number,
    lens_sites,
    only,
    where_it_answers,
)

if TYPE_CHECKING:
    import pandas as pd

_MOST_POSITIONS, _UNEMBEDDED_AT_ONCE, _TITLE_TOKENS, _TILE_LETTERS = 32, 256, 12, 11
_BYTES = re.compile(r"(\\x[89a-f][0-9a-f])+")


class TopTokens(pk.Readout):
    """The likeliest next tokens: `token_prob`, with the columns `rank` (from 1), `token` and `token_id`.

    Of a classifier it gives the likeliest classes.
    """

    metrics: ClassVar = ("token_prob",)
    metric_scales: ClassVar = {"token_prob": pk.Scale(0, 1)}
    metric_definitions: ClassVar = {
        "token_prob": (
            "The probability that the model gives to a token, or a classifier to a class."
        ),
    }
    columns: ClassVar = ("rank", "token", "token_id")
    pictured: ClassVar = ("token_prob",)

    count: PositiveInt = 10
    """How many tokens to give for each example."""
    positions: Positions = None
    """The one token to read at. Default: the prompt's last; in a masked language model, the mask."""

    def request(self, model: pk.Model) -> pk.Request:
        return where_it_answers(model, self.positions)

    def read(self, reading: pk.Reading) -> Iterator[pk.Row]:
        probabilities = only(reading, reading.logits).softmax(1)
        top = probabilities.topk(min(self.count, probabilities.shape[1]))
        classes = {index: name for name, index in (reading.model.traits.classes or {}).items()}
        by_rank = zip(top.values.T.cpu(), top.indices.T.tolist(), strict=True)
        for rank, (values, ids) in enumerate(by_rank, 1):
            tokens = [classes.get(i, str(i)) for i in ids] if classes else reading.model.pieces(ids)
            row = {"metric": "token_prob", "value": values, "rank": rank}
            yield row | {"token": tokens, "token_id": ids}

    def draw(self, rows: "pd.DataFrame", result: pk.Result) -> Iterator[pk.Finding]:
        from probekit_basics.charts.by_token import one_at_a_time

        chart = partial(_bars, result=result)
        fields = {name: name for name in ("rank", "token", "probability")}
        yield one_at_a_time("Top tokens", "A dot is a space.", rows, chart, fields)


def _bars(rows: "pd.DataFrame", result: pk.Result) -> Any:
    import altair as alt

    from probekit_basics.charts.by_token import label

    bars = rows[["rank", "token", "value"]].rename(columns={"value": "probability"})
    bars = bars.astype({"rank": int})
    bars["_label"] = list(map(label, bars["rank"], bars["token"]))
    bars["token"] = bars["token"].map(kit.visible)
    tokens = alt.Axis(
        labelExpr="substring(datum.value, indexof(datum.value, ' ') + 1)", ticks=False
    )
    base = alt.Chart(bars).encode(
        alt.X("probability:Q", axis=alt.Axis(tickCount=5)),
        alt.Y("_label:N", title=None, scale=alt.Scale(domain=bars["_label"].tolist()), axis=tokens),
    )
    numbers = base.mark_text(align="left", dx=4, fontSize=10, aria=False)
    chart = alt.layer(
        base.mark_bar(color=kit.HUES[0]),
        numbers.encode(alt.Text("probability:Q", format=".3~g")),
        width=360,
        height=alt.Step(20),
    )
    prompt = result.fed_tokens(rows["cell"].iloc[0], rows["example"].iloc[0])
    ending = [prompt[at] for at in range(-_TITLE_TOKENS, 0) if at in prompt]
    start = "… " if -_TITLE_TOKENS - 1 in prompt else ""
    text = _BYTES.sub(_as_characters, "".join(ending))
    return chart.properties(title=start + kit.visible(text)) if ending else chart


def _as_characters(run: re.Match[str]) -> str:
    """Neighbouring tokens that each hold a part of a character."""
    return bytes.fromhex(run[0].replace("\\x", "")).decode(errors="backslashreplace")


class LensTokens(pk.Probe):
    """The logit lens as a picture: the top token of each layer, at each position of the first examples.

    `lens_top_prob` is the probability of that `lens_token`, read at the token `lens_input`. Of a long
    prompt it reads the last 32 tokens. `pk.measure` adds this probe to `logit_lens`.
    """

    metrics: ClassVar = ("lens_top_prob",)
    metric_scales: ClassVar = {"lens_top_prob": pk.Scale(0, 1)}
    metric_definitions: ClassVar = {
        "lens_top_prob": (
            "The probability of the likeliest token in what a layer would predict, through the "
            "final norm and the head."
        ),
    }
    columns: ClassVar = ("lens_site", "lens_layer", "lens_position", "lens_input", "lens_token")
    makes: ClassVar = ()
    pictured: ClassVar = ("lens_top_prob",)

    sites: Annotated[pk.Many[str], Field(min_length=1)] = ("blocks.*.hook_resid_post",)
    """The points of the residual stream to read."""
    count: PositiveInt = 4
    """How many examples to read."""

    def check(self, cell: pk.Cell) -> None:
        sites = lens_sites(cell.model, kit.not_added(self.sites))
        if source := [site.name for site in sites if site.stream == "source"]:
            raise pk.InputError(f'The positions of "{source[0]}" are not those of the logits.')

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row]:
        for index in range(min(self.count, len(cell.examples))):
            yield from self._of_one(cell.model, cell.examples.take([index]))

    def _of_one(self, model: pk.Model, example: pk.Split) -> Iterator[pk.Row]:
        tokens = model.feed(example).main
        if tokens is None or tokens.ids is None:
            return
        inputs = model.pieces(tokens.ids[0])
        positions = range(len(inputs))[-_MOST_POSITIONS:]
        found = enumerate(lens_sites(model, self.sites))
        layers = {site.name: layer_number(site.long_name, order) for order, site in found}
        sites = list(layers)
        streams = model.activations(example, sites, positions=list(positions), pool=None)
        hidden = torch.cat([streams[site][0] for site in sites]).to(model.device)
        probabilities, ids = [], []
        for part in hidden.split(_UNEMBEDDED_AT_ONCE):
            top = model.unembed(part).softmax(1).max(1)
            probabilities += top.values.tolist()
            ids += top.indices.tolist()
        tops = zip(probabilities, model.pieces(ids), strict=True)
        for site, layer in layers.items():
            row = {"metric": "lens_top_prob", "example": example[0]["id"], "lens_site": site}
            for at, (value, token) in zip(positions, tops, strict=False):
                place = {"lens_layer": layer, "lens_position": at, "lens_input": inputs[at]}
                yield row | place | {"lens_token": token, "value": value}

    def draw(self, rows: "pd.DataFrame", result: pk.Result) -> Iterator[pk.Finding]:
        from probekit_basics.charts.by_token import one_at_a_time

        caption = "Each tile has the token that its layer would predict at the token below."
        names = "site", "layer", "position", "input token", "top token", "probability"
        yield one_at_a_time("Logit lens", caption, rows, _tiles, {name: name for name in names})


def _tiles(rows: "pd.DataFrame") -> Any:
    import altair as alt
    import pandas as pd

    from probekit_basics.charts.by_token import label

    level = "layer" if rows["lens_layer"].nunique() == rows["lens_site"].nunique() else "site"
    tiles = pd.DataFrame(
        {
            "site": rows["lens_site"],
            "layer": rows["lens_layer"].astype(int),
            "position": rows["lens_position"].astype(int),
            "input token": rows["lens_input"].map(kit.visible),
            "top token": rows["lens_token"].map(kit.visible),
            "probability": rows["value"],
        }
    )
    tiles["_across"] = list(map(_cut, map(label, tiles["position"], rows["lens_input"])))
    tiles["_text"] = tiles["top token"].map(_cut)
    letters = max(map(_width, [*tiles["_text"], *tiles["_across"]]))
    across = alt.Scale(domain=tiles["_across"].unique().tolist())
    upward = alt.Scale(domain=tiles[level].unique().tolist()[::-1])
    base = alt.Chart(tiles).encode(
        alt.X("_across:N", title=None, scale=across, axis=alt.Axis(labelAngle=0)),
        alt.Y(f"{level}:O", scale=upward),
    )
    shades = alt.Scale(domain=[0, 1], range=["#f7f7f7", "#1f5aa6"], interpolate="lab")
    ink = alt.condition("datum.probability > 0.62", alt.value("white"), alt.value("#1c2430"))
    return alt.layer(
        base.mark_rect(stroke="white").encode(alt.Color("probability:Q", scale=shades)),
        base.mark_text(fontSize=10, aria=False).encode(text="_text:N", color=ink),
        width=alt.Step(10 + 5 * letters),
        height=alt.Step(20),
    )


def _cut(text: str) -> str:
    """The tooltip has all of it."""
    return text if len(text) <= _TILE_LETTERS else text[: _TILE_LETTERS - 1] + "…"


def _width(text: str) -> int:
    """In Latin letters. A Chinese character takes two."""
    return sum(2 if letter >= "\u2e80" else 1 for letter in text)
