"""Cutting any number of examples into batches that fit in memory."""

from collections.abc import Iterator
from functools import cache

from probekit.data.splits import Split, TokenRows
from probekit.encoding.inputs import is_media
from probekit.runner.runner import Runner

BATCH_TOKENS = 4096
_ROWS_WITHOUT_TOKENS, _PICTURES = 64, 16


def batches(
    runner: Runner, examples: Split, tokens: int, same_length: bool = False, extra: int = 0
) -> Iterator[list[int]]:
    """Indices of examples of like length, in batches of at most `tokens` padded tokens.

    Each row counts for `extra` more. A row gets no padding or batch mates that would change its result.
    """
    if isinstance(examples, TokenRows):
        lengths = [examples.length] * len(examples)
    elif (rows := runner.encoder.prompts(examples)) is not None:
        lengths = [len(row) for row in rows]
    else:
        most = _PICTURES if is_media(examples[0].get("input")) else _ROWS_WITHOUT_TOKENS
        lengths = [BATCH_TOKENS // most] * len(examples)
    tokens = 0 if runner.adapter.batch_mates_matter else tokens
    pads = cache(lambda length: not same_length and runner.adapter.pads(length + extra))
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        full = (len(batch) + 1) * (lengths[index] + extra) > tokens
        if batch and (full or (lengths[index] != lengths[batch[0]] and not pads(lengths[index]))):
            yield batch
            batch = []
        batch.append(index)
    yield batch
