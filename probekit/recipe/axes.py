"""Sweeps: finding the axes of one arm, and filling in each point of their grid."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, TypeGuard

from probekit.adapters.counts import COUNTED
from probekit.data.values import Filled
from probekit.ground.errors import InputError
from probekit.ground.paths import ELIDED, is_absolute
from probekit.recipe.tree import Items, Map, Node, RecipeError, located
from probekit.results.reserved import CELL_COLUMNS, OUTPUT_COLUMNS, ROW_COLUMNS

MAX_CELLS = 100_000
TOO_MANY = f"A recipe may have at most {MAX_CELLS:,} cells. Split it."
RESERVED = (*CELL_COLUMNS, *ROW_COLUMNS, *OUTPUT_COLUMNS, "status", "error", "seconds")
_NAME = re.compile(r"[^\W\d]\w*")
_EXPRESSIONS = ("expr", "where")  # the keys whose texts are code
Label = str | int | float | bool
Count = Callable[[str], int]
"""Gives the number that `blocks` or `heads` stands for."""


@dataclass(frozen=True)
class Axis:
    name: str
    labels: Sequence[Label]
    values: Sequence[Any]
    place: str


def _read_axis(name: str, given: Any, place: str, count: Count) -> Axis:
    with located(place):
        if not _NAME.fullmatch(name):
            raise InputError(f'An axis is named by one word, not "{name}". Name it with `as`.')
        if name in RESERVED:
            raise InputError(f'"{name}" is a reserved column. Name this axis with `as`.')
        labels, values = _labelled(given, count)
        if not labels:
            raise InputError(f'The axis "{name}" has no values.')
        if any(isinstance(label, float) and not math.isfinite(label) for label in labels):
            raise InputError(f'The axis "{name}" has a value that is not finite. Label it.')
        if min(len(set(labels)), len(set(map(str, labels)))) < len(labels):
            raise InputError(f'The axis "{name}" has the same value twice.')
    return Axis(name, labels, values, place)


def _labelled(given: Any, count: Count) -> tuple[Sequence[Label], Sequence[Any]]:
    """`given` is a list, a `range`, or labels with their values."""
    if isinstance(given, Map) and list(given) == ["range"]:
        written = given["range"] if isinstance(given["range"], Items) else []
        ends = [count(end) if isinstance(end, str) and end in COUNTED else end for end in written]
        whole = all(type(end) is int for end in ends)
        if not whole or len(ends) not in (2, 3) or ends[2:] == [0]:
            raise InputError(
                "`range` takes whole numbers: [start, end] or [start, end, step]. The words `blocks` "
                "and `heads` stand for as many as the model has."
            )
        if range(*ends)[MAX_CELLS:]:
            raise InputError(TOO_MANY)
        return range(*ends), range(*ends)
    if isinstance(given, Map):
        return list(given), list(given.values())
    if not isinstance(given, Items):
        raise InputError(f"A sweep takes a list, a `range` or labels, not {given!r:.60}.")
    if not all(isinstance(value, Label | None) for value in given):
        raise InputError("These values need labels: {sweep: {first: ..., second: ...}}.")
    return _labels(given), given


def _labels(values: Sequence[Any]) -> list[Any]:
    """Labels go into the report, so absolute paths lose the folder that they share."""
    paths = [Path(value) for value in values if is_absolute(value)]
    shared = os.path.commonpath([path.parent for path in paths]) if paths else ""

    def label(value: Any) -> Any:
        if is_absolute(value):
            return f"{ELIDED}/{Path(value).relative_to(shared).as_posix()}"
        return "null" if value is None else value

    return [label(value) for value in values]


def _is_sweep(node: Any) -> TypeGuard[Map]:
    return isinstance(node, Map) and "sweep" in node


class Grid:
    """A part of the tree that no axis reaches is the same object at every point, and so is a part
    at two points that agree on its axes. That lets its options be validated only once."""

    def __init__(
        self, root: Map, declared: Map, count: Count, zipped: Sequence[Sequence[str]] = ()
    ) -> None:
        self._root, self._declared, self._count = root, declared, count
        names = "|".join(map(re.escape, declared)) or "(?!)"
        self._reference = re.compile(rf"\$({names})\b")
        term = rf"\s*(?:{names}|\d+)\s*"
        self._sum = re.compile(rf"\$\{{(?=[^}}]*[^\W\d])(\s*-?{term}(?:[-+]{term})*)\}}")
        self._inline: set[int] = set()
        """The nodes of inline data, whose texts hold no sums."""
        self.axes: dict[str, Axis] = {}
        self._sweeps: dict[int, str] = {}
        self._reaching: dict[int, tuple[str, ...]] = {}
        self._filled: dict[tuple[int, ...], Any] = {}
        self._scan(root, "", "", False)
        self._groups = self._zip(zipped)

    def __len__(self) -> int:
        sizes = (len(self.axes[group[0]].labels) for group in self._groups)
        return min(math.prod(sizes), MAX_CELLS + 1)

    def __iter__(self) -> Iterator[tuple[dict[str, Label], Map]]:
        for indices in product(*(range(len(self.axes[g[0]].labels)) for g in self._groups)):
            point = {n: i for group, i in zip(self._groups, indices, strict=True) for n in group}
            labels = {name: axis.labels[point[name]] for name, axis in self.axes.items()}
            yield labels, self._fill(self._root, point)

    def _zip(self, zipped: Sequence[Sequence[str]]) -> list[list[str]]:
        """The axes in groups that move together. Most are alone in theirs."""
        leader = {name: group[0] for group in zipped for name in group}
        groups: dict[str, list[str]] = {}
        for name, axis in self.axes.items():
            group = groups.setdefault(leader.get(name, name), [])
            group.append(name)
            size, first = len(axis.labels), len(self.axes[group[0]].labels)
            if size != first:
                moves = f'`zip` moves "{name}" with "{group[0]}"'
                raise RecipeError(axis.place, f"{moves}, and they have {size} and {first} values.")
        return list(groups.values())

    def _scan(
        self, node: Any, key: str, place: str, swept: bool, inline: bool = False
    ) -> tuple[str, ...]:
        """Register the axes at and below `node`, and return their names."""
        if isinstance(node, str):
            braced = [] if inline else self._sum.findall(node)
            sums = " ".join(text for text in braced if re.search("[-+]", text))
            for name in _NAME.findall(sums):
                if any(type(value) is not int for value in self.axes[self._declare(name)].values):
                    message = f'A sum needs whole numbers, which "{name}" does not hold.'
                    raise RecipeError(place, message)
            used = [*self._reference.findall(node), *_NAME.findall(" ".join(braced))]
            return tuple(map(self._declare, used))
        if not isinstance(node, Node):
            return ()
        names: list[str] = []
        plugin = isinstance(node, Map) and ("use" in node or "sweep" in node)
        inline = inline or (key.rpartition(".")[2] in ("data", "rows") and not plugin)
        if inline:
            self._inline.add(id(node))
        if _is_sweep(node):
            if swept:
                raise RecipeError(
                    place, "A sweep cannot stand inside a sweep. Declare it in `axes`."
                )
            node.require_keys(("sweep", "as"), "A sweep")
            called = str(node.get("as", key.rpartition(".")[2]))
            axis = _read_axis(called, node["sweep"], place, self._count)
            if axis.name in self.axes or axis.name in self._declared:
                raise RecipeError(
                    place,
                    f'There is another axis "{axis.name}". Rename one with `as`, or, to move them '
                    f"together, declare it in `axes` and write ${axis.name}.",
                )
            self.axes[axis.name], self._sweeps[id(node)] = axis, axis.name
            names += [axis.name, *self._scan_values(axis, key, inline)]
        else:
            for name, child in node.items():
                child_key = name if isinstance(name, str) else key
                names += self._scan(child, child_key, node.place_of(name), swept, inline)
        self._reaching[id(node)] = tuple(dict.fromkeys(names))
        return self._reaching[id(node)]

    def _scan_values(self, axis: Axis, key: str, inline: bool = False) -> list[str]:
        values = () if isinstance(axis.values, range) else axis.values
        return [name for v in values for name in self._scan(v, key, axis.place, True, inline)]

    def _declare(self, name: str) -> str:
        if name not in self.axes:
            given, place = self._declared[name], self._declared.place_of(name)
            if _is_sweep(given):
                given.require_keys(("sweep",), "A declared axis")
                given = given["sweep"]
            self.axes[name] = _read_axis(name, given, place, self._count)
            if self._scan_values(self.axes[name], name):
                raise RecipeError(place, "The values of a declared axis cannot use another axis.")
        return name

    def _fill(self, node: Any, point: Mapping[str, int], inline: bool = False) -> Any:
        if isinstance(node, str) and "$" not in node:
            return node

        def value(name: str) -> Any:
            return self.axes[name].values[point[name]]

        def total(match: re.Match[str]) -> Any:
            if (name := match[1].strip()) in self.axes:
                return value(name)
            terms = re.findall(r"([-+]?)\s*(\w+)", match[1])
            return sum(
                int(f"{sign}1") * (int(t) if t.isdecimal() else value(t)) for sign, t in terms
            )

        def written(match: re.Match[str]) -> str:
            """A sum that starts a window without an end, as in `blocks.[${n-2}:]`, is clipped."""
            before, after = match.string[: match.start()], match.string[match.end() :]
            is_start = before.endswith(".[") and after.startswith(":]")
            return str(max(total(match), 0) if is_start else total(match))

        if isinstance(node, str) and not inline:
            if whole := self._sum.fullmatch(node):
                return total(whole)
            node = self._sum.sub(written, node)
        if isinstance(node, str):
            if whole := self._reference.fullmatch(node):
                return value(whole[1])
            return self._reference.sub(lambda match: str(value(match[1])), node)
        if not isinstance(node, Node) or not self._reaching[id(node)]:
            return node
        key = id(node), *(point[name] for name in self._reaching[id(node)])
        if key not in self._filled:
            if id(node) in self._sweeps:
                self._filled[key] = self._fill(value(self._sweeps[id(node)]), point)
            else:
                self._filled[key] = filled = node.copy()
                for name, child in node.items():
                    filled[name] = self._fill(child, point, id(node) in self._inline)
                    is_code = name in _EXPRESSIONS and id(node) not in self._inline
                    if is_code and isinstance(filled[name], str):
                        written = value(self._sweeps[id(child)]) if _is_sweep(child) else child
                        filled[name] = self._kept_apart(written, point)
        return self._filled[key]

    def _kept_apart(self, text: str, point: Mapping[str, int]) -> str:
        """The filled text, which remembers what was written and what an axis put in."""
        parts, end = [], 0
        for match in re.finditer(f"{self._sum.pattern}|{self._reference.pattern}", text):
            parts += [text[end : match.start()], self._fill(match[0], point)]
            end = match.end()
        return Filled([*parts, text[end:]]) if parts else text
