"""When two examples are not independent: they have the same input, or the same group."""

import hashlib
import json
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from probekit.data.columns import Column
from probekit.data.splits import Split, TokenRows, input_column
from probekit.data.written import ORIGINS, OwnGroup
from probekit.ground.contents import contents

Node = TypeVar("Node", bound=tuple[Hashable, ...])


def input_marks(split: Split) -> Iterator[tuple[str, str | None]]:
    """Each example's id, and a short digest of what the model reads of it, if anything."""
    for example in split:
        value: Any = example.get(input_column(example))
        if value is None or (isinstance(value, str) and not value.strip()):
            yield example["id"], None
        else:
            yield example["id"], hashlib.sha256(_spelling(value)).hexdigest()[:12]


def origin_marks(split: Split) -> Iterator[tuple[str, str]]:
    """As `input_marks`, and also those of the inputs for which an example was generated."""
    yield from ((name, mark) for name, mark in input_marks(split) if mark)
    if len(split) and ORIGINS in split[0]:
        yield from ((example["id"], mark) for example in split for mark in example[ORIGINS])


def _spelling(value: Any) -> bytes:
    """The same for equal numbers in a list, an array or a tensor, whatever their dtype."""
    if isinstance(value, str):
        return value.strip().encode(errors="surrogatepass")
    if isinstance(value, Tensor):
        value = value.detach().cpu().float().numpy()
    with suppress(TypeError, ValueError):  # a chat, a picture or a sound
        numbers = np.asarray(value, np.float32)
        return str(numbers.shape).encode() + numbers.tobytes()
    return json.dumps(contents(value)).encode()


def repeated_inputs(split: Split) -> dict[str, str]:
    """For each example whose input came before, the id of the first that has it. An output
    also has the input of its prompt."""
    if len(split) and ORIGINS in split[0]:
        return _repeated_origins(split)
    firsts: dict[str, str] = {}
    earliest = {name: firsts.setdefault(mark, name) for name, mark in input_marks(split) if mark}
    return {name: first for name, first in earliest.items() if name != first}


def _repeated_origins(split: Split) -> dict[str, str]:
    nodes = {example["id"]: (-index, example["id"]) for index, example in enumerate(split)}
    firsts: dict[str, str] = {}
    marks = origin_marks(split)
    roots = connected((nodes[name], nodes[firsts.setdefault(mark, name)]) for name, mark in marks)
    return {name: first for (_, name), (_, first) in roots.items() if name != first}


def group_names(split: Split) -> dict[str, str]:
    """By id, the group of each example that has one."""
    if isinstance(split, TokenRows):
        return {}
    values = ((example["id"], Column("group").of(example)) for example in split)
    return {name: str(v) for name, v in values if v is not None and str(v).strip()}


def stated_groups(split: Split) -> dict[str, str]:
    """Those of `group_names` that the data gives, and that may so be found in other data too."""
    if not (names := group_names(split)):
        return names
    own = {example["id"] for example in split if isinstance(example.get("group"), OwnGroup)}
    return {name: group for name, group in names.items() if name not in own}


def units(examples: Split) -> list[str]:
    """The name of each example's independent unit, as a claim counts them. Examples are one unit
    if they have the same `group` or the same input."""
    links = [(("example", n), ("group", group)) for n, group in group_names(examples).items()]
    links += [(("example", n), ("example", to)) for n, to in repeated_inputs(examples).items()]
    roots = connected(links)
    nodes = [roots.get(("example", e["id"]), ("example", e["id"])) for e in examples]
    mixed = len({kind for kind, _ in nodes}) > 1
    return [f"example {name}" if mixed and kind == "example" else name for kind, name in nodes]


def connected(links: Iterable[tuple[Node, Node]]) -> dict[Node, Node]:
    """For each node of some link, the greatest node that it is connected to."""
    parents: dict[Node, Node] = {}

    def root(node: Node) -> Node:
        while parents.setdefault(node, node) != node:
            parents[node] = node = parents[parents[node]]
        return node

    for link in links:
        lesser, greater = sorted(map(root, link))
        parents[lesser] = greater
    return {node: root(node) for node in parents}
