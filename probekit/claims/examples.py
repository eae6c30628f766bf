"""The examples behind a claim's rows: which repeat an input, and which took part in fitting."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import pandas as pd

from probekit.claims.checks import probes_of
from probekit.components.artifact_source import ArtifactSource, awaited, fitted_inputs
from probekit.components.probes import Answering, Probe, Readout, artifact_name
from probekit.data.overlap import overlap, with_marks
from probekit.data.splits import Split
from probekit.data.units import repeated_inputs
from probekit.execution.resources import Resources
from probekit.recipe.cell_spec import CellSpec
from probekit.recipe.recipe import Recipe
from probekit.results.artifacts import Artifact
from probekit.stages.record import Record
from probekit.stages.train import Train


@dataclass(frozen=True, eq=False)
class Use:
    """Examples that shaped what is measured."""

    purpose: str
    examples: Split | None = None
    marks: frozenset[str] = frozenset()
    """In place of `examples`, the digests of their inputs."""
    learnt_whole: bool = False
    """The model learnt to predict each of their tokens."""


class ClaimExamples:
    def __init__(
        self, recipe: Recipe, resources: Resources, records: Iterable[Record] = ()
    ) -> None:
        """`records` say which splits the interventions were built from. One may have remembered what
        it read for another cell, so what any cell's read counts for all."""
        self._resources = resources
        self._read: dict[str, set[str]] = {}
        for record in records:
            for name, splits in record.splits_read.items():
                self._read.setdefault(name, set()).update(splits)
        self._cells = {spec.id: spec for spec in recipe.cells}
        self._derived = {each.name: each.metric for each in recipe.recovered}
        self._repeated, self._with_marks = cache(repeated_inputs), cache(with_marks)
        self._overlaps: dict[object, list[str]] = {}
        self._saved = cache(lambda path: fitted_inputs(Artifact.load(path)))

    def repeated(self, rows: pd.DataFrame) -> dict[str, str]:
        """For each example of the rows whose input came before, the id of the first that has it."""
        if rows["example"].isna().all():
            return {}
        splits = {split for place in self._places(rows) for split in self.measured(*place)}
        return {name: first for split in splits for name, first in self._repeated(split).items()}

    def groups_of_repeats(
        self, places: Iterable[tuple[CellSpec, str]]
    ) -> dict[str, dict[str, str]]:
        """By stage and id, a group for the examples that share their input in all these cells."""
        splits: dict[str, set[Split]] = {}
        seen = {
            (id(spec.model), id(spec.data), id(spec.stages), s): (spec, s) for spec, s in places
        }
        for spec, stage in seen.values():
            cell, options = self._resources.cell(spec, stage, None), spec.stages[stage]
            if cell.data.splits:
                own = (options.cell_for(cell, probe).examples for probe in options.probes)
                splits.setdefault(stage, set()).update(own)
        groups = {}
        for stage, examples in splits.items():
            shared = [set(self._repeated(split).items()) for split in examples]
            pairs = set.intersection(*shared) if shared else set()
            groups[stage] = {name: f"example {pair[1]}" for pair in pairs for name in pair}
        return groups

    def flattered(self, rows: pd.DataFrame, chosen_on: pd.DataFrame | None) -> str | None:
        """Why the rows are not held out, if they are not."""
        tuning = [
            Use(f'to choose the setting in "{stage}"', split)
            for spec, stage, metric in ([] if chosen_on is None else self._places(chosen_on))
            for split in self.measured(spec, stage, metric)
        ]
        named = rows["example"].notna().any() and rows["metric"].iloc[0] not in self._derived
        judged = set(rows["example"]) if named else None
        for spec, stage, metric in self._places(rows):
            if reason := self.overlap(spec, stage, metric, judged, tuning):
                return reason
        return None

    def overlap(
        self,
        spec: CellSpec,
        stage: str,
        metric: str,
        judged: set[str] | None = None,
        more: Sequence[Use] = (),
    ) -> str | None:
        """`judged` are the ids of the examples that count. Default: all that the stage measures."""
        tokenizer = self._resources.tokenizer(spec) or self._resources.data(spec, stage).tokenizer
        for split in self.measured(spec, stage, metric):
            found: dict[str, dict[str, None]] = {}
            for use in (*self._uses(spec, stage), *more):
                for name in self._shared(split, use, tokenizer):
                    if judged is None or name in judged:
                        found.setdefault(use.purpose, {})[name] = None
            for purpose, names in found.items():
                return (
                    f"{len(names):,} of the {len(judged or split):,} examples were also used "
                    f"{purpose}, or have the input or group of one that was, such as example "
                    f"{next(iter(names))}. Judge on held-out examples only."
                )
        return None

    def _shared(self, measured: Split, use: Use, tokenizer: Any) -> list[str]:
        if use.examples is None:
            return self._with_marks(measured, use.marks)
        key = measured, use.examples, use.learnt_whole
        if key not in self._overlaps:
            self._overlaps[key] = overlap(measured, use.examples, tokenizer, use.learnt_whole)
        return self._overlaps[key]

    def measured(self, spec: CellSpec, stage: str, metric: str) -> list[Split]:
        """The examples on which a metric's probes run."""
        cell, options = self._resources.cell(spec, stage, None), spec.stages[stage]
        probes = probes_of(self._derived.get(metric, metric), options).values()
        return [options.cell_for(cell, p).examples for p in probes] if cell.data.splits else []

    def _places(self, rows: pd.DataFrame) -> list[tuple[CellSpec, str, str]]:
        places = rows[["cell", "stage", "metric"]].drop_duplicates().itertuples(index=False)
        return [(self._cells[cell], stage, metric) for cell, stage, metric in places]

    def _uses(self, spec: CellSpec, stage: str) -> Iterator[Use]:
        """By the training up to a stage, and by the interventions that act in it or in that training."""
        stages = [*spec.trained_before(stage), stage]
        for name in stages:
            options = spec.stages[name]
            if isinstance(options, Train) and (options.steps or options.passes):
                trained = options.examples(self._resources.data(spec, name))
                yield Use(
                    f'for training in "{name}"', trained, learnt_whole=_learns_inputs(options)
                )
        for name in dict.fromkeys(name for each in stages for name in spec.acting(each)):
            yield from self._uses_of(spec, name)

    def _uses_of(self, spec: CellSpec, name: str) -> Iterator[Use]:
        item = spec.interventions[name]
        read = self._read.get(name, ())
        for fitted, split in fits_of(spec, name, self._resources, read):
            yield Use(f"to fit {fitted}", split)
        for stage in spec.makers(name):
            yield from self._uses(spec, stage)
        for source in vars(item).values():
            if isinstance(source, ArtifactSource) and not source.maker:
                marks = self._saved(source.path) if source.path else fitted_inputs(source.given)
                yield Use(f"to fit the artifact of {name}", marks=marks)


def fits_of(
    spec: CellSpec, name: str, resources: Resources, read: Collection[str] = ()
) -> list[tuple[str, Split]]:
    """What is fitted for an intervention, and on which examples. `read` are the splits that its
    `build` asked for."""
    item, data = spec.interventions[name], resources.cell(spec, spec.first_stage(name), None).data
    own = item.fitted_on(data)
    if own is None:
        own = [split for key, split in data.splits.items() if key in read]
    found = [(name, split) for split in own]
    for source in awaited(item).values():
        stage, _, artifact = str(source.maker).rpartition(".")
        options, cell = spec.stages[stage], resources.cell(spec, stage, None)
        for probe in _makers(artifact, options.probes):
            splits = probe.fitted_on(options.cell_for(cell, probe))
            found += [(str(source.maker), split) for split in splits]
    return found


def _learns_inputs(stage: Train) -> bool:
    """An objective that can score answers, and is given none, scores the inputs themselves."""
    return isinstance(stage.objective, Answering) and not stage.objective.answer_columns()


def _makers(artifact: str, probes: Sequence[Probe]) -> list[Probe]:
    """The probe that says it makes the artifact; else those that do not say what they make."""
    named = [p for p in probes if any(artifact_name(p, own) == artifact for own in p.makes or ())]
    return named or [p for p in probes if p.makes is None and not isinstance(p, Readout)]
