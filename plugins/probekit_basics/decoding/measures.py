"""Measures of one generated text. Each way of failing has its own, because one score hides them."""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import ClassVar

from pydantic import PositiveInt
from sacrebleu.metrics import CHRF

import probekit as pk
from probekit import kit
from probekit_basics.intervals import binomial_interval


def repetition(ids: Sequence[int]) -> float:
    """The share of neighbouring pieces that are equal."""
    return sum(a == b for a, b in pairwise(ids)) / max(len(ids) - 1, 1)


def loop(ids: Sequence[int]) -> float:
    """The share of 3-grams that repeat an earlier one."""
    grams = list(zip(ids, ids[1:], ids[2:], strict=False))
    return (len(grams) - len(set(grams))) / max(len(grams), 1)


def formed(ids: Sequence[int], eos: bool, reference_pieces: int | None = None) -> bool:
    """Whether an output has the shape of a sentence. That says nothing of its meaning."""
    sized = not reference_pieces or 0.2 <= len(ids) / reference_pieces <= 2.5
    return bool(ids) and eos and repetition(ids) <= 0.2 and sized


def char_f2(output: str, reference: str) -> float:
    """The mean F2 of character 1- to 6-grams, without white space. Unlike chrF, it counts an
    order that is longer than either text as 0."""
    texts = ["".join(text.split()) for text in (output, reference)]
    total = 0.0
    for n in range(1, 7):
        ours, theirs = (Counter(t[i : i + n] for i in range(len(t) - n + 1)) for t in texts)
        if shared := (ours & theirs).total():
            precision, recall = shared / ours.total(), shared / theirs.total()
            total += 5 * precision * recall / (4 * precision + recall)
    return total / 6


def exact(output: str, reference: object) -> bool:
    return any(output.strip() == answer.strip() for answer in accepted(reference))


def accepted(reference: object) -> list[str]:
    """A reference is one answer or a list of them, which a CSV writes as `["a", "b"]`."""
    if isinstance(reference, str) and re.fullmatch(r"""\[\s*["'].*["']\s*\]""", reference.strip()):
        with suppress(ValueError, SyntaxError):
            reference = ast.literal_eval(reference.strip())
    reference = reference.tolist() if hasattr(reference, "tolist") else reference
    answers = list(reference) if isinstance(reference, list | tuple) else [reference]
    if not answers or not all(isinstance(answer, str | int | float) for answer in answers):
        raise pk.InputError(f"A reference is a text or a list of texts, not {reference!r:.80}.")
    return list(map(str, answers))


def _check_references(examples: pk.Split, required: bool) -> None:
    given = examples.column("reference") if required else map(kit.Column("reference").of, examples)
    for index, reference in enumerate(given):
        try:
            accepted("" if reference is None else reference)
        except pk.InputError as error:
            raise pk.InputError(f"{examples.describe(index)}: {error}") from None


class DecodeMeasures(pk.Probe):
    """For each output of a `generate` stage: `pieces`, `empty`, `eos`, `repetition`, `loop` and
    `formed`; and where the example has a `reference`, `char_f2`, `chrf` (0 to 1) and `exact`.

    Of a list of references, the best match counts.
    """

    metrics = ("pieces", "empty", "eos", "repetition", "loop", "formed", "char_f2", "chrf", "exact")
    metric_scales = dict.fromkeys(metrics[1:], pk.Scale(0, 1))
    metric_definitions: ClassVar = {
        "pieces": "The number of tokens in an output.",
        "empty": "1 where an output has no tokens, and else 0.",
        "eos": "1 where an output ends before the cap on its length, and else 0.",
        "repetition": "The share of an output's neighbouring tokens that are equal.",
        "loop": "The share of an output's 3-grams that repeat an earlier one.",
        "formed": (
            "1 where an output has the shape of a sentence, whatever it means: it is not empty, "
            "it ends, at most 20% of its neighbouring tokens are equal, and it is 0.2 to 2.5 "
            "times as long as its reference, if it has one."
        ),
        "char_f2": (
            "How well an output's runs of 1 to 6 characters match its reference's: their mean F2 "
            "score, from 0 to 1."
        ),
        "chrf": "The chrF score of an output against its reference, from 0 to 1.",
        "exact": "1 where an output is the same text as its reference, and else 0.",
    }

    def check(self, cell: pk.Cell) -> None:
        if not cell.generates:
            raise pk.InputError("decode_measures belongs in a `generate` stage.")
        _check_references(cell.examples, required=False)

    def measure(self, cell: pk.Cell) -> Iterable[pk.Row]:
        if not cell.outputs:
            raise pk.InputError("decode_measures belongs in a `generate` stage.")
        examples, chrf = {example["id"]: example for example in cell.examples}, CHRF()
        for output in cell.outputs:
            example, ids, text = examples[output["example"]], output["output_ids"], output["output"]
            values: dict[str, float] = {
                "pieces": len(ids),
                "empty": not ids,
                "eos": output["eos"],
                "repetition": repetition(ids),
                "loop": loop(ids),
                "formed": formed(ids, output["eos"]),
            }
            if (reference := kit.Column("reference").of(example)) is not None:
                answers = accepted(reference)
                sizes = map(len, cell.model.encode(answers, special=False))
                values["formed"] = any(formed(ids, output["eos"], size) for size in sizes)
                values["char_f2"] = max(char_f2(text, answer) for answer in answers)
                values["chrf"] = chrf.sentence_score(text, answers).score / 100
                values["exact"] = exact(text, answers)
            about = {"example": example["id"], "group": example.get("group")}
            for metric, value in values.items():
                yield {"metric": metric, "value": float(value), **about}


class ExactMatch(pk.Probe):
    """The share of a split whose output is its `reference`, or one of a list of them,
    with a 95% exact binomial interval.

    In a `generate` stage it scores the stage's outputs. Elsewhere it decodes greedily and stores no
    texts, which suits a large split, or a `train` stage. The interval counts each `group` and each
    input once, which is on the safe side.
    """

    metrics = ("exact_match",)
    metric_scales: ClassVar = {"exact_match": pk.Scale(0, 1)}
    metric_definitions: ClassVar = {
        "exact_match": (
            "The share of the examples whose output is the same text as their reference."
        ),
    }

    max_new_tokens: PositiveInt = 64
    """The longest output, where the probe decodes by itself."""
    stop: pk.Many[str] = ()
    """Further texts that end an output, as in a `generate` stage."""

    def check(self, cell: pk.Cell) -> None:
        _check_references(cell.examples, required=True)
        stated = {"stop", "max_new_tokens"} & self.model_fields_set
        if cell.generates and stated:
            raise pk.InputError(
                f"In a `generate` stage, exact_match scores the stage's outputs. Give `{min(stated)}` "
                "to the stage, or move the probe to a `forward` stage."
            )

    def measure(self, cell: pk.Cell) -> Iterable[pk.Row]:
        examples = cell.examples
        if cell.generates:
            texts = [output["output"] for output in cell.outputs]
        else:
            texts = []
            for batch in examples.batches(cell.batch_size):
                texts += cell.model.generate(
                    batch, self.max_new_tokens, inputs=cell.inputs, stop=self.stop
                )
        right = sum(map(exact, texts, examples.column("reference")))
        share = right / len(examples)
        units = len(set(kit.units(examples)))
        low, high = binomial_interval(share * units, units - share * units)
        yield {"metric": "exact_match", "value": share, "low": low, "high": high}
