"""Finding what is bound to fail, or probably not meant, on models without weights, before any work."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import filterfalse
from typing import Any

from probekit.claims.data_checks import check_data, doubt
from probekit.claims.examples import ClaimExamples
from probekit.components.cell import Cell
from probekit.components.datasets import Inline
from probekit.components.interventions import Edit, Intervention
from probekit.components.picking import picks_sites
from probekit.data.data import Data
from probekit.data.splits import Split
from probekit.data.written import NotYetWritten
from probekit.execution import fed
from probekit.execution.baselines import require_baseline
from probekit.execution.claim_inputs import ClaimInputs
from probekit.execution.resources import Resources
from probekit.ground.changes import assign
from probekit.ground.errors import InputError
from probekit.ground.notes import note
from probekit.ground.options import components_in
from probekit.ground.randomness import seeded
from probekit.ground.tensor_files import require_storable
from probekit.loading.devices import find_device
from probekit.model import Model, runner_of
from probekit.recipe.cell_spec import CellSpec
from probekit.recipe.recipe import Recipe
from probekit.recipe.tree import located
from probekit.runner.building import builds, supplied, trained_origin
from probekit.stages.stage import Stage

_NOT_HELD_OUT = 'No split is held out, so the stage "{}" measures rows that were trained on.'


class Preflight:
    def __init__(
        self, recipe: Recipe, resources: Resources, devices: bool = True, load: bool = False
    ) -> None:
        """`devices` is false where the work will run on other machines. With `load`, a model that
        cannot be made without its weights is made with them."""
        self._recipe, self._resources, self._devices, self._load = recipe, resources, devices, load
        self._done: set[tuple[object, ...]] = set()
        self._inputs = ClaimInputs(resources)
        self._examples = ClaimExamples(recipe.design, self._inputs)
        self.outlines: dict[tuple[str, int], Model | None] = {}
        with ExitStack() as self._stack:
            for spec in recipe.cells:
                if spec.seed == recipe.header.seeds[0]:
                    self._check(spec)
        for claim in recipe.design.claims:
            with self._blaming(claim):
                check_data(claim, self._examples)
        _note_unused_options(recipe)

    def doubts(self) -> list[str]:
        """About the claims that are bound to be inconclusive."""
        doubts = []
        for claim in self._recipe.design.claims:
            with suppress(NotYetWritten):
                doubts.append(doubt(claim, self._examples))
        return list(filter(None, doubts))

    def fed(self) -> list[dict[str, Any]]:
        """What the first cell of each arm is fed in each stage, without repeats."""
        views: list[dict[str, Any]] = []
        firsts = {spec.arm: spec for spec in reversed(self._recipe.cells)}
        for spec in list(reversed(firsts.values()))[: fed.MOST_VIEWS]:
            model = self._model(spec)
            if model is None:
                continue
            for name in spec.stages:
                view = fed.view(spec, name, self._resources.cell(spec, name, model))
                if view and all(view["examples"] != other["examples"] for other in views):
                    views.append(view)
        return views[: fed.MOST_VIEWS]

    def require_storable(self) -> None:
        """Refuse to train weights that no checkpoint could hold."""
        cells = reversed(self._recipe.cells)
        for spec in {self._model_key(spec): spec for spec in cells if spec.trains}.values():
            model = self._model(spec)
            if model is not None:
                require_storable(dict([*model.named_parameters(), *model.module.named_buffers()]))

    def _model_key(self, spec: CellSpec) -> tuple[str, int]:
        return self._resources.name(spec.model), id(self._resources.data(spec))

    def outline(self, spec: CellSpec) -> Model | None:
        """The cell's model without its weights, if it can be made so."""
        data, key = self._resources.data(spec), self._model_key(spec)
        if key not in self.outlines:
            self.outlines[key] = None
            # Some constructors compute with their weights, and cannot run without them.
            with suppress(RuntimeError), self._blaming(spec.model), seeded("outline"):
                self.outlines[key] = spec.model.outline(data) if spec.model else None
        return self.outlines[key]

    def _model(self, spec: CellSpec) -> Model | None:
        outline = self.outline(spec)
        if outline is None and self._load:
            with suppress(Exception):  # whatever the user's code raises fails its cells later
                return self._resources.model(spec)
        return outline

    @contextmanager
    def _blaming(self, written: object) -> Iterator[None]:
        """For one check. It goes as far as it can without the outputs of earlier stages."""
        with located(self._recipe.places.get(id(written), "")), suppress(NotYetWritten):
            yield

    def _once(self, blamed: object, context: tuple[object, ...], check: Callable[[], Any]) -> None:
        if self._is_new(id(blamed), *context):
            with self._blaming(blamed):
                check()

    def _check(self, spec: CellSpec) -> None:
        resources = self._resources
        if spec.model and self._is_new(id(spec.model)):
            with self._blaming(spec.model):
                if self._devices:
                    find_device(spec.model.device)
                resources.tokenizer(spec)
        for stage in (None, *spec.stages):
            load = partial(resources.data, spec, stage)
            self._once(resources.dataset(spec, stage), (id(spec.model),), load)
        model, outline = self._model(spec), self.outline(spec)
        if outline is not None and runner_of(outline).remembered is None:
            self._stack.callback(assign(runner_of(outline), "remembered", {}))
        with self._blaming(resources.dataset(spec)):
            self._note_trained_on(spec)
        if model is not None and model.added:
            self._check_trained(spec, model)
        for name in spec.stages:
            self._check_stage(spec, name, resources.cell(spec, name, model))
        with suppress(NotYetWritten):
            self._note_fitted_on(spec)

    def _check_trained(self, spec: CellSpec, model: Model) -> None:
        """Of a wrapper that was handed over with added modules."""
        for name, item in spec.interventions.items():
            stated = name in spec.saved or name in spec.untrained
            if not stated and self._is_new(name, id(item), id(model)):
                with self._blaming(item):
                    if trained_origin(runner_of(model), item, name, spec.interventions):
                        note(f"{name} starts from the trained module that the model holds.")

    def _check_stage(self, spec: CellSpec, name: str, cell: Cell) -> None:
        stage, acting = spec.stages[name], spec.acting(name).values()
        context = *self._model_key(spec), id(cell.data), id(stage)
        self._once(stage, (*context, "data"), partial(stage.check_data, cell))
        if spec.model and self._devices:
            self._once(spec.model, context, partial(stage.check_fits, spec.model, cell.data))
        if stage.trains:
            for item in acting:
                self._once(item, (*context, "window"), partial(stage.window, item, cell.data))
        with self._blaming(stage):
            require_baseline(spec, name, self._recipe.cells)
        if spec.model is not None and not cell.has_model:
            return
        self._once(stage, context, partial(stage.check, cell))
        for probe in filterfalse(picks_sites, stage.probes):
            self._once(probe, context, partial(probe.check, stage.cell_for(cell, probe)))
        adds = False  # a module that an intervention adds has sites and defaults of its own
        for item in acting:
            if not adds or (isinstance(item, Edit) and "site" in item.model_fields_set):
                self._once(item, context, partial(check_intervention, item, stage, cell))
            adds |= builds(item)
        if stage.trains and not any(map(builds, spec.interventions.values())):
            for optimizer in stage.training_optimizers:
                required = not optimizer.optional
                find = partial(cell.model.find_parameters, optimizer.parameters, required)
                self._once(optimizer, context, find)

    def _note_trained_on(self, spec: CellSpec) -> None:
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
                if split is measured:
                    if cell.split is None:
                        note(_NOT_HELD_OUT.format(name))
                elif shared := self._examples.same_inputs(measured, split):
                    first = [example["id"] for example in measured].index(shared[0])
                    note(
                        f'Of the {len(measured):,} rows that the stage "{name}" measures, '
                        f"{len(shared):,} have an input that is also trained on. The first is "
                        f"{measured.describe(first)}."
                    )

    def _note_fitted_on(self, spec: CellSpec) -> None:
        for name, stage in spec.stages.items():
            data = self._resources.data(spec, name)
            if not data.splits or not stage.measures:
                continue
            for label, item in [*spec.acting(name).items(), *((None, p) for p in stage.probes)]:
                if not self._is_new("fitted", id(item), id(stage), id(data)):
                    continue
                inputs = self._inputs
                fits = inputs.fits(spec, label) if label else inputs.fits_of_artifacts(spec, item)
                if not fits:
                    continue
                cell = stage.cell_for(self._resources.cell(spec, name, None), *stage.probes)
                measured, same_inputs = cell.examples, self._examples.same_inputs
                shared = {example for _, split in fits for example in same_inputs(measured, split)}
                if shared:
                    note(
                        f'Of the {len(measured):,} rows that the stage "{name}" measures, '
                        f"{len(shared):,} were also used to fit {fits[0][0]}. Hold some out, as with a "
                        "table's `test`."
                    )

    def _is_new(self, *key: object) -> bool:
        if key in self._done:
            return False
        self._done.add(key)
        return True


def _note_unused_options(recipe: Recipe) -> None:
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
            note(f"{place}: {message}" if place else message)


class _StageData(Data):
    """Its default split is one that the stage runs on."""

    def __init__(self, data: Data, default: str) -> None:
        super().__init__(data.splits, data.tokenizer, data.vocab_size, data.note)
        self._default = default

    def split(self, name: str | None = None) -> Split:
        return super().split(name or self._default)


def check_intervention(item: Intervention, stage: Stage, cell: Cell) -> None:
    if picks_sites(item):
        return
    try:
        for split in stage.splits_read:
            data = cell.data if split is None else _StageData(cell.data, split)
            supplied(runner_of(cell.model), item).check(cell.model, data)
    except InputError as error:
        named = str(error).startswith(item.use)
        raise InputError(str(error) if named else f"{item.use}: {error}") from error
