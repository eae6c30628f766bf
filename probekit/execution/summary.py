"""What `probekit check` says: the cells, and the work that they share."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack

from probekit.components.interventions import Edit, Intervention
from probekit.execution.bench import Bench
from probekit.execution.plan import Plan
from probekit.execution.preflight import Preflight
from probekit.hooks.rules import Unshareable
from probekit.models.binding import Bound, with_defaults
from probekit.models.model import Model
from probekit.recipe.recipe import Recipe
from probekit.stages.generate import Generate
from probekit.storage import Cache, cache_folder

_LISTED = 40


def summarise(recipe: Recipe) -> Iterator[str]:
    bench, cells = Bench(Cache(cache_folder())), recipe.cells
    preflight = Preflight(recipe, bench, devices=False)
    plan = Plan(recipe, bench)
    arms = Counter(cell.arm for cell in cells)
    yield f"{len(cells):,} cells: " + ", ".join(f"{arm} ({count:,})" for arm, count in arms.items())
    yield from (f"  {cell.id}" for cell in cells[:_LISTED])
    if cells[_LISTED:]:
        yield f"  and {len(cells) - _LISTED:,} more"
    for name in dict.fromkeys(name for cell in cells for name in cell.stages):
        yield f"Stage {name}:"
        lines = [*_training(plan, name), *_measuring(plan, preflight, name)]
        yield from (f"  {line}" for line in dict.fromkeys(lines))
    if None in preflight.outlines.values() and cells[0].model:
        yield "The model cannot be made without its weights, so its sites were not checked."


def _training(plan: Plan, stage: str) -> Iterator[str]:
    if spans := [span for span in plan.spans() if span.stage == stage]:
        ends = [plan.ends.get(units.get(stage, "")) for units in plan.units.values()]
        alone, taken = sum(end.stop for end in ends if end), sum(s.stop - s.start for s in spans)
        yield f"{taken:,} training steps, where the cells alone would take {alone:,}."
        if forks := sorted({span.stop for span in spans if not span.last}):
            yield f"Cells that begin alike fork after step {', '.join(map(str, forks))}."


def _measuring(plan: Plan, preflight: Preflight, name: str) -> Iterator[str]:
    groups = [[s for s, stage in each.values() if stage == name] for each in plan.groups.values()]
    if not (groups := [group for group in groups if group]):
        return
    yield f"{sum(map(len, groups)):,} distinct cells, on {len(groups):,} set(s) of weights and inputs."
    for group in groups:
        first, stage = group[0], group[0].stages[name]
        model = preflight.outlines[plan.bench.name(first.model), id(plan.bench.data(first))]
        if solo := [probe.use for probe in stage.probes if probe not in stage.readouts]:
            yield f"Run for each cell by itself: {', '.join(solo)}."
        if model is None or len(group) < 2 or not (stage.readouts or isinstance(stage, Generate)):
            continue
        items = {id(item): item for setup in group for item in setup.acting(name).values()}
        if alone := sorted({item.use for item in items.values() if not _shares(model, item)}):
            yield f"Cells with {', '.join(alone)} run alone: they do more than edit a site."
        if all(item.use in alone for item in items.values()):
            continue
        yield "Cells share batches, but for those whose sites are not laid out as [batch, position, ...]."
        adapter = model.adapter
        if adapter.blocks() or adapter.tokenwise():
            yield "What lies below the first edited site is computed once."
        else:
            yield "probekit does not know this model's layers, so every cell runs through all of them."
        if adapter.head() is None:
            yield "probekit does not know this model's unembedding, so every position is unembedded."
        else:
            yield "Only the positions that are read are unembedded."


def _shares(model: Model, item: Intervention) -> bool:
    if item._builds:  # it cannot be attached before it is built
        return isinstance(item, Edit)
    try:
        with ExitStack() as stack:
            Bound(item.use, with_defaults(model, item), None, 0).attach(model, stack, rows=slice(0))
    except Unshareable:
        return False
    return True
