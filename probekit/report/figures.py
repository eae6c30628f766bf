"""Charts as static pictures, drawn without a browser or a network."""

import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import vl_convert
from markupsafe import Markup

from probekit.ground.errors import InputError, suggest
from probekit.ground.options import validate
from probekit.ground.storage import atomic
from probekit.report import specs
from probekit.report.spreadsheet import spreadsheet
from probekit.report.style import FORMATS, HUES, Style, Styles
from probekit.report.templates import TEMPLATES

_INK, _MUTED, _LINE = "#1c2430", "#5b6675", "#e3e7ec"
_ID = re.compile(r' id="|url\(#')
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]*[1-9])?")
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def _drawable(value: Any) -> Any:
    """The renderer aborts the process at a character that XML forbids, so those are spelt out."""
    if isinstance(value, Mapping):
        return {_drawable(key): _drawable(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_drawable(inner) for inner in value]
    if isinstance(value, str):
        return _NOT_XML.sub(lambda match: f"<U+{ord(match[0]):04X}>", value)
    return value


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
        spec = _drawable(self.spec)
        specs.restyle(spec, Style.model_construct(**_drawable(dict(self.style))))
        specs.describe(spec)
        theme = _theme(self.style, spec)
        return vl_convert.vegalite_to_svg(spec, config=theme, allowed_base_urls=[])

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
        table = pd.DataFrame(specs.table_of(dict(self.spec)))
        for name, column in table.items():  # an axis of labels holds -1 as a text, and no formula
            if all(isinstance(text, str) and _NUMBER.fullmatch(text) for text in column):
                table[name] = pd.to_numeric(column)
        nested = table.map(lambda value: isinstance(value, list | dict))
        return spreadsheet(table.mask(nested, table.map(str)) if nested.any(axis=None) else table)

    def inline(self, name: str) -> str:
        """For a page with other figures: ids of its own, and each mark's values on hover."""
        svg = re.sub(r"<[^>]+>", lambda tag: _ID.sub(rf"\g<0>{name}-", tag[0]), self.svg)
        return re.sub(r'(<(path|line) aria-label="([^"<>]*)"[^>]*)/>', _with_tooltip, svg)

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        return "Figure(svg, png, pdf, csv)"


def _with_tooltip(mark: re.Match[str]) -> str:
    """A line or a band is one mark for many values, and has only those of its first point."""
    names, parted, values = mark[3].partition(specs.VALUES_FOLLOW)
    many = re.search(r'aria-roledescription="(line|area|trail) mark"', mark[1])
    text = names * bool(parted) if many else names + values
    tag = mark[1].replace(mark[3], text, 1) if mark[3] else mark[1]
    return f"{tag}><title>{text}</title></{mark[2]}>" if text else f"{tag}/>"


def _theme(style: Style, spec: specs.Spec) -> dict[str, Any]:
    size = style.font_size
    text = {"labelFontSize": size or 11, "titleFontSize": size or 12, "titleFontWeight": 500}
    guide = {**text, "labelColor": _INK, "titleColor": _INK, "labelLimit": 0, "titleLimit": 0}
    lines = {"gridColor": _LINE, "domainColor": "#b9c1cb", "tickColor": "#b9c1cb"}
    theme: dict[str, Any] = {
        "font": "Helvetica Neue, Arial, Liberation Sans, Noto Sans CJK SC, sans-serif",
        "background": "white",
        "view": {"stroke": None, "continuousWidth": 420, "continuousHeight": 260},
        "axis": {**guide, **lines, "labelColor": _MUTED},
        "legend": guide,
        "header": {**guide, "labelFontSize": size or 12, "labelFontWeight": 600},
        "title": {
            "color": _INK,
            "fontSize": (size or 12) + 1,
            "fontWeight": 600,
            "anchor": "start",
        },
        "range": {"category": list(HUES)},
    }
    if style.legend in ("top", "bottom"):
        longest = specs.longest_in_legend(spec, style)
        column = 0.55 * (size or 11) * longest + 30  # in points, with its symbol
        fit = style.width is None or 2 * column + 40 <= style.width  # beside the y axis
        theme["legend"] |= {"orient": style.legend, "columns": 2 if fit else 1}
    return theme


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

    def inline(self, name: str) -> str:
        """For a page with other figures, where `name` keeps its ids apart."""
        pairs = enumerate(self.figures.items())
        drawn = [(label, Markup(f.inline(f"{name}-{n}")), f.csv) for n, (label, f) in pairs]
        template = TEMPLATES.get_template("figures.html.j2")
        return template.render(name=name, control=self.control, drawn=drawn, start=self.start)

    def alone(self) -> str:
        """As HTML for a notebook."""
        return self.inline(f"figures{uuid.uuid4().hex}")

    _repr_html_ = alone

    def __repr__(self) -> str:
        return f"Figures({self.control}: {', '.join(self.figures)})"


def figure_of(finding: Mapping[str, Any], styles: Styles) -> Figure | Figures:
    """Of a stored finding of the kind `chart` or `charts`."""
    style = styles.for_chart(finding["title"])
    if finding["kind"] == "chart":
        return Figure(finding["spec"], style)
    figures = {label: Figure(spec, style) for label, spec in finding["specs"].items()}
    return Figures(finding["control"], figures, finding["start"])
