"""From the filled-in tree of one cell to validated plugins."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from probekit.components.architectures import Architecture, Factory, Live
from probekit.components.artifact_source import ArtifactSource, awaited
from probekit.components.datasets import Dataset, FromOutputs, Inline
from probekit.components.interventions import Intervention
from probekit.components.probes import Readout, artifact_name
from probekit.components.registry import KINDS, SINGULAR, Registry
from probekit.components.saved_modules import Saved
from probekit.ground.errors import InputError, suggest
from probekit.ground.options import Component, validate
from probekit.model import Model
from probekit.recipe.cell_spec import CellSpec
from probekit.recipe.knobs import is_turn, turned
from probekit.recipe.tree import Items, Map, Node, RecipeError, from_python, located, to_python
from probekit.results.artifacts import Artifact
from probekit.runner.building import name_all, scheduled
from probekit.stages.forward import Forward
from probekit.stages.generate import Generate
from probekit.stages.stage import Stage
from probekit.stages.train import Train
from probekit.wrapping import wrap

STAGES: Mapping[str, type[Stage]] = {"train": Train, "forward": Forward, "generate": Generate}
_TRAINING = {"objective": "next_token", "optimizers": ["adamw"]}
_LENGTHS = {"passes", "steps"}  # either one replaces the default of both


@dataclass
class Builder:
    locate: Callable[[Path], Path]
    trusted: bool
    device: str | None
    registry: Registry = field(default_factory=Registry)
    places: dict[int, str] = field(default_factory=dict)
    """Where each plugin was written, by its identity."""
    built: list[tuple[Any, Component]] = field(default_factory=list)
    """Each plugin and stage, after what was written for it."""
    _made: dict[object, tuple[Any, Any]] = field(default_factory=dict)

    def spec(self, arm: str, axes: Mapping[str, Any], tree: Map) -> CellSpec:
        """The cell with seed 0."""
        model = self.model(tree)
        written = tree.mapping("stages")
        if not written:
            raise RecipeError(
                tree.place_of("stages"), "A recipe needs at least one entry in `stages`."
            )
        stages = self._once(
            id(model), written, lambda: {n: self._stage(written, n, model) for n in written}
        )
        for name, stage in stages.items():
            if stage.source:
                with located(self.places[id(stage.data)]):
                    _check_written_before(stage.source, name, stages)
            for probe in filter(awaited, stage.probes):
                with located(self.places[id(probe)]):
                    _check_made_before(probe, name, stages)
        items = tree.listed("interventions")
        entries = list(_entries(items))
        turns = [parent[index] for parent, index in entries if is_turn(parent[index])]
        made = [self.plugin("interventions", *at) for at in entries if not is_turn(at[0][at[1]])]
        with located(items.place):
            names = name_all([(item.id, item.use) for item in made])
        enabled = {name: item for name, item in zip(names, made, strict=True) if item.enabled}
        for name, item in enabled.items():
            with located(place := self.places[id(item)]):
                if awaited(item):
                    timed = partial(_after_its_makers, name, item, stages)
                    item = self._once(("timed", id(stages)), item, timed)
                    enabled[name] = self._placed(item, place)
                if model is None:
                    raise InputError(f"{name} needs a `model` in the recipe.")
                _check_timing(name, item, stages)
        knobs = self._turned(turns, names, enabled, stages)
        saved = {name: one for name, one in self._added(tree).items() if name in enabled}
        untrained = frozenset(name for name, one in tree.mapping("added").items() if one is None)
        if isinstance(data := self._data(tree), FromOutputs):
            raise RecipeError(
                tree.place_of("data"),
                f"`{data.use}` cannot be the data of all stages. Give it to a stage after "
                f'"{data.stage}".',
            )
        return CellSpec(arm, axes, 0, model, data, stages, enabled, knobs, saved, untrained)

    def _turned(
        self,
        turns: list[Map],
        names: list[str],
        enabled: Mapping[str, Intervention],
        stages: Mapping[str, Stage],
    ) -> dict[tuple[str, str], Intervention]:
        found: dict[tuple[str, str], Intervention] = {}
        for turn in turns:
            name = str(turn["turn"])
            with located(turn.place, turn):
                if name not in names:
                    raise InputError(f'turn: no intervention is "{name}". {suggest(name, names)}')
                if name not in enabled:
                    continue
                make = partial(self._turn, turn, name, enabled[name], stages)
                item, during = self._once((id(enabled[name]), id(stages)), turn, make)
                for stage in during:
                    if (name, stage) in found:
                        raise InputError(f'{name} is turned twice in "{stage}". Join the two.')
                    found[name, stage] = item
        return found

    def _turn(
        self, turn: Map, name: str, item: Intervention, stages: Mapping[str, Stage]
    ) -> tuple[Intervention, tuple[str, ...]]:
        made, during = turned(name, item, to_python(turn), list(stages), self._context)
        return self._placed(made, turn.place, turn), during

    def _added(self, tree: Map) -> dict[str, Saved]:
        written = tree.mapping("added")
        return {
            name: self._once("added", value, partial(self._saved, value, written.place_of(name)))
            for name, value in written.items()
            if value is not None
        }

    def _saved(self, value: Any, place: str) -> Saved:
        given = {"path": value} if isinstance(value, str | PathLike) else to_python(value)
        if not isinstance(given, dict):
            given = {"given": value} if isinstance(value, Artifact) else {}
        with located(place, value):
            source = validate(ArtifactSource, "added", given, self._context)
            if source.maker:
                raise InputError(
                    "`added` takes a file. An intervention keeps its module from stage to stage."
                )
            saved = Saved.read(source)
        return self._placed(saved, place, value)

    @property
    def _context(self) -> dict[str, Any]:
        return {"locate": self.locate, "trusted": self.trusted, "registry": self.registry}

    def plugin(self, kind: str, parent: Node, key: Any) -> Any:
        value = parent[key]
        return self._once(kind, value, lambda: self._plugin(kind, value, parent.place_of(key)))

    def _once(self, role: object, value: Any, make: Callable[[], Any]) -> Any:
        key = role, value if isinstance(value, str) else id(value)
        if key not in self._made:
            self._made[key] = make(), value  # holding `value` keeps its identity its own
        return self._made[key][0]

    def _plugin(self, kind: str, value: Any, place: str) -> Component:
        if isinstance(value, KINDS[kind]):
            return self._placed(value, place, value)
        options = to_python(value) if isinstance(value, Map) else {"use": value}
        if "use" not in options:
            raise RecipeError(place, f"This {SINGULAR[kind]} needs `use`, which names its plugin.")
        use = options.pop("use")
        if kind == "models" and self.device:
            options["device"] = self.device
        with located(place, value):
            if self.registry.find(kind, use).runs_code and not self.trusted:
                raise untrusted(f"`use: {use}`")
            made = self.registry.create(kind, use, options, self._context)
        return self._placed(made, place, value)

    def _placed(self, made: Any, place: str, written: Any = None) -> Any:
        self.places[id(made)] = place
        if written is not None:
            self.built.append((written, made))
        return made

    def model(self, tree: Map) -> Architecture | None:
        model: Architecture | None = self._once(
            "model", tree.get("model"), partial(self._model, tree)
        )
        return model

    def _model(self, tree: Map) -> Architecture | None:
        value, place = tree.get("model"), tree.place_of("model")
        device: dict[str, Any] = {"device": self.device} if self.device else {}
        if isinstance(value, nn.Module | Model):
            return self._placed(Live(model=wrap(value), **device), place)
        if callable(value) and not (isinstance(value, type) and issubclass(value, Architecture)):
            return self._placed(Factory(make=value, **device), place)
        if isinstance(value, Architecture) and device:
            return self._placed(value.model_copy(update=device), place)
        return None if value is None else self.plugin("models", tree, "model")

    def _data(self, parent: Map) -> Any:
        value = parent.get("data")
        if value is None:
            return None
        if isinstance(value, Map | str | type | Dataset) and not _holds_splits(value):
            return self.plugin("datasets", parent, "data")
        place = parent.place_of("data")
        return self._once(
            "inline", value, lambda: self._placed(Inline(examples=to_python(value)), place, value)
        )

    def _stage(self, stages: Map, name: str, model: Architecture | None) -> Stage:
        place, value = stages.place_of(name), stages[name]
        node = Map({"use": value}, place) if isinstance(value, str) else stages.mapping(name)
        use = node.get("use")
        if use is not None and not (isinstance(use, str) and use in STAGES):
            raise RecipeError(
                node.place_of("use"), f'There is no stage "{use}". {suggest(use, STAGES)}'
            )
        if use and model is None:
            raise RecipeError(place, f"A {use} stage needs a `model` in the recipe.")
        cls = STAGES[use] if use else Stage
        if cls.trains and model:
            defaults = from_python(_TRAINING | dict(model.training()), f"{place} (default)")
            stated = set(node)
            if stated & _LENGTHS:
                stated |= _LENGTHS
            kept = {key: default for key, default in defaults.items() if key not in stated}
            node = Map(kept | node, node.place, dict.fromkeys(kept, place) | node.places)
        options = {key: to_python(option) for key, option in node.items() if key != "use"}
        for kind in ("probes", "optimizers"):
            if kind in node and kind in cls.model_fields:
                items = node.listed(kind)
                options[kind] = [self.plugin(kind, items, index) for index in range(len(items))]
        if cls.trains:
            options["objective"] = self.plugin("objectives", node, "objective")
        with located(place, node):
            stage = validate(cls, use or name, options | {"data": self._data(node)})
        if not stage.trains and not stage.measures:
            raise RecipeError(place, f'The stage "{name}" would measure nothing. Give it `probes`.')
        return self._placed(stage, place, node)


def _entries(items: Items) -> Iterator[tuple[Items, int]]:
    """Where each intervention stands. A sweep in the place of one may give a list of them, or none."""
    for index, item in enumerate(items):
        if isinstance(item, Items):
            yield from _entries(item)
        elif item is not None:
            yield items, index


def _holds_splits(data: Any) -> bool:
    """`{train: [...], test: [...]}`, as opposed to a plugin whose `use` was forgotten."""
    if not isinstance(data, Map) or not data or "use" in data:
        return False
    return not any(isinstance(value, str | int | float | None) for value in data.values())


def untrusted(what: str) -> InputError:
    return InputError(
        f"{what} runs code that the recipe names. If you trust that code, pass --trust-code "
        "(in Python, trust_code=True)."
    )


def _check_written_before(source: str, stage: str, stages: Mapping[str, Stage]) -> None:
    order = list(stages)
    if source not in stages:
        raise InputError(f'from: there is no stage "{source}". {suggest(source, stages)}')
    if not stages[source].generates:
        raise InputError(f'from: "{source}" is no `generate` stage, so it has no outputs.')
    if order.index(source) >= order.index(stage):
        raise InputError(f'The outputs of "{source}" can only be the data of a stage after it.')


def _last_maker(name: str, item: Component, stages: Mapping[str, Stage]) -> int:
    """The number of the last stage whose artifact a plugin takes."""
    order, last = list(stages), 0
    for option in awaited(item).values():
        stage, _, wanted = str(option.maker).rpartition(".")
        if stage not in stages:
            raise InputError(f'{name}: from: there is no stage "{stage}". {suggest(stage, stages)}')
        probes = stages[stage].probes
        made = [artifact_name(probe, short) for probe in probes for short in probe.makes or ()]
        known = all(probe.makes is not None or isinstance(probe, Readout) for probe in probes)
        if known and wanted not in made:
            raise InputError(
                f'{name}: the stage "{stage}" makes no "{wanted}". {suggest(wanted, made)}'
            )
        last = max(last, order.index(stage))
    return last


def _check_made_before(probe: Component, stage: str, stages: Mapping[str, Stage]) -> None:
    order, last = list(stages), _last_maker(probe.use, probe, stages)
    if last >= order.index(stage):
        raise InputError(
            f'{probe.use} belongs in a stage after "{order[last]}", which makes its artifact.'
        )


def _after_its_makers(name: str, item: Intervention, stages: Mapping[str, Stage]) -> Intervention:
    """Without `during`, the user of an artifact acts in the stages after the one that makes it."""
    order, last = list(stages), _last_maker(name, item, stages)
    later = order[last + 1 :]
    if not later or set(item.during or ()) & set(order[: last + 1]):
        raise InputError(
            f'{name} can act only after the stage "{order[last]}", which makes its artifact.'
        )
    return item if item.during is not None else item.model_copy(update={"during": tuple(later)})


def _check_timing(name: str, item: Intervention, stages: Mapping[str, Stage]) -> None:
    training = [label for label, stage in stages.items() if stage.trains]
    if item.during is None and training and len(stages) > 1:
        raise InputError(
            f"Say in which stages {name} acts, for this recipe both trains and has other stages: "
            f"`during` takes any of {', '.join(stages)}."
        )
    if item.during == ():
        raise InputError(f"{name} acts in no stage. To turn it off, write `enabled: false`.")
    for stage in item.during or ():
        if stage not in stages:
            raise InputError(
                f'{name}: during: there is no stage "{stage}". {suggest(stage, stages)}'
            )
    if scheduled(item) and not set(training) & set(item.during or stages):
        raise InputError(f"{name} has a schedule, and acts in no `train` stage.")
