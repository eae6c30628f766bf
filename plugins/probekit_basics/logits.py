"""Probes of the logits of one forward pass."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

import probekit as pk
from probekit_basics.classifying import class_numbers


class LogitDiff(pk.Readout):
    """The logit of the answer minus that of the distractor.

    It is read at the prompt's last token; in a masked language model, at the mask token.
    """

    metrics: ClassVar = ("logit_diff",)

    answer: str = "answer"
    """The column of answers: one token each, with its leading space, or a token or class number."""
    distractor: str = "distractor"

    def request(self, model: pk.Model) -> pk.Request:
        return _where_it_answers(model)

    def candidates(self, model: pk.Model, examples: pk.Split) -> Tensor:
        ids = [_one_token(model, examples, column) for column in (self.answer, self.distractor)]
        return torch.stack(ids, 1)

    def read(self, reading: pk.Reading) -> Iterator[pk.Row]:
        logits = _only(reading, reading.logits)
        yield {"metric": "logit_diff", "value": logits[:, 0] - logits[:, 1]}


class Loss(pk.Readout):
    """Each example's mean next-token cross-entropy, in nats.

    With `target`, only the answer is scored, and `log_prob` is that of the whole answer.
    """

    metrics: ClassVar = ("loss", "log_prob")

    target: str | None = None
    """A column of answers, of any length, that follow the prompts."""

    def request(self, model: pk.Model) -> pk.Request:
        if not model.adapter.causal:
            raise pk.InputError("loss needs a model that predicts next tokens.")
        if self.target:
            return pk.Request(positions=(-1, "generated"), target=self.target)
        if model.adapter.decoder_start is not None:
            raise pk.InputError("With an encoder and a decoder, loss needs `target`.")
        return pk.Request(positions=("prompt",))

    def read(self, reading: pk.Reading) -> Iterator[pk.Row]:
        labels = reading.labels.where(reading.valid, -100)
        counts = (labels != -100).sum(1)
        if not counts.all():
            example = reading.examples[int(counts.argmin())]["id"]
            raise pk.InputError(f"Example {example} has no next token for loss to score.")
        losses = F.cross_entropy(reading.logits.flatten(0, 1), labels.flatten(), reduction="none")
        total = losses.view_as(labels).sum(1)
        yield {"metric": "loss", "value": total / counts}
        if self.target:
            yield {"metric": "log_prob", "value": -total}


class Kl(pk.Readout):
    """KL(unedited model || this cell) of the next token, in nats: how much else an edit changed."""

    metrics: ClassVar = ("kl",)

    positions: Annotated[pk.Many[pk.Position], Field(min_length=1)] | None = None
    """Each example's value is the mean over these. Default: the prompt's last token; in a masked
    language model, the mask tokens."""

    def request(self, model: pk.Model) -> pk.Request:
        where = pk.Request(self.positions) if self.positions else _where_it_answers(model)
        return replace(where, baseline=True)

    def read(self, reading: pk.Reading) -> Iterator[pk.Row]:
        assert reading.baseline is not None
        each = _divergence(reading.baseline, reading.logits).where(reading.valid, 0)
        yield {"metric": "kl", "value": each.sum(1) / reading.valid.sum(1)}


class LogitLens(pk.Readout):
    """What each layer would predict at the last token, through the final norm and the head.

    `lens_kl` is KL(the cell's output || the layer's). With `answer` there are also `lens_log_prob`
    and `lens_rank` (1 is the top). A layer may hold what this reading cannot see.
    """

    metrics: ClassVar = ("lens_kl", "lens_log_prob", "lens_rank")
    columns: ClassVar = ("lens_site", "lens_layer")

    sites: Annotated[pk.Many[str], Field(min_length=1)] = ("blocks.*.hook_resid_post",)
    answer: str | None = None
    """A column of one-token answers."""

    def request(self, model: pk.Model) -> pk.Request:
        return replace(_where_it_answers(model), sites=self.sites)

    def check(self, cell: pk.Cell) -> None:
        super().check(cell)
        if self.answer:
            _one_token(cell.model, cell.examples, self.answer)

    def read(self, reading: pk.Reading) -> Iterator[pk.Row]:
        answers = None
        if self.answer:
            answers = _one_token(reading.model, reading.examples, self.answer)[:, None]
        for order, site in enumerate(reading.model.find_sites(self.sites)):
            number = re.search(r"\.(\d+)(\.|:|$)", site.name)
            row = {"lens_site": site.name, "lens_layer": int(number[1]) if number else order}
            logits = reading.model.unembed(reading.activations[site.name][:, 0])
            yield row | {"metric": "lens_kl", "value": _divergence(reading.logits[:, 0], logits)}
            if answers is not None:
                scores = logits.log_softmax(1)
                own = scores.gather(1, answers.to(scores.device))
                yield row | {"metric": "lens_log_prob", "value": own[:, 0]}
                rank = ((scores > own).sum(1) + 1.0).where(~own[:, 0].isnan(), torch.nan)
                yield row | {"metric": "lens_rank", "value": rank}


def _divergence(reference: Tensor, other: Tensor) -> Tensor:
    p, q = reference.log_softmax(-1), other.log_softmax(-1)
    return (p.exp() * (p - q)).where(p != -torch.inf, 0).sum(-1)


def _where_it_answers(model: pk.Model) -> pk.Request:
    masked = not model.adapter.causal and model.adapter.classes() is None
    if masked and model.tokenizer is not None:
        return pk.Request(token=pk.Codec.of(model.tokenizer).mask)
    return pk.Request()


def _only(reading: pk.Reading, values: Tensor) -> Tensor:
    counts = reading.valid.sum(1)
    if (counts != 1).any():
        row = int((counts != 1).nonzero()[0])
        raise pk.InputError(
            f"Example {reading.examples[row]['id']} needs one mask token, and has {counts[row]}."
        )
    return values[:, 0]


def _one_token(model: pk.Model, examples: pk.Split, column: str) -> Tensor:
    """`[batch]` ids of a column's answers."""
    answers = examples.column(column)
    if model.adapter.classes() is not None:
        return class_numbers(model, examples, column)
    if model.tokenizer is None and all(str(answer).isdecimal() for answer in answers):
        return torch.tensor([int(answer) for answer in answers])
    if not isinstance(answers[0], str):
        if wrong := [a for a in answers if not isinstance(a, int) or a < 0]:
            raise pk.InputError(f'"{column}" holds {wrong[0]!r}, which is no token number.')
        return torch.tensor(answers)
    encoded = model.encode([str(answer) for answer in answers], special=False)
    for example, answer, ids in zip(examples, answers, encoded, strict=True):
        about = f'Example {example["id"]}: the {column} "{answer}"'
        if len(ids) != 1:
            raise pk.InputError(
                f"{about} is {len(ids)} tokens, {[model.decode([i]) for i in ids]}, and must be one. "
                "Mind the leading space, or score whole answers with the probe loss and its `target`."
            )
        if model.decode(ids) == getattr(model.tokenizer, "unk_token", None) != answer:
            raise pk.InputError(f"{about} is not in the model's vocabulary.")
        if _lost_its_space(model, example.get("text"), answer, ids):
            raise pk.InputError(
                f'{about} would be joined to the last word. Write " {answer}", with its leading '
                f"space; or the number {ids[0]} if that is meant."
            )
    return torch.tensor(encoded)[:, 0]


def _lost_its_space(model: pk.Model, text: str | None, answer: str, ids: list[int]) -> bool:
    """ "to" + "Mary" is a valid token and a plausible number, and almost never what was meant."""
    if not text or not text[-1].islower() or not answer[0].isupper() or model.reader.chat:
        return False
    if not model.adapter.causal or model.adapter.decoder_start is not None:
        return False
    return model.decode(model.encode([text], special=False)[0] + ids).endswith(text[-1] + answer)
