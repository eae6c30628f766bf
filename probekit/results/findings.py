"""What analyses yield, as JSON-like data, so that a report is rebuilt without running a plugin."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from probekit.components.analyses import Analysis, Chart, Finding, OutputView, Table, Verdict
from probekit.errors import InputError, cause

if TYPE_CHECKING:
    from probekit.results.result import Result


def analyse(analyses: Sequence[Analysis], result: "Result") -> Iterator[dict[str, Any]]:
    """An analysis that fails becomes a finding that says so, and the others go on."""
    for analysis in analyses if len(result.metrics) or len(result.outputs) else ():
        try:
            for finding in analysis.analyse(result):
                yield json.loads(json.dumps(_stored(finding), default=_native))
        except Exception as error:  # whatever a plugin raises
            yield {
                "kind": "problem",
                "title": f"The analysis {analysis.use} failed",
                "caption": cause(error),
            }


def _stored(finding: Finding) -> dict[str, Any]:
    if isinstance(finding, Verdict | OutputView):
        return {"kind": "verdict" if isinstance(finding, Verdict) else "outputs"} | asdict(finding)
    if not isinstance(finding, Table | Chart):
        raise InputError(
            f"It must yield pk.Table, pk.Chart, pk.Verdict or pk.OutputView, not {finding!r:.60}."
        )
    words = {"title": finding.title, "caption": finding.caption}
    if isinstance(finding, Table):
        frame = finding.frame.reset_index(drop=not any(finding.frame.index.names))
        rows = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
        return {"kind": "table", **words, "columns": list(map(str, frame.columns)), "rows": rows}
    import altair as alt

    with alt.data_transformers.disable_max_rows():
        spec = finding.chart.to_dict(validate=False)
    spec.get("config", {}).pop("view", None)  # Altair's default size
    return {"kind": "chart", **words, "spec": spec, "cells": list(finding.cells)}


def _native(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
