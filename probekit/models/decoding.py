"""Greedy and sampled decoding for any model. A model's own generation config plays no part."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor

from probekit.errors import InputError, ProbekitError, suggest
from probekit.hooks.frame import Donors
from probekit.models import passes
from probekit.models.feed import Feed
from probekit.randomness import generator

if TYPE_CHECKING:
    from probekit.models.model import Model


class Decoding(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    max_new_tokens: Annotated[int, Field(gt=0)] = 32
    temperature: Annotated[float, Field(ge=0)] = 0
    """0 is greedy. Above 0, each row is sampled from a seed of its own."""
    top_k: Annotated[int, Field(gt=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    stop_at_eos: bool = True
    candidates: Annotated[int, Field(ge=0, le=20)] = 0
    """Above 0, keep each step's entropy, EOS probability and this many likeliest tokens."""
    cache: bool = True
    """False recomputes the whole sequence at each step."""


def settings_of(**given: Any) -> Decoding:
    try:
        return Decoding(**given)
    except ValidationError as failure:
        error = failure.errors()[0]
    name = error["loc"][0]
    if error["type"] == "extra_forbidden":
        raise InputError(
            f'generate has no setting "{name}". {suggest(name, Decoding.model_fields)}'
        )
    raise InputError(f"{name}: {error['msg']}, not {error['input']!r}.")


@dataclass
class Generation:
    input_ids: list[int]
    ids: list[int] = field(default_factory=list)
    """The new tokens, without the EOS."""
    eos: bool = False
    steps: dict[str, list[Any]] = field(default_factory=dict)
    """With `candidates`: `entropy` (nats), `eos_probability` and `top` ([id, probability] pairs)."""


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


def check(model: "Model", longest: int, settings: Decoding) -> None:
    adapter = model.adapter
    if not adapter.causal:
        raise InputError(f"A {type(adapter.root).__name__} does not predict next tokens.")
    fed = (longest if adapter.decoder_start is None else 1) + settings.max_new_tokens - 1
    if adapter.context_length and fed > adapter.context_length:
        raise InputError(
            f"A prompt of {longest} tokens and max_new_tokens={settings.max_new_tokens} do not fit "
            f"the model's context of {adapter.context_length}."
        )


def decode(
    model: "Model",
    feed: Feed,
    settings: Decoding,
    seeds: Sequence[object],
    inputs: Mapping[str, Any],
    donors: Donors | None = None,
    first_step: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> list[Generation]:
    """Continue each row of `feed`, which is padded on the left or not at all."""
    if feed.main is None:
        raise InputError("Only a model that reads tokens can generate.")
    check(model, int(feed.text.prompt.max()), settings)
    results = [
        Generation(ids[mask].tolist()) for ids, mask in zip(feed.ids, feed.mask, strict=True)
    ]
    eos = model.reader.codec.eos if model.tokenizer is not None else None
    stops = list(model.adapter.stop_tokens) or ([] if eos is None else [eos])
    draws = None
    if settings.temperature:
        size = settings.max_new_tokens
        draws = torch.stack([torch.rand(size, generator=generator("sample", s)) for s in seeds])
    cache: dict[str, Any] | None = {} if settings.cache else None
    tokens, donors = replace(feed.main, growing=True), donors or Donors()
    for step in range(settings.max_new_tokens):
        assert tokens.ids is not None
        last = torch.full_like(tokens.prompt[:, None], tokens.width - 1)
        with nullcontext() if step else first_step():
            logits, output = passes.logits_at(
                model, replace(feed, main=tokens), inputs, last, cache=cache, donors=donors
            )
        logits = logits[:, 0]
        best, chosen = logits.max(1)
        running = [row for row, result in enumerate(results) if not result.eos]
        if not best[running].isfinite().all():
            raise ProbekitError(f"The logits are NaN or infinite at new token {step + 1}.")
        if draws is not None:
            chosen = _sample(logits, draws[:, step].to(logits.device), settings)
        if settings.candidates:
            _record_uncertainty(results, running, logits, stops, settings.candidates)
        for row, token in zip(running, chosen[running].tolist(), strict=True):
            results[row].eos = settings.stop_at_eos and token in stops
            if not results[row].eos:
                results[row].ids.append(token)
        if all(result.eos for result in results):
            break
        cached = cache is not None and model.adapter.keep(output, cache)
        tokens = replace(
            tokens,
            ids=torch.cat([tokens.ids, chosen[:, None]], 1),
            mask=torch.cat([tokens.mask, torch.ones_like(tokens.mask[:, :1])], 1),
            past=tokens.mask.shape[1] if cached else 0,
        )
    return results


def _sample(logits: Tensor, draws: Tensor, settings: Decoding) -> Tensor:
    """Invert each row's distribution at its own uniform draw.

    The tokens stay in vocabulary order, so that two near-equal ones cannot trade places.
    """
    weights = (logits.double() / settings.temperature).softmax(1)
    if settings.top_k:
        least = weights.topk(min(settings.top_k, weights.shape[1])).values[:, -1:]
        weights = weights.where(weights >= least, 0)
    if settings.top_p < 1:
        ranked = weights.sort(descending=True).values
        needed = ranked.cumsum(1) - ranked < settings.top_p * ranked.sum(1, keepdim=True)
        weights = weights.where(weights >= ranked.gather(1, needed.sum(1, keepdim=True) - 1), 0)
    total = weights.cumsum(1)
    found = torch.searchsorted(total, draws[:, None] * total[:, -1:], right=True)
    return found[:, 0].clamp(max=total.shape[1] - 1)


def _record_uncertainty(
    results: list[Generation], running: list[int], logits: Tensor, stops: list[int], count: int
) -> None:
    p = logits[running].softmax(1)
    top = p.topk(min(count, p.shape[1]))
    pairs = zip(top.indices.tolist(), top.values.tolist(), strict=True)
    measured = {
        "entropy": torch.special.entr(p).sum(1).tolist(),
        "eos_probability": p[:, stops].sum(1).tolist(),
        "top": [list(zip(ids, values, strict=True)) for ids, values in pairs],
    }
    for name, values in measured.items():
        for row, value in zip(running, values, strict=True):
            results[row].steps.setdefault(name, []).append(value)


def continuation(model: "Model", generation: Generation) -> str:
    """The new text. Some tokenizers write a word's space only when they see what came before."""
    codec = model.reader.codec
    if model.adapter.decoder_start is None:
        before = codec.decode(generation.input_ids)
        whole = codec.decode(generation.input_ids + generation.ids)
        if whole.startswith(before):
            return whole[len(before) :]
    return codec.decode(generation.ids)
