"""Sampling by the Gumbel-max trick: the largest of logit / temperature + Gumbel noise.

That draws exactly from the softmax. Each token has noise of its own, so with one seed a small change
of the logits changes the choice about as rarely as it changes the distribution.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from probekit.ground.digests import derive_seed
from probekit.ground.errors import InputError
from probekit.tokens.mirrors import on_device

_NOISE_AT_ONCE = 1 << 25


def row_seeds(seed: int | Sequence[int], prompts: list[list[int]]) -> list[object]:
    """One seed follows the prompt, so a row's sample does not depend on its batch mates."""
    given = np.asarray(seed, dtype=object).tolist()
    if isinstance(given, list):
        if len(given) != len(prompts):
            raise InputError(f"There are {len(given)} seeds for {len(prompts)} prompts.")
        return given
    seen: Counter[tuple[int, ...]] = Counter()
    seeds: list[object] = []
    for prompt in map(tuple, prompts):
        seeds.append([seed, prompt, seen[prompt]])
        seen[prompt] += 1
    return seeds


class Sampler:
    def __init__(
        self,
        seeds: Sequence[object],
        temperature: float,
        top_k: int | None,
        top_p: float,
        steps: int = 1,
    ) -> None:
        """`seeds` has one for each row. The cells of a shared batch repeat them, and share noise."""
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p
        distinct: dict[int, int] = {}
        rows = [distinct.setdefault(derive_seed("sample", seed), len(distinct)) for seed in seeds]
        self._rows, self._steps, self._ahead = torch.tensor(rows), steps, list[Tensor]()
        self._generators = [np.random.default_rng(seed) for seed in distinct]

    def draw(self, logits: Tensor) -> Tensor:
        """`[batch]` tokens from `[batch, vocabulary]`. Each call uses the next noise."""
        if not self._ahead:
            self._draw_ahead(logits)
        minus_noise = self._ahead.pop(0)
        scores = self._truncated(logits.to(minus_noise.dtype) / self.temperature)
        return (scores - minus_noise[on_device(self._rows, logits.device)]).argmax(1)

    def _draw_ahead(self, logits: Tensor) -> None:
        """Noise is drawn on the CPU, so it is the same for any device. A copy to the device makes
        the host wait, so there it goes many steps at once, and in float32, which all devices have."""
        size = len(self._generators) * logits.shape[1]
        steps = 1 if logits.is_cpu else max(1, min(self._steps, _NOISE_AT_ONCE // size))
        waits = np.empty((len(self._generators), steps, logits.shape[1]))
        for generator, row in zip(self._generators, waits, strict=True):
            generator.standard_exponential(out=row)
        noise = torch.from_numpy(waits).clamp_(min=1e-300).log_()
        self._ahead = list((noise if logits.is_cpu else noise.float().to(logits.device)).unbind(1))

    def _truncated(self, scores: Tensor) -> Tensor:
        if self.top_k:
            least = scores.topk(min(self.top_k, scores.shape[1])).values[:, -1:]
            scores = scores.where(scores >= least, -torch.inf)
        if self.top_p < 1:
            ranked = scores.sort(descending=True).values
            shares = ranked.softmax(1)
            needed = (shares.cumsum(1) - shares < self.top_p).sum(1, keepdim=True).clamp(min=1)
            scores = scores.where(scores >= ranked.gather(1, needed - 1), -torch.inf)
        return scores
