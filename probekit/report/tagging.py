"""Having each mark of a drawing tell which row of the data it was drawn from.

Vega writes a mark's description into the SVG. So the description is made a tag, which holds the
numbers of the view and of the row. A line is one mark for many rows, so it gets an unseen point, a
stop, for each of them.
"""

import json
from typing import NamedTuple

from probekit.report import specs
from probekit.report.fields import LINES, Fields, Meaning, is_route
from probekit.report.specs import Spec, View

_ROW, _START = "_probekit_row", "probekit:"
_OF_THE_MARK = "mark", "encoding", "name", "params"
_OF_THE_WHOLE = "width", "height", "view", "projection", "layer"


class Tag(NamedTuple):
    is_stop: bool
    view: int
    """Its place in `specs.views`, and `row` its place in `specs.rows_of`."""
    row: int

    @classmethod
    def read(cls, description: str) -> "Tag | None":
        if not description.startswith(_START):
            return None
        return cls(*json.loads(description.removeprefix(_START)))


def tag(spec: Spec, meaning: Meaning) -> None:
    """In place. What is drawn stays the same."""
    for number, row in enumerate(specs.rows_of(spec)):
        row[_ROW] = number
    for number, (view, fields) in enumerate(zip(specs.views(spec), meaning.by_view, strict=True)):
        if not view.mark or fields is None:
            continue
        along = bool(fields) and _runs_along_x(view, fields)
        if view.mark in LINES and "order" not in view.encoding:
            fields = {}  # it would speak for its first point alone
        said = _description(False, number) if fields and not along else {"value": ""}
        view.own["encoding"] = view.own.get("encoding", {}) | {"description": said}
        if along:
            _add_layer(view.own, _stops(view, number))


def _description(is_stop: bool, view: int) -> Spec:
    return {"value": {"expr": f"'{_START}[{json.dumps(is_stop)},{view},' + datum.{_ROW} + ']'"}}


def _runs_along_x(view: View, fields: Fields) -> bool:
    x = (view.encoding.get("x") or {}).get("field")
    return view.mark in LINES and bool(x) and not is_route(view, fields)


def _stops(view: View, number: int) -> Spec:
    x = view.encoding["x"]
    encoding: Spec = {name: None for name in view.encoding if name not in specs.PANELS}
    encoding |= {"x": x, "description": _description(True, number)}
    encoding["y"] = view.encoding.get("y") if x.get("sort") else {"value": 0}  # it may sort by y
    return {"mark": {"type": "point", "size": 0, "strokeWidth": 0}, "encoding": encoding}


def _add_layer(own: Spec, layer: Spec) -> None:
    """A view with a mark becomes one with layers. Those cannot have channels for panels."""
    first = {key: own.pop(key) for key in _OF_THE_MARK if key in own}
    own["layer"] = [first, layer]
    panels = {key: first["encoding"].pop(key) for key in specs.PANELS if key in first["encoding"]}
    if not panels:
        return
    own["spec"] = {key: own.pop(key) for key in _OF_THE_WHOLE if key in own}
    own["facet"] = panels.get("facet", panels)
    for name, channel in panels.items():
        for key in channel.keys() & {"columns", "spacing", "align", "center"}:
            value = channel.pop(key)
            own[key] = value if name == "facet" else own.get(key, {}) | {name: value}
