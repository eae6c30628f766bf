"""What a run found."""

from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from probekit.claims.selectors import select
from probekit.claims.wording import older_method
from probekit.ground.words import counted, encodable, listed, number, told_apart
from probekit.report.findings import Reportable
from probekit.report.summary.variation import label

_VERBS = {"supported": "support", "refuted": "refute", "inconclusive": "do not settle"}


class _Mean(NamedTuple):
    """Of one setting, over so many `seeds`. `cell` is the first of them."""

    value: float
    seeds: int
    cell: Mapping[str, Any]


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


def _extremes(result: Reportable) -> list[str]:
    """Of the first metric that differs between settings, or else of the first."""
    first: list[str] = []
    for differs, sentences in _metrics_in_words(result):
        if differs:
            return sentences
        first = first or sentences
    return first


def _metrics_in_words(result: Reportable) -> Iterator[tuple[bool, list[str]]]:
    """Those that have one value for each example of a cell. Those of claims come first, then
    fractions, then those of later stages. Cells that are not swept are given apart."""
    run, table = result.run, result.metrics
    cells = {encodable(cell["id"]): cell for cell in run["cells"]}  # as the table has them
    swept = [name for name, cell in cells.items() if cell["axes"] or not run["axes"]]
    by_stage = table[table["cell"].isin(swept)].groupby("stage", sort=False)["metric"].unique()
    measured = [metric for metrics in reversed(by_stage.tolist()) for metric in metrics]
    asked = [*(claim["metric"] for claim in run["claims"]), *_fractions(run)]
    for metric in dict.fromkeys([*(name for name in asked if name in measured), *measured]):
        rows = table[table["metric"] == metric]
        stages = rows.loc[rows["cell"].isin(swept), "stage"].unique().tolist()
        rows = select(rows, {"stage": stages[-1]}, last=True)
        if rows.duplicated(["cell", "example"]).any():
            continue
        subject = f"The mean of {metric}"
        if stages[1:]:
            subject += f" in the stage {stages[-1]}"
        if rows["step"].notna().any():
            subject += ", at the last step,"
        by_cell = rows.groupby("cell", sort=False)["value"].mean().reset_index()
        settings = by_cell.groupby(by_cell["cell"].str.rpartition(" seed=")[0], sort=False)
        table_of_means = settings.agg({"value": ["mean", "size"], "cell": "first"})
        means = [_Mean(value, seeds, cells[cell]) for value, seeds, cell in table_of_means.values]
        inside = [mean for mean in means if mean.cell["axes"] or not run["axes"]]
        sentences = [f"{subject} {_range(run, inside)}."]
        if outside := [mean for mean in means if run["axes"] and not mean.cell["axes"]]:
            others = [f"{number(mean.value)}{_where(run, mean)}" for mean in outside]
            sentences.append(f"Outside the sweep it is {listed(others)}.")
        least, most = told_apart(*(mean.value for mean in _ends(inside)))
        yield least != most or len(inside) == 1, sentences


def _fractions(run: Mapping[str, Any]) -> list[str]:
    stated = run["recipe"].get("recovered") or []
    entries = stated if isinstance(stated, list) else [stated]
    return [entry.get("name", "recovered") for entry in entries if isinstance(entry, Mapping)]


def _ends(means: Sequence[_Mean]) -> list[_Mean]:
    return [end(means, key=attrgetter("value")) for end in (min, max)]


def _range(run: Mapping[str, Any], means: Sequence[_Mean]) -> str:
    low, high = _ends(means)
    least, most = told_apart(low.value, high.value)
    over = " over the sweep" if run["axes"] else ""
    if len(means) == 1:
        return f"is {least}{_where(run, low)}"
    if least == most:
        return f"is always {least}{over}"
    return f"ranges{over} from {least}{_where(run, low)} to {most}{_where(run, high)}"


def _where(run: Mapping[str, Any], mean: _Mean) -> str:
    names = [mean.cell["arm"]] if len(run["settings"]) > 1 else []
    names += [f"{axis} {label(run, value)}" for axis, value in mean.cell["axes"].items()]
    if mean.seeds < (planned := len({cell["seed"] for cell in run["cells"]})):
        names.append(f"on only {mean.seeds} of {planned} seeds")
    return f" ({', '.join(names)})" if names else ""
