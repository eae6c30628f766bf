"""What a chart's marks mean: which rows each layer draws, and the reader's names for their columns.

Tooltips and the saved table are both made from this, and so from the chart's data.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from probekit.report import specs
from probekit.report.specs import Spec, View, has

Fields = Mapping[str, str]
"""Columns, and what the reader is told that they are."""

LINES = "line", "area", "trail", "errorband"
_SUMMARIES = "boxplot", "errorbar", "errorband"
_COMPUTING = {"aggregate", "bin", "timeUnit"}
_GIVEN_RANGES = {"x2", "y2", "xError", "yError"}


@dataclass(frozen=True)
class Meaning:
    saved: Fields
    """Of the chart's own rows, which are those that have all these columns."""
    by_view: Sequence[Fields | None]
    """What the marks of each of `specs.views` say. None where they are computed from several rows."""

    @classmethod
    def of(cls, spec: Spec) -> "Meaning":
        views = specs.views(spec)
        plain = [view for view in views if view.mark and _draws_rows(view)]
        stated = spec.get("usermeta", {}).get("fields")
        said = _as_stated(plain, _distinct(stated)) if stated else _as_encoded(plain)
        drawing = [view for view in views if view.mark and view.rows]
        computed = [view for view in drawing if id(view) not in said]
        read = [_read_columns(view) for view in computed]
        saved = stated or max([*said.values(), *read], key=len, default={})
        silent = {id(view) for view in computed if _misdescribed(view)}
        by_view = [
            said.get(id(view), {} if id(view) in silent else None)
            if view.mark and view.rows
            else {}
            for view in views
        ]
        return cls(_distinct(saved), by_view)

    def table(self, spec: Spec, kept: Mapping[int, Collection[int]]) -> list[list[Any]]:
        """The values of `saved`. `kept` has the numbers of the rows that pass each view's filters.

        A row that several layers draw is there once, as is one that a route has at each of its points.
        Other equal rows are different measurements."""
        numbers = {id(row): number for number, row in enumerate(specs.rows_of(spec))}
        by_place: dict[tuple[int, ...], Counter[str]] = {}
        owners: dict[int, tuple[int, ...]] = {}
        for at, view in enumerate(specs.views(spec)):
            rows = [row for row in view.rows if view.mark and self.saved and has(row, self.saved)]
            if view.transforms and self.by_view[at]:
                rows = [row for row in rows if numbers[id(row)] in kept.get(at, ())]
            rows = [row for row in rows if owners.setdefault(id(row), view.place) == view.place]
            texts = [json.dumps([row[column] for column in self.saved]) for row in rows]
            counts = by_place.setdefault(view.place, Counter())
            counts |= Counter(list(dict.fromkeys(texts)) if is_route(view, self.saved) else texts)
        return [json.loads(text) for counts in by_place.values() for text in counts.elements()]


def is_route(view: View, fields: Fields) -> bool:
    """A line such as a graph's edge, all of whose points are one row to the reader."""
    x = (view.encoding.get("x") or {}).get("field")
    return view.mark in LINES and "order" in view.encoding and x not in fields


def _misdescribed(view: View) -> bool:
    """Vega gives a box's or a bar's end as if it were the value, and no date on an axis of names."""
    channels = (channel for _, channel in specs.channels(view.encoding))
    dated = any(each.get("timeUnit") and each.get("type") != "temporal" for each in channels)
    return dated or view.mark in _SUMMARIES


def _draws_rows(view: View) -> bool:
    """Each of its marks, or each point of its lines, is one row of the data as it is stored."""
    if view.mark in _SUMMARIES and not _GIVEN_RANGES & set(view.encoding):
        return False
    if any("filter" not in transform for transform in view.transforms):
        return False
    columns = _columns(view)
    return all(
        isinstance(channel["field"], str)
        and channel["field"] in columns
        and not _COMPUTING & {key for key, value in channel.items() if value}
        for _, channel in specs.channels(view.encoding)
    )


def _columns(view: View) -> frozenset[str]:
    return frozenset(column for row in view.rows for column in row)


def _as_stated(views: Sequence[View], stated: Fields) -> dict[int, Fields]:
    """Other rows are guides. They say only what their layer's `tooltip` names."""
    return {
        id(view): stated if _columns(view) >= stated.keys() else _titled(view, ["tooltip"])
        for view in views
    }


def _as_encoded(views: Sequence[View]) -> dict[int, Fields]:
    """Layers whose rows have the same columns say the same, so that a bar also gives its point."""
    kinds: dict[frozenset[str], list[View]] = {}
    for view in views:
        kinds.setdefault(_columns(view), []).append(view)
    said: dict[int, Fields] = {}
    for alike in kinds.values():
        fields = {column: column for column in _telling_apart(alike)}
        tipped = [view for view in alike if _titled(view, ["tooltip"])]
        # A range's end is named after its axis only if no layer draws that column by itself.
        for view in sorted(tipped or alike, key=lambda v: bool({"x2", "y2"} & set(v.encoding))):
            shown = ["tooltip"] if tipped else [name for name in view.encoding if name != "order"]
            for column, name in _titled(view, [*specs.PANELS, *shown]).items():
                fields.setdefault(column, name)
        said |= {id(view): _distinct(fields) for view in alike}
    return said


def _telling_apart(views: Sequence[View]) -> list[str]:
    """Columns of text by which the rows were dealt out to panels or layers."""
    filters = json.dumps([view.transforms for view in views])
    drawn = [view.rows for view in views if view.rows]
    found = []
    for column, first in drawn[0][0].items() if drawn else {}.items():
        if column.startswith("_") or not isinstance(first, str | bool):
            continue
        values = [{str(row.get(column)) for row in rows} for rows in drawn]
        dealt = all(len(own) == 1 for own in values) or column in filters
        if dealt and len(set().union(*values)) > 1:
            found.append(column)
    return found


def _titled(view: View, names: Sequence[str]) -> dict[str, str]:
    """The fields of these channels, by their titles."""
    fields: dict[str, str] = {}
    chosen = {name: view.encoding[name] for name in names if name in view.encoding}
    for name, channel in specs.channels(chosen):
        axis = view.encoding.get(name.removesuffix("2"))
        axis = axis if isinstance(axis, dict) else channel
        if channel["field"].startswith("_") or _only_places(axis):
            continue
        title = axis.get("title") if isinstance(axis.get("title"), str) else None
        if title and name in ("x2", "y2"):
            title += ", to"
        elif title and "field" in (view.encoding.get(f"{name}2") or {}):
            title += ", from"
        fields.setdefault(channel["field"], title or channel["field"])
    return fields


def _only_places(channel: Spec) -> bool:
    """Its numbers are not those that the reader sees along the axis, so they would mislead."""
    axis = channel.get("axis", {})
    return channel.get("type") == "quantitative" and (axis is None or "labelExpr" in axis)


def _read_columns(view: View) -> Fields:
    """For a view that computes its marks: the columns that it computes them from, and no others."""
    encoded = [channel["field"] for _, channel in specs.channels(view.encoding)]
    written = json.dumps([encoded, view.transforms], ensure_ascii=False)
    named = (c for c in view.rows[0] if re.search(rf"(?<!\w){re.escape(c)}(?!\w)", written))
    return {column: column for column in named if not column.startswith("_")}


def _distinct(fields: Fields) -> Fields:
    named: dict[str, str] = {}
    for column, name in fields.items():
        numbered = (f"{name} {number}" for number in range(2, len(fields) + 1))
        named[column] = next(n for n in (name, *numbered) if n not in named.values())
    return named
