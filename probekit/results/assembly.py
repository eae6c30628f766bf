"""From what each cell gave in each stage to one result. A failed cell gives no rows at all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from probekit.errors import InputError
from probekit.recipe.recipe import Recipe
from probekit.recipe.setup import Setup
from probekit.results.claims import Judge, undecided
from probekit.results.frames import METRIC_COLUMNS, frame_of
from probekit.results.result import FORMAT, Result
from probekit.stages.record import OUTPUT_COLUMNS, ROW_COLUMNS, Failure, Record


@dataclass(frozen=True)
class Course:
    """How one cell went."""

    setup: Setup
    stages: Mapping[str, Record | Failure]
    events: Sequence[Mapping[str, Any]]
    reused: bool


def assemble(recipe: Recipe, courses: Sequence[Course], facts: Mapping[str, Any]) -> Result:
    axes = recipe.axes
    cells: list[dict[str, Any]] = []
    rows: list[dict[str, Any]] = []
    outputs: list[dict[str, Any]] = []
    for course in courses:
        setup = course.setup
        records = {name: each for name, each in course.stages.items() if isinstance(each, Record)}
        failure = next((each for each in course.stages.values() if isinstance(each, Failure)), None)
        failure = failure or _clash(list(records.values()), axes)
        cells.append(_entry(course, records, failure))
        for stage, record in () if failure else records.items():
            where = {"cell": cells[-1]["id"], "arm": setup.arm, "seed": setup.seed, "stage": stage}
            rows += [where | row | dict(setup.axes) for row in record.rows]
            point = {name: setup.axes.get(name) for name in axes}
            outputs += _outputs(record, where, point)
    metrics = frame_of(rows, (*METRIC_COLUMNS, *axes))
    run = {"format": FORMAT, **facts, "axes": axes, "cells": cells, "claims": [], "problems": []}
    judge = Judge(metrics, recipe.cells, {c["id"] for c in cells if c["status"] == "failed"})
    for claim in recipe.claims:
        try:
            run["claims"].append(judge.verdict(claim))
        except InputError as error:
            run["claims"].append(undecided(claim, str(error), faulty=True))
            run["problems"].append(f"{recipe.places[id(claim)]}: {error}")
    return Result(run, metrics, outputs, recipe.analyses)


def _clash(records: Sequence[Record], axes: Sequence[str]) -> Failure | None:
    columns = set[str]().union(*(row for record in records for row in record.rows))
    for name in columns.intersection(axes):
        return Failure(f'"{name}" is both an axis and a column of a probe. Rename the axis.')
    return None


def _entry(
    course: Course, records: Mapping[str, Record], failure: Failure | None
) -> dict[str, Any]:
    setup = course.setup
    return {
        "id": setup.id,
        "arm": setup.arm,
        "seed": setup.seed,
        "axes": dict(setup.axes),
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
