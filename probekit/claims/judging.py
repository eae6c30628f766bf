"""From the rows of all cells to the fractions recovered and the verdicts."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from probekit.claims.scales import RIGHT_OR_WRONG, UNKNOWN, Scale, widest
from probekit.claims.verdicts import Evidence, Judge, holm
from probekit.claims.wording import JUDGED_BY
from probekit.ground.errors import InputError
from probekit.recipe.cell_spec import CellSpec
from probekit.recipe.recipe import Recipe
from probekit.stages.record import Record


def scales_of(records: Iterable[tuple[CellSpec, str, Record]]) -> dict[str, Scale]:
    """What the probes say of each metric that they yielded."""
    found: dict[str, set[Scale]] = {}
    for spec, stage, record in {id(each[2]): each for each in records}.values():
        probes = spec.stages[stage].probes
        for metric, kind in {(row["metric"], type(row["value"])) for row in record.rows}:
            stated = [
                probe.metric_scales.get(metric, UNKNOWN)
                for probe in probes
                if metric in probe.metric_scales or metric in (probe.metrics or ())
            ]
            scales = [RIGHT_OR_WRONG] if kind is bool else stated or [UNKNOWN]
            found.setdefault(metric, set()).update(scales)
    return {metric: widest(scales) for metric, scales in sorted(found.items())}


def with_recovered(
    recipe: Recipe, metrics: pd.DataFrame, problems: list[str] | None = None
) -> pd.DataFrame:
    kept = {name for cell in recipe.cells for stage in cell.stages.values() for name in stage.keep}
    for recovered in recipe.recovered:
        try:
            metrics = pd.concat([metrics, recovered.rows(metrics, kept)], ignore_index=True)
        except InputError as error:
            if problems is not None:
                problems.append(f"{recipe.places[id(recovered)]}: {error}")
    return metrics


def verdicts(recipe: Recipe, judge: Judge, problems: list[str]) -> dict[str, Any]:
    """The entries of `run.json` that are about claims."""
    evidence = []
    for claim in recipe.claims:
        try:
            evidence.append(judge.evidence(claim))
        except InputError as error:
            evidence.append(Evidence.none(claim, str(error), faulty=True))
            problems.append(f"{recipe.places[id(claim)]}: {error}")
    correction = recipe.header.correction
    claims = holm(evidence) if correction == "holm" else [each.verdict() for each in evidence]
    return {"judged_by": JUDGED_BY, "correction": correction, "claims": claims}
