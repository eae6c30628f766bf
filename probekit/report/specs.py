"""Changing a Vega-Lite chart, whoever made it: what its marks say, its words and its size."""

import json
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from probekit.report.style import Style

Spec = dict[str, Any]
VALUES_FOLLOW = "\u2063"
"""In a mark's description, it parts what names the mark from its values. It is invisible."""

_PARTS = "layer", "concat", "hconcat", "vconcat"
_NAMED = "x", "y", "color", "fill", "stroke", "shape", "size", "strokeDash", "detail", "text"
_GUIDES = {"x": "axis", "y": "axis", **dict.fromkeys(("facet", "row", "column"), "header")}
_GUIDES |= dict.fromkeys(("color", "fill", "stroke", "shape", "strokeDash"), "legend")
_LINE = 44


def _views(spec: Spec, inherited: Mapping[str, Any]) -> Iterator[tuple[Spec, Spec]]:
    """Each view at any depth, with the encodings that hold in it."""
    encoding = {**inherited, **spec.get("encoding", {})}
    yield spec, encoding
    for part in (*(each for key in _PARTS for each in spec.get(key, ())), spec.get("spec")):
        if part:
            yield from _views(part, encoding)


def _channels(view: Spec) -> Iterator[tuple[str, Spec]]:
    facet = view.get("facet", {})
    given = view.get("encoding", {}) | ({"facet": facet} if "field" in facet else facet)
    return (
        (name, each) for name, each in given.items() if isinstance(each, dict) and "field" in each
    )


def _rows(spec: Spec) -> Iterator[Spec]:
    inline = (view.get("data", {}).get("values") for view, _ in _views(spec, {}))
    for rows in (*spec.get("datasets", {}).values(), *inline):
        if isinstance(rows, list):
            yield from (row for row in rows if isinstance(row, dict))


def restyle(spec: Spec, style: Style) -> None:
    """In place. Only what is shown changes: the data keeps its own names."""
    worded = wording(style.labels)
    texts = {value for row in _rows(spec) for value in row.values() if isinstance(value, str)}
    for view, _ in _views(spec, {}):
        if isinstance(view.get("title"), str):
            view["title"] = worded(view["title"])
        for name, channel in _channels(view):
            title = channel.get("title", channel["field"])
            if isinstance(title, str) and worded(title) != title:
                channel["title"] = worded(title)
            if name in _GUIDES and channel.get("type") != "quantitative":
                _relabel(channel, _GUIDES[name], texts, worded)
            if _GUIDES.get(name) == "legend" and style.legend == "none":
                channel["legend"] = None
    _resize(spec, style)


def wording(labels: Mapping[str, str]) -> Callable[[str], str]:
    """A name is replaced wherever it stands as whole words."""
    names = "|".join(map(re.escape, sorted(filter(None, labels), key=len, reverse=True)))
    whole = re.compile(rf"(?<![\w.-])(?:{names})(?![\w-]|\.\w)")
    return lambda text: whole.sub(lambda found: labels[found[0]], text) if names else text


def _relabel(channel: Spec, guide: str, texts: set[str], worded: Callable[[str], str]) -> None:
    """A long label is broken into lines, and never cut."""
    if (options := channel.get(guide, {})) is None or "labelExpr" in options:
        return
    shown = {text: _lines(worded(text)) for text in sorted(texts)}
    shown = {text: lines for text, lines in shown.items() if lines != text}
    changes: Spec = {"labelLimit": 0}
    if shown:
        at = f"indexof({json.dumps(list(shown))}, datum.value)"
        changes["labelExpr"] = f"{at} < 0 ? datum.label : {json.dumps(list(shown.values()))}[{at}]"
    channel[guide] = options | changes


def _lines(text: str) -> str | list[str]:
    return textwrap.wrap(text, max(_LINE, len(text) // 2 + 12)) if len(text) > _LINE else text


def _resize(spec: Spec, style: Style) -> None:
    sizes = {name: size for name in ("width", "height") if (size := getattr(style, name))}
    views = [view for view, _ in _views(spec, {})]
    layers = {id(layer) for view in views for layer in view.get("layer", ())}
    for view in views:
        if style.width and not style.height and _has_shape(view):
            view["height"] = view["height"] * min(1, 1.4 * style.width / view["width"])
        if "mark" in view or "layer" in view:
            for name in sizes:
                view.pop(name, None)
            if id(view) not in layers:
                view |= sizes
    panels = {"facet", "row", "column"} & set(spec.get("encoding", {}))
    if sizes and ("mark" in spec or "layer" in spec) and not panels:
        fits = {("width",): "fit-x", ("height",): "fit-y", ("width", "height"): "fit"}
        spec["autosize"] = {"type": fits[tuple(sizes)], "contains": "padding"}


def _has_shape(view: Spec) -> bool:
    """Its height is a matter of proportion, and not of how many rows it has."""
    kinds = (encoding.get("y", {}).get("type") for _, encoding in _views(view, {}))
    sized = all(isinstance(view.get(name), int | float) for name in ("width", "height"))
    return sized and not {"nominal", "ordinal"} & set(kinds)


def longest_in_legend(spec: Spec, style: Style) -> int:
    """The most characters in a line of a legend's labels."""
    worded = wording(style.labels)
    fields = {
        channel["field"]
        for view, _ in _views(spec, {})
        for name, channel in _channels(view)
        if _GUIDES.get(name) == "legend" and channel.get("type") != "quantitative"
    }
    labels = {str(row[field]) for row in _rows(spec) for field in fields if field in row}
    return min(_LINE, max((len(worded(each)) for each in labels), default=0))


def describe(spec: Spec) -> None:
    """In place: have each mark say its own values, under the names of their axes.

    Vega would round them as the axis does, and name an interval's end as if it were the estimate.
    """
    for view, encoding in _views(spec, {}):
        given = encoding.get("tooltip")
        listed = [each for each in (given if isinstance(given, list) else [given]) if each]
        channels = [each for each in (*encoding.values(), *listed) if isinstance(each, dict)]
        if "mark" not in view or "description" in encoding or not all(map(_as_stored, channels)):
            continue
        fields = [each for each in listed if isinstance(each, dict) and "field" in each]
        names, values = ([*map(_said, fields)], []) if fields else _said_by_channels(encoding)
        parts = [" + '; ' + ".join(dict.fromkeys(each)) or "''" for each in (names, values)]
        between = json.dumps(VALUES_FOLLOW + "; " * bool(names and values))
        expression = f"{parts[0]} + {between} + {parts[1]}"
        view.setdefault("encoding", {})["description"] = {"value": {"expr": expression}}


def _as_stored(channel: Spec) -> bool:
    computed = {"aggregate", "bin", "timeUnit"} & set(channel) or channel.get("type") == "temporal"
    field = channel.get("field", "")
    return not computed and isinstance(field, str) and not re.search(r"[.\[\\]", field)


def _said_by_channels(encoding: Spec) -> tuple[list[str], list[str]]:
    names, values, seen = list[str](), list[str](), set[str]()
    for name in _NAMED:
        channel, end = encoding.get(name), encoding.get(f"{name}2", {})
        if not isinstance(channel, dict) or channel.get("field") in (None, *seen):
            continue
        seen.add(channel["field"])
        said = _said(channel)
        if "field" in end:
            title = json.dumps(f"{channel.get('title') or 'range'}: from ")
            said = f"{title} + {_value(channel)} + ' to ' + {_value(end)}"
        (values if name in "xy" or channel.get("type") == "quantitative" else names).append(said)
    return names, values


def _said(channel: Spec) -> str:
    title = channel.get("title") or channel["field"]
    untitled = title == "series" or channel.get("title", "") is None
    bare = untitled and channel.get("type") != "quantitative"
    return _value(channel) if bare else f"{json.dumps(f'{title}: ')} + {_value(channel)}"


def _value(channel: Spec) -> str:
    value = f"datum[{json.dumps(channel['field'])}]"
    return f"(isNumber({value}) ? format({value}, '.6~g') : {value})"


def table_of(spec: Spec) -> list[Spec]:
    """Its data, with columns named as its axes are. A name that starts with `_` is only for drawing."""
    titles: dict[str, set[str]] = {}
    for view, encoding in _views(spec, {}):
        for name, channel in _channels(view):
            if f"{name}2" not in encoding and isinstance(channel.get("title"), str):
                titles.setdefault(channel["field"], set()).add(channel["title"])
    rows = list(_rows(spec))
    taken, names = {name for row in rows for name in row}, {}
    for field, found in titles.items():
        if len(found) == 1 and (title := found.pop()) not in taken:
            names[field] = title
            taken.add(title)
    kept = ({names.get(k, k): v for k, v in row.items() if not k.startswith("_")} for row in rows)
    return list({json.dumps(row): row for row in kept if row}.values())
