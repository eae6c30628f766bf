"""A chart's words, sizes and theme."""

import json
import re
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

from probekit.ground.digests import digest_bytes
from probekit.ground.words import as_written
from probekit.report import specs
from probekit.report.specs import Spec
from probekit.report.style import HUES, Style

_INK, _MUTED, _GRID, _AXIS = "#1c2430", "#5b6675", "#e3e7ec", "#b9c1cb"
_GUIDES = {"x": "axis", "y": "axis", **dict.fromkeys(specs.PANELS, "header")}
_GUIDES |= dict.fromkeys(("color", "fill", "stroke", "shape", "strokeDash"), "legend")
_LINE, _START, _END = 44, 76, 34
"""In characters: a label's line, and what is kept of the two ends of a label of many lines."""


def restyle(spec: Spec, style: Style) -> None:
    """In place. Only what is shown changes: the data keeps its own names."""
    worded = wording(style.labels)
    for view in specs.views(spec):
        if isinstance(view.own.get("title"), str):
            view.own["title"] = _lines(worded(view.own["title"]), 2 * _LINE)
        for name, channel in specs.own_channels(view):
            title = channel.get("title", channel["field"])
            if isinstance(title, str) and worded(title) != title:
                channel["title"] = worded(title)
            if name in _GUIDES and channel.get("type") != "quantitative":
                _relabel(channel, _GUIDES[name], _texts(spec, channel), worded)
            if isinstance(channel.get("sort"), list):
                _sort_by_rank(spec, channel)
            if _GUIDES.get(name) == "legend" and style.legend == "none":
                channel["legend"] = None
    _resize(spec, style)


def wording(labels: Mapping[str, str]) -> Callable[[str], str]:
    """A name is replaced wherever it stands as whole words."""
    names = "|".join(map(re.escape, sorted(filter(None, labels), key=len, reverse=True)))
    whole = re.compile(rf"(?<![\w.-])(?:{names})(?![\w-]|\.\w)")
    return lambda text: whole.sub(lambda found: labels[found[0]], text) if names else text


def _texts(spec: Spec, channel: Spec) -> set[str]:
    """Those that it may show. A field that a transform makes may hold any text of the data."""
    rows, field = specs.rows_of(spec), str(channel["field"])
    values = [row[field] for row in rows if field in row]
    values = values or [value for row in rows for value in (*row, *row.values())]
    return {value for value in values if isinstance(value, str)}


def _relabel(channel: Spec, guide: str, texts: set[str], worded: Callable[[str], str]) -> None:
    if (options := channel.get(guide, {})) is None or "labelExpr" in options:
        return
    shown = {text: _lines(worded(text)) for text in sorted(texts)}
    shown = {text: lines for text, lines in shown.items() if lines != text}
    changes: Spec = {"labelLimit": 0}
    if shown:
        at = f"indexof({json.dumps(list(shown))}, datum.value)"
        changes["labelExpr"] = f"{at} < 0 ? datum.label : {json.dumps(list(shown.values()))}[{at}]"
    channel[guide] = options | changes


def _sort_by_rank(spec: Spec, channel: Spec) -> None:
    """Vega-Lite makes a list into one expression, which fails at thousands of values, or at a word
    such as "constructor"."""
    field, order = str(channel["field"]), channel["sort"]
    rows = [row for row in specs.rows_of(spec) if field in row]
    if not rows or "timeUnit" in channel or channel.get("type") == "temporal":
        return
    ranks = {str(as_written(value)): rank for rank, value in enumerate(order)}
    column = f"_rank_{digest_bytes(json.dumps([field, order]).encode())[:8]}"
    for row in rows:
        row[column] = ranks.get(str(as_written(row[field])), len(order))
    channel["sort"] = {"field": column, "op": "min"}


def _lines(text: str, width: int = _LINE) -> str | list[str]:
    """A long label is broken into lines. One of over three loses its middle."""
    if len(text) > 3 * width:
        text = f"{text[:_START]} … {text[-_END:]}"
    return textwrap.wrap(text, width) if len(text) > width else text


def _resize(spec: Spec, style: Style) -> None:
    sizes = {name: size for name in ("width", "height") if (size := getattr(style, name))}
    parts = [view.own for view in specs.views(spec)]
    layers = {id(layer) for part in parts for layer in part.get("layer", ())}
    for part in parts:
        if style.width and not style.height and _has_shape(part):
            part["height"] = part["height"] * min(1, 1.4 * style.width / part["width"])
        if "mark" in part or "layer" in part:
            for name in sizes:
                part.pop(name, None)
            if id(part) not in layers:
                part |= sizes
    panels = set(specs.PANELS) & set(spec.get("encoding", {}))
    if sizes and ("mark" in spec or "layer" in spec) and not panels:
        fits = {("width",): "fit-x", ("height",): "fit-y", ("width", "height"): "fit"}
        spec["autosize"] = {"type": fits[tuple(sizes)], "contains": "padding"}


def _has_shape(part: Spec) -> bool:
    """Its height is a matter of proportion, and not of how many rows it has."""
    kinds = ((view.encoding.get("y") or {}).get("type") for view in specs.views(part))
    sized = all(isinstance(part.get(name), int | float) for name in ("width", "height"))
    return sized and not {"nominal", "ordinal"} & set(kinds)


def in_legends(spec: Spec) -> list[Spec]:
    """The channels that have one."""
    return [
        channel
        for view in specs.views(spec)
        for name, channel in specs.own_channels(view)
        if _GUIDES.get(name) == "legend" and channel.get("legend", {}) is not None
    ]


def theme(spec: Spec, style: Style, room: float) -> dict[str, Any]:
    """Vega-Lite's `config`. A legend above or below the chart has `room`, in points, to fill."""
    size = style.font_size
    text = {"labelFontSize": size or 11, "titleFontSize": size or 12, "titleFontWeight": 500}
    guide = {**text, "labelColor": _INK, "titleColor": _INK, "labelLimit": 0, "titleLimit": 0}
    lines = {"gridColor": _GRID, "domainColor": _AXIS, "tickColor": _AXIS}
    legend = dict(guide, symbolLimit=0)
    if style.legend in ("top", "bottom"):
        column = 0.55 * (size or 11) * _longest_in_legend(spec, style) + 30  # with its symbol
        beside_axis = room - 40
        legend |= {"orient": style.legend, "columns": max(1, min(5, int(beside_axis // column)))}
    title = {"color": _INK, "fontSize": (size or 12) + 1, "fontWeight": 600, "anchor": "start"}
    return {
        "font": "Helvetica Neue, Arial, Liberation Sans, Noto Sans CJK SC, sans-serif",
        "background": "white",
        "view": {"stroke": None, "continuousWidth": 420, "continuousHeight": 260},
        "axis": {**guide, **lines, "labelColor": _MUTED},
        "legend": legend,
        "header": {**guide, "labelFontSize": size or 12, "labelFontWeight": 600},
        "title": title,
        "range": {"category": list(HUES)},
    }


def _longest_in_legend(spec: Spec, style: Style) -> int:
    """The most characters in a line of a legend's labels."""
    worded = wording(style.labels)
    named = (channel for channel in in_legends(spec) if channel.get("type") != "quantitative")
    labels = {text for channel in named for text in _texts(spec, channel)}
    return min(_LINE, max((len(worded(label)) for label in labels), default=0))
