"""From Vega-Lite to SVG, without a browser or a network, and no wider than it need be."""

import re
from collections.abc import Mapping
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import vl_convert

from probekit.report import restyling, specs
from probekit.report.fields import Meaning
from probekit.report.specs import Spec
from probekit.report.style import Style
from probekit.report.tagging import tag

SVG = "http://www.w3.org/2000/svg"
_ROOM, _SMALLEST_TEXT = 750, 10
"""In pixels: what a window of 800 leaves for a chart, and the size to which its text may shrink."""
_SPELT_OUT = re.compile(
    "[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff\u202a-\u202e\u2066-\u2069]"
)


def drawable(value: Any) -> Any:
    """A copy with some characters spelt out. The renderer aborts the process at one that XML
    forbids, and a mark of direction would reverse the rest of its label."""
    if isinstance(value, Mapping):
        return {drawable(key): drawable(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [drawable(inner) for inner in value]
    if isinstance(value, str):
        return _SPELT_OUT.sub(lambda match: f"<U+{ord(match[0]):04X}>", value)
    return value


def render(spec: Spec, style: Style, meaning: Meaning) -> Element:
    """With tagged marks. If it is too wide, its legend goes on top, and then its panels go into
    fewer columns. A stated width is left alone."""
    style = Style.model_construct(**drawable(dict(style)))
    picture = _drawn(drawable(spec), style, meaning)
    if style.width:
        return picture
    if least_width(picture) > _ROOM and not style.legend and restyling.in_legends(spec):
        style = style.model_copy(update={"legend": "top"})
        picture = _drawn(drawable(spec), style, meaning)
    if least_width(picture) > _ROOM:
        narrower = drawable(spec)
        if _fewer_columns(narrower, _ROOM / least_width(picture)):
            picture = _drawn(narrower, style, meaning)
    return picture


def least_width(picture: Element) -> float:
    """The width at which its smallest text is just large enough."""
    sizes = {text.get("font-size", "") for text in picture.iter("text") if any(text.itertext())}
    smallest = min((float(size.removesuffix("px")) for size in sizes), default=_SMALLEST_TEXT)
    return float(picture.attrib["width"]) * _SMALLEST_TEXT / max(smallest, 4)


def _fewer_columns(spec: Spec, share: float) -> bool:
    """Keep this share of them. It tells whether there were any to spare."""
    views = specs.views(spec)
    grids = [view.own for view in views] + [view.encoding.get("facet", {}) for view in views]
    wide = {id(grid): grid for grid in grids if grid.get("columns", 1) > 1}
    for grid in wide.values():
        grid["columns"] = max(1, int(grid["columns"] * share))
    return bool(wide)


def _drawn(spec: Spec, style: Style, meaning: Meaning) -> Element:
    theme = restyling.theme(spec, style, style.width or _ROOM)
    restyling.restyle(spec, style)
    tag(spec, meaning)
    picture = ElementTree.fromstring(
        vl_convert.vegalite_to_svg(spec, config=theme, allowed_base_urls=[])
    )
    for element in picture.iter():  # else each tag would be written with a prefix, which HTML lacks
        element.tag = element.tag.removeprefix(f"{{{SVG}}}")
    picture.set("xmlns", SVG)
    return picture
