"""From what each cell gave in each stage to one result. A failed cell gives no rows at all."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import astuple, replace
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from probekit.claims import unscored
from probekit.claims.design import Design
from probekit.claims.examples import ClaimExamples
from probekit.claims.verdicts import Judge, scales_of, verdicts, with_recovered
from probekit.data.data import loaded_splits
from probekit.data.splits import Examples
from probekit.execution import explaining
from probekit.execution.claim_inputs import ClaimInputs
from probekit.execution.feeding import count_kept
from probekit.execution.pictures import probe_pictures
from probekit.execution.plan import Plan
from probekit.execution.provenance import events
from probekit.execution.resources import Resources
from probekit.ground.digests import digest
from probekit.ground.words import first_few
from probekit.recipe.cell_spec import CellSpec
from probekit.recipe.disclosure import Disclosure
from probekit.recipe.recipe import Recipe
from probekit.report.definitions import mentioned_metrics
from probekit.report.findings import Table, as_data
from probekit.results.artifacts import Artifact, unpack
from probekit.results.manifest import FORMAT
from probekit.results.matrices import metrics_in, with_matrices
from probekit.results.reserved import METRIC_COLUMNS, OUTPUT_COLUMNS, ROW_COLUMNS
from probekit.results.result import Analyser, Result
from probekit.results.tables import frame_of
from probekit.stages.record import Failure, Outcome, Record

Finished = Sequence[tuple[CellSpec, str, Record]]
"""Records, each after its cell and its stage."""


def assemble(
    plan: Plan,
    outcomes: dict[str, Outcome],
    reused: set[str],
    facts: dict[str, Any],
    files: Path | None,
) -> tuple[Result, list[dict[str, Any]]]:
    """The result, and its generated texts as they are stored. `outcomes` come by their keys, and
    `reused` holds the keys of those that an earlier run made."""
    keys = {spec.id: own for spec, own in plan.record_keys.items()}
    scheduled = {spec.id: events(plan, spec) for spec in plan.record_keys}  # it needs no outputs
    with plan.resources.with_outputs(lambda spec, stage: outcomes[keys[spec.id][stage]]):
        return _assembled(plan, outcomes, reused, facts, files, scheduled)


def _assembled(
    plan: Plan,
    outcomes: dict[str, Outcome],
    reused: set[str],
    facts: dict[str, Any],
    files: Path | None,
    scheduled: Mapping[str, list[dict[str, Any]]],
) -> tuple[Result, list[dict[str, Any]]]:
    recipe, resources, records = plan.recipe, plan.resources, dict[CellSpec, dict[str, Record]]()
    axes, design, disclosure = recipe.axes, recipe.design, recipe.disclosure
    failures: dict[CellSpec, Failure] = {}
    for spec, keys in plan.record_keys.items():
        ends = {stage: outcomes[key] for stage, key in keys.items()}
        records[spec] = {stage: end for stage, end in ends.items() if isinstance(end, Record)}
        if not spec.nudged and (failure := _failure(ends.values(), axes)):
            failures[spec] = failure
    stated = [spec for spec in records if not spec.nudged]
    told = _as_stored(failures, disclosure, resources)
    cells = [_entry(plan, spec, records[spec], told.get(spec), reused) for spec in stated]
    for spec, entry in zip(stated, cells, strict=True):
        entry |= {"events": scheduled[spec.id], **_kept(resources, spec, records[spec])}
    finished = [
        (spec, stage, record)
        for spec in stated
        if spec not in failures
        for stage, record in records[spec].items()
    ]
    distinct = {id(record): (spec, stage, record) for spec, stage, record in finished}
    examples = ClaimExamples(design, ClaimInputs(resources, (r for *_, r in distinct.values())))
    problems: list[str] = []
    metrics = with_recovered(design, _table(finished, examples), problems)
    scales = scales_of((spec, stage, record.rows) for spec, stage, record in distinct.values())
    judged = _with_claimed_matrices(metrics, design, finished, cells, files)
    judge = Judge(judged, design.cells, {spec.id for spec in failures}, scales, examples)
    # Cells that were measured again, with their rounding disturbed.
    nudged = [(replace(s, nudged=None), s.nudged, records[s]) for s in records if s.nudged]
    if nudged:
        again = [(spec, stage, done[stage]) for spec, stage, done in nudged if stage in done]
        judge.nudged = with_recovered(design, _table(again, examples), problems=[])
        judge.nudged = _with_claimed_matrices(judge.nudged, design, again, cells, files)
        judge.narrow = {(spec.id, stage) for spec, stage, _ in nudged}
    run = {"format": FORMAT, **facts, "axes": axes, "cells": cells}
    run |= verdicts(design, judge, problems)
    run["notes"] = [*run["notes"], *unscored.notes(metrics)]
    notes = (note for spec in stated for record in records[spec].values() for note in record.notes)
    for key, texts in {"notes": [*run["notes"], *notes], "problems": problems}.items():
        run[key] = list(map(disclosure.message, dict.fromkeys(texts)))
    run["claims"] = [
        disclosure.settings(claim) | {"reason": disclosure.message(claim["reason"])}
        for claim in run["claims"]
    ]
    outputs = [output for done in finished for output in _outputs(*done, axes)]
    run["shown_columns"] = _named_columns(recipe, set[str]().union(*outputs))
    salvaged = [(s, name, done) for s in failures for name, done in records[s].items()]
    artifacts, shown = _made(finished, salvaged, run, files)
    run["outline"] = explaining.outline(recipe)
    run["definitions"] = explaining.definitions(recipe, mentioned_metrics(run, metrics["metric"]))
    analyses: list[Analyser] = [*probe_pictures(recipe, run), *recipe.analyses]
    result = Result(run, metrics, outputs, analyses, artifacts, withhold=disclosure.failure)
    result.shown = [*_kept_rows(cells), *shown]
    result.failures = {spec.id: (f.message, f.traceback) for spec, f in failures.items()}
    return result, outputs


def _where(spec: CellSpec, stage: str) -> dict[str, Any]:
    return {"cell": spec.id, "arm": spec.arm, "seed": spec.seed, "stage": stage}


def _table(finished: Finished, examples: ClaimExamples) -> pd.DataFrame:
    """Examples that share an input, and have no group, get one."""
    by_example = [(spec, stage) for spec, stage, record in finished if record.has_examples]
    groups, rows = examples.groups_of_repeats(by_example), []
    for spec, stage, record in finished:
        where, repeats = _where(spec, stage), groups.get(stage, {})
        for row in record.rows:
            rows.append(where | row | {"value": float(row["value"]), **spec.axes})
            if row.get("example") in repeats:
                rows[-1].setdefault("group", repeats[row["example"]])
    return frame_of(rows, (*METRIC_COLUMNS, *examples.design.axes))


def _with_claimed_matrices(
    table: pd.DataFrame, design: Design, finished: Finished, cells: list[Any], files: Path | None
) -> pd.DataFrame:
    """With rows for the scores that claims name, and that are stored as matrices."""
    named = {str(side["metric"]) for claim in design.claims for side in claim.selectors}
    named |= {claim.ranked_by for claim in design.claims}
    stored = (packed["about"] for *_, record in finished for packed in record.artifacts.values())
    if not any(named.intersection(metrics_in(about)) for about in stored):
        return table
    run: dict[str, Any] = {"cells": cells}
    artifacts, _ = _made(finished, [], run, files)
    return with_matrices(table, run, lambda entry: artifacts[entry["file"]], named)


def _named_columns(recipe: Recipe, present: set[str]) -> list[str]:
    """The columns of the data that the report may show beside generated texts."""
    names = {"reference", *recipe.design.kept}
    for dataset in {id(spec.data): spec.data for spec in recipe.cells if spec.data}.values():
        names |= dataset.model_fields_set & {"label", "group"}
    for analysis in recipe.analyses:
        names |= {value for _, value in analysis if isinstance(value, str)}
    return sorted(names & present)


def _made(
    finished: Finished, salvaged: Finished, run: dict[str, Any], files: Path | None
) -> tuple[dict[str, Artifact], list[dict[str, Any]]]:
    """The probes' artifacts, which this lists in `run`, and their findings. Of the cells that
    failed in another stage, the `salvaged`, only the saved modules are kept."""
    made: dict[int, tuple[Record, str, list[str]]] = {}
    for spec, stage, record in finished:
        if record.artifacts or record.findings:
            made.setdefault(id(record), (record, stage, []))[2].append(spec.id)
    for spec, stage, record in salvaged:
        if modules := {name: one for name, one in record.artifacts.items() if one.get("module")}:
            made.setdefault(id(record), (Record(artifacts=modules), stage, []))[2].append(spec.id)
    artifacts: dict[str, Artifact] = {}
    shown = []
    for record, stage, ids in made.values():
        for name, packed in record.artifacts.items():
            artifact = unpack(name, packed, files)
            entry = _artifact_entry(artifact, stage, ids, artifacts)
            if packed.get("module"):
                entry["module"] = True
            if metrics := metrics_in(artifact.about):
                entry["metrics"] = metrics
            run.setdefault("artifacts", []).append(entry)
            artifacts[entry["file"]] = artifact
        whose = f"Stage {stage}, cell {first_few(ids, 1)}."
        shown += [f | {"caption": f"{f['caption']} {whose}".strip()} for f in record.findings]
    return artifacts, shown


def _artifact_entry(
    artifact: Artifact, stage: str, cells: list[str], files: Collection[str]
) -> dict[str, Any]:
    """Its file gets a name that none of `files` has, even where case does not count."""
    name = re.sub(r"[^\w.=-]+", "-", f"{stage}.{artifact.name}")[:60]
    if any(file.lower() == f"artifacts/{name.lower()}.safetensors" for file in files):
        name += f"-{digest(stage, artifact.name, cells[0])[:8]}"
    folder = "/".join(artifact.folder.parts[-2:]) if artifact.folder else None
    where = {"file": f"artifacts/{name}.safetensors", "folder": folder}
    return {"name": artifact.name, "stage": stage, **where, "cells": cells}


def _failure(outcomes: Iterable[Outcome], axes: Sequence[str]) -> Failure | None:
    columns: set[str] = set()
    for outcome in outcomes:
        if isinstance(outcome, Failure):
            return outcome
        columns.update(*outcome.rows)
    for name in columns.intersection(axes):
        return Failure(f'"{name}" is both an axis and a column of a probe. Rename the axis.')
    return None


def _as_stored(
    failures: Mapping[CellSpec, Failure], disclosure: Disclosure, resources: Resources
) -> dict[CellSpec, Failure]:
    loaded = [resources.data(spec, stage) for spec in failures for stage in _from_files(spec)]
    tables = {s for data in loaded for s in loaded_splits(data).values() if isinstance(s, Examples)}
    unnamed = disclosure.unnamed(chain(*tables))  # an error may quote a whole example
    stored = {
        failure: Failure(*(disclosure.failure(text, unnamed) for text in astuple(failure)))
        for failure in set(failures.values())
    }
    return {spec: stored[failure] for spec, failure in failures.items()}


def _from_files(spec: CellSpec) -> list[str]:
    """The stages whose data is no stage's outputs."""
    return [name for name, stage in spec.stages.items() if not stage.source]


def _kept(resources: Resources, spec: CellSpec, done: Mapping[str, Record]) -> dict[str, Any]:
    """By each finished stage that reads outputs, how many of them it kept, and how many there were."""
    kept = {
        name: [count_kept(resources.data(spec, name)), len(done[source].outputs)]
        for name in done
        if (source := spec.stages[name].source) and done.keys() >= {*spec.sources(name)}
    }
    return {"kept": kept} if kept else {}


def _kept_rows(cells: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    rows = [
        {"cell": cell["id"], "stage": stage, "kept": kept, "outputs": written}
        for cell in cells
        for stage, (kept, written) in cell.get("kept", {}).items()
    ]
    caption = "Of an earlier stage's outputs, how many `where` and `limit` kept as a stage's data."
    return [as_data(Table("Outputs kept", pd.DataFrame(rows), caption))] if rows else []


def _entry(
    plan: Plan, spec: CellSpec, done: dict[str, Record], failure: Failure | None, reused: set[str]
) -> dict[str, Any]:
    return {
        "id": spec.id,
        "arm": spec.arm,
        "seed": spec.seed,
        "axes": dict(spec.axes),
        "status": "failed" if failure else "ok",
        "error": failure.message if failure else None,
        "traceback": failure.traceback if failure else None,
        "seconds": round(sum(record.seconds for record in done.values()), 4),
        "reused": all(key in reused for key in plan.record_keys[spec].values()),
        "fires": {stage: record.fires for stage, record in done.items() if record.fires},
    }


def _outputs(
    spec: CellSpec, stage: str, record: Record, axes: Sequence[str]
) -> list[dict[str, Any]]:
    """Each text with its measures: the metrics that have one value for each example."""
    if not record.outputs:
        return []
    where, point = _where(spec, stage), {name: spec.axes.get(name) for name in axes}
    measures: dict[str, dict[str, float]] = {}
    options, outputs = spec.stages[stage], record.outputs
    if options.source:  # an earlier output's score must not stand in for one that is missing
        own = {name for probe in options.probes for name in probe.metrics or ()} - {*OUTPUT_COLUMNS}
        outputs = [{k: v for k, v in output.items() if k not in own} for output in outputs]
    for row in record.rows:
        one_value = "example" in row and row.keys() <= {*ROW_COLUMNS, *options.keep}
        if one_value and row["metric"] not in OUTPUT_COLUMNS:
            measures.setdefault(row["example"], {})[row["metric"]] = float(row["value"])
    named = ({**where, "example": output["example"], **point} for output in outputs)
    return [
        name | output | measures.get(output["example"], {}) | name
        for name, output in zip(named, outputs, strict=True)
    ]
