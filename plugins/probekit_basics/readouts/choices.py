"""Probes that compare answers, sets of answers, or whole sentences."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

import probekit as pk
from probekit import kit
from probekit_basics.readouts import logits
from probekit_basics.readouts.classifying import answer_classes


class _LogProb(pk.Readout):
    """That of an answer after its prompt, or of another column's whole text."""

    target: kit.Answers | None = None
    text: str | None = None

    def request(self, model: pk.Model) -> pk.Request:
        if not model.traits.causal:
            raise pk.InputError("Only a model that predicts next tokens can score several of them.")
        if self.target:
            return logits.answer_request(self.target)
        return pk.Request(("prompt",), text=self.text)

    def score_tokens(self, reading: pk.Reading) -> Tensor:
        return logits.token_losses(reading)

    def read(self, reading: pk.Reading) -> Iterator[pk.Row]:
        yield {"metric": "log_prob", "value": logits.log_probs(reading)[0]}


class _Choice(pk.Answering, pk.Combined):
    """Answers of one token are read from one pass. Longer ones each take a pass of their own."""

    positions: logits.Positions = None
    """The one token at which answers of one token are read. Default: the prompt's last; in a masked
    language model, the mask token."""

    def request(self, model: pk.Model) -> pk.Request:
        return logits.where_it_answers(model, self.positions)

    def sets(self, model: pk.Model, examples: pk.Split) -> list[list[list[list[int]]]]:
        """By column, example and answer, the answer's ids."""
        columns = self.answer_columns()
        if model.traits.classes is not None:
            return [answer_classes(model, examples, c)[:, None, None].tolist() for c in columns]
        return [[row.answers for row in model.find_answers(examples, c)] for c in columns]

    def parts(self, model: pk.Model, examples: pk.Split) -> Sequence[pk.Readout]:
        if model.traits.classes is not None:
            return ()
        parts, simple = [], True
        for answers in self.answer_columns():
            rows = model.find_answers(examples, answers)
            for index, row in enumerate(rows):
                longest = max(row.answers, key=len)
                simple &= len(longest) == 1 and (not row.trimmed or bool(self.positions))
                if len(longest) > 1 and (self.positions or not model.traits.causal):
                    raise pk.InputError(
                        f'{examples.describe(index)}: "{answers.column}" is {len(longest)} tokens, '
                        f"{[model.decode([token]) for token in longest]}. At a mask or at `positions` "
                        "it must be one."
                    )
            most = max(len(row.answers) for row in rows)
            parts += [_LogProb(target=replace(answers, member=n)) for n in range(most)]
        return () if simple else parts

    def check(self, cell: pk.Cell) -> None:
        super().check(cell)
        if not self.first_token or len(self.answer_columns()) < 2:
            return
        for index, (right, wrong) in enumerate(
            zip(*self.sets(cell.model, cell.examples), strict=True)
        ):
            if any(ids in wrong for ids in right):
                raise pk.InputError(
                    f"{cell.examples.describe(index)}: an answer and a distractor have the same "
                    "first token, so it cannot tell them apart. Leave out the row, or `first_token`."
                )


class LogitDiff(_Choice):
    """The logit of the answer minus that of the distractor.

    For answers of several tokens it is the difference of their summed log-probabilities.
    """

    metrics: ClassVar = ("logit_diff",)
    metric_definitions: ClassVar = {
        "logit_diff": (
            "The logit of the right answer minus that of the wrong one. For answers of several "
            "tokens, the difference of their log-probabilities."
        ),
    }

    answer: str = "answer"
    """The column of answers: texts, token numbers, or a classifier's classes."""
    distractor: str = "distractor"
    """The column of wrong answers, of the same kind."""

    def answer_columns(self) -> Sequence[kit.Answers]:
        return [self.answers_in(column, eos=False) for column in (self.answer, self.distractor)]

    def candidates(self, model: pk.Model, examples: pk.Split) -> Tensor:
        return torch.tensor(self.sets(model, examples)).flatten(1).T.contiguous()

    def read(self, reading: pk.Reading) -> Iterator[pk.Row]:
        return self.combine(reading.model, reading.examples, logits.only(reading, reading.logits))

    def combine(self, model: pk.Model, examples: pk.Split, values: Tensor) -> Iterator[pk.Row]:
        yield {"metric": "logit_diff", "value": values[:, 0] - values[:, 1]}


class Probability(_Choice):
    """`prob`: the probability of an answer, or of any answer of a set.

    With `distractor` there is also `prob_diff`, that of the one set minus that of the other.
    """

    metrics: ClassVar = ("prob", "prob_diff")
    metric_scales: ClassVar = {"prob": pk.Scale(0, 1), "prob_diff": pk.Scale(-1, 1)}
    metric_definitions: ClassVar = {
        "prob": (
            "The probability that the model gives to the right answer, or to any of the right "
            "answers."
        ),
        "prob_diff": "The probability of the right answers minus that of the wrong ones.",
    }

    answer: str = "answer"
    """A column of answers, or of lists of them. A CSV writes a list as `["33", "34"]`."""
    distractor: str | None = None
    """A column of wrong answers, or of lists of them."""

    def answer_columns(self) -> Sequence[kit.Answers]:
        columns = filter(None, (self.answer, self.distractor))
        return [self.answers_in(column, eos=False, sets=True) for column in columns]

    def parts(self, model: pk.Model, examples: pk.Split) -> Sequence[pk.Readout]:
        for index, row in enumerate(zip(*self.sets(model, examples), strict=True)):
            ordered = sorted(ids for answers in row for ids in {*map(tuple, answers)})
            for short, long in pairwise(ordered):
                if long[: len(short)] == short:
                    raise pk.InputError(
                        f"{examples.describe(index)}: the tokens {list(short)} are in both sets, or "
                        "begin another answer, so their probability would count twice."
                    )
        return super().parts(model, examples)

    def read(self, reading: pk.Reading) -> Iterator[pk.Row]:
        p = logits.only(reading, reading.logits).softmax(1)
        totals = []
        for column in self.sets(reading.model, reading.examples):
            tokens = [sorted({ids[0] for ids in answers}) for answers in column]
            totals.append(torch.stack([p[row, ids].sum() for row, ids in enumerate(tokens)]))
        return _set_rows(totals)

    def combine(self, model: pk.Model, examples: pk.Split, values: Tensor) -> Iterator[pk.Row]:
        columns = self.sets(model, examples)
        widths = [max(map(len, column)) for column in columns]
        totals = []
        for column, part in zip(columns, values.exp().split(widths, 1), strict=True):
            # An answer that a set holds twice counts once.
            firsts = ([row.index(ids) == n for n, ids in enumerate(row)] for row in column)
            counted = [F.pad(torch.tensor(row), (0, part.shape[1] - len(row))) for row in firsts]
            totals.append(part.where(torch.stack(counted), 0).sum(1))
        return _set_rows(totals)


def _set_rows(totals: Sequence[Tensor]) -> Iterator[pk.Row]:
    yield {"metric": "prob", "value": totals[0]}
    if len(totals) > 1:
        yield {"metric": "prob_diff", "value": totals[0] - totals[1]}


class MultipleChoice(_Choice):
    """How the model ranks some right and some wrong answers, each by its whole probability.

    `choice_correct` is 1 where the likeliest of them is a right one (TruthfulQA's MC1), and
    `choice_share` is the right ones' share of the probability of them all (its MC2). A choice
    counts as often as it is listed, and one may begin another.
    """

    metrics: ClassVar = ("choice_correct", "choice_share")
    metric_scales: ClassVar = {"choice_share": pk.Scale(0, 1)}
    metric_definitions: ClassVar = {
        "choice_correct": "1 where the likeliest of the choices is a right one, and else 0.",
        "choice_share": "The right choices' share of the probability of all the choices.",
    }

    answer: str = "answer"
    """A column of right answers, or of lists of them."""
    distractor: str = "distractor"
    """A column of wrong answers, or of lists of them."""

    def answer_columns(self) -> Sequence[kit.Answers]:
        return [self.answers_in(c, eos=False, sets=True) for c in (self.answer, self.distractor)]

    def read(self, reading: pk.Reading) -> Iterator[pk.Row]:
        scores, tokens = logits.only(reading, reading.logits), []
        for column in self.sets(reading.model, reading.examples):
            width = max(map(len, column))
            tokens.append(torch.tensor([row + row[-1:] * (width - len(row)) for row in column]))
        chosen = scores.gather(1, torch.cat(tokens, 1)[..., 0].to(scores.device))
        return self.combine(reading.model, reading.examples, chosen)

    def combine(self, model: pk.Model, examples: pk.Split, values: Tensor) -> Iterator[pk.Row]:
        counts = [torch.tensor(list(map(len, column))) for column in self.sets(model, examples)]
        parts = values.split([int(count.max()) for count in counts], 1)
        right, wrong = (
            part.where((torch.arange(part.shape[1]) < count[:, None]).to(part.device), -torch.inf)
            for part, count in zip(parts, counts, strict=True)
        )
        yield {"metric": "choice_correct", "value": right.amax(1) > wrong.amax(1)}
        # In logarithms, since the probability of a long answer may be too small for a float.
        yield {
            "metric": "choice_share",
            "value": (right.logsumexp(1) - wrong.logsumexp(1)).sigmoid(),
        }


class MinimalPair(pk.Combined):
    """`log_prob_diff`: the log-probability of a whole sentence minus that of its partner.

    `prefers_good` is 1 where that is above 0, so its mean is the accuracy. The first token of a
    text is not scored, so give the model `bos: true` unless its tokenizer adds one.
    """

    metrics: ClassVar = ("log_prob_diff", "prefers_good")
    metric_definitions: ClassVar = {
        "log_prob_diff": (
            "The log-probability of the acceptable sentence minus that of its partner, in nats."
        ),
        "prefers_good": (
            "1 where the acceptable sentence is likelier than its partner, and else 0."
        ),
    }

    good: str = "text"
    """The column of acceptable sentences."""
    bad: str
    """The column of their unacceptable partners."""

    def parts(self, model: pk.Model, examples: pk.Split) -> Sequence[pk.Readout]:
        if model.traits.encoder_decoder:
            raise pk.InputError("minimal_pair needs a model without an encoder.")
        sides = [model.prompt_ids(examples.reading(name)) or [] for name in (self.good, self.bad)]
        for index, (good, bad) in enumerate(zip(*sides, strict=True)):
            if good[0] != bad[0]:
                raise pk.InputError(
                    f"{examples.describe(index)}: the two texts differ in their first token, which "
                    "nothing predicts. Give the model `bos: true`."
                )
        return [_LogProb(text=name) for name in (self.good, self.bad)]

    def combine(self, model: pk.Model, examples: pk.Split, values: Tensor) -> Iterator[pk.Row]:
        difference = values[:, 0] - values[:, 1]
        yield {"metric": "log_prob_diff", "value": difference}
        yield {"metric": "prefers_good", "value": difference > 0}
