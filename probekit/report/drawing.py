"""A drawn chart whose marks know their rows: for a file, for a notebook and for the report."""

import json
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from probekit.ground.words import rounded
from probekit.report import specs
from probekit.report.fields import Meaning
from probekit.report.rendering import drawable, least_width, render
from probekit.report.restyling import wording
from probekit.report.specs import Spec, has
from probekit.report.spreadsheet import spreadsheet_of
from probekit.report.style import Style
from probekit.report.tagging import Tag

_MANY_ROWS = "line mark", "area mark", "trail mark"


@dataclass(frozen=True)
class _Said:
    """One row as the reader is told it."""

    names: tuple[str, ...]
    values: tuple[str, ...]
    parts: tuple[str, ...] = ()

    def __str__(self) -> str:
        pairs = zip(self.names, self.values, strict=True)
        return "; ".join(f"{name}: {value}" if name else value for name, value in pairs if value)


class Drawing:
    """In its picture, what can be pointed at has `data-rows`: the numbers of the rows that it shows.
    Over a panel with lines lie unseen strips, one for each x, which reach halfway to the next."""

    def __init__(self, spec: Spec, style: Style) -> None:
        self._meaning, self._views = Meaning.of(spec), specs.views(spec)
        self._rows, self._worded = specs.rows_of(spec), wording(style.labels)
        self._parts: Sequence[str] = spec.get("usermeta", {}).get("parts", ())
        self._numbers: dict[_Said, int] = {}
        self._kept: dict[int, set[int]] = {}
        self._spec, self._picture = spec, render(spec, style, self._meaning)
        for frame in list(self._picture.iter("g")):
            if len(frame) > 1 and frame[0].get("class") == "background":
                self._read_panel(frame)

    @property
    def csv(self) -> str:
        rows = self._meaning.table(self._spec, self._kept)
        return spreadsheet_of(list(self._meaning.saved.values()), rows)

    @cached_property
    def for_file(self) -> str:
        """SVG in which a mark is labelled with its row."""
        picture, said = deepcopy(self._picture), list(self._numbers)
        for parent in picture.findall(".//g[@class='stops']/.."):
            parent.remove(parent[-1])
        for mark in picture.iterfind(".//*[@data-rows]"):
            mark.set("aria-label", str(said[int(mark.attrib.pop("data-rows"))]))
        return ElementTree.tostring(picture, encoding="unicode")

    def for_notebook(self, name: str) -> str:
        """SVG with the browser's own tooltips. `name` keeps its ids apart from other figures'."""
        picture, said = self._named(name), list(self._numbers)
        for mark in picture.findall(".//*[@data-rows]"):
            rows = (said[int(number)] for number in mark.attrib.pop("data-rows").split())
            SubElement(mark, "title").text = "\n".join(map(str, rows))
        return ElementTree.tostring(picture, encoding="unicode")

    def for_page(self, name: str) -> tuple[str, dict[str, Any]]:
        """SVG, and the rows that its marks refer to, for the page's script."""
        picture = self._named(name)
        picture.set("style", f"min-width:{least_width(picture):.1f}px")
        picture.set("aria-hidden", "true")  # its figure has the name, and says the rows
        kinds = {names: n for n, names in enumerate(dict.fromkeys(r.names for r in self._numbers))}
        rows = [[kinds[row.names], row.values, *row.parts] for row in self._numbers]
        return ElementTree.tostring(picture, encoding="unicode"), {"names": [*kinds], "rows": rows}

    def _named(self, name: str) -> Element:
        picture = deepcopy(self._picture)
        for element in picture.iter():
            for key, value in element.items():
                if key == "id":
                    element.set(key, f"{name}-{value}")
                elif key in ("fill", "stroke", "clip-path") and value.startswith("url(#"):
                    element.set(key, value.replace("#", f"#{name}-", 1))
        return picture

    def _read_panel(self, frame: Element) -> None:
        """A frame of Vega's holds its background, and then its groups of marks."""
        marks: list[tuple[Element, Tag]] = []
        stops: dict[float, list[Tag]] = {}
        for group in [group for group in frame[1] if "role-mark" in group.get("class", "")]:
            for mark in group:
                description = mark.attrib.pop("aria-label", "")
                tag = Tag.read(description)
                if tag:
                    self._kept.setdefault(tag.view, set()).add(tag.row)
                if tag and tag.is_stop:
                    stops.setdefault(_across(mark), []).append(tag)
                elif tag:
                    marks.append((mark, tag))
                elif description and mark.get("aria-roledescription") not in _MANY_ROWS:
                    mark.set("data-rows", str(self._number(_Said(("",), (description,)))))
            if len(group) and tag and tag.is_stop:
                frame[1].remove(group)
        level = self._level(marks, stops)
        strips = {x: self._numbered([*stops[x], *level]) for x in sorted(stops)}
        in_strips = {number for numbers in strips.values() for number in numbers}
        for mark, tag in marks:
            for number in set(self._numbered([tag])) - in_strips:
                mark.set("data-rows", str(number))
        if strips:
            _lay_strips(frame, strips)

    def _level(self, marks: list[tuple[Element, Tag]], stops: dict[float, list[Tag]]) -> list[Tag]:
        """Rows of the lines' kind that have no x, and so hold at each."""
        lines = {tag.view for tags in stops.values() for tag in tags}
        kinds = [(self._meaning.by_view[n], self._views[n].encoding["x"]["field"]) for n in lines]
        return [
            tag
            for _, tag in marks
            for fields, x in kinds
            if fields == self._meaning.by_view[tag.view] and self._rows[tag.row].get(x) is None
        ]

    def _numbered(self, tags: Iterable[Tag]) -> list[int]:
        numbers = []
        for tag in tags:
            row, fields = self._rows[tag.row], self._meaning.by_view[tag.view] or {}
            if has(row, fields):
                names = tuple(map(self._written, fields.values()))
                values = tuple(self._written(row[column]) for column in fields)
                parts = tuple(self._written(row[part]) for part in self._parts if row.get(part))
                numbers.append(self._number(_Said(names, values, parts)))
        return list(dict.fromkeys(numbers))

    def _number(self, said: _Said) -> int:
        return self._numbers.setdefault(said, len(self._numbers))

    def _written(self, value: Any) -> str:
        if isinstance(value, str):
            return drawable(self._worded(value))
        if isinstance(value, float):
            whole = value.is_integer() and abs(value) < 1e15
            return str(int(value)) if whole else rounded(value, 6)
        return "" if value is None else json.dumps(value)


def _across(mark: Element) -> float:
    return float(mark.attrib["transform"].removeprefix("translate(").partition(",")[0])


def _lay_strips(frame: Element, strips: dict[float, list[int]]) -> None:
    """The background is a path such as `M0,0h560v280h-560Z`."""
    _, size, _ = frame[0].attrib["d"].split("h")
    width, height = size.split("v")
    inside = {x: rows for x, rows in strips.items() if -1 <= x <= float(width) + 1}
    edges = [-4, *((left + right) / 2 for left, right in pairwise(inside)), float(width) + 4]
    layer = SubElement(frame, "g", {"class": "stops", "fill": "transparent"})
    for (x, rows), (left, right) in zip(inside.items(), pairwise(edges), strict=False):
        box = {"x": f"{left:.3f}", "width": f"{right - left:.3f}", "height": height}
        marked = {"data-x": f"{x:.3f}", "data-rows": " ".join(map(str, rows))}
        SubElement(layer, "rect", box | marked)
