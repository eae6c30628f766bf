"""Probes of the logits of one forward pass."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor

import probekit as pk
from probekit import kit

__all__ = ["Loss", "Positions", "answer_request", "one_token_answers", "only", "where_it_answers"]

Positions = Annotated[pk.Many[kit.Position], Field(min_length=1)] | None
_LENS_ROWS = 32
_IN_A_BLOCK = (
    *("resid_pre", "attn_branch_in", "attn_out", "resid_mid", "cross_attn_out", "resid_mid2"),
    *("mlp_in", "mlp_out", "resid_post"),
)


class Loss(pk.Answering, pk.Readout):
    """Each example's mean next-token cross-entropy, in nats.

    With `target` or `positions`, only those tokens are scored, and `log_prob` is that of all of them.
    In the data `outputs` it scores the generated tokens by default.
    """

    metrics: ClassVar = ("loss", "log_prob")
    metric_scales: ClassVar = {"loss": pk.Scale(low=0), "log_prob": pk.Scale(high=0)}
    metric_definitions: ClassVar = {
        "loss": "The mean cross-entropy of an example's scored tokens, in nats. Lower is better.",
        "log_prob": "The log-probability of all of an example's scored tokens together, in nats.",
    }

    target: str | None = None
    """A column of answers, of any length, that follow the prompts."""
    positions: Positions = None
    """In place of `target`: the tokens of the text to score, such as `{role: assistant}`."""

    @model_validator(mode="after")
    def _one_part(self) -> Self:
        if self.target and self.positions:
            raise ValueError("give `target` or `positions`, not both")
        return self

    def answer_columns(self) -> Sequence[kit.Answers]:
        return [self.answers_in(self.target)] if self.target else []

    def request(self, model: pk.Model) -> pk.Request:
        if not model.traits.causal:
            raise pk.InputError("loss needs a model that predicts next tokens.")
        if self.target:
            return answer_request(self.answers_in(self.target))
        if model.traits.encoder_decoder:
            raise pk.InputError("With an encoder and a decoder, loss needs `target`.")
        return pk.Request(self.positions or ("prompt", "generated"), predicted=bool(self.positions))

    def check(self, cell: pk.Cell) -> None:
        super().check(cell)
        if not self.target and not isinstance(cell.examples, kit.TokenRows):
            for index, ids in enumerate(cell.model.prompt_ids(cell.examples) or ()):
                if len(ids) < 2:
                    raise nothing_to_score(cell.examples, index)

    def score_tokens(self, reading: pk.Reading) -> Tensor:
        return token_losses(reading)

    def read(self, reading: pk.Reading) -> Iterator[pk.Row]:
        total, counts = log_probs(reading)
        yield {"metric": "loss", "value": -total / counts}
        if self.target or self.positions:
            yield {"metric": "log_prob", "value": total}


class Kl(pk.Readout):
    """KL(unedited model || this cell) of the next token, in nats: how much else an edit changed."""

    metrics: ClassVar = ("kl",)
    metric_scales: ClassVar = {"kl": pk.Scale(low=0, long_tailed=True)}

    positions: Positions = None
    """Each example's value is the mean over these. Default: the prompt's last token; in a masked
    language model, the mask tokens."""
    against: Literal["unedited", "start"] | None = None
    """`unedited`: the cell's own weights without its interventions. `start`: the weights as they were
    loaded, before any training. Default: `unedited`, unless that is the trained model itself."""

    @property
    def metric_definitions(self) -> dict[str, str]:  # type: ignore[override]
        model = "the model before training" if self.against == "start" else "the unedited model"
        return {
            "kl": (
                f"The KL divergence of the predicted token's distribution from that of {model}, "
                "in nats. 0 means no change."
            )
        }

    def request(self, model: pk.Model) -> pk.Request:
        where = where_it_answers(model, self.positions)
        return replace(where, baseline="start" if self.against == "start" else True)

    def if_own_baseline(self) -> str | None:
        if self.against:
            return None
        return (
            "To compare with the weights as they were loaded, give it `against: start`. If a control "
            "is meant to have a `kl` of 0, give it `against: unedited`."
        )

    def score_tokens(self, reading: pk.Reading) -> Tensor:
        assert reading.baseline is not None
        return _divergence(reading.baseline, reading.logits)

    def read(self, reading: pk.Reading) -> Iterator[pk.Row]:
        assert reading.token_scores is not None
        by_token = reading.token_scores.where(reading.valid, 0)
        yield {"metric": "kl", "value": by_token.sum(1) / reading.valid.sum(1)}


class LogitLens(pk.Answering, pk.Readout):
    """What each layer would predict at one token, through the final norm and the head.

    `lens_kl` is KL(the cell's output || the layer's). With `answer` there are also `lens_log_prob`
    and `lens_rank` (1 is the top). A layer may hold what this reading cannot see.
    """

    metrics: ClassVar = ("lens_kl", "lens_log_prob", "lens_rank")
    metric_scales: ClassVar = {
        "lens_kl": pk.Scale(low=0),
        "lens_log_prob": pk.Scale(high=0),
        "lens_rank": pk.Scale(low=1, long_tailed=True),
    }
    metric_definitions: ClassVar = {
        "lens_kl": (
            "The KL divergence of what a layer would predict, through the final norm and the "
            "head, from the model's own prediction, in nats."
        ),
        "lens_log_prob": (
            "The log-probability of the answer in what a layer would predict, through the final "
            "norm and the head."
        ),
        "lens_rank": (
            "The rank of the answer in what a layer would predict, through the final norm and the "
            "head. 1 is the top."
        ),
    }
    columns: ClassVar = ("lens_site", "lens_layer")

    sites: Annotated[pk.Many[str], Field(min_length=1)] = ("blocks.*.hook_resid_post",)
    """The points of the residual stream to read."""
    answer: str | None = None
    """A column of one-token answers."""
    positions: Positions = None
    """The one token to read at. Default: the prompt's last; in a masked language model, the mask."""

    def answer_columns(self) -> Sequence[kit.Answers]:
        return [self.answers_in(self.answer, eos=False)] if self.answer else []

    def request(self, model: pk.Model) -> pk.Request:
        where = where_it_answers(model, self.positions)
        target = self.answer_columns()[0] if self.answer and model.traits.causal else None
        return replace(where, sites=self.sites, target=target)  # so that the prompt is joined alike

    def check(self, cell: pk.Cell) -> None:
        super().check(cell)
        lens_sites(cell.model, kit.not_added(self.sites))
        self._tokens(cell.model, cell.examples)

    def _tokens(self, model: pk.Model, examples: pk.Split) -> Tensor | None:
        """`[batch, 1]` ids of the answers."""
        columns = self.answer_columns()
        return one_token_answers(model, examples, columns[0], "logit_lens") if columns else None

    def companions(self) -> Sequence[Mapping[str, Any]]:
        return [{"use": "lens_tokens", "sites": list(self.sites)}]

    def read(self, reading: pk.Reading) -> Iterator[pk.Row]:
        answers = self._tokens(reading.model, reading.examples)
        final = only(reading, reading.logits)
        sites = lens_sites(reading.model, self.sites)
        lensed = _lensed(reading, [site.name for site in sites])
        for order, (site, logits) in enumerate(zip(sites, lensed, strict=True)):
            row = {"lens_site": site.name, "lens_layer": layer_number(site.long_name, order)}
            yield row | {"metric": "lens_kl", "value": _divergence(final, logits)}
            if answers is not None:
                scores = logits.log_softmax(1)
                score = scores.gather(1, answers.to(scores.device))
                yield row | {"metric": "lens_log_prob", "value": score[:, 0]}
                rank = ((scores > score).sum(1) + 1.0).where(~score[:, 0].isnan(), torch.nan)
                yield row | {"metric": "lens_rank", "value": rank}


def lens_sites(model: pk.Model, names: Sequence[str]) -> list[Any]:
    """In the order of computation, if all their names tell it. Otherwise as they were written."""
    sites = model.find_sites(names)
    for site in sites:
        is_guess = site.module is model.traits.root  # in a model without weights
        if site.units or (site.has_heads and not is_guess):
            raise pk.InputError(
                f'The lens reads the residual stream, and "{site.name}" has heads or single units. '
                "Name a site such as blocks.1.hook_resid_post, or a branch's output such as a1 or m1. "
                "For what each head adds to an answer, use `logit_attribution`."
            )
    places = {site.name: place for site in sites if (place := _place(site.long_name))}
    return sorted(sites, key=lambda site: places[site.name]) if len(places) == len(sites) else sites


def _place(site: str) -> tuple[int, int] | None:
    if site in ("hook_embed", "hook_decoder_embed"):
        return -1, 0
    parts = re.fullmatch(rf"(?:decoder_)?blocks\.(\d+)\.hook_({'|'.join(_IN_A_BLOCK)})", site)
    return (int(parts[1]), _IN_A_BLOCK.index(parts[2])) if parts else None


def _lensed(reading: pk.Reading, sites: Sequence[str]) -> Iterator[Tensor]:
    """`[batch, vocabulary]` for each site. A small batch's sites share a call of the large head."""
    rows = len(reading.examples)
    at_once = max(1, _LENS_ROWS // rows)
    for start in range(0, len(sites), at_once):
        hidden = [only(reading, reading.activations[s]) for s in sites[start : start + at_once]]
        together = torch.cat([x.to(hidden[0].device) for x in hidden])
        yield from reading.model.unembed(together).split(rows)


def layer_number(site: str, otherwise: int) -> int:
    number = re.search(r"\.(\d+)(\.|:|$)", site)
    return int(number[1]) if number else otherwise


def one_token_answers(
    model: pk.Model, examples: pk.Split, answers: kit.Answers, reader: str
) -> Tensor:
    """`[batch, 1]` ids."""
    rows = model.find_answers(examples, answers)
    for index, ([ids], _) in enumerate(rows):
        if len(ids) > 1:
            raise pk.InputError(
                f'{examples.describe(index)}: "{answers.column}" is {len(ids)} tokens, '
                f"{[model.decode([token]) for token in ids]}, and {reader} reads one."
            )
    return torch.tensor([row.answers[0] for row in rows])


def _divergence(reference: Tensor, other: Tensor) -> Tensor:
    p, q = reference.log_softmax(-1), other.log_softmax(-1)
    return (p.exp() * (p - q)).where(p != -torch.inf, 0).sum(-1)


def where_it_answers(model: pk.Model, positions: Positions = None) -> pk.Request:
    """At `positions`. By default at the last token, or at a masked language model's mask."""
    if positions:
        return pk.Request(positions)
    masked = not model.traits.causal and model.traits.classes is None
    if masked and model.tokenizer is not None:
        return pk.Request(token=kit.Codec.of(model.tokenizer).mask)
    return pk.Request()


def answer_request(answers: kit.Answers) -> pk.Request:
    """The places at which an answer's tokens are predicted."""
    return pk.Request(positions=(-1, "generated"), target=answers)


def token_losses(reading: pk.Reading) -> Tensor:
    """`[batch, n]`: the cross-entropy of the token that follows, or 0 where none does."""
    labels = reading.labels.flatten()
    losses = F.cross_entropy(reading.logits.flatten(0, 1), labels, reduction="none")
    return losses.view_as(reading.labels)


def log_probs(reading: pk.Reading) -> tuple[Tensor, Tensor]:
    """`[batch]`: the summed log-probability of the tokens that follow, and how many they are."""
    labels = reading.labels.where(reading.valid, -100)
    counts = (labels != -100).sum(1)
    if not counts.all():
        raise nothing_to_score(reading.examples, int(counts.argmin()))
    losses = token_losses(reading) if reading.token_scores is None else reading.token_scores
    return -losses.sum(1), counts


def nothing_to_score(examples: pk.Split, index: int) -> pk.InputError:
    if examples.generated_ids():
        return pk.InputError(
            f"{examples.describe(index)} has no generated token to score. To leave out such outputs, "
            'give the data `where: "len(output_ids) > 0"`.'
        )
    return pk.InputError(
        f"{examples.describe(index)} is one token, so it has no next token to score. Give the model "
        "`bos: true`, or leave the row out."
    )


def only(reading: pk.Reading, values: Tensor) -> Tensor:
    """`[batch, ...]` from `[batch, n, ...]`, where each row has one position to read."""
    if reading.valid.shape[1] == 1:  # every row has some position
        return values[:, 0]
    counts = pk.on_host(reading.valid).sum(1)
    if (counts != 1).any():
        row = int((counts != 1).nonzero()[0])
        raise pk.InputError(
            f"{reading.examples.describe(row)} needs one mask token or position to be read at, and "
            f"has {counts[row]}."
        )
    return values[reading.valid]
