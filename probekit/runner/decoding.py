"""Greedy and sampled decoding for any model. The settings are the caller's, and not the model's.

There are two loops. In `runner/relay.py` waiting rows take the places of those that end, and what
prompts have in common is read once. Where that was not verified, the rows go in the cohorts of
`runner/cohorts.py`, which start together.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from pydantic import PositiveInt

from probekit.adapters import generation
from probekit.encoding.inputs import as_batch
from probekit.ground.bars import Bars
from probekit.ground.errors import InputError
from probekit.ground.notes import in_a_run, note
from probekit.runner.cohorts import write_in_cohorts
from probekit.runner.rows import Row, Sheet
from probekit.runner.runner import Runner
from probekit.runner.writing import Advance, Generation, Settings, Stepped, Writer, continuation

__all__ = ["Decoding", "Generation", "check", "continuation", "decode", "generate"]

_UNBOUNDED = 1 << 40
_PATIENCE = 3  # seconds before a bar appears


class Decoding(Settings):
    """What `model.generate` takes."""

    batch_tokens: PositiveInt | None = None
    """As in a stage. Default: all prompts at once, if the device holds them."""


def generate(
    runner: Runner,
    prompts: Any,
    settings: Decoding,
    seed: int | Sequence[int],
    inputs: Mapping[str, Any],
) -> list[Generation]:
    """Any prompts, under whatever is attached."""
    sheet = Sheet(runner, as_batch(prompts), inputs)
    for name, reason in settings.unused_options().items():
        note(f"`{name}` has no effect: {reason}.")
    seeds = {Row(index): own for index, own in enumerate(_row_seeds(seed, sheet.prompts))}
    task = "generate", "outputs"
    bars = Bars({task: len(seeds)}, False if in_a_run() else None, _PATIENCE)
    tokens = settings.batch_tokens or runner.budget.limit or _UNBOUNDED
    with runner.evaluating(), runner.budget.limited(tokens), closing(bars):
        outputs = decode(sheet, settings, seeds, lambda amount: bars.advance(task, amount))
    return [outputs[row] for row in seeds]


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


def check(runner: Runner, longest: int, settings: Settings) -> None:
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
    sheet: Sheet,
    settings: Settings,
    seeds: dict[Row, object],
    advance: Advance,
    stepped: Stepped = lambda _: None,
) -> dict[Row, Generation]:
    """Continue the rows that `seeds` has. If memory runs out, those that have not ended start again
    in smaller batches."""
    runner, lengths = sheet.runner, [len(prompt) for prompt in sheet.prompts]
    check(runner, max(lengths), settings)
    lone = runner.adapter.decoder_start is None and min(lengths) == 1
    if lone and generation.listed(runner.adapter.generation_config, "forced_bos_token_id"):
        raise generation.refusal("forced_bos_token_id", "acts after a prompt of one token")
    writer = Writer(sheet, settings, seeds, advance, stepped)

    def attempt() -> None:
        if sheet.captured:  # a capture cannot take back only a part of what it has seen
            writer.finished.clear()
        rows = writer.unfinished()
        worth_a_trial = len(rows) > 1 or max(lengths) * sheet.token_cost > sheet.budget
        if settings.cache and worth_a_trial and sheet.reads_in_parts(settings.max_new_tokens):
            from probekit.runner.relay import write_in_relay  # it imports transformers

            write_in_relay(writer, rows)
        else:
            write_in_cohorts(writer, rows)

    with runner.manager.opened():  # so that the hooks stay on from step to step
        runner.budget.fitting(attempt, "Decoding")
    return writer.finished
