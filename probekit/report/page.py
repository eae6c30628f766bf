"""`report.html`: one file that needs no network. It is made from stored data alone."""

import base64
import hashlib
import io
import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from html import escape
from typing import Any

from ruamel.yaml import YAML

from probekit.claims import wording
from probekit.ground import words
from probekit.ground.errors import suggest
from probekit.report.definitions import Definitions
from probekit.report.figures import Figure
from probekit.report.findings import OutputView, Reportable
from probekit.report.sections import csv_of, in_page
from probekit.report.style import Styles
from probekit.report.summary.paragraphs import summary
from probekit.report.templates import TEMPLATES, script
from probekit.report.viewer.outputs import link_to_changed, render_outputs

_SCRIPT = re.compile(r"<script(?![^>]*json)[^>]*>(.*?)</script>", re.DOTALL)
_FRAME = "width:100%;height:720px;border:1px solid #ddd;resize:vertical"


@dataclass
class Page:
    styles: Styles = field(default_factory=Styles)
    html: str = ""
    figures: list[tuple[str, Figure]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def drawn(self, finding: dict[str, Any]) -> dict[str, Any]:
        """A finding with what the page needs to show it, and to save it."""
        if finding["kind"] in ("table", "shaded"):
            return finding | {"csv": csv_of(finding)}
        if finding["kind"] not in ("chart", "charts"):
            return finding
        number = len(self.figures) + 1
        try:
            body, first = in_page(finding, self.styles, f"figure{number}")
        except ValueError as error:
            title, reason = f'"{finding["title"]}" could not be drawn', str(error)[:300]
            self.problems.append(f"{title}: {reason}")
            return {"kind": "problem", "title": title, "caption": reason}
        self.figures.append((finding["title"], first))
        return finding | {"body": body, "number": number}

    def fill(self, template: str, sections: list[dict[str, Any]], **values: Any) -> None:
        """Only the page's own scripts may run, whatever a stored chart or text holds."""
        page_script = script("address.js", "saving.js", "pointing.js", "choosing.js")
        viewers = (section["body"] for section in sections if section["kind"] == "outputs")
        scripts = {page_script, *(code for body in viewers for code in _SCRIPT.findall(body))}
        digests = (hashlib.sha256(code.encode()).digest() for code in sorted(scripts) if code)
        allowed = " ".join(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests)
        values |= {"sections": sections, "script": page_script, "scripts": allowed or "'none'"}
        self.html = TEMPLATES.get_template(template).render(values, words=words, wording=wording)


def framed(html: str) -> str:
    """For a notebook."""
    allowed = "allow-scripts allow-downloads"
    return f'<iframe title="Report" sandbox="{allowed}" style="{_FRAME}" srcdoc="{escape(html)}"></iframe>'


def render(result: Reportable) -> Page:
    page, run = Page(Styles.of(result.run)), result.run
    defined = Definitions(run["definitions"], page.styles.labels)
    sections = list(_sections(result, page, defined))
    verdicts = [finding for finding in result.findings if finding["kind"] == "verdict"]
    titles = [title for title, _ in page.figures]
    for title in page.styles.charts.keys() - titles:
        page.problems.append(f'figures: there is no chart "{title}". {suggest(title, titles)}')
    page.fill(
        "page.html.j2",
        sections,
        run=run,
        summary=summary(result),
        notes=[*_other_problems(run, sections), *run["notes"]],
        of_verdicts=defined.of_verdicts(run["claims"], verdicts),
        failed=[cell for cell in run["cells"] if cell["status"] == "failed"],
        recipe=_yaml(run["recipe"]),
        settings=_yaml(run["settings"]),
        brief=lambda value: textwrap.shorten(_yaml(value, flow=True).removesuffix("...\n"), 400),
        gauge=_gauge,
    )
    return page


def _sections(result: Reportable, page: Page, defined: Definitions) -> Iterator[dict[str, Any]]:
    findings = list(result.findings)
    if len(result.outputs) and all(finding["kind"] != "outputs" for finding in findings):
        findings.append({"kind": "outputs", **vars(OutputView("Generated texts"))})
    finished = [cell["id"] for cell in result.run["cells"] if cell["status"] == "ok"]
    counted = [finding["baseline"] for finding in findings if finding.get("baseline")]
    for finding in findings:
        of_texts = finding["kind"] == "outputs"
        definitions = defined.of(list(result.outputs)) if of_texts else defined.of_finding(finding)
        if finding["kind"] == "outputs":
            view = OutputView(**{key: value for key, value in finding.items() if key != "kind"})
            finding = finding | {"body": render_outputs(view, result, counted)}
        elif finding["kind"] == "chart":
            finding = finding | {"cells": finding["cells"] or finished}
        elif finding.get("baseline") and len(result.outputs):
            finding = finding | {"link": link_to_changed(finding["baseline"])}
        yield page.drawn(finding) | {"definitions": definitions}


def _other_problems(run: Mapping[str, Any], sections: list[dict[str, Any]]) -> list[str]:
    """Those that no claim or section shows, such as a fraction that could not be taken."""
    shown = [claim["reason"] for claim in run["claims"]]
    shown += [section["caption"] for section in sections if section["kind"] == "problem"]
    return [text for text in run["problems"] if not text.endswith(tuple(filter(None, shown)))]


def _gauge(claim: Mapping[str, Any]) -> dict[str, float]:
    """Where a claim's interval, zero, and the range that would support it lie, from 0 to 100."""
    margin = claim["margin"] or 0
    known = {name: claim[name] for name in ("low", "estimate", "high") if claim[name] is not None}
    least, most = min(*known.values(), -margin), max(*known.values(), margin)

    def at(value: float) -> float:
        return round(8 + 84 * (value - least) / (most - least), 2) if most > least else 50

    ranges = {"below": (0, at(0)), "above": (at(0), 100), "within": (at(-margin), at(margin))}
    start, stop = ranges[claim["is"]]
    points = {"low": 0.0, "high": 100.0} | {name: at(value) for name, value in known.items()}
    return points | {"zero": at(0), "start": start, "stop": stop}


def _yaml(value: Any, flow: bool | None = None) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width, yaml.default_flow_style = 110, flow
    yaml.dump(value, text)
    return text.getvalue()
