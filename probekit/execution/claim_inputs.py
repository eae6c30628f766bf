"""What claims are told of the loaded data: which examples are measured, and which were used before."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from probekit.claims.examples import Use
from probekit.components.architectures import Live
from probekit.components.artifact_source import ArtifactSource, awaited, fitted_inputs
from probekit.components.probes import Answering, Probe, Readout, artifact_name
from probekit.data.splits import Examples, Split
from probekit.execution.resources import Resources
from probekit.ground.options import Component
from probekit.model import runner_of
from probekit.recipe.cell_spec import CellSpec
from probekit.results.artifacts import Artifact
from probekit.runner.building import builds
from probekit.runner.open_blocks import acting_on
from probekit.stages.record import Record


class ClaimInputs:
    def __init__(self, resources: Resources, records: Iterable[Record] = ()) -> None:
        """`records` say which splits the interventions were built from. One may have remembered what
        it read for another cell, so what any cell's read counts for all."""
        self._resources = resources
        self._read: dict[str, set[str]] = {}
        for record in records:
            for name, splits in record.splits_read.items():
                self._read.setdefault(name, set()).update(splits)
        self._measured: dict[object, Split | None] = {}
        self._fitted: dict[object, Sequence[Split]] = {}
        self._saved = cache(lambda path: fitted_inputs(Artifact.load(path)))
        self._reading = cache(Split.reading)

    def tokenizer(self, spec: CellSpec, stage: str) -> object:
        return self._resources.tokenizer(spec) or self._resources.data(spec, stage).tokenizer

    def measured(self, spec: CellSpec, stage: str, *probes: Probe) -> Split | None:
        options, data = spec.stages[stage], self._resources.data(spec, stage)
        key = id(options), id(data), *map(id, probes)  # most cells share them
        if key not in self._measured:
            cell = options.cell_for(self._resources.cell(spec, stage, None), *probes)
            self._measured[key] = cell.examples if data.splits else None
        return self._measured[key]

    def uses(self, spec: CellSpec, stage: str) -> Iterator[Use]:
        stages = [*spec.trained_before(stage), stage]
        for name in stages:
            trained = spec.stages[name].trained_on(self._resources.data(spec, name))
            if trained is not None:
                # An objective that can score answers, and is given none, scores the inputs themselves.
                objective = spec.stages[name].training_objective
                whole = isinstance(objective, Answering) and not objective.answer_columns()
                yield Use(f'for training in "{name}"', trained, learnt_whole=whole)
                for column in _source_columns(spec, name, trained):
                    yield Use(f'for training in "{name}"', self._reading(trained, column))
        if isinstance(spec.model, Live):
            yield from self._uses_of_open_blocks(spec.model)
        acting = dict.fromkeys(name for earlier in stages for name in spec.acting(earlier))
        for name in acting:
            yield from self._uses_of(spec, name, stages)
        reading = (*stages, *map(spec.first_stage, acting))
        for source in dict.fromkeys(filter(None, (spec.stages[name].source for name in reading))):
            yield from self.uses(spec, source)
            for probe in spec.stages[source].probes:  # its scores may have chosen the rows
                yield from self.uses_of_probe(spec, probe)

    def _uses_of(self, spec: CellSpec, name: str, stages: Sequence[str]) -> Iterator[Use]:
        for fitted, split in self.fits(spec, name):
            yield Use(f"to fit {fitted}", split)
        for stage in spec.makers(name):
            yield from self._uses_behind(spec, stage)
        if marks := _trained_inputs(spec, name):
            yield Use(f"to train the saved module of {name}", marks=marks)
        turned = [spec.turned[name, stage] for stage in stages if (name, stage) in spec.turned]
        for option in (value for item in (spec.interventions[name], *turned) for _, value in item):
            if isinstance(option, ArtifactSource) and not option.maker:
                yield Use(f"to fit the artifact of {name}", marks=self._marks(option))

    def _uses_of_open_blocks(self, live: Live) -> Iterator[Use]:
        """A plugin that does not say what it fits may have read any split that its block was given."""
        for runner, (name, item, data, _) in acting_on(runner_of(live.model)):
            for _, option in item:
                if isinstance(option, ArtifactSource):
                    yield Use(f"to fit the artifact of {name}", marks=self._marks(option))
            if not builds(item):
                continue
            key = id(item), data
            if key not in self._fitted:
                splits = item.fitted_on(data)
                self._fitted[key] = list(data.splits.values()) if splits is None else splits
            yield from (Use(f"to fit {name}", split) for split in self._fitted[key])
            if (kept := runner.added.kept(name)) and kept.fitted_on:
                yield Use(f"to train the saved module of {name}", marks=kept.fitted_on)

    def _marks(self, option: ArtifactSource) -> frozenset[str]:
        return self._saved(option.path) if option.path else fitted_inputs(option.given)

    def uses_of_probe(self, spec: CellSpec, probe: Probe) -> Iterator[Use]:
        for fitted, split in self.fits_of_artifacts(spec, probe):
            yield Use(f"to fit {fitted}", split)
        for _, option in probe:
            if isinstance(option, ArtifactSource) and option.stage:
                yield from self._uses_behind(spec, option.stage)
            elif isinstance(option, ArtifactSource):
                yield Use(f"to fit the artifact of {probe.use}", marks=self._marks(option))

    def _uses_behind(self, spec: CellSpec, maker: str) -> Iterator[Use]:
        """All that shaped a stage's artifacts, but for the examples of that stage itself."""
        yield from self.uses(spec, maker)
        for probe in spec.stages[maker].probes:
            if probe.makes:
                yield from self.uses_of_probe(spec, probe)

    def fits(self, spec: CellSpec, name: str) -> list[tuple[str, Split]]:
        """What is fitted for an intervention, and on which examples."""
        item = spec.interventions[name]
        data = self._resources.cell(spec, spec.first_stage(name), None).data
        splits = item.fitted_on(data)
        if splits is None:
            splits = [
                split for key, split in data.splits.items() if key in self._read.get(name, ())
            ]
        return [(name, split) for split in splits] + self.fits_of_artifacts(spec, item)

    def fits_of_artifacts(self, spec: CellSpec, item: Component) -> list[tuple[str, Split]]:
        """The same, of the artifacts that a plugin takes from earlier stages."""
        fits: list[tuple[str, Split]] = []
        for option in awaited(item).values():
            stage, _, artifact = str(option.maker).rpartition(".")
            options, cell = spec.stages[stage], self._resources.cell(spec, stage, None)
            for probe in _makers(artifact, options.probes):
                key = id(options), id(probe), cell.data
                if key not in self._fitted:  # the same splits, so that overlaps are found once
                    self._fitted[key] = probe.fitted_on(options.cell_for(cell, probe))
                fits += [(str(option.maker), split) for split in self._fitted[key]]
        return fits


def _source_columns(spec: CellSpec, stage: str, trained: Split) -> list[str]:
    """The columns of further prompts that a stage's interventions run the model on."""
    if not isinstance(trained, Examples):
        return []
    sources = (vars(item).get("source") for item in spec.acting(stage).values())
    return [column for column in sources if isinstance(column, str) and trained.has(column)]


def _trained_inputs(spec: CellSpec, name: str) -> frozenset[str] | None:
    """Of saved weights, whether the recipe names them or they were loaded onto its model."""
    if name in spec.saved:
        return spec.saved[name].fitted_on
    if name in spec.untrained:
        return None
    if isinstance(spec.model, Live) and builds(spec.interventions[name]):
        kept = runner_of(spec.model.model).added.kept(name)
        return kept.fitted_on if kept else None
    return None


def _makers(artifact: str, probes: Sequence[Probe]) -> list[Probe]:
    """The probe that says it makes the artifact; else those that do not say what they make."""
    named = [p for p in probes if any(artifact_name(p, name) == artifact for name in p.makes or ())]
    return named or [p for p in probes if p.makes is None and not isinstance(p, Readout)]
