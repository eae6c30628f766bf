"""What is written for each row: the settings, its tokens, and where it ends."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from probekit.adapters import generation
from probekit.encoding import targets
from probekit.ground.digests import derive_seed
from probekit.ground.errors import ProbekitError
from probekit.ground.options import Many
from probekit.runner import sampling
from probekit.runner.reports import Numbers
from probekit.runner.rows import Row, Sheet
from probekit.runner.runner import Runner

Advance = Callable[[float], object]
"""Is told how many more outputs' worth of work is done."""
Stepped = Callable[[Mapping[Row, "Generation"]], object]
"""Is shown the rows that have ended, after each step."""


class Settings(BaseModel):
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


@dataclass(eq=False)
class Draft:
    """A row that has started."""

    row: Row
    output: Generation
    noise: sampling.Noise | None
    steps: int = 0
    ended: bool = False


class Writer:
    def __init__(
        self,
        sheet: Sheet,
        settings: Settings,
        seeds: dict[Row, object],
        advance: Advance,
        stepped: Stepped,
    ) -> None:
        self.sheet, self.settings, self._seeds = sheet, settings, seeds
        self._advance, self._stepped = advance, stepped
        self.finished: dict[Row, Generation] = {}
        self._runner = runner = sheet.runner
        self._limits = generation.limits_of(runner.adapter.generation_config)
        eos = runner.encoder.codec.eos if runner.encoder.tokenizer is not None else None
        self._stops = list(runner.adapter.stop_tokens) or ([] if eos is None else [eos])
        self._stop_texts = (*settings.stop, *self._limits.stop)
        self._reach = 8 + 2 * max((len(text.encode()) for text in self._stop_texts), default=0)
        """The tokens in which a stop text can have just been completed, with some to spare."""
        self._told = 0.0

    @property
    def row_cost(self) -> float:
        """How many tokens a row counts for, by its logits and its noise."""
        return max(1, self.sheet.logits_cost * (4 if self.settings.temperature else 2))

    def unfinished(self) -> list[Row]:
        """The rows to write from their start. What was told of their progress is taken back."""
        self._tell(len(self.finished) - self._told)
        return [row for row in self._seeds if row not in self.finished]

    def _tell(self, amount: float) -> None:
        self._told += amount
        self._advance(amount)

    def start(self, rows: Sequence[Row], prompts: Iterable[list[int]]) -> list[Draft]:
        """These must then take their steps together."""
        drafts = [Draft(row, Generation(ids), None) for row, ids in zip(rows, prompts, strict=True)]
        if self.settings.temperature:
            seeds = [derive_seed("sample", self._seeds[row]) for row in rows]
            noises = {
                seed: sampling.Noise(seed, self.settings.max_new_tokens) for seed in set(seeds)
            }
            for draft, seed in zip(drafts, seeds, strict=True):
                draft.noise = noises[seed]
        return drafts

    def write(
        self, drafts: Sequence[Draft], logits: Tensor, numbers: Callable[[], Sequence[Numbers]]
    ) -> Tensor:
        """Give each draft that has not ended its next token, and return the tokens of all. Either
        all are at their first token, or none. `numbers` gives each one's state."""
        settings, budget = self.settings, self.sheet.budget
        banned = self._limits.banned + (() if drafts[0].steps else self._limits.banned_first)
        logits = sampling.without(logits, banned)
        chosen = self._choose(drafts, logits)
        read = chosen.where(logits.amax(1).isfinite(), -1).tolist()  # the one wait for the device
        live = {index: draft for index, draft in enumerate(drafts) if not draft.ended}
        if failed := [draft.steps + 1 for index, draft in live.items() if read[index] < 0]:
            raise ProbekitError(f"The logits are NaN or infinite at new token {min(failed)}.")
        if settings.candidates:
            measured = sampling.uncertainty(logits, self._stops, settings.candidates, budget)
            for index, draft in live.items():
                for name, value in measured[index].items():
                    draft.output.steps.setdefault(name, []).append(value)
        for index, draft in live.items():
            self._append(draft, read[index])
        for draft in drafts:
            draft.steps += 1
        ended = {index: draft for index, draft in live.items() if draft.ended}
        states = numbers() if ended else []
        for index, draft in ended.items():
            draft.output.state, self.finished[draft.row] = states[index], draft.output
        spared = sum(settings.max_new_tokens - draft.steps for draft in ended.values())
        self._tell((len(live) + spared) / settings.max_new_tokens)
        self._stepped(self.finished)
        return chosen

    def _choose(self, drafts: Sequence[Draft], logits: Tensor) -> Tensor:
        wanted = [(draft.noise, draft.steps) for draft in drafts if draft.noise]
        if not wanted:
            return logits.max(1).indices
        noise = sampling.noise_at(wanted, logits, self.sheet.budget)
        parts = sampling.in_parts(logits, self.sheet.budget)
        return torch.cat(
            [sampling.sampled(logits[p], torch.stack(noise[p]), self.settings) for p in parts]
        )

    def _append(self, draft: Draft, token: int) -> None:
        output = draft.output
        output.eos = self.settings.stop_at_eos and token in self._stops
        if not output.eos:
            output.append(token)
            if self._stop_texts:
                self._end_at_stop(output)
        draft.ended = output.eos or draft.steps + 1 == self.settings.max_new_tokens

    def _end_at_stop(self, output: Generation) -> None:
        runner, stop = self._runner, self._stop_texts
        if len(output) > self._reach:
            tail = runner.encoder.codec.decode(output[-self._reach :])
            if not any(ending in tail for ending in stop):
                return
        text = continuation(runner, output)
        if starts := [text.index(ending) for ending in stop if ending in text]:
            cut = text[: min(starts)]
            while output:
                shorter = Generation(output.input_ids, output[:-1])
                if not continuation(runner, shorter).startswith(cut):
                    break
                output.pop()
            output.eos, output.cut = True, cut
            for values in output.steps.values():
                del values[len(output) + 1 :]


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
