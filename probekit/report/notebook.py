"""Findings as a piece of HTML for a notebook's cell. It has no script, and needs no network."""

from collections.abc import Mapping, Sequence
from typing import Any

from markupsafe import Markup

from probekit.ground import words
from probekit.report.definitions import Definitions
from probekit.report.figures import figure_of, in_notebook
from probekit.report.style import Styles
from probekit.report.templates import TEMPLATES


def pictures(
    findings: Sequence[Mapping[str, Any]], styles: Styles, definitions: Mapping[str, str] = {}
) -> str:
    """Tables are folded away if there is a picture."""
    sections, defined = [], Definitions(definitions, styles.labels)
    for finding in findings:
        finding = {**finding, "definitions": defined.of_finding(finding)}
        if finding["kind"] in ("chart", "charts"):
            finding = {**finding, "body": Markup(in_notebook(figure_of(finding, styles)))}
        sections.append(finding)
    drawn = any(finding["kind"] in ("chart", "charts", "shaded") for finding in findings)
    template = TEMPLATES.get_template("notebook.html.j2")
    return template.render(sections=sections, folded=drawn, words=words)
