"""The `generate` stage: every cell's continuation of every example."""

import math
from contextlib import nullcontext
from itertools import product
from typing import Any, ClassVar

from probekit.components.cell import Cell
from probekit.data.media import Media
from probekit.data.splits import Example
from probekit.ground.errors import InputError
from probekit.ground.options import as_tuple
from probekit.model import Model, runner_of
from probekit.results.reserved import CELL_COLUMNS
from probekit.runner import decoding
from probekit.stages.journal import TEXTS
from probekit.stages.reporting import record_state
from probekit.stages.shared_batch import Batch, Member
from probekit.stages.stage import Stage
from probekit.tokens.positions import passes_the_prompt


class Generate(Stage, decoding.Decoding):
    """Continue each example's text. Of the model's generation config, only its forced, banned and
    end tokens count."""

    generates: ClassVar[bool] = True

    def unused_options(self) -> dict[str, str]:
        return decoding.Decoding.unused_options(self)

    def check(self, cell: Cell) -> None:
        super().check(cell)
        prompts = runner_of(cell.model).openings(cell.examples)
        if prompts is None:
            raise InputError("Only a model that reads tokens can generate.")
        decoding.check(runner_of(cell.model), max(map(len, prompts)), self)
        for name, probe in self.named_probes.items():
            if "positions" not in probe.model_fields_set:
                continue
            for position in as_tuple(dict(probe)["positions"]) or ():
                if passes_the_prompt(position):
                    raise InputError(
                        f'{name} reads the examples, and not what this stage generates, so "{position}" '
                        "would hold none of the output. To read the prompts, give `positions: prompt`, "
                        "or use a `forward` stage."
                    )

    def exercise(self, cell: Cell, batch: Batch) -> None:
        model, runner, extra = cell.model, runner_of(cell.model), self.max_new_tokens
        journal = batch.journal
        planned = batch.examples(cell.examples, 1, extra, not runner.decodes_padded)
        for indices in journal.batches(TEXTS, (cut for cut, _ in planned), 1 / len(cell.examples)):
            examples = cell.examples.take(indices)
            feed = model.feed(examples, left=True)
            feed.place = indices, len(cell.examples)
            baseline, donors = batch.baseline(feed), batch.sharing.donors()
            if baseline:
                baseline.record(cell.inputs)
            first_step = baseline.reused if baseline else nullcontext
            seeds = [[cell.seed, cell.stage, example["id"]] for example in examples]
            for chunk in journal.chunks(indices, batch.chunks(feed, extra=extra)):
                with batch.attached(chunk, feed) as whole:
                    generations = decoding.decode(
                        runner, whole, self, seeds * len(chunk), cell.inputs, donors, first_step
                    )
                rows = product(chunk, zip(indices, examples, strict=True))
                for (member, (index, example)), generation in zip(rows, generations, strict=True):
                    output = _output(model, example, generation)
                    journal.add(member, index, (output, generation.state))
                batch.done(chunk, feed)
        if journal.whole:
            for member in batch.members:
                written = dict(journal.entries(member))
                member.record.outputs = [output for output, _ in written.values()]
                record_state(cell, member, {index: state for index, (_, state) in written.items()})
        super().exercise(cell, batch)

    def report(self, cell: Cell, member: Member) -> None:
        """`exercise` has recorded the state at each output's end."""


def token_text(model: Model, token: int) -> str:
    """Without a tokenizer, ids stand in for text."""
    return str(token) if model.tokenizer is None else model.codec.piece(token)


def _output(model: Model, example: Example, generation: decoding.Generation) -> dict[str, Any]:
    prompt = example.get("text")
    if isinstance(media := example.get("input"), Media):
        prompt = getattr(media.file, "name", example["id"])
    if not isinstance(prompt, str):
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
        if plain and name not in ("id", "text", *CELL_COLUMNS):
            output.setdefault(str(name), value)
    return output


def _text(model: Model, ids: list[int]) -> str:
    return " ".join(map(str, ids)) if model.tokenizer is None else model.decode(ids)
