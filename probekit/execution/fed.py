"""The tokens of the first examples as the model gets them, with answers and edits marked."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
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
from probekit.stages.generate import token_text
from probekit.stages.stage import Stage
from probekit.tokens.positions import Tokens

_EXAMPLES, _EACH_END = 3, 60
MOST_VIEWS = 12


def view(spec: CellSpec, name: str, cell: Cell) -> dict[str, Any] | None:
    """Of one cell in one stage. None if the model reads no tokens, or ones still to be written."""
    stage, acting = spec.stages[name], spec.acting(name)
    if stage.source:
        return None
    with suppress(InputError):  # that fails the cell, with its own message
        cell = stage.cell_for(cell, *stage.probes)
        split = cell.data.split("train") if stage.trains else cell.examples
        columns = list(dict.fromkeys(_answer_columns(stage, cell.model)))
        first = (split.take([index]) for index in range(min(_EXAMPLES, len(split))))
        shown = (_example(cell.model, example, columns, acting) for example in first)
        examples = list(filter(None, shown))
        return {"stage": name, "cell": spec.id, "examples": examples} if examples else None
    return None


def _answer_columns(stage: Stage, model: Model) -> Iterator[Answers]:
    if model.traits.classes is not None:
        return
    for plugin in components_in(stage.training_objective or stage.probes):
        if isinstance(plugin, Answering):
            yield from plugin.answer_columns()
        elif isinstance(plugin, Readout) and (target := plugin.request(model).target):
            yield Answers(target) if isinstance(target, str) else target


def _example(
    model: Model, example: Split, columns: Sequence[Answers], acting: Mapping[str, Intervention]
) -> dict[str, Any] | None:
    piece = partial(token_text, model)
    if model.prompt_ids(example) is None:
        return None
    target = columns[0] if columns else None
    feed = runner_of(model).encoder.feed(example, torch.device("cpu"), target)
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
        column.column: [list(map(piece, ids[:_EACH_END])) for ids in row.answers[:_EXAMPLES]]
        for column in columns
        for row in model.find_answers(example, column)
    }
    return {"example": example[0]["id"], "tokens": tokens, "answers": answers}


def _edited(model: Model, item: Intervention, text: Tokens) -> set[int]:
    if not isinstance(item, Edit):
        return set()
    with suppress(InputError):  # a site that is added later, or a position in generated text
        streams = {site.layout.stream for site in model.find_sites(item.site)}
        if model.traits.encoder_decoder and "source" not in streams:
            return set()
    with suppress(InputError):
        chosen = replace(text.prompts, growing=True).select(item.positions)
        return set(chosen[0].nonzero()[:, 0].tolist())
    return set()
