"""Cutting any number of examples into batches that fit in memory."""

from collections.abc import Iterator

from probekit.data.splits import Split, TokenRows
from probekit.runner.runner import Runner

BATCH_TOKENS = 4096
_ROWS_WITHOUT_TOKENS = 64


def batches(
    runner: Runner, examples: Split, tokens: int, same_length: bool = False, extra: int = 0
) -> Iterator[list[int]]:
    """Indices of examples of like length, in batches of at most `tokens` padded tokens.

    Each row counts for `extra` more. A model that takes no mask gets no padding.
    """
    if isinstance(examples, TokenRows):
        lengths = [examples.length] * len(examples)
    elif (rows := runner.encoder.prompts(examples)) is not None:
        lengths = [len(row) for row in rows]
    else:
        lengths = [BATCH_TOKENS // _ROWS_WITHOUT_TOKENS] * len(examples)
    same_length |= not runner.adapter.takes_mask
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        full = (len(batch) + 1) * (lengths[index] + extra) > tokens
        if batch and (full or (same_length and lengths[index] != lengths[batch[0]])):
            yield batch
            batch = []
        batch.append(index)
    yield batch
