"""What a recipe does that is allowed, and probably not meant."""

from collections.abc import Iterator

from probekit.claims.examples import fits_of
from probekit.components.providers import Inline
from probekit.data.splits import Examples, Split
from probekit.data.units import input_marks
from probekit.execution.resources import Resources
from probekit.ground.options import components_in
from probekit.recipe.cell_spec import CellSpec
from probekit.recipe.recipe import Recipe
from probekit.stages.generate import Generate
from probekit.stages.train import Train


def unused_options(recipe: Recipe) -> Iterator[str]:
    """An option counts only if it has no effect in any cell, since a sweep may turn it on."""
    parts = (
        part
        for spec in recipe.cells
        for part in (spec.model, spec.data, *spec.stages.values(), *spec.interventions.values())
        if not isinstance(part, Inline)
    )
    distinct = list({id(part): part for part in parts}.values())
    reasons: dict[tuple[str, str, str], str | None] = {}
    for each in components_in(distinct):
        unused = each.unused_options()
        for name in sorted(each.model_fields_set):
            key = recipe.places.get(id(each), ""), each.use, name
            reasons[key] = unused.get(name) if reasons.get(key, True) else None
    for (place, use, name), reason in reasons.items():
        if reason:
            yield f"{place and f'{place}: '}`{name}` of {use} has no effect: {reason}."


def seen_in_training(spec: CellSpec, resources: Resources, done: set[object]) -> Iterator[str]:
    """Rows that a stage measures as held out, and that were trained on. `done` spares repeats."""
    trained: list[Split] = []
    for name, stage in spec.stages.items():
        if isinstance(stage, Train) and (stage.steps or stage.passes):
            trained.append(stage.examples(resources.data(spec, name)))
        if not trained or not (stage.probes or isinstance(stage, Generate)):
            continue
        cell = resources.cell(spec, name, None)
        for split in trained:
            if (key := (name, id(split), id(cell.examples), cell.split)) in done:
                continue
            done.add(key)
            if split is cell.examples and cell.split is None:
                yield f'No split is held out, so the stage "{name}" measures rows that were trained on.'
            elif split is not cell.examples and (shared := shared_inputs(split, cell.examples)):
                yield (
                    f'Of the {len(cell.examples):,} rows that the stage "{name}" measures, '
                    f"{len(shared):,} have an input that is also trained on. The first is "
                    f"{cell.examples.describe(shared[0])}."
                )


def fitted_and_tested(spec: CellSpec, resources: Resources, done: set[object]) -> Iterator[str]:
    """Rows that a stage measures under something that was fitted on them."""
    for name, stage in spec.stages.items():
        if not resources.data(spec, name).splits or not (
            stage.probes or isinstance(stage, Generate)
        ):
            continue
        for label, item in spec.acting(name).items():
            cell = stage.cell_for(resources.cell(spec, name, None), *stage.probes)
            if (key := (id(item), id(stage), id(cell.data))) in done:
                continue
            done.add(key)
            fits = fits_of(spec, label, resources)
            shared = {i for _, split in fits for i in shared_inputs(split, cell.examples)}
            if shared:
                yield (
                    f'Of the {len(cell.examples):,} rows that the stage "{name}" measures, '
                    f"{len(shared):,} were also used to fit {fits[0][0]}. Hold some out, as with a "
                    "table's `test`."
                )


def shared_inputs(trained: Split, measured: Split) -> list[int]:
    """The examples of `measured` whose input is in `trained` too."""
    if not isinstance(trained, Examples) or not isinstance(measured, Examples):
        return []
    seen = {mark for _, mark in input_marks(trained) if mark}
    return [index for index, (_, mark) in enumerate(input_marks(measured)) if mark in seen]
