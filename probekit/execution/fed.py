"""The tokens of the first examples as the model gets them, with answers and edits marked."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from probekit.components.cell import Cell
from probekit.components.interventions import Edit, Intervention
from probekit.components.probes import Answering, Readout
from probekit.data.splits import Split
from probekit.encoding.answers import Answers
from probekit.ground.errors import InputError
from probekit.ground.options import components_in
from probekit.model import Model, runner_of
from probekit.recipe.cell_spec import CellSpec
from probekit.stages.stage import Stage
from probekit.tokens.positions import Tokens

_EXAMPLES, _EACH_END = 3, 60
MOST_VIEWS = 12


def view(spec: CellSpec, name: str, cell: Cell) -> dict[str, Any] | None:
    """Of one cell in one stage. None if the model reads no tokens."""
    stage, acting = spec.stages[name], spec.acting(name)
    with suppress(InputError):  # that fails the cell, with its own message
        cell = stage.cell_for(cell, *stage.probes)
        split = cell.data.split("train") if stage.trains else cell.examples
        columns = list(dict.fromkeys(_answer_columns(stage, cell.model)))
        first = (split.take([index]) for index in range(min(_EXAMPLES, len(split))))
        examples = [each for one in first if (each := _example(cell.model, one, columns, acting))]
        return {"stage": name, "cell": spec.id, "examples": examples} if examples else None
    return None


def _answer_columns(stage: Stage, model: Model) -> Iterator[Answers]:
    for each in components_in(stage.training_objective or stage.probes):
        if runner_of(model).adapter.classes() is not None:
            return
        if isinstance(each, Answering):
            yield from each.answer_columns()
        elif isinstance(each, Readout) and (target := each.request(model).target):
            yield Answers(target) if isinstance(target, str) else target


def _example(
    model: Model, example: Split, columns: Sequence[Answers], acting: Mapping[str, Intervention]
) -> dict[str, Any] | None:
    def piece(token: int) -> str:
        return str(token) if model.tokenizer is None else model.codec.piece(token)

    if model.prompt_ids(example) is None:
        return None
    feed = runner_of(model).encoder.feed(
        example, torch.device("cpu"), columns[0] if columns else None
    )
    prompt = feed.ids[0, : int(feed.text.prompt)].tolist()
    edited = {name: _edited(model, item, feed.text) for name, item in acting.items()}
    tokens: list[dict[str, Any]] = [
        {"text": piece(token), "edits": [name for name, at in edited.items() if number in at]}
        for number, token in enumerate(prompt)
    ]
    if len(tokens) > 2 * _EACH_END + 1:
        gap = {"text": f"{len(tokens) - 2 * _EACH_END} more", "edits": [], "gap": True}
        tokens[_EACH_END:-_EACH_END] = [gap]
    answers = {
        each.column: [list(map(piece, ids[:_EACH_END])) for ids in row.answers[:_EXAMPLES]]
        for each in columns
        for row in model.find_answers(example, each)
    }
    return {"example": example[0]["id"], "tokens": tokens, "answers": answers}


def _edited(model: Model, item: Intervention, text: Tokens) -> set[int]:
    if not isinstance(item, Edit):
        return set()
    with suppress(InputError):  # a site that is added later, or a position in generated text
        streams = {site.layout.stream for site in model.find_sites(item.site)}
        if runner_of(model).adapter.decoder_start is not None and "source" not in streams:
            return set()
    with suppress(InputError):
        chosen = replace(text.prompts, growing=True).select(item.positions)
        return set(chosen[0].nonzero()[:, 0].tolist())
    return set()
