"""What a run found."""

from collections.abc import Iterator, Mapping
from typing import Any

from probekit.claims.selectors import select
from probekit.claims.wording import older_method
from probekit.ground.words import counted, listed, told_apart
from probekit.report.findings import Reportable
from probekit.report.summary.variation import label

_VERBS = {"supported": "support", "refuted": "refute", "inconclusive": "do not settle"}


def paragraphs(result: Reportable) -> Iterator[str]:
    run = result.run
    verdicts = [finding for finding in result.findings if finding["kind"] == "verdict"]
    for finding in verdicts:
        yield f"{finding['title']}: {finding['verdict'].rstrip('.')}."
    if not verdicts and (run["axes"] or not run["claims"]):
        yield from _extremes(result)
    yield " ".join(_claims(run))
    if failed := sum(cell["status"] == "failed" for cell in run["cells"]):
        yield f"{failed:,} of {counted(len(run['cells']), 'cell')} failed, and gave no results."


def _claims(run: Mapping[str, Any]) -> Iterator[str]:
    subject, total = "The results", len(run["claims"])
    for verdict, verb in _VERBS.items():
        if claims := [f"“{c['says']}”" for c in run["claims"] if c["verdict"] == verdict]:
            which = f"{len(claims)} of {total} claims" if total > 1 else "the claim"
            yield f"{subject} {verb} {which}: {listed(claims, len(claims))}."
            subject = "They"
    if remark := older_method(run):
        yield remark
    if not run["claims"]:
        yield "The recipe makes no claim."


def _extremes(result: Reportable) -> Iterator[str]:
    """Of the first metric that has one value for each example of a cell. Those of claims come first,
    then those of later stages. Where some cells are swept, the others are left out as controls."""
    run, table = result.run, result.metrics
    cells = {cell["id"]: cell for cell in run["cells"] if cell["axes"] or not run["axes"]}
    table = table[table["cell"].isin(cells)]
    by_stage = table.groupby("stage", sort=False)["metric"].unique()
    measured = [metric for metrics in reversed(by_stage.tolist()) for metric in metrics]
    claimed = [claim["metric"] for claim in run["claims"] if claim["metric"] in measured]
    for metric in dict.fromkeys([*claimed, *measured]):
        rows = table[table["metric"] == metric]
        stages = rows["stage"].unique().tolist()
        rows = select(rows, {"stage": stages[-1]}, last=True)
        if rows.duplicated(["cell", "example"]).any():
            continue
        by_cell = rows.groupby("cell")["value"].mean()
        settings = by_cell.index.map(lambda cell: cell.rpartition(" seed=")[0])
        means = by_cell.groupby(settings).transform("mean")
        subject = f"The mean of {metric}"
        if stages[1:]:
            subject += f" in the stage {stages[-1]}"
        if rows["step"].notna().any():
            subject += ", at the last step,"
        least, most = told_apart(float(means.min()), float(means.max()))
        low, high = (_where(run, cells[cell]) for cell in (means.idxmin(), means.idxmax()))
        swept = " over the sweep" if run["axes"] else ""
        if settings.nunique() == 1:
            yield f"{subject} is {least}{low}."
        elif least == most:
            yield f"{subject} is always {least}{swept}."
        else:
            yield f"{subject} ranges{swept} from {least}{low} to {most}{high}."
        return


def _where(run: Mapping[str, Any], cell: Mapping[str, Any]) -> str:
    names = [cell["arm"]] if len(run["settings"]) > 1 else []
    names += [f"{axis} {label(run, value)}" for axis, value in cell["axes"].items()]
    return f" ({', '.join(names)})" if names else ""
