"""From what each cell gave in each stage to one result. A failed cell gives no rows at all."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from probekit.claims.examples import ClaimExamples
from probekit.claims.judging import scales_of, verdicts, with_recovered
from probekit.claims.scales import stored_scales
from probekit.claims.verdicts import Judge
from probekit.data.data import Data
from probekit.data.splits import Examples
from probekit.execution.resources import Resources
from probekit.ground.digests import digest
from probekit.recipe.cell_spec import CellSpec
from probekit.recipe.disclosure import Disclosure
from probekit.recipe.recipe import Recipe
from probekit.results.artifacts import Artifact, unpack
from probekit.results.reserved import OUTPUT_COLUMNS, ROW_COLUMNS
from probekit.results.result import FORMAT, Result
from probekit.results.tables import METRIC_COLUMNS, frame_of
from probekit.stages.record import Failure, Record

Finished = Sequence[tuple[CellSpec, str, Record]]
"""Records, each after its cell and its stage."""


@dataclass(frozen=True)
class Course:
    """How one cell went."""

    spec: CellSpec
    stages: Mapping[str, Record | Failure]
    events: Sequence[Mapping[str, Any]]
    reused: bool

    @cached_property
    def records(self) -> dict[str, Record]:
        return {name: each for name, each in self.stages.items() if isinstance(each, Record)}


def assemble(
    recipe: Recipe,
    resources: Resources,
    courses: Sequence[Course],
    facts: Mapping[str, Any],
    files: Path | None,
) -> tuple[Result, list[dict[str, Any]]]:
    """The result, and its generated texts as they are stored."""
    axes = recipe.axes
    own = [course for course in courses if not course.spec.nudged]
    failures = {course.spec: found for course in own if (found := _failure(course, axes))}
    told = _as_stored(failures, recipe.disclosure, resources)
    cells = [_entry(course, told.get(course.spec)) for course in own]
    finished = [
        (course.spec, stage, record)
        for course, cell in zip(own, cells, strict=True)
        if cell["status"] == "ok"
        for stage, record in course.records.items()
    ]
    nudged = [
        (replace(course.spec, nudged=None), stage, record)
        for course in courses
        for stage, record in course.records.items()
        if stage == course.spec.nudged
    ]
    examples = ClaimExamples(recipe, resources, (record for _, _, record in finished))
    problems: list[str] = []
    metrics = with_recovered(recipe, _table(finished, axes, examples), problems)
    judge = Judge(
        metrics,
        [course.spec for course in own],
        {cell["id"] for cell in cells if cell["status"] == "failed"},
        scales_of(finished),
        examples,
        with_recovered(recipe, _table(nudged, axes, examples)),
        {(replace(c.spec, nudged=None).id, c.spec.nudged) for c in courses if c.spec.nudged},
    )
    run = {"format": FORMAT, **facts, "axes": axes, "cells": cells}
    run |= verdicts(recipe, judge, problems) | {"scales": stored_scales(judge.scales)}
    notes = (note for course in own for record in course.records.values() for note in record.notes)
    run["notes"], run["problems"] = [*run.get("notes", ()), *notes], problems
    outputs = [output for done in finished for output in _outputs(*done, axes)]
    run["shown_columns"] = _named_columns(recipe, set[str]().union(*outputs))
    _disclose(run, recipe.disclosure)
    artifacts, shown = _made(finished, run, files)
    result = Result(run, metrics, outputs, recipe.analyses, artifacts=artifacts)
    result.shown, result.withhold = shown, recipe.disclosure.failure
    result.failures = {spec.id: (each.message, each.traceback) for spec, each in failures.items()}
    return result, outputs


def _where(spec: CellSpec, stage: str) -> dict[str, Any]:
    return {"cell": spec.id, "arm": spec.arm, "seed": spec.seed, "stage": stage}


def _table(finished: Finished, axes: Sequence[str], examples: ClaimExamples) -> pd.DataFrame:
    """Examples that share an input, and have no group, get one."""
    by_example = [(spec, stage) for spec, stage, record in finished if record.has_examples]
    groups, rows = examples.groups_of_repeats(by_example), []
    for spec, stage, record in finished:
        where, repeats = _where(spec, stage), groups.get(stage, {})
        for row in record.rows:
            rows.append(where | row | {"value": float(row["value"]), **spec.axes})
            if row.get("example") in repeats:
                rows[-1].setdefault("group", repeats[row["example"]])
    return frame_of(rows, (*METRIC_COLUMNS, *axes))


def _disclose(run: dict[str, Any], disclosure: Disclosure) -> None:
    for key in ("notes", "problems"):
        run[key] = list(map(disclosure.message, dict.fromkeys(run[key])))
    run["claims"] = [
        disclosure.settings(claim) | {"reason": disclosure.message(claim["reason"])}
        for claim in run["claims"]
    ]


def _named_columns(recipe: Recipe, present: set[str]) -> list[str]:
    """The columns of the data that the report may show beside generated texts."""
    stages = {id(stage): stage for spec in recipe.cells for stage in spec.stages.values()}
    names = {"reference", *(name for stage in stages.values() for name in stage.keep)}
    for source in {id(spec.data): spec.data for spec in recipe.cells if spec.data}.values():
        names |= source.model_fields_set & {"label", "group"}
    for analysis in recipe.analyses:
        names |= {value for _, value in analysis if isinstance(value, str)}
    return sorted(names & present)


def _made(
    finished: Finished, run: dict[str, Any], files: Path | None
) -> tuple[dict[str, Artifact], list[dict[str, Any]]]:
    """The probes' artifacts, which this lists in `run`, and their findings."""
    made: dict[int, tuple[Record, str, list[str]]] = {}
    for spec, stage, record in finished:
        if record.artifacts or record.findings:
            made.setdefault(id(record), (record, stage, []))[2].append(spec.id)
    artifacts: dict[str, Artifact] = {}
    shown = []
    for record, stage, ids in made.values():
        for name, packed in record.artifacts.items():
            entry = _artifact_entry(artifact := unpack(name, packed, files), stage, ids, artifacts)
            run.setdefault("artifacts", []).append(entry)
            artifacts[entry["file"]] = artifact
        more = f" and {len(ids) - 1} more" if ids[1:] else ""
        whose = f"Stage {stage}, cell {ids[0]}{more}."
        shown += [f | {"caption": f"{f['caption']} {whose}".strip()} for f in record.findings]
    return artifacts, shown


def _artifact_entry(
    artifact: Artifact, stage: str, cells: list[str], files: Collection[str]
) -> dict[str, Any]:
    """Its file gets a name that none of `files` has, even where case does not count."""
    name = re.sub(r"[^\w.=-]+", "-", f"{stage}.{artifact.name}")[:60]
    if any(file.lower() == f"artifacts/{name.lower()}.safetensors" for file in files):
        name += f"-{digest(stage, artifact.name, cells[0])[:8]}"
    folder = artifact.folder and f"{artifact.folder.parent.name}/{artifact.folder.name}"
    where = {"file": f"artifacts/{name}.safetensors", "folder": folder}
    return {"name": artifact.name, "stage": stage, **where, "cells": cells}


def _failure(course: Course, axes: Sequence[str]) -> Failure | None:
    for outcome in course.stages.values():
        if isinstance(outcome, Failure):
            return outcome
    columns = set[str]().union(*(row for record in course.records.values() for row in record.rows))
    for name in columns.intersection(axes):
        return Failure(f'"{name}" is both an axis and a column of a probe. Rename the axis.')
    return None


def _as_stored(
    failures: Mapping[CellSpec, Failure], disclosure: Disclosure, resources: Resources
) -> dict[CellSpec, Failure]:
    loaded = {id(data): data for spec in failures for data in _data_of(spec, resources)}
    tables = [
        s for data in loaded.values() for s in data.splits.values() if isinstance(s, Examples)
    ]
    unnamed = disclosure.unnamed(chain(*tables))  # an error may quote a whole example
    stored = {
        failure: Failure(*(disclosure.failure(text, unnamed) for text in astuple(failure)))
        for failure in set(failures.values())
    }
    return {spec: stored[failure] for spec, failure in failures.items()}


def _data_of(spec: CellSpec, resources: Resources) -> list[Data]:
    return [resources.data(spec, stage) for stage in spec.stages]


def _entry(course: Course, failure: Failure | None) -> dict[str, Any]:
    spec, records = course.spec, course.records
    return {
        "id": spec.id,
        "arm": spec.arm,
        "seed": spec.seed,
        "axes": dict(spec.axes),
        "status": "failed" if failure else "ok",
        "error": failure and failure.message,
        "traceback": failure and failure.traceback,
        "seconds": round(sum(record.seconds for record in records.values()), 4),
        "reused": course.reused,
        "fires": {stage: record.fires for stage, record in records.items() if record.fires},
        "events": course.events,
    }


def _outputs(
    spec: CellSpec, stage: str, record: Record, axes: Sequence[str]
) -> list[dict[str, Any]]:
    """Each text with its measures: the metrics that have one value for each example."""
    if not record.outputs:
        return []
    where, point = _where(spec, stage), {name: spec.axes.get(name) for name in axes}
    measures: dict[str, dict[str, float]] = {}
    for row in record.rows:
        if (
            "example" in row
            and row.keys() <= set(ROW_COLUMNS)
            and row["metric"] not in OUTPUT_COLUMNS
        ):
            measures.setdefault(row["example"], {})[row["metric"]] = float(row["value"])
    named = ({**where, "example": output["example"], **point} for output in record.outputs)
    return [
        name | output | measures.get(output["example"], {}) | name
        for name, output in zip(named, record.outputs, strict=True)
    ]
