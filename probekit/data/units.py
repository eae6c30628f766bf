"""When two examples are not independent: they have the same input, origin or group."""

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


def origin_marks(split: Split) -> Iterator[tuple[str, str]]:
    """Each example's id with a short digest of what the model reads of it, and with one of each
    input that it was made from: its row of a table, or the prompt for which it was generated."""
    for index, example in enumerate(split):
        for value in (example.get(input_column(example)), *split.origins(index)):
            if value is not None and (spelt := _spelling(value)):
                yield example["id"], hashlib.sha256(spelt).hexdigest()[:12]
        for mark in example.get(ORIGINS, ()):
            yield example["id"], mark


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
    """For each example that shares one of its `origin_marks`, the id of the first that it is so
    connected to."""
    nodes: dict[str, tuple[int, str]] = {}
    firsts: dict[str, str] = {}
    links = []
    for name, mark in origin_marks(split):
        nodes.setdefault(name, (-len(nodes), name))
        if firsts.setdefault(mark, name) != name:
            links.append((nodes[name], nodes[firsts[mark]]))
    return {name: first for (_, name), (_, first) in connected(links).items() if name != first}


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
