"""Finding what is bound to fail, on models without weights, before any work starts."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from probekit.components.interventions import Edit, Intervention
from probekit.components.probes import Cell
from probekit.errors import InputError
from probekit.execution.bench import Bench
from probekit.models.binding import with_defaults
from probekit.models.loading import find_device
from probekit.models.model import Model
from probekit.randomness import seeded
from probekit.recipe.recipe import Recipe
from probekit.recipe.setup import Setup
from probekit.recipe.tree import located
from probekit.stages.train import Train


class Preflight:
    def __init__(self, recipe: Recipe, bench: Bench, devices: bool = True) -> None:
        """`devices` is false where the work will run on other machines."""
        self._recipe, self._bench, self._devices = recipe, bench, devices
        self._done: set[tuple[object, ...]] = set()
        self.outlines: dict[tuple[str, int], Model | None] = {}
        for setup in recipe.cells:
            if setup.seed == recipe.header.seeds[0]:
                self._check(setup)

    def _once(self, blamed: object, context: tuple[object, ...], check: Callable[[], Any]) -> None:
        if (key := (id(blamed), *context)) not in self._done:
            self._done.add(key)
            with located(self._recipe.places.get(id(blamed), "")):
                check()

    def _check(self, setup: Setup) -> None:
        bench = self._bench
        self._once(setup.model, (), partial(self._check_model, setup))
        for user in (None, *setup.stages):
            self._once(
                bench.source(setup, user), (id(setup.model),), partial(bench.data, setup, user)
            )
        key = bench.name(setup.model), id(bench.data(setup))
        if key not in self.outlines:
            self.outlines[key] = self._outline(setup)
        model = self.outlines[key]
        for name, stage in setup.stages.items():
            cell, acting = bench.cell(setup, name, model), list(setup.acting(name).values())
            context = *key, id(cell.data), id(stage)
            if isinstance(stage, Train):
                self._once(stage, (*context, "order"), partial(stage.batches, cell))
                if setup.model and self._devices:
                    sizes = cell.data, stage.batch_size, stage.accumulate, bool(stage.autocast)
                    self._once(setup.model, context, partial(setup.model.check_training, *sizes))
                for item in acting:
                    self._once(item, (*context, "window"), partial(stage.window, item, cell.data))
            if model is None and setup.model is not None:
                continue
            self._once(stage, context, partial(stage.check, cell))
            for probe in stage.probes:
                self._once(probe, context, partial(probe.check, cell))
            adds = False  # a module that an intervention adds has sites and defaults of its own
            for item in acting:
                if not adds or (isinstance(item, Edit) and "site" in item.model_fields_set):
                    self._once(item, context, partial(_check_intervention, item, cell))
                adds |= item._builds
            if isinstance(stage, Train) and not any(
                i._builds for i in setup.interventions.values()
            ):
                for each in stage.optimizers:
                    find = partial(cell.model.find_parameters, each.parameters, not each.optional)
                    self._once(each, context, find)

    def _check_model(self, setup: Setup) -> None:
        if setup.model and self._devices:
            find_device(setup.model.device)
        self._bench.tokenizer(setup)

    def _outline(self, setup: Setup) -> Model | None:
        # Some constructors compute with their weights, and cannot run without them.
        place = self._recipe.places.get(id(setup.model), "")
        with suppress(RuntimeError), located(place), seeded("outline"):
            return setup.model.outline(self._bench.data(setup)) if setup.model else None
        return None


def _check_intervention(item: Intervention, cell: Cell) -> None:
    try:
        with_defaults(cell.model, item).check(cell.model, cell.data)
    except InputError as error:
        named = str(error).startswith(item.use)
        raise InputError(str(error) if named else f"{item.use}: {error}") from error
