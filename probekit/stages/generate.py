"""The `generate` stage: every cell's continuation of every example."""

import math
from contextlib import nullcontext
from typing import Any, ClassVar

from probekit.components.cell import Cell
from probekit.data.media import Media
from probekit.data.splits import Example
from probekit.ground.errors import InputError
from probekit.ground.options import as_tuple
from probekit.model import Model, runner_of
from probekit.results.reserved import CELL_COLUMNS
from probekit.runner import decoding
from probekit.stages.shared_batch import Batch, CellRun
from probekit.stages.stage import Stage
from probekit.tokens.positions import passes_the_prompt


class Generate(Stage, decoding.Decoding):
    """Continue each example's text. Of the model's generation config, only its forced, banned and
    end tokens count."""

    generates: ClassVar[bool] = True

    @property
    def shares_work(self) -> bool:
        return True

    def unused_options(self) -> dict[str, str]:
        return decoding.Decoding.unused_options(self)

    def check(self, cell: Cell) -> None:
        super().check(cell)
        prompts = runner_of(cell.model).encoder.openings(cell.examples)
        if prompts is None:
            raise InputError("Only a model that reads tokens can generate.")
        decoding.check(runner_of(cell.model), max(map(len, prompts)), self)
        for name, probe in self.named_probes.items():
            stated = dict(probe)["positions"] if "positions" in probe.model_fields_set else None
            for position in as_tuple(stated) or ():
                if passes_the_prompt(position):
                    raise InputError(
                        f'{name} reads the examples, and not what this stage generates, so "{position}" '
                        "would hold none of the output. To read the prompts, give `positions: prompt`, "
                        "or use a `forward` stage."
                    )

    def exercise(self, cell: Cell, batch: Batch) -> None:
        model, extra = cell.model, self.max_new_tokens
        found: dict[CellRun, dict[int, dict[str, Any]]] = {run: {} for run in batch.runs}
        for indices, examples in batch.examples(
            extra=extra, same_length=not runner_of(model).decodes_padded
        ):
            feed = model.feed(examples, left=True)
            feed.place = indices, len(cell.examples)
            baseline, donors = batch.baseline(feed), batch.sharing.donors()
            if baseline:
                baseline.record(cell.inputs)
            first_step = baseline.reused if baseline else nullcontext
            seeds = [[cell.seed, cell.stage, example["id"]] for example in examples]
            for chunk in batch.chunks(feed, extra=extra):
                with batch.attached(chunk, feed) as whole:
                    made = iter(
                        decoding.decode(
                            runner_of(model),
                            whole,
                            self,
                            seeds * len(chunk),
                            cell.inputs,
                            donors,
                            first_step,
                        )
                    )
                for run in chunk:
                    for index, example in zip(indices, examples, strict=True):
                        found[run][index] = _output(model, example, next(made))
                batch.done(chunk, feed)
        for run, outputs in found.items():
            run.record.outputs = [outputs[index] for index in sorted(outputs)]
        super().exercise(cell, batch)


def _output(model: Model, example: Example, made: decoding.Generation) -> dict[str, Any]:
    """Without a tokenizer, ids stand in for text."""

    def text(*ids: int) -> str:
        return model.decode(ids) if readable else " ".join(map(str, ids))

    def piece(token: int) -> str:
        return model.codec.piece(token) if readable else str(token)

    readable = model.tokenizer is not None
    prompt = example.get("text")
    if isinstance(media := example.get("input"), Media):
        prompt = getattr(media.source, "name", example["id"])
    output: dict[str, Any] = {
        "example": example["id"],
        "input": prompt if isinstance(prompt, str) else text(*made.input_ids),
        "output": decoding.continuation(runner_of(model), made) if readable else text(*made.ids),
        "input_ids": made.input_ids,
        "output_ids": made.ids,
        "tokens": [piece(token) for token in made.ids],
        "eos": made.eos,
    }
    if made.steps:
        top = [[[piece(token), p] for token, p in step] for step in made.steps["top"]]
        output["steps"] = made.steps | {"top": top}
    for name, value in example.items():
        plain = isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
        if plain and name not in ("id", "text", *CELL_COLUMNS):
            output.setdefault(str(name), value)
    return output
