"""What a chart's marks mean: which rows each layer draws, and the reader's names for their columns.

Tooltips and the saved table are both made from this, and so from the chart's data.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from probekit.report import specs
from probekit.report.specs import Spec, View, has

Fields = Mapping[str, str]
"""Columns, and what the reader is told that they are."""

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
        saved = stated or max(said.values(), key=len, default=None) or _all_columns(spec)
        by_view = [said.get(id(view), {}) if view.rows else {} for view in views]
        computed = [bool(view.mark and view.rows) and id(view) not in said for view in views]
        pairs = zip(by_view, computed, strict=True)
        return cls(_distinct(saved), [None if skip else fields for fields, skip in pairs])

    def table(self, spec: Spec) -> list[list[Any]]:
        """The values of `saved`, in each distinct row."""
        own = (row for row in specs.rows_of(spec) if has(row, self.saved))
        rows = ([row[column] for column in self.saved] for row in own)
        return list({json.dumps(row): row for row in rows if row}.values())


def _draws_rows(view: View) -> bool:
    """Each of its marks, or each point of its lines, is one row of the data as it is stored."""
    summarises = view.mark in ("boxplot", "errorbar", "errorband")
    if summarises and not _GIVEN_RANGES & set(view.encoding):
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


def _all_columns(spec: Spec) -> Fields:
    """For a chart that computes its marks: what it computes them from."""
    first = next(iter(specs.rows_of(spec)), {})
    return {column: column for column in first if not column.startswith("_")}


def _distinct(fields: Fields) -> Fields:
    named: dict[str, str] = {}
    for column, name in fields.items():
        numbered = (f"{name} {number}" for number in range(2, len(fields) + 1))
        named[column] = next(n for n in (name, *numbered) if n not in named.values())
    return named
