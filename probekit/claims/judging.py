"""From the rows of all cells to the fractions recovered and the verdicts."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from probekit.claims.design import Design, JudgedStage
from probekit.claims.scales import RIGHT_OR_WRONG, UNKNOWN, Scale
from probekit.claims.verdicts import Evidence, Judge, holm
from probekit.claims.wording import JUDGED_BY
from probekit.ground.errors import InputError


def scales_of(
    measured: Iterable[tuple[JudgedStage, Iterable[Mapping[str, Any]]]],
) -> dict[str, Scale]:
    """What the probes say of each metric, from each stage with the rows that it yielded."""
    by_metric: dict[str, set[Scale]] = {}
    for stage, rows in measured:
        for metric, kind in {(row["metric"], type(row["value"])) for row in rows}:
            stated = [
                probe.metric_scales.get(metric, UNKNOWN)
                for probe in stage.probes
                if metric in probe.metric_scales or metric in (probe.metrics or ())
            ]
            scales = [RIGHT_OR_WRONG] if kind is bool else stated or [UNKNOWN]
            by_metric.setdefault(metric, set()).update(scales)
    widest = {}
    for metric in sorted(by_metric):  # several probes may yield it
        lows, highs, tails = zip(*by_metric[metric], strict=True)
        widest[metric] = Scale(min(lows), max(highs), any(tails))
    return widest


def with_recovered(design: Design, metrics: pd.DataFrame, problems: list[str]) -> pd.DataFrame:
    """A fraction that cannot be taken is added to `problems`."""
    for fraction in design.recovered:
        try:
            metrics = pd.concat([metrics, fraction.rows(metrics, design.kept)], ignore_index=True)
        except InputError as error:
            problems.append(f"{design.written_at[id(fraction)]}: {error}")
    return metrics


def verdicts(design: Design, judge: Judge, problems: list[str]) -> dict[str, Any]:
    """The entries of `run.json` that are about claims. A faulty claim is added to `problems`."""
    evidence = []
    for claim in design.claims:
        try:
            evidence.append(judge.evidence(claim))
        except InputError as error:
            evidence.append(Evidence.none(claim, str(error), faulty=True))
            problems.append(f"{design.written_at[id(claim)]}: {error}")
    corrected = design.correction == "holm"
    return {
        "judged_by": JUDGED_BY,
        "correction": design.correction,
        "claims": holm(evidence) if corrected else [weighed.verdict() for weighed in evidence],
        "scales": {  # JSON has no infinity
            metric: {key: value for key, value in scale._asdict().items() if math.isfinite(value)}
            for metric, scale in judge.scales.items()
            if scale != UNKNOWN
        },
    }
