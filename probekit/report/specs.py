"""Finding one's way in a Vega-Lite chart, whoever made it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

Spec = dict[str, Any]
PANELS = "facet", "row", "column"
"""The channels that cut a chart into panels."""

_BESIDE = "concat", "hconcat", "vconcat"


@dataclass(frozen=True)
class View:
    """A part of a chart, with what holds in it from the parts around it."""

    own: Spec
    encoding: Spec = field(default_factory=dict)
    """The channels of its panels are among these."""
    rows: list[Spec] = field(default_factory=list)
    transforms: list[Spec] = field(default_factory=list)
    place: tuple[int, ...] = ()
    """Among charts that stand side by side. The layers of one chart have the same."""

    @property
    def mark(self) -> str | None:
        mark = self.own.get("mark")
        return mark["type"] if isinstance(mark, Mapping) else mark


def views(spec: Spec) -> list[View]:
    """At any depth, each before its parts."""

    def within(own: Spec, outer: View, place: tuple[int, ...]) -> Iterator[View]:
        rows, transforms = outer.rows, outer.transforms
        if data := own.get("data"):
            values = data.get("values", spec.get("datasets", {}).get(data.get("name")))
            listed = values if isinstance(values, list) else []
            rows, transforms = [row for row in listed if isinstance(row, dict)], []
        transforms = [*transforms, *own.get("transform", ())]
        view = View(own, outer.encoding | _given(own), rows, transforms, place)
        yield view
        for part in filter(None, (*own.get("layer", ()), own.get("spec"))):
            yield from within(part, view, place)
        for number, part in enumerate(part for key in _BESIDE for part in own.get(key, ())):
            yield from within(part, view, (*place, number))

    return list(within(spec, View({}), ()))


def _given(own: Spec) -> Spec:
    facet = own.get("facet", {})
    return own.get("encoding", {}) | ({"facet": facet} if "field" in facet else facet)


def channels(encoding: Spec) -> Iterator[tuple[str, Spec]]:
    """Those that show a field, after their names. `tooltip` and `detail` may each list several."""
    for name, given in encoding.items():
        for channel in given if isinstance(given, list) else [given]:
            if isinstance(channel, dict) and "field" in channel:
                yield name, channel


def own_channels(view: View) -> Iterator[tuple[str, Spec]]:
    return channels(_given(view.own))


def rows_of(spec: Spec) -> list[Spec]:
    """All that its views draw from, each once."""
    return list({id(row): row for view in views(spec) for row in view.rows}.values())


def has(row: Spec, columns: Iterable[str]) -> bool:
    return all(column in row for column in columns)
