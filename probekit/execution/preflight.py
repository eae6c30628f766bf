"""Finding what is bound to fail, on models without weights, before any work starts."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from probekit.claims.data_checks import ClaimData
from probekit.components.cell import Cell
from probekit.components.interventions import Edit, Intervention
from probekit.data.data import Data
from probekit.data.splits import Split
from probekit.execution import cautions, fed
from probekit.execution.resources import Resources
from probekit.ground.changes import assign
from probekit.ground.errors import InputError
from probekit.ground.notes import note
from probekit.ground.randomness import seeded
from probekit.loading.pretrained import find_device
from probekit.model import Model, runner_of
from probekit.recipe.cell_spec import CellSpec
from probekit.recipe.recipe import Recipe
from probekit.recipe.tree import located
from probekit.runner.building import builds, supplied
from probekit.stages.stage import Stage
from probekit.stages.train import Train


class Preflight:
    def __init__(
        self, recipe: Recipe, resources: Resources, devices: bool = True, load: bool = False
    ) -> None:
        """`devices` is false where the work will run on other machines. With `load`, a model that
        cannot be made without its weights is made with them."""
        self._load = load
        self._recipe, self._resources, self._devices = recipe, resources, devices
        self._done: set[tuple[object, ...]] = set()
        self._compared: set[object] = set()
        self.outlines: dict[tuple[str, int], Model | None] = {}
        with ExitStack() as self._stack:
            for spec in recipe.cells:
                if spec.seed == recipe.header.seeds[0]:
                    self._check(spec)
        ClaimData(recipe, resources).check()
        for message in cautions.unused_options(recipe):
            note(message)

    def fed(self) -> list[dict[str, Any]]:
        """What the first cell of each arm is fed in each stage, without repeats."""
        views: list[dict[str, Any]] = []
        firsts = {spec.arm: spec for spec in reversed(self._recipe.cells)}
        for spec in list(reversed(firsts.values()))[: fed.MOST_VIEWS]:
            model = self._model(spec)
            for name in spec.stages if model is not None else ():
                view = fed.view(spec, name, self._resources.cell(spec, name, model))
                if view and all(view["examples"] != each["examples"] for each in views):
                    views.append(view)
        return views[: fed.MOST_VIEWS]

    def _model(self, spec: CellSpec) -> Model | None:
        key = self._resources.name(spec.model), id(self._resources.data(spec))
        if key not in self.outlines:
            self.outlines[key] = self._outline(spec)
        if self.outlines[key] is None and self._load:
            with suppress(Exception):  # whatever the user's code raises fails its cells later
                return self._resources.model(spec)
        return self.outlines[key]

    def _once(self, blamed: object, context: tuple[object, ...], check: Callable[[], Any]) -> None:
        if (key := (id(blamed), *context)) not in self._done:
            self._done.add(key)
            with located(self._recipe.places.get(id(blamed), "")):
                check()

    def _check(self, spec: CellSpec) -> None:
        resources = self._resources
        self._once(spec.model, (), partial(self._check_model, spec))
        for user in (None, *spec.stages):
            self._once(
                resources.source(spec, user), (id(spec.model),), partial(resources.data, spec, user)
            )
        key = resources.name(spec.model), id(resources.data(spec))
        model = self._model(spec)
        if (outline := self.outlines[key]) is not None and runner_of(outline).remembered is None:
            self._stack.callback(assign(runner_of(outline), "remembered", {}))
        with located(self._recipe.places.get(id(resources.source(spec)), "")):
            for message in cautions.seen_in_training(spec, resources, self._compared):
                note(message)
        for name, stage in spec.stages.items():
            cell, acting = resources.cell(spec, name, model), list(spec.acting(name).values())
            context = *key, id(cell.data), id(stage)
            if isinstance(stage, Train):
                self._once(stage, (*context, "order"), partial(stage.batches, cell))
                if spec.model and self._devices:
                    sizes = cell.data, stage.batch_size, stage.accumulate, bool(stage.autocast)
                    self._once(spec.model, context, partial(spec.model.check_training, *sizes))
                for item in acting:
                    self._once(item, (*context, "window"), partial(stage.window, item, cell.data))
            if model is None and spec.model is not None:
                continue
            self._once(stage, context, partial(stage.check, cell))
            for probe in stage.probes:
                self._once(probe, context, partial(probe.check, stage.cell_for(cell, probe)))
            adds = False  # a module that an intervention adds has sites and defaults of its own
            for item in acting:
                if not adds or (isinstance(item, Edit) and "site" in item.model_fields_set):
                    self._once(item, context, partial(_check_intervention, item, stage, cell))
                adds |= builds(item)
            if isinstance(stage, Train) and not any(map(builds, spec.interventions.values())):
                for each in stage.optimizers:
                    find = partial(cell.model.find_parameters, each.parameters, not each.optional)
                    self._once(each, context, find)
        for message in cautions.fitted_and_tested(spec, resources, self._compared):
            note(message)

    def _check_model(self, spec: CellSpec) -> None:
        if spec.model and self._devices:
            find_device(spec.model.device)
        self._resources.tokenizer(spec)

    def _outline(self, spec: CellSpec) -> Model | None:
        # Some constructors compute with their weights, and cannot run without them.
        place = self._recipe.places.get(id(spec.model), "")
        with suppress(RuntimeError), located(place), seeded("outline"):
            return spec.model.outline(self._resources.data(spec)) if spec.model else None
        return None


class _StageData(Data):
    """Its default split is one that the stage runs on."""

    used: str | None = None

    def split(self, name: str | None = None) -> Split:
        return super().split(name or self.used)


def _check_intervention(item: Intervention, stage: Stage, cell: Cell) -> None:
    used = ["train"] * isinstance(stage, Train) + [cell.split] * (
        bool(stage.probes) or not isinstance(stage, Train)
    )
    try:
        for split in used:
            data = _StageData(
                cell.data.splits, cell.data.tokenizer, cell.data.vocab_size, cell.data.note
            )
            data.used = split
            supplied(runner_of(cell.model), item).check(
                cell.model, cell.data if split is None else data
            )
    except InputError as error:
        named = str(error).startswith(item.use)
        raise InputError(str(error) if named else f"{item.use}: {error}") from error
