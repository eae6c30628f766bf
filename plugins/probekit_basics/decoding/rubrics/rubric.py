"""A rubric's text for one output, its answers, and the score that their probabilities give."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import probekit as pk
from probekit import kit

Score = float | str
"""A number, or the reason why there is none."""

_LEAST_SHARE, _MOST_ANSWERS = 0.25, 1001
MARKUP = "*_`#\"'\u201c\u2018[("
"""Before an answer, these are passed over as white space is."""
OFF_THE_SCALE = "the answers in `scores` have under a quarter of the judge's probability"
TOO_LONG = "with the rubric they are longer than the judge's context"


def filled(rubric: str, row: Mapping[str, Any], markup: re.Pattern[str]) -> str:
    """A value's braces are not read again. Where `markup` finds the start of a special token in a
    value, a space is put after its first character, so that it is read as text."""
    template, values = kit.Column(rubric), {}
    for field in template.fields:
        text = str(kit.Column(field).of(row))
        values[field] = markup.sub(lambda start: f"{start[0]} ", text)
    return str(template.of(values))


def answers_of(scores: Mapping[Any, Any]) -> dict[str, float]:
    """Each answer's score, from the option as it is written."""
    if list(scores) == ["range"] and isinstance(bounds := scores["range"], list | tuple):
        if len(bounds) not in (2, 3) or 0 in bounds[2:] or len(range(*bounds)) > _MOST_ANSWERS:
            raise ValueError(
                "`scores: {range: ...}` takes a start, an end that is left out, and perhaps a step, "
                f"for at most {_MOST_ANSWERS:,} numbers"
            )
        scores = {number: number for number in range(*bounds)}
    if any(isinstance(score, list | tuple) for score in scores.values()):
        raise ValueError("`scores` gives each answer one number, or is {range: [START, END]}")
    answers = {str(answer).strip(): float(score) for answer, score in scores.items()}
    if "" in answers or len(answers) < len(scores):
        raise ValueError("an answer in `scores` is blank, or is given twice")
    if len(set(answers.values())) < 2:
        raise ValueError("`scores` needs answers with at least two different scores")
    return answers


def spellings(answers: Mapping[str, float]) -> dict[str, float]:
    """The answers, also in lower case, in capitals, and with a first capital. A single letter
    stays as it is, since "a" is no grade."""
    others = {
        (other, score)
        for answer, score in answers.items()
        if len(answer) > 1
        for other in (answer.lower(), answer.upper(), answer[0].upper() + answer[1:])
    }
    counts = Counter(other for other, _ in others)
    return {other: score for other, score in sorted(others) if counts[other] == 1} | dict(answers)


def mean_score(weighted: Iterable[tuple[float, float]]) -> Score:
    """From pairs of a probability and a score."""
    pairs = list(weighted)
    if (total := sum(share for share, _ in pairs)) < _LEAST_SHARE:
        return OFF_THE_SCALE
    scores = [score for _, score in pairs]
    mean = sum(share * score for share, score in pairs) / total
    return min(max(mean, min(scores)), max(scores))  # rounding must not take it off the scale


def check_columns(rubric: str, examples: pk.Split) -> None:
    """That each example has one value for each name in braces."""
    for field in kit.Column(rubric).fields:
        if field == "output" or (field == "input" and not examples.has(field)):
            continue
        try:
            values = examples.column(field)
        except pk.InputError as error:
            raise pk.InputError(f"rubric: {error} For a brace itself, write two.") from None
        for index, value in enumerate(values):
            if not isinstance(value, str | int | float):
                raise pk.InputError(
                    f'rubric: "{field}" of {examples.describe(index)} is no text or number. Name a '
                    "part of it with a dotted path."
                )
