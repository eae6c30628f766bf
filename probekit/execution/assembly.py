"""From what each cell gave in each stage to one result. A failed cell gives no rows at all."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from probekit.digests import digest
from probekit.errors import InputError
from probekit.recipe.cell_spec import CellSpec
from probekit.recipe.recipe import Recipe
from probekit.results.artifacts import Artifact, unpack
from probekit.results.columns import OUTPUT_COLUMNS, ROW_COLUMNS
from probekit.results.result import FORMAT, Result
from probekit.results.tables import METRIC_COLUMNS, frame_of
from probekit.results.verdicts import Evidence, Judge, holm
from probekit.stages.record import Failure, Record


@dataclass(frozen=True)
class Course:
    """How one cell went."""

    spec: CellSpec
    stages: Mapping[str, Record | Failure]
    events: Sequence[Mapping[str, Any]]
    reused: bool


def assemble(
    recipe: Recipe, courses: Sequence[Course], facts: Mapping[str, Any], files: Path | None
) -> tuple[Result, list[dict[str, Any]]]:
    """The result, and its generated texts as they are stored."""
    axes = recipe.axes
    cells: list[dict[str, Any]] = []
    rows: list[dict[str, Any]] = []
    outputs: list[dict[str, Any]] = []
    made: dict[int, tuple[Record, str, list[str]]] = {}
    for course in courses:
        spec = course.spec
        records = {name: each for name, each in course.stages.items() if isinstance(each, Record)}
        failure = next((each for each in course.stages.values() if isinstance(each, Failure)), None)
        failure = failure or _clash(list(records.values()), axes)
        cells.append(_entry(course, records, failure))
        for stage, record in () if failure else records.items():
            where = {"cell": cells[-1]["id"], "arm": spec.arm, "seed": spec.seed, "stage": stage}
            rows += [where | row | dict(spec.axes) for row in record.rows]
            if record.artifacts or record.findings:
                made.setdefault(id(record), (record, stage, []))[2].append(cells[-1]["id"])
            point = {name: spec.axes.get(name) for name in axes}
            outputs += _outputs(record, where, point)
    metrics = frame_of(rows, (*METRIC_COLUMNS, *axes))
    run = {"format": FORMAT, **facts, "axes": axes, "cells": cells, "claims": [], "problems": []}
    notes = (
        note
        for c in courses
        for r in c.stages.values()
        if isinstance(r, Record)
        for note in r.notes
    )
    run["notes"] = list(dict.fromkeys([*run.get("notes", ()), *notes]))
    kept = {name for cell in recipe.cells for stage in cell.stages.values() for name in stage.keep}
    for recovered in recipe.recovered:
        try:
            metrics = pd.concat([metrics, recovered.rows(metrics, kept)], ignore_index=True)
        except InputError as error:
            run["problems"].append(f"{recipe.places[id(recovered)]}: {error}")
    judge = Judge(metrics, recipe.cells, {c["id"] for c in cells if c["status"] == "failed"})
    evidence = []
    for claim in recipe.claims:
        try:
            evidence.append(judge.evidence(claim))
        except InputError as error:
            evidence.append(Evidence.none(claim, str(error), faulty=True))
            run["problems"].append(f"{recipe.places[id(claim)]}: {error}")
    run["correction"] = correction = recipe.header.correction
    run["claims"] = holm(evidence) if correction == "holm" else [e.verdict() for e in evidence]
    artifacts: dict[str, Artifact] = {}
    for record, stage, ids in made.values():
        for name, packed in record.artifacts.items():
            entry = _artifact_entry(artifact := unpack(name, packed, files), stage, ids, artifacts)
            run.setdefault("artifacts", []).append(entry)
            artifacts[entry["file"]] = artifact
    result = Result(run, metrics, outputs, recipe.analyses, artifacts=artifacts)
    for record, stage, ids in made.values():
        whose = f"Stage {stage}, cell {ids[0]}{f' and {len(ids) - 1} more' * bool(ids[1:])}."
        result.shown += [
            f | {"caption": f"{f['caption']} {whose}".strip()} for f in record.findings
        ]
    return result, outputs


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


def _clash(records: Sequence[Record], axes: Sequence[str]) -> Failure | None:
    columns = set[str]().union(*(row for record in records for row in record.rows))
    for name in columns.intersection(axes):
        return Failure(f'"{name}" is both an axis and a column of a probe. Rename the axis.')
    return None


def _entry(
    course: Course, records: Mapping[str, Record], failure: Failure | None
) -> dict[str, Any]:
    spec = course.spec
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
    record: Record, where: Mapping[str, Any], point: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Each text with its measures: the metrics that have one value for each example."""
    measures: dict[str, dict[str, float]] = {}
    for row in record.rows if record.outputs else ():
        if (
            "example" in row
            and row.keys() <= set(ROW_COLUMNS)
            and row["metric"] not in OUTPUT_COLUMNS
        ):
            measures.setdefault(row["example"], {})[row["metric"]] = row["value"]
    named = ({**where, "example": output["example"], **point} for output in record.outputs)
    return [
        name | output | measures.get(output["example"], {}) | name
        for name, output in zip(named, record.outputs, strict=True)
    ]
