"""Choosing the next token of every row, a few rows at a time, since each copies the vocabulary."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from probekit.runner.budget import BATCH_TOKENS, LOGITS_A_TOKEN
from probekit.tokens.mirrors import on_device

_COPIES = 16  # of a row's logits while it is sampled, counting one in float64 as two
_IN_A_CPU_CACHE = 1 << 18
_FIRST_RANKS = 256


class Settings(Protocol):
    @property
    def temperature(self) -> float: ...

    @property
    def top_k(self) -> int | None: ...

    @property
    def top_p(self) -> float: ...


class Noise:
    """Minus Gumbel noise for each step of one seed. Rows that start together can share it.

    It is drawn on the CPU, so it is the same for any device.
    """

    def __init__(self, seed: int, steps: int) -> None:
        self.generator, self.steps = np.random.default_rng(seed), steps
        self.drawn: dict[int, Tensor] = {}
        """`[vocabulary]`, by step."""


def noise_at(wanted: Sequence[tuple[Noise, int]], logits: Tensor, budget: int) -> list[Tensor]:
    """Each row's noise at its step. A copy to the device makes the host wait, so there it goes for
    many steps at once, and in float32, which all devices have."""
    lacking = {noise: step for noise, step in wanted if step not in noise.drawn}
    size, steps = logits.shape[1], 1
    if lacking and not logits.is_cpu:
        room = min(budget, BATCH_TOKENS) * LOGITS_A_TOKEN // (len(dict(wanted)) * size)
        steps = max(1, min(room, max(noise.steps - step for noise, step in lacking.items())))
    if lacking:
        waits = np.empty((len(lacking), steps, size))
        for noise, row in zip(lacking, waits, strict=True):
            noise.drawn.clear()
            noise.generator.standard_exponential(out=row)
        ahead = torch.from_numpy(waits).clamp_(min=1e-300).log_()
        ahead = ahead if logits.is_cpu else ahead.float().to(logits.device)
        for (noise, step), drawn in zip(lacking.items(), ahead, strict=True):
            noise.drawn = dict(enumerate(drawn, step))
    return [noise.drawn[step] for noise, step in wanted]


def in_parts(logits: Tensor, budget: int) -> list[slice]:
    """Rows whose copies take no more memory than a pass of `budget` tokens."""
    numbers = min(budget, BATCH_TOKENS) * LOGITS_A_TOKEN // _COPIES
    numbers = min(numbers, _IN_A_CPU_CACHE) if logits.is_cpu else numbers
    rows = max(1, numbers // logits.shape[1])
    return [slice(start, start + rows) for start in range(0, len(logits), rows)]


def sampled(logits: Tensor, noise: Tensor, settings: Settings) -> Tensor:
    """`[batch]` tokens from `[batch, vocabulary]`: the largest of logit / temperature + Gumbel noise.

    That draws exactly from the softmax. Each token has noise of its own, so with one seed a small
    change of the logits changes the choice about as rarely as it changes the distribution.
    """
    scores = logits.to(noise.dtype) / settings.temperature
    if settings.top_k:
        least = scores.topk(min(settings.top_k, scores.shape[1])).values[:, -1:]
        scores = scores.where(scores >= least, -torch.inf)
    if settings.top_p < 1:
        scores = scores.where(scores >= _least_of_nucleus(scores, settings.top_p), -torch.inf)
    return scores.sub_(noise).max(1).indices


def _least_of_nucleus(scores: Tensor, top_p: float) -> Tensor:
    """`[batch, 1]`. A CPU sorts slowly and need not be waited for, so it tries the likeliest first."""
    total, size = scores.logsumexp(1, keepdim=True), scores.shape[1]
    count = min(size, _FIRST_RANKS) if scores.is_cpu else size
    while True:
        ranked = (scores.topk(count) if count < size else scores.sort(descending=True)).values
        shares = (ranked - total).exp()
        needed = (shares.cumsum(1) - shares < top_p).sum(1, keepdim=True).clamp(min=1)
        if count == size or (needed < count).all():
            return ranked.gather(1, needed - 1)
        count = min(size, 16 * count)


def without(logits: Tensor, banned: tuple[int, ...]) -> Tensor:
    if not banned:
        return logits
    marked = on_device(_marked(banned, logits.shape[1]), logits.device)
    return logits.masked_fill(marked, -torch.inf)


@lru_cache(maxsize=8)
def _marked(tokens: tuple[int, ...], vocabulary: int) -> Tensor:
    return torch.isin(torch.arange(vocabulary), torch.tensor(tokens, dtype=torch.long))


def uncertainty(
    logits: Tensor, stops: Sequence[int], count: int, budget: int
) -> list[dict[str, Any]]:
    """For each row its `entropy`, `eos_probability` and `top` [id, probability] pairs."""
    ends = on_device(_marked(tuple(stops), logits.shape[1]), logits.device)
    numbers, ids = [], []
    for part in in_parts(logits, budget):
        p = logits[part].softmax(1)
        top = p.topk(min(count, p.shape[1]))
        sums = [x.sum(1, keepdim=True) for x in (torch.special.entr(p), p * ends)]
        numbers.append(torch.cat([*sums, top.values], 1))
        ids.append(top.indices)
    rows = zip(torch.cat(numbers).tolist(), torch.cat(ids).tolist(), strict=True)
    return [
        {"entropy": entropy, "eos_probability": eos, "top": list(zip(tokens, top, strict=True))}
        for (entropy, eos, *top), tokens in rows
    ]
