"""What a recipe does that is allowed, and probably not meant."""

from collections.abc import Iterator

from probekit.claims.examples import ClaimExamples
from probekit.components.datasets import Inline
from probekit.data.splits import Split
from probekit.execution.claim_inputs import ClaimInputs
from probekit.execution.resources import Resources
from probekit.ground.options import components_in
from probekit.recipe.cell_spec import CellSpec
from probekit.recipe.recipe import Recipe


def unused_options(recipe: Recipe) -> Iterator[str]:
    """An option counts only if it has no effect in any cell, since a sweep may turn it on."""
    parts = {id(part): part for spec in recipe.cells for part in spec.parts}
    reasons: dict[tuple[str, str, str], str | None] = {}
    for plugin in components_in([p for p in parts.values() if not isinstance(p, Inline)]):
        unused = plugin.unused_options()
        for name in sorted(plugin.model_fields_set):
            key = recipe.places.get(id(plugin), ""), plugin.use, name
            if reasons.get(key, True):
                reasons[key] = unused.get(name)
    for (place, use, name), reason in reasons.items():
        if reason:
            message = f"`{name}` of {use} has no effect: {reason}."
            yield f"{place}: {message}" if place else message


class HeldOut:
    """Notes on rows that a stage measures, and that are not held out. Each is given once."""

    def __init__(self, recipe: Recipe, resources: Resources) -> None:
        self._resources, self._inputs = resources, ClaimInputs(resources)
        self.examples = ClaimExamples(recipe.design, self._inputs)
        self._done: set[object] = set()

    def trained_on(self, spec: CellSpec) -> Iterator[str]:
        trained: list[Split] = []
        for name, stage in spec.stages.items():
            if (split := stage.trained_on(self._resources.data(spec, name))) is not None:
                trained.append(split)
            if not trained or not stage.measures:
                continue
            cell = self._resources.cell(spec, name, None)
            measured = cell.examples
            for split in trained:
                if not self._is_new(name, id(split), id(measured), cell.split):
                    continue
                if split is measured and cell.split is None:
                    yield f'No split is held out, so the stage "{name}" measures rows that were trained on.'
                if split is not measured and (shared := self.examples.same_inputs(measured, split)):
                    first = [example["id"] for example in measured].index(shared[0])
                    yield (
                        f'Of the {len(measured):,} rows that the stage "{name}" measures, '
                        f"{len(shared):,} have an input that is also trained on. The first is "
                        f"{measured.describe(first)}."
                    )

    def fitted_on(self, spec: CellSpec) -> Iterator[str]:
        for name, stage in spec.stages.items():
            data = self._resources.data(spec, name)
            if not data.splits or not stage.measures:
                continue
            for label, item in spec.acting(name).items():
                if not self._is_new(id(item), id(stage), id(data)):
                    continue
                fits = self._inputs.fits(spec, label)
                if not fits:
                    continue
                cell = stage.cell_for(self._resources.cell(spec, name, None), *stage.probes)
                measured = cell.examples
                shared = {
                    n for _, split in fits for n in self.examples.same_inputs(measured, split)
                }
                if shared:
                    yield (
                        f'Of the {len(measured):,} rows that the stage "{name}" measures, '
                        f"{len(shared):,} were also used to fit {fits[0][0]}. Hold some out, as with a "
                        "table's `test`."
                    )

    def _is_new(self, *key: object) -> bool:
        if key in self._done:
            return False
        self._done.add(key)
        return True
