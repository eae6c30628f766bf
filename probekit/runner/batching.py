"""Cutting any number of examples into batches that fit in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import TypeVar

from probekit.data.splits import Split, TokenRows
from probekit.encoding.answers import Answers
from probekit.encoding.inputs import is_media
from probekit.runner.budget import BATCH_TOKENS
from probekit.runner.runner import Runner

__all__ = ["BATCH_TOKENS", "batches", "in_parts"]

_ROWS_WITHOUT_TOKENS, _PICTURES = 64, 16

T = TypeVar("T")


def batches(
    runner: Runner,
    examples: Split,
    tokens: int | None = None,
    extra: int = 0,
    weight: float = 1,
    targets: Sequence[str | Answers] = (),
) -> Iterator[list[int]]:
    """Indices of examples of like length, in batches of at most `tokens` padded tokens, and never
    more than the runner's budget.

    Each row counts for `extra` more, and each token for `weight`. The answers in `targets` count
    too. A row gets no padding or batch mates that would change its result.
    """
    if isinstance(examples, TokenRows):
        lengths = [examples.length] * len(examples)
    elif (rows := runner.encoder.prompts(examples)) is not None:
        lengths = [len(row) for row in rows]
    else:
        most = _PICTURES if is_media(examples[0].get("input")) else _ROWS_WITHOUT_TOKENS
        lengths = [BATCH_TOKENS // most] * len(examples)
    tokens = 0 if runner.adapter.batch_mates_matter else int(runner.budget.tokens(tokens) / weight)
    pads = cache(lambda length: runner.adapter.pads(length + extra))
    answers = _longest_answers(runner, examples, targets)
    batch: list[int] = []
    answer = width = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        length = lengths[index]
        full = (len(batch) + 1) * (length + max(answer, answers[index]) + extra) > tokens
        if batch and (full or (length != lengths[batch[0]] and not pads(length))):
            runner.budget.note(len(batch), len(batch) * width * weight)
            yield batch
            batch, answer = [], 0
        batch.append(index)
        answer = max(answer, answers[index])
        width = length + answer + extra
    runner.budget.note(len(batch), len(batch) * width * weight)
    yield batch


def _longest_answers(
    runner: Runner, examples: Split, targets: Sequence[str | Answers]
) -> list[int]:
    longest = [0] * len(examples)
    for target in targets:
        joined = runner.encoder.joined(examples, target)
        longest = [max(n, *map(len, row.answers)) for n, row in zip(longest, joined, strict=True)]
    return longest


def in_parts(
    runner: Runner,
    examples: Split,
    indices: list[int],
    cut: Callable[[Split], Iterable[Sequence[int]]],
    work: Callable[[list[int]], T],
    name: str = "A pass",
) -> list[T]:
    """`[work(indices)]` for one batch of `examples`. Once memory has run out, `cut` makes smaller
    batches of it, and there is a result for each. A `work` that fails must leave nothing behind."""

    def attempt() -> list[T]:
        if runner.budget.room is None:
            return [work(indices)]
        return [work([indices[n] for n in part]) for part in cut(examples.take(indices))]

    return runner.budget.fitting(attempt, name)
