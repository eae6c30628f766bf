"""Cutting any number of examples into batches that fit in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import TypeVar

from probekit.data.splits import Split, TokenRows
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
    same_length: bool = False,
    extra: int = 0,
    weight: float = 1,
) -> Iterator[list[int]]:
    """Indices of examples of like length, in batches of at most `tokens` padded tokens, and never
    more than the runner's budget.

    Each row counts for `extra` more, and each token for `weight`. A row gets no padding or batch
    mates that would change its result.
    """
    if isinstance(examples, TokenRows):
        lengths = [examples.length] * len(examples)
    elif (rows := runner.encoder.prompts(examples)) is not None:
        lengths = [len(row) for row in rows]
    else:
        most = _PICTURES if is_media(examples[0].get("input")) else _ROWS_WITHOUT_TOKENS
        lengths = [BATCH_TOKENS // most] * len(examples)
    tokens = 0 if runner.adapter.batch_mates_matter else int(runner.budget.tokens(tokens) / weight)
    pads = cache(lambda length: not same_length and runner.adapter.pads(length + extra))

    def noted(batch: list[int]) -> list[int]:
        if batch:
            runner.budget.note(len(batch), len(batch) * (lengths[batch[-1]] + extra) * weight)
        return batch

    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        full = (len(batch) + 1) * (lengths[index] + extra) > tokens
        if batch and (full or (lengths[index] != lengths[batch[0]] and not pads(lengths[index]))):
            yield noted(batch)
            batch = []
        batch.append(index)
    yield noted(batch)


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
