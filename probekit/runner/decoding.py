"""Greedy and sampled decoding for any model. The settings are the caller's, and not the model's."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from probekit.adapters import generation
from probekit.data.splits import Split
from probekit.encoding import targets
from probekit.encoding.inputs import as_batch
from probekit.ground.digests import derive_seed
from probekit.ground.errors import InputError, ProbekitError
from probekit.ground.notes import note
from probekit.ground.options import Many
from probekit.hooks.call import Donors
from probekit.hooks.states import States
from probekit.runner import passes
from probekit.runner.reports import Numbers, numbers_in
from probekit.runner.runner import Runner
from probekit.tokens.feed import Feed
from probekit.tokens.mirrors import on_device, on_host

_NOISE_AT_ONCE = 1 << 25


class Decoding(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    max_new_tokens: Annotated[int, Field(gt=0)] = 32
    """The most tokens that an output may have."""
    temperature: Annotated[float, Field(ge=0)] = 0
    """0 is greedy. Above 0, each row is sampled from a seed of its own."""
    top_k: Annotated[int, Field(gt=0)] | None = None
    """Sample only among this many likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    """Sample only among the likeliest tokens that together have this probability."""
    stop_at_eos: bool = True
    """End an output at the model's EOS token."""
    stop: Many[Annotated[str, Field(min_length=1)]] = ()
    """Further texts that end an output, such as a line break. The output does not include them."""
    candidates: Annotated[int, Field(ge=0, le=20)] = 0
    """Above 0, keep each step's entropy, EOS probability and this many likeliest tokens."""
    cache: bool = True
    """Use the model's key/value cache. False recomputes the whole sequence at each step."""

    def unused_options(self) -> dict[str, str]:
        stated = {"top_k": self.top_k is not None, "top_p": self.top_p < 1}
        reason = "decoding is greedy unless `temperature` is above 0"
        return {name: reason for name, given in stated.items() if given and not self.temperature}


class Generation(list[int]):
    """The ids of the new tokens, without the EOS."""

    def __init__(self, input_ids: list[int], ids: Iterable[int] = ()) -> None:
        super().__init__(ids)
        self.input_ids = input_ids
        """The ids of its prompt."""
        self.eos = False
        """It ended by itself: at EOS, or at a text in `stop`."""
        self.steps: dict[str, list[Any]] = {}
        """With `candidates`: `entropy` (nats), `eos_probability` and `top` ([id, probability] pairs)."""
        self.cut: str | None = None
        """The output, if a text in `stop` ended it, which may begin inside the last token."""
        self.state: Numbers = {}
        """By intervention and name, the single numbers in its state after its last step."""

    @property
    def ids(self) -> list[int]:
        """As a plain list."""
        return list(self)


def generate(
    runner: Runner,
    prompts: Any,
    settings: Decoding,
    seed: int | Sequence[int],
    inputs: Mapping[str, Any],
) -> list[Generation]:
    """Any prompts. A model that cannot be padded on the left gets those of each length apart."""
    prompts = as_batch(prompts)
    rows = runner.encoder.openings(prompts)
    if rows is None:
        raise InputError("Only a model that reads tokens can generate.")
    for name, reason in settings.unused_options().items():
        note(f"`{name}` has no effect: {reason}.")
    seeds = _row_seeds(seed, rows)
    outputs: dict[int, Generation] = {}
    whole = object()
    groups = _decoded_together(runner, rows, settings.max_new_tokens)
    with runner.evaluating():
        for group in groups:
            if isinstance(prompts, Split):
                feed = runner.feed(prompts.take(group), left=True)
            else:
                feed = runner.feed([prompts[index] for index in group], left=True)
            feed.place, feed.whole = (group, len(rows)), whole
            decoded = decode(runner, feed, settings, [seeds[index] for index in group], inputs)
            outputs.update(zip(group, decoded, strict=True))
    return [outputs[index] for index in range(len(rows))]


def _row_seeds(seed: int | Sequence[int], prompts: list[list[int]]) -> list[object]:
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


def _decoded_together(runner: Runner, rows: list[list[int]], new_tokens: int) -> list[list[int]]:
    """The indices of the rows that can share a batch without changing each other's outputs."""
    if runner.adapter.batch_mates_matter:
        return [[index] for index in range(len(rows))]
    longest = max(map(len, rows)) + new_tokens
    pads = runner.decodes_padded and runner.adapter.pads(longest)
    if pads and not runner.outgrows_window(longest):
        return [list(range(len(rows)))]
    return _by_length(map(len, rows))


def _by_length(lengths: Iterable[int]) -> list[list[int]]:
    indices: dict[int, list[int]] = {}
    for index, length in enumerate(lengths):
        indices.setdefault(length, []).append(index)
    return list(indices.values())


def _decode_by_length(
    runner: Runner,
    feed: Feed,
    settings: Decoding,
    seeds: Sequence[object],
    inputs: Mapping[str, Any],
) -> list[Generation]:
    """For a stage's batch, which is made before its prefix is attached."""
    assert feed.examples is not None and feed.place is not None
    (places, total), whole = feed.place, feed.whole or object()
    outputs: dict[int, Generation] = {}
    for group in _by_length(on_host(feed.text.prompt).tolist()):
        part = runner.feed(feed.examples.take(group), left=True)
        part.place, part.whole = ([places[row] for row in group], total), whole
        decoded = decode(runner, part, settings, [seeds[row] for row in group], inputs)
        outputs.update(zip(group, decoded, strict=True))
    return [outputs[row] for row in range(len(feed))]


def check(runner: Runner, longest: int, settings: Decoding) -> None:
    adapter = runner.adapter
    if not adapter.causal:
        raise InputError(f"A {type(adapter.root).__name__} does not predict next tokens.")
    if settings.stop and runner.encoder.tokenizer is None:
        raise InputError("`stop` holds texts, and this model has no tokenizer.")
    if generation.limits_of(adapter.generation_config).stop and runner.encoder.tokenizer is None:
        raise generation.refusal("stop_strings", "needs a tokenizer")
    opening = runner.checked_opening()
    fed = (len(opening) or longest) + settings.max_new_tokens - 1
    if adapter.context_length and fed > adapter.context_length:
        raise InputError(
            f"A prompt of {longest} tokens and max_new_tokens={settings.max_new_tokens} do not fit "
            f"the model's context of {adapter.context_length}."
        )


def decode(
    runner: Runner,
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
    check(runner, int(on_host(feed.text.prompt).max()), settings)
    longest = feed.mask.shape[1] + settings.max_new_tokens
    if runner.outgrows_window(longest) and not on_host(feed.mask).all():
        return _decode_by_length(runner, feed, settings, seeds, inputs)
    config = runner.adapter.generation_config
    limits = generation.limits_of(config)
    lone = runner.adapter.decoder_start is None and int(on_host(feed.text.prompt).min()) == 1
    if lone and generation.listed(config, "forced_bos_token_id"):
        raise generation.refusal("forced_bos_token_id", "acts after a prompt of one token")
    prompts = zip(on_host(feed.ids), on_host(feed.mask), strict=True)
    results = [Generation(ids[mask].tolist()) for ids, mask in prompts]
    eos = runner.encoder.codec.eos if runner.encoder.tokenizer is not None else None
    stops = list(runner.adapter.stop_tokens)
    if not stops and eos is not None:
        stops = [eos]
    noise: Iterator[Tensor] | None = None
    head = passes.private_head(runner)
    cache: dict[str, Any] | None = {} if settings.cache else None
    tokens, donors = replace(feed.main, growing=True), donors or Donors()
    states = States()
    for step in range(settings.max_new_tokens):
        last = torch.full_like(tokens.prompt[:, None], tokens.width - 1)
        fed = replace(feed, main=tokens)
        with nullcontext() if step else first_step():
            logits, output = passes.logits_at(
                runner, head, fed, inputs, last, cache=cache, donors=donors, states=states
            )
        logits = _without(logits[:, 0], limits.banned + (() if step else limits.banned_first))
        best, chosen = logits.max(1)
        if settings.temperature:
            noise = noise or _noise(seeds, logits.shape[1], logits.device, settings.max_new_tokens)
            chosen = _sampled(logits, next(noise), settings)
        running = [row for row, result in enumerate(results) if not result.eos]
        read = chosen.where(best.isfinite(), -1).tolist()  # the one wait for the device
        if any(read[row] < 0 for row in running):
            raise ProbekitError(f"The logits are NaN or infinite at new token {step + 1}.")
        if settings.candidates:
            _record_uncertainty(results, running, logits, stops, settings.candidates)
        for row in running:
            results[row].eos = settings.stop_at_eos and read[row] in stops
            if not results[row].eos:
                results[row].append(read[row])
                _end_at_stop(runner, results[row], (*settings.stop, *limits.stop))
        ended = [row for row in running if results[row].eos or step + 1 == settings.max_new_tokens]
        _record_state(results, ended, states)
        if all(result.eos for result in results):
            break
        cached = cache is not None and runner.adapter.keep(output, cache)
        tokens = tokens.followed_by(chosen, [not result.eos for result in results], cached)
        states = states.onward() if cached else States()
    return results


def _record_state(results: list[Generation], ended: list[int], states: States) -> None:
    """At a row's own end, since the padding that it is fed afterwards may change its state."""
    if ended and states.values:
        numbers = numbers_in(states, len(results))
        for row in ended:
            results[row].state = numbers[row]


def _sampled(logits: Tensor, noise: Tensor, settings: Decoding) -> Tensor:
    """`[batch]` tokens from `[batch, vocabulary]`: the largest of logit / temperature + Gumbel noise.

    That draws exactly from the softmax. Each token has noise of its own, so with one seed a small
    change of the logits changes the choice about as rarely as it changes the distribution.
    """
    scores = logits.to(noise.dtype) / settings.temperature
    if settings.top_k:
        least = scores.topk(min(settings.top_k, scores.shape[1])).values[:, -1:]
        scores = scores.where(scores >= least, -torch.inf)
    if settings.top_p < 1:
        ranked = scores.sort(descending=True).values
        shares = ranked.softmax(1)
        needed = (shares.cumsum(1) - shares < settings.top_p).sum(1, keepdim=True).clamp(min=1)
        scores = scores.where(scores >= ranked.gather(1, needed - 1), -torch.inf)
    return (scores - noise).argmax(1)


def _noise(seeds: Sequence[object], size: int, device: torch.device, most: int) -> Iterator[Tensor]:
    """Minus Gumbel noise `[seed, size]` for each step. The cells of a shared batch repeat the seeds.

    It is drawn on the CPU, so it is the same for any device. A copy to the device makes the host
    wait, so there it goes for up to `most` steps at once, and in float32, which all devices have.
    """
    distinct: dict[int, int] = {}
    numbers = [distinct.setdefault(derive_seed("sample", seed), len(distinct)) for seed in seeds]
    generators = [np.random.default_rng(seed) for seed in distinct]
    rows, on_cpu = torch.tensor(numbers, device=device), device.type == "cpu"
    steps = 1 if on_cpu else max(1, min(most, _NOISE_AT_ONCE // (len(generators) * size)))
    while True:
        waits = np.empty((len(generators), steps, size))
        for generator, row in zip(generators, waits, strict=True):
            generator.standard_exponential(out=row)
        ahead = torch.from_numpy(waits).clamp_(min=1e-300).log_()
        for noise in (ahead if on_cpu else ahead.float().to(device)).unbind(1):
            yield noise[rows]


def _without(logits: Tensor, banned: tuple[int, ...]) -> Tensor:
    if not banned:
        return logits
    marked = on_device(_marked(banned, logits.shape[1]), logits.device)
    return logits.masked_fill(marked, -torch.inf)


@lru_cache(maxsize=8)
def _marked(tokens: tuple[int, ...], vocabulary: int) -> Tensor:
    return torch.isin(torch.arange(vocabulary), torch.tensor(tokens))


def _end_at_stop(runner: Runner, result: Generation, stop: Sequence[str]) -> None:
    text = continuation(runner, result) if stop else ""
    if starts := [text.index(ending) for ending in stop if ending in text]:
        cut = text[: min(starts)]
        while result:
            if not continuation(runner, Generation(result.input_ids, result[:-1])).startswith(cut):
                break
            result.pop()
        result.eos, result.cut = True, cut
        for values in result.steps.values():
            del values[len(result) + 1 :]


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


def continuation(runner: Runner, output: Generation) -> str:
    """The new text. Some tokenizers write a word's space only when they see what came before."""
    if output.cut is not None:
        return output.cut
    codec = runner.encoder.codec
    if runner.adapter.decoder_start is None:
        before = codec.decode(output.input_ids)
        whole = codec.decode(output.input_ids + output)
        if whole.startswith(before):
            return whole[len(before) :]
        return codec.decode(output)
    lead = targets.target_of(runner.encoder.tokenizer, "a").lead  # BART's <s> is no text
    return codec.decode(output[len(lead) :] if output[: len(lead)] == lead else output)
