"""Charts as static pictures, and the numbers that they draw."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import vl_convert
from markupsafe import Markup

from probekit.ground.errors import InputError, suggest
from probekit.ground.options import validate
from probekit.ground.storage import atomic
from probekit.report.drawing import Drawing
from probekit.report.style import FORMATS, Style, Styles
from probekit.report.templates import TEMPLATES


@dataclass(repr=False)
class Figure:
    """A chart. It shows itself in a notebook."""

    spec: Mapping[str, Any]
    """Vega-Lite, with its data."""
    style: Style = field(default_factory=Style)
    """Its labels and sizes. `styled` changes them."""

    def styled(self, **options: Any) -> "Figure":
        """With other `labels`, `width`, `height`, `font_size` or `legend`, as in a recipe's `figures`."""
        return Figure(self.spec, self.style.under(validate(Style, "styled", options)))

    def save(self, path: str | PathLike[str]) -> None:
        """As SVG, PNG, PDF or CSV, by the name's ending."""
        file = Path(path).expanduser()
        kind = file.suffix[1:].lower()
        if kind not in FORMATS:
            raise InputError(
                f"The name of a figure ends in .svg, .png, .pdf or .csv, unlike {file}."
            )
        content = getattr(self, kind)
        with atomic(file) as temporary:
            temporary.write_bytes(content.encode() if isinstance(content, str) else content)

    @cached_property
    def svg(self) -> str:
        """The text of an SVG file."""
        return Drawing(dict(self.spec), self.style).for_file

    @cached_property
    def png(self) -> bytes:
        """The contents of a PNG file, at two pixels a point."""
        return vl_convert.svg_to_png(self.svg, scale=2)

    @cached_property
    def pdf(self) -> bytes:
        """The contents of a PDF file, with vector graphics."""
        return vl_convert.svg_to_pdf(self.svg)

    @cached_property
    def csv(self) -> str:
        """The numbers that it draws."""
        return Drawing(dict(self.spec), self.style).csv

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        return "Figure(svg, png, pdf, csv)"


@dataclass(repr=False)
class Figures:
    """Charts of which the reader sees one at a time, chosen by radio buttons that need no script."""

    control: str
    """What the reader chooses, such as `Head`."""
    figures: dict[str, Figure]
    """By their labels. `figures[label]` gives one too."""
    start: str
    """The label of the one that is shown first."""

    def __getitem__(self, label: object) -> Figure:
        if str(label) not in self.figures:
            raise KeyError(f'There is no chart "{label}". {suggest(label, self.figures)}')
        return self.figures[str(label)]

    def _repr_html_(self) -> str:
        return in_notebook(self)

    def __repr__(self) -> str:
        return f"Figures({self.control}: {', '.join(self.figures)})"


def figure_of(finding: Mapping[str, Any], styles: Styles) -> Figure | Figures:
    """Of a stored finding of the kind `chart` or `charts`."""
    style = styles.for_chart(finding["title"])
    if finding["kind"] == "chart":
        return Figure(finding["spec"], style)
    figures = {label: Figure(spec, style) for label, spec in finding["specs"].items()}
    return Figures(finding["control"], figures, finding["start"])


def in_notebook(shown: Figure | Figures) -> str:
    """As HTML that needs no script."""
    name = f"figure{uuid.uuid4().hex[:12]}"

    def drawn(figure: Figure, name: str) -> dict[str, str]:
        return {"svg": Markup(Drawing(dict(figure.spec), figure.style).for_notebook(name))}

    if isinstance(shown, Figure):
        return drawn(shown, name)["svg"]
    labelled = enumerate(shown.figures.items())
    charts = {label: drawn(figure, f"{name}-{n}") for n, (label, figure) in labelled}
    template = TEMPLATES.get_template("figures.html.j2")
    return template.render(name=name, control=shown.control, charts=charts, start=shown.start)
