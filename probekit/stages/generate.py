"""The `generate` stage: every cell's continuation of every example."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import PositiveInt, model_validator

from probekit.components.cell import Cell
from probekit.data.media import Media
from probekit.data.splits import Example, are_outputs
from probekit.data.written import OUTPUT, WRITTEN
from probekit.ground.errors import InputError, Unshareable
from probekit.ground.options import as_tuple
from probekit.ground.randomness import watch_for_draws
from probekit.model import Model, runner_of
from probekit.results.reserved import CELL_COLUMNS
from probekit.runner import decoding
from probekit.runner.rows import CACHED_A_TOKEN, NO_GOING_ON, Cells, Row, Sheet, no_rows
from probekit.runner.writing import Generation, Settings
from probekit.stages.journal import TEXTS
from probekit.stages.reporting import record_state
from probekit.stages.shared_batch import Batch, Member
from probekit.stages.stage import Stage
from probekit.tokens.feed import common_length
from probekit.tokens.positions import passes_the_prompt

_BATCHES_A_BLOCK = 4  # the last batch of a block runs half empty


class Generate(Stage, Settings):
    """Continue each example's text. Of the model's generation config, only its forced, banned and
    end tokens count."""

    generates: ClassVar[bool] = True

    samples: PositiveInt = 1
    """How many outputs to write for each example. They are one group, with the ids `ID`, `ID#1`, ..."""

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        if self.samples > 1 and not self.temperature:
            raise ValueError("greedy `samples` would all be the same. Give a `temperature` above 0")
        return self

    def prepare(self, cell: Cell) -> Cell:
        return replace(super().prepare(cell), samples=self.samples)

    def unused_options(self) -> dict[str, str]:
        return Settings.unused_options(self)

    def check(self, cell: Cell) -> None:
        if are_outputs(cell.examples) and cell.model.traits.encoder_decoder:
            raise InputError(NO_GOING_ON)
        for name, probe in self.named_probes.items():
            if "positions" not in probe.model_fields_set:
                continue
            for position in as_tuple(dict(probe)["positions"]) or ():
                if passes_the_prompt(position):
                    raise InputError(
                        f'{name} reads the examples, and not what this stage generates, so "{position}" '
                        "would hold none of the output. To read the prompts, give `positions: prompt`. "
                        "To read the outputs, use a later stage whose data is `outputs`."
                    )
        super().check(cell)
        prompts = runner_of(cell.model).openings(cell.examples)
        if prompts is None:
            raise InputError("Only a model that reads tokens can generate.")
        decoding.check(runner_of(cell.model), max(map(len, prompts)), self)

    @property
    def shares_seeds(self) -> bool:
        return not self.readouts

    def exercise(self, cell: Cell, batch: Batch) -> None:
        journal = batch.journal
        planned = self._blocks(cell, len(batch.members), journal.parts)
        for indices in journal.batches(TEXTS, planned, 1 / len(cell.examples)):
            batch.done_rows(sum(journal.has(m, index) for m in batch.members for index in indices))
            for chunk in journal.chunks(indices, self._chunks(cell, indices, batch.members)):
                self._write(cell, batch, indices, chunk)
        if journal.whole:
            for member in batch.members:
                written = dict(journal.entries(member))
                member.record.outputs = [output for output, _ in written.values()]
                record_state(cell, member, {index: state for index, (_, state) in written.items()})
        super().exercise(cell, batch)

    def _blocks(self, cell: Cell, cells: int, parts: int = 1) -> Iterator[list[int]]:
        """Examples of like length, among whose rows a waiting one takes the place of one that ends.
        The blocks are about equally much work, and there is a multiple of `parts` of them."""
        prompts = runner_of(cell.model).openings(cell.examples) or []
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        common = common_length(prompts)
        work = np.cumsum([len(prompts[index]) - common + self.max_new_tokens for index in order])
        most = _BATCHES_A_BLOCK * CACHED_A_TOKEN * self.batch_tokens
        count = min(len(order), parts * math.ceil(cells * int(work[-1]) / most / parts))
        ends = work.searchsorted(np.arange(1, count) * work[-1] / count, side="right")
        for block in np.split(np.array(order), ends):
            if indices := sorted(block.tolist()):
                yield indices

    def _chunks(
        self, cell: Cell, indices: list[int], members: list[Member]
    ) -> Iterator[list[Member]]:
        """As many cells at a time as could each have a row in one batch."""
        prompts = runner_of(cell.model).openings(cell.examples.take(indices)) or []
        longest = max(map(len, prompts)) + self.max_new_tokens
        most = max(1, int(CACHED_A_TOKEN * self.batch_tokens / _weight(members) / longest))
        size = math.ceil(len(members) / math.ceil(len(members) / most))
        return (members[start : start + size] for start in range(0, len(members), size))

    def _write(self, cell: Cell, batch: Batch, indices: list[int], chunk: Sequence[Member]) -> None:
        """Give the journal the rows that it lacks. That may take long, so they go as they end."""
        runner, examples = runner_of(cell.model), cell.examples.take(indices)
        journal = batch.journal
        seeds: dict[Row, object] = {
            Row(index, number): [member.cell(cell).seed, cell.stage, name]
            for number, member in enumerate(chunk)
            for index, name in enumerate(examples.column("id"))
            if not journal.has(member, indices[index])
        }
        added: set[Row] = set()
        has_drawn = watch_for_draws()

        def add(ended: Mapping[Row, Generation]) -> None:
            for row in sorted(ended.keys() - added):
                index, generation = indices[row.input], ended[row]
                output = _output(cell.model, cell.examples[index], generation)
                journal.add(chunk[row.cell], index, (output, generation.state))
                added.add(row)

        def stepped(ended: Mapping[Row, Generation]) -> None:
            if not (len(added) < len(ended) < len(seeds) and journal.is_due()):
                return
            # A run of the other rows alone would make other global draws, or miss an ignored edit.
            if has_drawn() or any(scope.dropped for own in scopes for scope in own):
                return
            add(ended)
            counts = ({s.name: s.counts() for s in own if s.intervenes} for own in scopes)
            journal.hand_on_early(dict(zip(chunk, counts, strict=True)))

        shared = len(batch.members) > 1
        with _attached(cell, chunk, shared) as scopes:
            place, cells = (indices, len(cell.examples)), scopes if shared else []
            sheet = Sheet(runner, examples, cell.inputs, cells, place, _weight(chunk))
            if shared and not sheet.reads_tokens:
                raise Unshareable("the model reads no tokens")
            with runner.budget.limited(self.batch_tokens):
                written = decoding.decode(sheet, self, seeds, batch.done_rows, stepped)
        add(written)

    def report(self, cell: Cell, member: Member) -> None:
        """`exercise` has recorded the state at each output's end."""


def _weight(members: Sequence[Member]) -> int:
    return max((bound.item.memory_per_token for m in members for bound in m.bound), default=1)


@contextmanager
def _attached(cell: Cell, members: Sequence[Member], shared: bool) -> Iterator[Cells]:
    """Each cell's scopes."""
    runner, scopes = runner_of(cell.model), []
    with ExitStack() as stack:
        for number, member in enumerate(members):
            before = len(runner.manager.scopes())
            with runner.remembering_for(member.seed):
                stack.enter_context(member.attached(cell, no_rows(number) if shared else None))
            scopes.append(runner.manager.scopes()[before:])
        yield scopes


def token_text(model: Model, token: int) -> str:
    """Without a tokenizer, ids stand in for text."""
    return str(token) if model.tokenizer is None else model.codec.piece(token)


def _output(model: Model, example: Example, generation: Generation) -> dict[str, Any]:
    prompt = example.get("text")
    if isinstance(media := example.get("input"), Media):
        prompt = getattr(media.file, "name", example["id"])
    if not isinstance(prompt, str) or WRITTEN in example:
        prompt = _text(model, generation.input_ids)
    if model.tokenizer is None:
        written = _text(model, generation.ids)
    else:
        written = decoding.continuation(runner_of(model), generation)
    output: dict[str, Any] = {
        "example": example["id"],
        "input": prompt,
        "output": written,
        "input_ids": generation.input_ids,
        "output_ids": generation.ids,
        "tokens": [token_text(model, token) for token in generation.ids],
        "eos": generation.eos,
    }
    if steps := generation.steps:
        top = [[[token_text(model, token), p] for token, p in step] for step in steps["top"]]
        output["steps"] = steps | {"top": top}
    for name, value in example.items():
        plain = isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
        if plain and name not in ("id", "text", OUTPUT, *CELL_COLUMNS):
            output.setdefault(str(name), value)
    return output


def _text(model: Model, ids: list[int]) -> str:
    return " ".join(map(str, ids)) if model.tokenizer is None else model.decode(ids)
