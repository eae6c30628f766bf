"""Which work the cells have in common, and which jobs are still to be done.

A cell's state is a key: of its start, and then of each `train` stage as it was lived, step range by
step range. Cells with equal keys up to some step train that far once.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from probekit.digests import digest
from probekit.execution.bench import Bench
from probekit.execution.jobs import Alone, Job, Measurement, Segment
from probekit.execution.keys import Keys
from probekit.recipe.recipe import Recipe
from probekit.recipe.setup import Setup
from probekit.stages.train import Train

_CELLS_A_JOB = 512
History = tuple[tuple[int, str], ...]
"""Each step after which the acting interventions change, with a key of those that act next."""


@dataclass(eq=False)
class Span:
    """Training steps after `start` and up to `stop`, which all its cells take alike."""

    key: str
    stage: str
    setup: Setup
    start: int
    stop: int
    parent: "Span | None"
    last: bool


@dataclass
class Places:
    """Where checkpoints go."""

    final: Callable[[str], Path]
    scratch: Path
    periodic: bool


@dataclass
class Plan:
    recipe: Recipe
    bench: Bench
    share: bool = True
    units: dict[Setup, dict[str, str]] = field(default_factory=dict)
    """The key of each cell's result in each stage."""
    ends: dict[str, Span] = field(default_factory=dict)
    """The last span of each unit that trains."""
    groups: dict[str, dict[str, tuple[Setup, str]]] = field(default_factory=dict)
    """Units that can be measured on one model, in one batch."""

    def __post_init__(self) -> None:
        self.keys = Keys(self.bench, self.recipe.threads)
        self._lived: dict[str, dict[History, tuple[Setup, str, int]]] = {}
        for setup in self.recipe.cells:
            self.units[setup] = dict(self._key_stages(setup))
        for base, histories in self._lived.items():
            self._fork(base, list(histories), None)

    def _key_stages(self, setup: Setup) -> Iterator[tuple[str, str]]:
        keys, entered = self.keys, dict[str, str]()
        state = keys.start(setup) if self.share else digest(keys.start(setup), setup.id)
        for name, stage in setup.stages.items():
            entered[name] = state
            base = digest(state, name, keys.component(stage), keys.data(setup, name))
            acting = {each: self._key_acting(setup, each, entered) for each in setup.acting(name)}
            early = [
                key for each, key in acting.items() if entered[setup.first_stage(each)] != state
            ]
            if isinstance(stage, Train):
                data = self.bench.data(setup, name)
                length = stage.length(data)
                windows = {each: stage.window(setup.interventions[each], data) for each in acting}
                edges = sorted({0, *(e for pair in windows.values() for e in pair if e < length)})
                history = tuple(
                    (edge, digest([acting[n] for n, (a, b) in windows.items() if a <= edge < b]))
                    for edge in edges
                )
                self._lived.setdefault(base, {})[history] = setup, name, length
                unit = state = digest(base, history, length)
            else:
                unit = digest(base, list(acting.values()))
                self.groups.setdefault(digest(base, early), {})[unit] = setup, name
            yield name, unit

    def _key_acting(self, setup: Setup, name: str, entered: Mapping[str, str]) -> list[object]:
        """An intervention's options, and all that it was built on."""
        item, first = setup.interventions[name], setup.first_stage(name)
        key: list[object] = [name, self.keys.component(item)]
        if item._builds:
            stage = setup.stages[first]
            key += [
                entered[first],
                self.keys.data(setup, first),
                stage.use == "train" and stage.split,
            ]
            key += [self._key_acting(setup, each, entered) for each in setup.foundation(name)]
        return key

    def _fork(self, base: str, histories: Sequence[History], parent: Span | None) -> None:
        """Lay spans over histories that agree up to the end of `parent`."""
        start = parent.stop if parent else 0
        branches: dict[History, list[History]] = {}
        for history in histories:
            branches.setdefault(_until(history, start + 1), []).append(history)
        for alike in branches.values():
            setup, stage, length = self._lived[base][alike[0]]
            apart = set().union(*alike) - set(alike[0]).intersection(*alike)
            stop = min((step for step, _ in apart), default=length)
            key = digest(base, _until(alike[0], stop), stop)
            span = Span(key, stage, setup, start, stop, parent, stop == length)
            if span.last:
                self.ends[key] = span
            else:
                self._fork(base, alike, span)

    def spans(self) -> list[Span]:
        found: dict[Span, None] = {}
        for end in self.ends.values():
            span: Span | None = end
            while span and span not in found:
                found[span], span = None, span.parent
        return list(found)

    def jobs(
        self, done: Container[str], stored: Callable[[Path], bool], places: Places, workers: int
    ) -> list[Job]:
        """`done` holds the units that have a record, and `stored` says if a checkpoint is whole."""
        if not self.share:
            return list(self._alone(done, stored, places))
        made: dict[Span, Job] = {}

        def path(span: Span) -> Path:
            return (
                places.final(span.key) if span.last else places.scratch / f"{span.key}.safetensors"
            )

        def need(span: Span) -> Path:
            if span not in made and not stored(path(span)):
                train(span)
            return path(span)

        def earlier(setup: Setup, stage: str) -> dict[str, Path]:
            units = self.units[setup]
            return {name: need(self.ends[units[name]]) for name in setup.trained_before(stage)}

        def train(span: Span) -> None:
            needs = earlier(span.setup, span.stage)
            if span.parent:
                needs[span.stage] = need(span.parent)
            made[span] = Segment(
                stage=span.stage,
                cells=[span.setup],
                units=[span.key] if span.last else [],
                cost=span.stop - span.start,
                stop=span.stop,
                needs=needs,
                makes={span.stage: path(span)} if span.key in kept or not span.last else {},
                partial=places.scratch / f"{span.key}.partial" if places.periodic else None,
            )

        saved = {self.units[setup][name] for setup, name in self.saved()}
        kept = saved | {unit for units in self.units.values() for unit in list(units.values())[:-1]}
        for unit, span in self.ends.items():
            if unit in saved:
                need(span)
            if unit not in done and span not in made:
                train(span)
        measurements: list[Job] = []
        for group in self.groups.values():
            left = [unit for unit in group if unit not in done]
            size = min(_CELLS_A_JOB, -(-len(left) * len(self.groups) // workers)) or 1
            for units in (left[start : start + size] for start in range(0, len(left), size)):
                (setup, stage), cells = group[units[0]], [group[unit][0] for unit in units]
                needs = earlier(setup, stage)
                job = Measurement(
                    stage=stage, cells=cells, units=units, cost=len(units), needs=needs
                )
                measurements.append(job)
        seeds = {seed: index for index, seed in enumerate(self.recipe.header.seeds)}
        return sorted([*made.values(), *measurements], key=lambda job: seeds[job.cells[0].seed])

    def _alone(
        self, done: Container[str], stored: Callable[[Path], bool], places: Places
    ) -> Iterator[Job]:
        saved: dict[Setup, dict[str, Path]] = {setup: {} for setup in self.units}
        for setup, name in self.saved():
            saved[setup][name] = places.final(self.units[setup][name])
        for setup, units in self.units.items():
            if not all(unit in done for unit in units.values()) or not all(
                map(stored, saved[setup].values())
            ):
                yield Alone(
                    stage="cells",
                    cells=[setup],
                    units=[*units.values()],
                    cost=1,
                    makes=saved[setup],
                )

    def saved(self) -> Iterator[tuple[Setup, str]]:
        """The stages whose weights go into the result folder."""
        for setup in self.units:
            for name, stage in setup.stages.items():
                if isinstance(stage, Train) and stage.save_weights:
                    yield setup, name


def _until(history: History, step: int) -> History:
    """What decides the steps up to and including `step`."""
    return tuple(change for change in history if change[0] < max(step, 1))
