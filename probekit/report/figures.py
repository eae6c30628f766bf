"""Charts as static pictures, drawn without a browser or a network."""

import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import vl_convert
from markupsafe import Markup

from probekit.report.templates import TEMPLATES

_INK, _MUTED, _LINE = "#1c2430", "#5b6675", "#e3e7ec"
_TEXT = {
    "labelColor": _MUTED,
    "titleColor": _INK,
    "labelFontSize": 11,
    "titleFontSize": 12,
    "titleFontWeight": 500,
}
THEME = {
    "font": "Helvetica Neue, Arial, Liberation Sans, Noto Sans CJK SC, sans-serif",
    "background": "white",
    "view": {"stroke": None, "continuousWidth": 420, "continuousHeight": 260},
    "axis": {**_TEXT, "gridColor": _LINE, "domainColor": "#b9c1cb", "tickColor": "#b9c1cb"},
    "legend": {**_TEXT, "labelColor": _INK, "labelLimit": 280},
    "header": {**_TEXT, "labelColor": _INK, "labelFontSize": 12, "labelFontWeight": 600},
    "title": {"color": _INK, "fontSize": 13, "fontWeight": 600, "anchor": "start"},
    "range": {
        "category": [
            "#2563b0",
            "#e0762a",
            "#2a9068",
            "#c23f55",
            "#7d5bb5",
            "#8c6239",
            "#d16ba5",
            "#6b7785",
            "#a9a020",
            "#2aa5b8",
        ]
    },
}


_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def _drawable(value: Any) -> Any:
    """The renderer aborts the process at a character that XML forbids, so those are spelt out."""
    if isinstance(value, Mapping):
        return {_drawable(key): _drawable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_drawable(each) for each in value]
    if isinstance(value, str):
        return _NOT_XML.sub(lambda found: f"<U+{ord(found[0]):04X}>", value)
    return value


@dataclass(repr=False)
class Figure:
    spec: Mapping[str, Any]
    """Vega-Lite, with its data."""

    @cached_property
    def svg(self) -> str:
        return vl_convert.vegalite_to_svg(_drawable(self.spec), config=THEME, allowed_base_urls=[])

    @cached_property
    def png(self) -> bytes:
        return vl_convert.svg_to_png(self.svg, scale=2)

    def inline(self, name: str) -> str:
        """For a page with other figures: ids of its own, and each mark's values on hover."""
        svg = re.sub(
            r"<[^>]+>", lambda tag: re.sub(r'( id="|url\(#)', rf"\1{name}-", tag[0]), self.svg
        )
        return re.sub(r'(<path aria-label="([^"<>]*)"[^>]*)/>', r"\1><title>\2</title></path>", svg)

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        return "Figure(svg, png)"


@dataclass(repr=False)
class Figures:
    """Charts of which the reader sees one at a time, chosen by radio buttons that need no script."""

    control: str
    figures: dict[str, Figure]
    start: str

    @classmethod
    def of(cls, finding: Mapping[str, Any]) -> "Figures":
        figures = {label: Figure(spec) for label, spec in finding["specs"].items()}
        return cls(finding["control"], figures, finding["start"])

    def inline(self, name: str) -> Markup:
        pairs = enumerate(self.figures.items())
        drawn = [(label, Markup(each.inline(f"{name}-{n}"))) for n, (label, each) in pairs]
        template = TEMPLATES.get_template("figures.html.j2")
        return Markup(
            template.render(name=name, control=self.control, drawn=drawn, start=self.start)
        )

    def alone(self) -> str:
        return str(self.inline(f"figures{uuid.uuid4().hex}"))

    _repr_html_ = alone

    def __repr__(self) -> str:
        return f"Figures({self.control}: {', '.join(self.figures)})"
