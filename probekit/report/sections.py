"""Charts and tables as the report's page holds them, with the rows that it shows and saves."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from markupsafe import Markup

from probekit.report.drawing import Drawing
from probekit.report.figures import Figure, figure_of
from probekit.report.spreadsheet import spreadsheet_of
from probekit.report.style import Styles
from probekit.report.templates import TEMPLATES


class _InPage(Figure):
    """It is drawn once, for both the page and its files."""

    @cached_property
    def _drawing(self) -> Drawing:
        return Drawing(dict(self.spec), self.style)

    @cached_property
    def svg(self) -> str:
        return self._drawing.for_file

    def shown(self, name: str, title: str) -> dict[str, Any]:
        svg, said = self._drawing.for_page(name)
        rows = {
            "said": said,
            "csv": self._drawing.csv,
            "has_parts": "parts" in self.spec.get("usermeta", {}),
        }
        return {"id": name, "title": title, "svg": Markup(svg), **rows}


def in_page(finding: Mapping[str, Any], styles: Styles, name: str) -> tuple[Markup, Figure]:
    """The HTML of a `chart` or `charts`, and the figure that is shown first."""
    shown, title = figure_of(finding, styles), finding["title"]
    if isinstance(shown, Figure):
        figure = _InPage(shown.spec, shown.style)
        html = TEMPLATES.get_template("figure.html.j2").render(chart=figure.shown(name, title))
        return Markup(html), figure
    figures = {label: _InPage(one.spec, one.style) for label, one in shown.figures.items()}
    charts = {
        label: figure.shown(f"{name}-{number}", f"{title}, {shown.control} {label}")
        for number, (label, figure) in enumerate(figures.items())
    }
    template = TEMPLATES.get_template("figures.html.j2")
    html = template.render(name=name, control=shown.control, charts=charts, start=shown.start)
    return Markup(html), figures[shown.start]


def csv_of(finding: Mapping[str, Any]) -> str:
    """Of a `table`, or of `shaded` texts."""
    if finding["kind"] == "table":
        return spreadsheet_of(finding["columns"], finding["rows"])
    rows = [
        [label, position, token, value]
        for label, tokens, values in finding["lines"]
        for position, (token, value) in enumerate(zip(tokens, values, strict=False))
    ]
    return spreadsheet_of(["text", "token number", "token", "value"], rows)
