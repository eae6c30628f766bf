"""One cell's model on its way through the stages. Afterwards the model is as it was made."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from probekit.components.artifact_source import with_artifacts, with_fitted_inputs
from probekit.components.cell import Cell
from probekit.components.picking import picks_sites
from probekit.components.probes import Probe
from probekit.components.saved_modules import as_artifact
from probekit.data.data import Data
from probekit.data.splits import Split
from probekit.execution.baselines import needing_an_edit, own_baseline
from probekit.execution.claim_inputs import ClaimInputs
from probekit.execution.preflight import check_intervention
from probekit.execution.resources import MadeBy, Resources
from probekit.ground.changes import assign, override
from probekit.ground.errors import InputError, ProbekitError, suggest
from probekit.ground.notes import collected
from probekit.ground.options import describe
from probekit.model import Model, preparer_of, runner_of
from probekit.recipe.cell_spec import CellSpec
from probekit.results.artifacts import Artifact, pack, unpack
from probekit.runner.as_weights import is_own_baseline
from probekit.runner.building import (
    BuiltIntervention,
    build,
    builds,
    supplied,
    trained_origin,
    with_sites,
)
from probekit.runner.runner import Runner
from probekit.runner.schedule import write_nothing
from probekit.stages.checkpoint import Checkpoint
from probekit.stages.record import Failure, Record
from probekit.stages.stage import Stage
from probekit.stages.weights import Weights
from probekit.usercode.pins import held_digest


class CellState:
    def __init__(
        self, resources: Resources, spec: CellSpec, made_by: MadeBy, files: Path | None
    ) -> None:
        self._resources, self.spec, self._made_by, self._files = resources, spec, made_by, files
        self._artifacts: dict[tuple[int, str], Artifact] = {}
        self._model = resources.model(spec)
        self._bound: dict[str, BuiltIntervention] = {}
        self._late: dict[object, BuiltIntervention] = {}
        self._splits_read: dict[str, set[str]] = {}
        self._notes: dict[str, list[str]] = {}
        """By cell, what was noted while its interventions were built."""
        self._picked: list[str] = []
        """What was noted while the probes of the latest stage picked their sites."""
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        if self._model is not None:
            self.weights = Weights(self._model)
            self._stack.enter_context(runner_of(self._model).added.temporary())
            self._stack.callback(self.weights.restore)
            self._stack.callback(assign(self._runner, "at_start", self.weights.as_loaded))
        self._stack.enter_context(self._resources.with_outputs(self._made_by))
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    @property
    def _runner(self) -> Runner:
        assert self._model is not None
        return runner_of(self._model)

    def cell(self, stage: str) -> Cell:
        return replace(self._resources.cell(self.spec, stage, self._model), files=self._files)

    def stage(self, name: str) -> Stage:
        """With the artifacts that its probes take, and the sites that they pick."""
        stage, find = self.spec.stages[name], partial(self._artifact, self.spec)
        self._picked = []
        if not self.spec.makers_for_probes(name) and not any(map(picks_sites, stage.probes)):
            return stage
        probes = [with_artifacts(probe, find) for probe in stage.probes]
        for index, probe in enumerate(probes):
            if picks_sites(probe):
                cell = stage.cell_for(self.cell(name), probe)
                with collected(self._picked):
                    probes[index] = with_sites(probe, cell.model, self.spec.seed)
                    probes[index].check(cell)
        return stage.model_copy(update={"probes": tuple(probes)})

    def catch_up(self, stage: str, checkpoints: Mapping[str, Path]) -> None:
        """Reach the end of the last `train` stage before `stage`, with what was built until then."""
        trained = self.spec.trained_before(stage)
        if not trained:
            return
        needed = {name for acts_in in (*trained, stage) for name in self.spec.acting(acts_in)}
        for earlier in (*self.spec.before(trained[-1]), trained[-1]):
            self._build([name for name in needed if self.spec.first_stage(name) == earlier])
            if earlier in checkpoints:
                checkpoint = Checkpoint.load(checkpoints[earlier])
                self.weights.load(checkpoint.weights, checkpoint.attributes)

    def bound(self, names: Collection[str], stage: str) -> list[BuiltIntervention]:
        """These interventions in the order written, built now if they were not before."""
        self._build(names)
        ordered = [name for name in self.spec.interventions if name in names]
        bound = [self._turned(self.spec, self._bound[name], stage) for name in ordered]
        if len(bound) == len(self.spec.acting(stage)):
            self._check_attached(self.spec, stage, bound)
        return bound

    def _check_attached(self, spec: CellSpec, name: str, bound: list[BuiltIntervention]) -> None:
        """Refuse, before the stage does any work, what shows only once its interventions are on."""
        stage, comparing = spec.stages[name], needing_an_edit(spec, name)
        probes = [p for p in stage.probes if type(p).check_attached is not Probe.check_attached]
        if not bound or not (probes or comparing):
            return
        cell = self._resources.cell(spec, name, self._model)
        write = write_nothing if stage.trains else None
        with ExitStack() as stack:
            for one in bound:
                one.attach(self._runner, stack, stage=name, write=write)
            if comparing and is_own_baseline(self._runner):
                raise own_baseline(comparing, spec, name)
        with ExitStack() as stack:
            for one in bound:
                if stage.window(one.item, cell.data)[1] >= stage.length(cell.data):
                    one.attach(self._runner, stack, stage=name, write=write)
            for probe in probes:
                probe.check_attached(stage.cell_for(cell, probe))

    def _build(self, names: Collection[str]) -> None:
        for name in self.spec.interventions:
            if name in names and name not in self._bound:
                with self._runner.leaving_no_trace():
                    built = self._bound[name] = self._bind(self.spec, name, self._bound)
                self._notes.setdefault(self.spec.id, []).extend(built.notes)
                if built.adds_module:
                    self.weights.include(name, built.built)

    def _turned(self, spec: CellSpec, bound: BuiltIntervention, stage: str) -> BuiltIntervention:
        """With the values that its knobs have in this stage, and with what it has built."""
        item = spec.turned.get((bound.name, stage))
        if item is None:
            return bound
        assert self._model is not None
        describe(item, _require_as_keyed)
        item = supplied(self._runner, with_artifacts(item, partial(self._artifact, spec)))
        with collected([]):  # its sites were noted when it was built
            item = with_sites(item, self._model, spec.seed)
        return preparer_of(self._model).attachable(item, bound.name, bound.seed, bound.built)

    def share_weights(self) -> None:
        """From here on the weights stay as they are, so `model.remember` may keep its answers."""
        if self._model is not None:
            self._stack.callback(assign(self._runner, "remembered", {}))

    @contextmanager
    def borrowed(self, spec: CellSpec, stage: str) -> Iterator[list[BuiltIntervention]]:
        """The interventions of any cell that has come the same way as this one."""
        acting, bound = spec.acting(stage), dict(self._bound)
        with ExitStack() as stack:
            apart = False  # the cell has a module that no other has
            for name in (name for name in acting if name not in bound):
                item, first = spec.interventions[name], spec.first_stage(name)
                origin = id(item), name, id(spec.stages[first]), id(spec.data), spec.seed
                makers = *spec.makers(name), *spec.sources(first)
                artifacts = (id(self._made_by(spec, maker)) for maker in makers)
                under = [(n, id(spec.turned.get((n, first)))) for n in spec.foundation(name)]
                key = *origin, id(spec.saved.get(name)), name in spec.untrained, *under, *artifacts
                if not apart and key in self._late:
                    bound[name] = self._late[key]
                    continue
                if builds(item):
                    stack.enter_context(self._runner.added.temporary())
                bound[name] = self._bind(spec, name, bound)
                if bound[name].adds_module:
                    apart = True
                    stack.callback(assign(self._runner, "remembered", None))
                if not apart:
                    self._late[key] = bound[name]
            self._notes[spec.id] = [note for one in bound.values() for note in one.notes]
            turned = [self._turned(spec, bound[name], stage) for name in acting]
            self._check_attached(spec, stage, turned)
            yield turned

    def finished(self, record: Record, spec: CellSpec) -> Record:
        """With the splits that the interventions were built from, and what was noted then."""
        notes = *self._notes.get(spec.id, ()), *self._picked, *record.notes
        record.notes = list(dict.fromkeys(notes))
        record.splits_read = {name: sorted(read) for name, read in self._splits_read.items()}
        return record

    def require_trained(self, stage: str, untrained: Mapping[str, str]) -> None:
        """Of the modules that this stage is to save. `untrained` has a reason for each that the
        cell does not train."""
        for name, reason in untrained.items():
            if name in self.spec.saved:
                came_trained = self.spec.saved[name].is_trained
            else:
                came_trained = self._runner.added.is_trained(name)
            if not came_trained:
                raise InputError(
                    f'`save_weights: added` would save the module of {name} untrained: in "{stage}", '
                    f"{reason}. If that is meant, set `save_weights` to false or `trained` for this cell."
                )

    def keep_added(self, stage: str, record: Record) -> None:
        """Make an artifact of each module that acted in this `train` stage."""
        assert self._model is not None
        acting = self.bound(self.spec.acting(stage), stage)
        adding = [bound for bound in acting if bound.adds_module and bound.built.state_dict()]
        uses = list(ClaimInputs(self._resources, [record]).uses(self.spec, stage))
        splits = [use.examples for use in uses if use.examples is not None]
        for bound in adding:
            if bound.name in record.artifacts:
                raise InputError(f'A probe makes an artifact "{bound.name}" too. Give it a `name`.')
            artifact = as_artifact(self._model, bound.name, bound.item, bound.built, splits)
            marks = [mark for use in uses for mark in use.marks]
            record.artifacts[bound.name] = pack(with_fitted_inputs(artifact, marks)) | {
                "module": True
            }

    def _artifact(self, spec: CellSpec, maker: str) -> Artifact:
        stage, _, name = maker.rpartition(".")
        if isinstance(record := self._made_by(spec, stage), Failure):
            raise ProbekitError(record.message)
        if name not in record.artifacts:
            hint = suggest(name, record.artifacts)
            raise InputError(f'The stage "{stage}" made no "{name}". {hint}')
        if (key := (id(record), name)) not in self._artifacts:
            self._artifacts[key] = unpack(name, record.artifacts[name], self._files)
        return self._artifacts[key]

    def _bind(
        self, spec: CellSpec, name: str, built: Mapping[str, BuiltIntervention]
    ) -> BuiltIntervention:
        model, item, stage = self._model, spec.interventions[name], spec.first_stage(name)
        assert model is not None
        item = with_artifacts(item, partial(self._artifact, spec))
        with ExitStack() as stack:
            stack.callback(assign(self._runner, "inputs", spec.stages[stage].inputs))
            for other in (built[earlier] for earlier in spec.foundation(name)):
                if other.adds_module:
                    self._turned(spec, other, stage).attach(self._runner, stack, stage=stage)
                    stack.callback(assign(self._runner, "remembered", None))
            cell = self._resources.cell(spec, stage, model)
            data, notes = cell.data, list[str]()
            if picks_sites(item):
                with collected(notes):
                    item = with_sites(item, model, spec.seed)
                    check_intervention(item, spec.stages[stage], cell)
            if builds(item):
                stack.callback(override(data, "split", partial(self._read_split, name, data)))
            with collected(notes):
                bound = _started(model, spec, item, name, data)
        describe(spec.interventions[name], _require_as_keyed)
        return replace(bound, notes=notes) if notes else bound

    def _read_split(
        self, name: str, data: Data, original: Callable[..., Split], /, *given: Any, **named: Any
    ) -> Split:
        asked = original(*given, **named)
        read = self._splits_read.setdefault(name, set())
        read.update(key for key, split in data.splits.items() if split is asked)
        return asked


def _started(model: Model, spec: CellSpec, item: Any, name: str, data: Data) -> BuiltIntervention:
    """With the weights that the recipe names, else those trained on this wrapper, else new ones."""
    runner = runner_of(model)
    if name in spec.saved:
        bound = preparer_of(model).bind(item, name, data, spec.seed)
        spec.saved[name].load_into(model, name, bound.item, bound.built)
        return bound
    if name in spec.untrained:
        return _untrained(model, item, name, data, spec.seed)
    if origin := trained_origin(runner, item, name, spec.interventions):
        make = partial(build, runner, model, origin.item, name, data, origin.seed)
        module = runner.added.kept_or_built(name, origin, make)
        return preparer_of(model).attachable(origin.item, name, spec.seed, module)
    bound = preparer_of(model).bind(item, name, data, spec.seed)
    if bound.adds_module and list(bound.built.parameters()):
        _require_not_mistaken(spec, name)
    return bound


def _untrained(model: Model, item: Any, name: str, data: Data, seed: int) -> BuiltIntervention:
    kept = runner_of(model).added.kept(name)
    bound = preparer_of(model).bind(item, name, data, seed)
    if kept and bound.adds_module and (part := kept.trained_part_of(bound.built)):
        raise InputError(
            f'{name} cannot have an untrained module: its `build` returns the trained "{part}" '
            "again. If that is among its options, give this cell a new one."
        )
    return bound


def _require_not_mistaken(spec: CellSpec, name: str) -> None:
    """A second entry of a plugin gets a module of its own, and may be meant to go on with the first's."""
    item, stage = spec.interventions[name], spec.first_stage(name)
    if item.id or any(spec.stages[acts_in].trains for acts_in in item.during or spec.stages):
        return
    trained = {other for earlier in spec.trained_before(stage) for other in spec.acting(earlier)}
    for other in sorted(trained - spec.acting(stage).keys()):
        if type(spec.interventions[other]) is type(item):
            raise InputError(
                f'{name} would be untrained in "{stage}": it does not share the module of {other}. '
                f"To use that one, add the stage to its `during`, and write {{turn: {other}, "
                f"during: {stage}, ...}} for its knobs. For an untrained one, give it an `id`."
            )


def _require_as_keyed(option: object) -> None:
    if isinstance(option, Path):
        held_digest(option)
