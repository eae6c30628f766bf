"""The charts of 0.1.0 name no fields, and some hold only the places of their marks. So the page
of such a folder has them drawn again from its metrics, by probekit's own analyses alone."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib.metadata import entry_points
from typing import Any

from pydantic import ValidationError

from probekit.ground.options import as_tuple
from probekit.report.findings import Reportable

Findings = list[dict[str, Any]]


def redrawn(result: Reportable, found_by: Callable[[Any], Findings]) -> Reportable:
    """A copy. Its verdicts and tables are the stored ones, so an analysis that would now judge
    otherwise keeps its stored charts too."""
    verdicts = _verdicts(result.findings)
    charts = []
    for analysis in _analyses(result.run["recipe"]):
        found = found_by(analysis)
        if all(verdicts.get(title, said) == said for title, said in _verdicts(found).items()):
            charts += [finding for finding in found if finding["kind"] in ("chart", "charts")]
    counts = Counter(_key(finding) for finding in (*charts, *result.findings))
    new = {_key(chart): chart for chart in charts if counts[_key(chart)] == 2}
    shown: Any = copy.copy(result)
    shown.findings = [new.get(_key(finding), finding) for finding in result.findings]
    return shown


def _key(finding: Mapping[str, Any]) -> tuple[str, str]:
    return finding["kind"], finding["title"]


def _verdicts(findings: Findings) -> dict[str, str]:
    return {each["title"]: each["verdict"] for each in findings if each["kind"] == "verdict"}


def _analyses(recipe: Mapping[str, Any]) -> Iterator[Any]:
    if recipe.get("plugins"):  # they may have replaced ours
        return
    points = entry_points(group="probekit.analyses")
    ours = {
        point.name: point for point in points if point.dist and point.dist.name == "probekit-lab"
    }
    for written in as_tuple(recipe.get("analyses", "overview")) or ():
        options = dict(written) if isinstance(written, Mapping) else {"use": written}
        if point := ours.get(options.pop("use")):
            with suppress(ValidationError):
                yield point.load().model_validate(options)
