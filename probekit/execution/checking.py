"""What `probekit check` says: the cells, and the work that they share."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from probekit.components.interventions import Edit, Intervention
from probekit.components.picking import picks_sites
from probekit.execution.api_calls import api_calls
from probekit.execution.plan import Plan
from probekit.execution.preflight import Preflight
from probekit.execution.resources import Resources
from probekit.execution.rounding import with_nudged_cells
from probekit.ground.errors import Unshareable
from probekit.ground.notes import collected
from probekit.ground.storage import Cache, cache_folder
from probekit.ground.words import piece
from probekit.model import Model, preparer_of, runner_of
from probekit.recipe.recipe import Recipe
from probekit.runner.building import builds, supplied

_LISTED = 40


def summarise(recipe: Recipe, tokens: bool = False) -> Iterator[str]:
    with recipe.code.active():
        resources, cells = Resources(Cache(cache_folder())), recipe.cells
        with collected(list(recipe.notes)) as notes:
            preflight = Preflight(recipe, resources, devices=False, load=tokens)
            fed = preflight.fed() if tokens else []
        plan = Plan(recipe, resources)
        arms = Counter(cell.arm for cell in cells)
        yield f"{len(cells):,} cells: " + ", ".join(f"{arm} ({n:,})" for arm, n in arms.items())
        yield from (f"  {cell.id}" for cell in cells[:_LISTED])
        if cells[_LISTED:]:
            yield f"  and {len(cells) - _LISTED:,} more"
        for name in dict.fromkeys(name for cell in cells for name in cell.stages):
            yield f"Stage {name}:"
            lines = [*_training(plan, name), *_measuring(plan, preflight, name)]
            yield from (f"  {line}" for line in dict.fromkeys(lines))
        if None in preflight.outlines.values() and cells[0].model and not tokens:
            yield "The model cannot be made without its weights, so its sites were not checked."
        if api_calls(plan):
            calls = api_calls(Plan(with_nudged_cells(recipe, resources), resources)).total()
            yield (
                f"The run makes up to {calls:,} calls to a server, and needs --allow-api. A text "
                "that comes twice, or whose reply is stored, takes no further call."
            )
        yield from _fed(fed)
        yield from (f"Note: {note}" for note in notes)
        yield from (f"Warning: {doubt}" for doubt in preflight.doubts())


def _fed(views: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    if views:
        yield "What is fed: a bar parts tokens, · is a space, and «a token» is edited."
    for view in views:
        yield f"Stage {view['stage']}, cell {view['cell']}:"
        for example in view["examples"]:
            yield f"  {example['example']}: {'|'.join(map(_token, example['tokens']))}"
            for column, answers in example["answers"].items():
                shown = ("|".join(map(piece, tokens)) for tokens in answers)
                yield f"     {column}: {' or '.join(shown)}"


def _token(token: Mapping[str, Any]) -> str:
    if token.get("gap"):
        return f"({token['text']})"
    return f"«{piece(token['text'])}»" if token["edits"] else piece(token["text"])


def _training(plan: Plan, stage: str) -> Iterator[str]:
    if segments := [segment for segment in plan.segments if segment.stage == stage]:
        ends = [plan.ends.get(keys.get(stage, "")) for keys in plan.record_keys.values()]
        alone, taken = sum(end.stop for end in ends if end), sum(s.stop - s.start for s in segments)
        yield f"{taken:,} training steps, where the cells alone would take {alone:,}."
        if forks := sorted({segment.stop for segment in segments if not segment.last}):
            yield f"Cells that begin alike fork after step {', '.join(map(str, forks))}."


def _measuring(plan: Plan, preflight: Preflight, name: str) -> Iterator[str]:
    groups = [[s for s, stage in work.values() if stage == name] for work in plan.groups.values()]
    groups = [group for group in groups if group]
    if not groups:
        return
    yield f"{sum(map(len, groups)):,} distinct cells, on {len(groups):,} set(s) of weights and inputs."
    for group in groups:
        first, stage = group[0], group[0].stages[name]
        model = preflight.outline(first)
        if solo := [probe.use for probe in stage.probes if probe not in stage.readouts]:
            yield f"Run for each cell by itself: {', '.join(solo)}."
        if model is None or len(group) < 2 or not stage.shares_work:
            continue
        items = {id(item): item for spec in group for item in spec.acting(name).values()}
        if alone := sorted({item.use for item in items.values() if not _shares(model, item)}):
            yield f"Cells with {', '.join(alone)} run alone: they do more than edit a site."
        if all(item.use in alone for item in items.values()):
            continue
        yield "Cells share batches, but for those whose sites are not laid out as [batch, position, ...]."
        shortcuts = runner_of(model).adapter.anatomy.shortcuts()
        if shortcuts.blocks or shortcuts.tokenwise:
            yield "What lies below the first edited site is computed once."
        else:
            yield "probekit does not know this model's layers, so every cell runs through all of them."
        if model.traits.unembedding is None:
            yield "probekit does not know this model's unembedding, so every position is unembedded."
        else:
            yield "Only the positions that are read are unembedded."


def _shares(model: Model, item: Intervention) -> bool:
    if builds(item) or picks_sites(item):  # it cannot be attached yet
        return isinstance(item, Edit)
    try:
        with ExitStack() as stack:
            runner = runner_of(model)
            bound = preparer_of(model).attachable(supplied(runner, item), item.use)
            bound.attach(runner, stack, rows=slice(0))
    except Unshareable:
        return False
    return True
