"""`report.html`: one file that needs no network. It is made from stored data alone."""

import base64
import hashlib
import io
import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from markupsafe import Markup
from ruamel.yaml import YAML

from probekit.report import wording
from probekit.report.figures import Figure, Figures
from probekit.report.findings import OutputView
from probekit.report.outputs import render_outputs
from probekit.report.reportable import Reportable
from probekit.report.templates import TEMPLATES

_SCRIPT = re.compile(r"<script(?![^>]*json)[^>]*>(.*?)</script>", re.DOTALL)


@dataclass
class Page:
    html: str = ""
    figures: list[tuple[str, Figure]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def render(result: Reportable) -> Page:
    page, run = Page(), result.run
    sections = list(_sections(result, page))
    # Only the viewer's own scripts may run, whatever a stored chart or text holds.
    scripts = {
        code for s in sections if s["kind"] == "outputs" for code in _SCRIPT.findall(s["body"])
    }
    hashes = (
        base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
        for code in sorted(scripts)
    )
    page.html = TEMPLATES.get_template("page.html.j2").render(
        run=run,
        sections=sections,
        failed=[cell for cell in run["cells"] if cell["status"] == "failed"],
        scripts=" ".join(f"'sha256-{each}'" for each in hashes) or "'none'",
        recipe=_yaml(run["recipe"]),
        settings=_yaml(run["settings"]),
        brief=lambda value: textwrap.shorten(_yaml(value, flow=True).removesuffix("...\n"), 400),
        words=wording,
        gauge=_gauge,
    )
    return page


def _sections(result: Reportable, page: Page) -> Iterator[dict[str, Any]]:
    findings = list(result.findings)
    if len(result.outputs) and all(each["kind"] != "outputs" for each in findings):
        findings.append({"kind": "outputs", **vars(OutputView("Generated texts"))})
    finished = [cell["id"] for cell in result.run["cells"] if cell["status"] == "ok"]
    for finding in findings:
        if finding["kind"] == "outputs":
            view = OutputView(**{key: value for key, value in finding.items() if key != "kind"})
            finding = finding | {"body": render_outputs(view, result)}
        elif finding["kind"] in ("chart", "charts"):
            finding = _drawn(finding, page, finished)
        yield finding


def _drawn(finding: dict[str, Any], page: Page, finished: list[str]) -> dict[str, Any]:
    number, several = len(page.figures) + 1, finding["kind"] == "charts"
    shown = Figures.of(finding) if several else Figure(finding["spec"])
    try:
        body = Markup(shown.inline(f"figure{number}"))
    except ValueError as error:
        title, reason = f'"{finding["title"]}" could not be drawn', str(error)[:300]
        page.problems.append(f"{title}: {reason}")
        return {"kind": "problem", "title": title, "caption": reason}
    first = shown.figures[shown.start] if isinstance(shown, Figures) else shown
    page.figures.append((finding["title"], first))
    return finding | {"body": body, "number": number, "cells": finding.get("cells") or finished}


def _gauge(claim: Mapping[str, Any]) -> dict[str, float]:
    """Where a claim's interval, zero, and the range that would support it lie, from 0 to 100."""
    margin = claim["margin"] or 0
    least, most = min(claim["low"], -margin), max(claim["high"], margin)

    def at(value: float) -> float:
        return round(8 + 84 * (value - least) / (most - least), 2) if most > least else 50

    ranges = {"below": (0, at(0)), "above": (at(0), 100), "within": (at(-margin), at(margin))}
    start, stop = ranges[claim["is"]]
    points = {name: at(claim[name]) for name in ("low", "estimate", "high")}
    return points | {"zero": at(0), "start": start, "stop": stop}


def _yaml(value: Any, flow: bool | None = None) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width, yaml.default_flow_style = 110, flow
    yaml.dump(value, text)
    return text.getvalue()
