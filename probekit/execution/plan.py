"""Which work the cells have in common.

A cell's state is a key: of its start, and then of each `train` stage as it was lived, step range by
step range. Cells with equal keys up to some step train that far once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from probekit.components.picking import picks_sites
from probekit.execution.keys import Keys
from probekit.execution.resources import Resources
from probekit.ground.digests import digest
from probekit.recipe.cell_spec import CellSpec
from probekit.recipe.recipe import Recipe
from probekit.runner.building import builds
from probekit.stages.journal import TEXTS

History = tuple[tuple[int, str], ...]
"""Each step after which the acting interventions change, with a key of those that act next."""


@dataclass(eq=False)
class Segment:
    """Training steps after `start` and up to `stop`, which all its cells take alike."""

    key: str
    stage: str
    spec: CellSpec
    start: int
    stop: int
    parent: "Segment | None"
    last: bool


class Plan:
    def __init__(self, recipe: Recipe, resources: Resources, share: bool = True) -> None:
        self.recipe, self.resources, self.share = recipe, resources, share
        self.keys = Keys(resources, recipe.threads)
        self.record_keys: dict[CellSpec, dict[str, str]] = {}
        """The key of each cell's result in each stage."""
        self.text_keys: dict[str, str] = {}
        """By a record's key, that of the texts that it generates. No probe has a part in it."""
        self.ends: dict[str, Segment] = {}
        """The last segment of each record that trains."""
        self.after_outputs: set[str] = set()
        """The records that train, and may rest on generated texts."""
        self.groups: dict[str, dict[str, tuple[CellSpec, str]]] = {}
        """Records that can be measured on one model, in one batch."""
        self.segments: list[Segment] = []
        self._lived: dict[str, dict[History, tuple[CellSpec, str, int]]] = {}
        for spec in self.recipe.cells:
            self._key_stages(spec)
        for base, histories in self._lived.items():
            self._fork(base, list(histories), None)

    def _key_stages(self, spec: CellSpec) -> None:
        keys, entered, self.record_keys[spec] = self.keys, dict[str, str](), {}
        state = keys.start(spec) if self.share else digest(keys.start(spec), spec.id)
        for name, stage in spec.stages.items():
            entered[name] = state
            base = digest(state, name, keys.component(stage), self._key_data(spec, name))
            if makers := spec.makers_for_probes(name):
                base = digest(base, [self.record_keys[spec][maker] for maker in makers])
            built = {n: self._key_acting(spec, n, entered) for n in spec.acting(name)}
            acting = {n: [*key, *self._key_turned(spec, n, name)] for n, key in built.items()}
            if stage.trains:
                data = self.resources.data(spec, name)
                length = stage.length(data)
                windows = {n: stage.window(spec.interventions[n], data) for n in acting}
                edges = sorted({0, *(e for pair in windows.values() for e in pair if e < length)})
                history = tuple(
                    (edge, digest([acting[n] for n, (a, b) in windows.items() if a <= edge < b]))
                    for edge in edges
                )
                self._lived.setdefault(base, {})[history] = spec, name, length
                key = state = digest(base, history, length)
            else:
                key = digest(base, list(acting.values()))
                if stage.generates:
                    unprobed = name, keys.unprobed(stage), self._key_data(spec, name)
                    self.text_keys[key] = digest(TEXTS, state, *unprobed, list(acting.values()))
                # What was built on earlier weights is built on the way to this stage.
                early = [k for n, k in built.items() if entered[spec.first_stage(n)] != state]
                group = self._key_without_seed(spec, name) or digest(base, early)
                self.groups.setdefault(group, {})[key] = spec, name
            self.record_keys[spec][name] = key
            if stage.trains and any(spec.stages[s].source for s in (*spec.before(name), name)):
                self.after_outputs.add(key)

    def _key_data(self, spec: CellSpec, name: str) -> str:
        stage = spec.stages[name]
        if stage.source:
            return digest(self.keys.component(stage.data), self.record_keys[spec][stage.source])
        return self.keys.data(spec, name)

    def _key_without_seed(self, spec: CellSpec, name: str) -> str | None:
        """Of a stage whose model is the same for all seeds, if they can share its batches."""
        keys, stage = self.keys, spec.stages[name]
        if not self.share or not stage.shares_seeds or spec.trained_before(name):
            return None
        if spec.model is None or spec.model.depends_on_seed() or spec.makers_for_probes(name):
            return None
        if any(map(picks_sites, stage.probes)):  # a random control follows the seed
            return None
        parts = keys.component(spec.model), keys.data(spec, None), self._key_data(spec, name)
        return digest(*parts, name, keys.component(stage))

    def _key_acting(self, spec: CellSpec, name: str, entered: Mapping[str, str]) -> list[object]:
        """An intervention's options, and all that it was built on."""
        item, first = spec.interventions[name], spec.first_stage(name)
        key: list[object] = [name, self.keys.component(item)]
        key += [self.record_keys[spec][stage] for stage in spec.makers(name)]
        if name in spec.saved:
            key.append(self.keys.component(spec.saved[name]))
        if name in spec.untrained:
            key.append("untrained")
        if builds(item):
            stage = spec.stages[first]
            key += [entered[first], self._key_data(spec, first)]
            key.append(stage.split if stage.trains else False)
            key.append(self.keys.unprobed(stage) if stage.inputs else False)
            for other in spec.foundation(name):
                key += [
                    self._key_acting(spec, other, entered),
                    *self._key_turned(spec, other, first),
                ]
        return key

    def _key_turned(self, spec: CellSpec, name: str, stage: str) -> list[str]:
        turned = spec.turned.get((name, stage))
        return [self.keys.component(turned)] if turned else []

    def _fork(self, base: str, histories: Sequence[History], parent: Segment | None) -> None:
        """Lay segments over histories that agree up to the end of `parent`."""
        start = parent.stop if parent else 0
        branches: dict[History, list[History]] = {}
        for history in histories:
            branches.setdefault(_until(history, start + 1), []).append(history)
        for alike in branches.values():
            spec, stage, length = self._lived[base][alike[0]]
            apart = set().union(*alike) - set(alike[0]).intersection(*alike)
            stop = min((step for step, _ in apart), default=length)
            key = digest(base, _until(alike[0], stop), stop)
            segment = Segment(key, stage, spec, start, stop, parent, stop == length)
            self.segments.append(segment)
            if segment.last:
                self.ends[key] = segment
            else:
                self._fork(base, alike, segment)

    def artifacts_for(self, cells: Sequence[CellSpec], stage: str) -> dict[str, dict[str, str]]:
        """By cell and stage, the keys of the records whose artifacts or outputs these cells need
        up to `stage`."""
        keys: dict[str, dict[str, str]] = {}
        for spec in cells:
            stages = *spec.trained_before(stage), stage
            acting = {name for acts_in in stages for name in spec.acting(acts_in)}
            for maker in spec.makers_for_probes(stage):
                keys.setdefault(spec.id, {})[maker] = self.record_keys[spec][maker]
            for maker in (maker for name in acting for maker in spec.makers(name)):
                keys.setdefault(spec.id, {})[maker] = self.record_keys[spec][maker]
            reading = {stage, *map(spec.first_stage, acting)}
            if spec.stages[stage].saves_added:  # a saved module says which inputs shaped it
                reading.update(spec.before(stage))
            for source in (source for name in reading for source in spec.sources(name)):
                keys.setdefault(spec.id, {})[source] = self.record_keys[spec][source]
        return keys


def _until(history: History, step: int) -> History:
    """What decides the steps up to and including `step`."""
    return tuple(change for change in history if change[0] < max(step, 1))
