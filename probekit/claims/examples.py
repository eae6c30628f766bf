"""The examples behind a claim's rows: which repeat an input, and which took part in fitting."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import pandas as pd

from probekit.claims.design import Design, JudgedCell, Place, reporting
from probekit.data.overlap import overlap, with_marks
from probekit.data.splits import Examples, Split
from probekit.data.units import origin_marks, repeated_inputs


@dataclass(frozen=True, eq=False)
class Use:
    """Examples that shaped what is measured."""

    purpose: str
    examples: Split | None = None
    marks: frozenset[str] = frozenset()
    """In place of `examples`, the digests of their inputs."""
    learnt_whole: bool = False
    """The model learnt to predict each of their tokens."""

    @classmethod
    def to_choose(cls, stage: str, examples: Split) -> "Use":
        return cls(f'to choose the setting in "{stage}"', examples)


class Inputs(Protocol):
    """The loaded data. It is asked about the design's own cells and probes."""

    def measured(self, cell: Any, stage: str, /, *probes: Any) -> Split | None:
        """The examples on which these probes run, if there is any data."""

    def uses(self, cell: Any, stage: str, /) -> Iterable[Use]:
        """By the training up to a stage, and by the interventions that act in it or in that training."""

    def uses_of_probe(self, cell: Any, probe: Any, /) -> Iterable[Use]:
        """To fit the artifacts that a probe takes."""

    def tokenizer(self, cell: Any, stage: str, /) -> Any: ...


class ClaimExamples:
    """Sweeps ask the same of the same splits many times, so every answer is remembered."""

    def __init__(self, design: Design, inputs: Inputs) -> None:
        self.design, self.inputs = design, inputs
        self._cells = {cell.id: cell for cell in design.cells}
        self._repeated, self._with_marks = cache(repeated_inputs), cache(with_marks)
        self._marks = cache(lambda split: frozenset(m for _, m in origin_marks(split)))
        self._overlaps: dict[object, list[str]] = {}

    def same_inputs(self, measured: Split, used: Split) -> list[str]:
        """The ids of the measured examples whose input is in `used` too. A corpus is not searched."""
        if not isinstance(measured, Examples) or not isinstance(used, Examples):
            return []
        return self._with_marks(measured, self._marks(used))

    def repeated(self, rows: pd.DataFrame) -> dict[str, str]:
        """For each example of the rows whose input came before, the id of the first that has it."""
        if rows["example"].isna().all():
            return {}
        splits = {split for origin in self._origins(rows) for split in self._measured(*origin)}
        return {name: first for split in splits for name, first in self._repeated(split).items()}

    def are_outputs(self, rows: pd.DataFrame) -> bool:
        """Whether the examples of some of the rows are what an earlier stage generated."""
        return any(cell.stages[stage].source for cell, stage, _ in self._origins(rows))

    def groups_of_repeats(self, places: Iterable[Place]) -> dict[str, dict[str, str]]:
        """By stage and id, a group for the examples that share their input in all these cells."""
        splits: dict[str, set[Split]] = {}
        for cell, stage in places:
            read = [self.inputs.measured(cell, stage, probe) for probe in cell.stages[stage].probes]
            if reporting(cell, stage):
                read.append(self.inputs.measured(cell, stage))
            for split in read:
                if split is not None:
                    splits.setdefault(stage, set()).add(split)
        groups = {}
        for stage, measured in splits.items():
            pairs = set.intersection(*(set(self._repeated(split).items()) for split in measured))
            groups[stage] = {name: f"example {pair[1]}" for pair in pairs for name in pair}
        return groups

    def flattered(self, rows: pd.DataFrame, chosen_on: pd.DataFrame | None) -> str | None:
        """Why the rows are not held out, if they are not."""
        tuning = []
        if chosen_on is not None:
            for cell, stage, metric in self._origins(chosen_on):
                tuning += [Use.to_choose(stage, s) for s in self._measured(cell, stage, metric)]
        named = rows["example"].notna().any() and rows["metric"].iloc[0] not in self.design.derived
        judged = set(rows["example"]) if named else None
        for cell, stage, metric in self._origins(rows):
            if reason := self.overlap(cell, stage, metric, judged, tuning):
                return reason
        return None

    def overlap(
        self,
        cell: JudgedCell,
        stage: str,
        metric: str,
        judged: set[str] | None = None,
        more: Sequence[Use] = (),
    ) -> str | None:
        """`judged` are the ids of the examples that count. Default: all that the stage measures."""
        tokenizer = self.inputs.tokenizer(cell, stage)
        probes = self.design.probes(metric, cell.stages[stage]).values()
        more = [*more, *(use for p in probes for use in self.inputs.uses_of_probe(cell, p))]
        for split in self._measured(cell, stage, metric):
            by_purpose: dict[str, dict[str, None]] = {}
            for use in (*self.inputs.uses(cell, stage), *more):
                for name in self._shared(split, use, tokenizer):
                    if judged is None or name in judged:
                        by_purpose.setdefault(use.purpose, {})[name] = None
            if by_purpose:
                purpose, names = next(iter(by_purpose.items()))
                return (
                    f"{len(names):,} of the {len(judged or split):,} examples were also used "
                    f"{purpose}, or have the row, input or group of one that was, such as example "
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

    def _measured(self, cell: JudgedCell, stage: str, metric: str) -> list[Split]:
        """The examples on which each of a metric's probes runs, or an intervention reports it."""
        probes = self.design.probes(metric, cell.stages[stage]).values()
        splits = [self.inputs.measured(cell, stage, probe) for probe in probes]
        if self.design.reporters(metric, cell, stage):
            splits.append(self.inputs.measured(cell, stage))
        return [split for split in splits if split is not None]

    def _origins(self, rows: pd.DataFrame) -> list[tuple[JudgedCell, str, str]]:
        origins = rows[["cell", "stage", "metric"]].drop_duplicates().itertuples(index=False)
        return [(self._cells[cell], stage, metric) for cell, stage, metric in origins]
