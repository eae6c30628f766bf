"""A recipe as mappings and lists that remember where each entry was written."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from probekit.ground.errors import InputError, suggest

MAX_DEPTH = 32
# Where an array stands for a list. Elsewhere it is data or a vector.
_LISTS = re.compile(r"\b(sweep|seeds|axes\.\w+)$")


class RecipeError(InputError):
    """Its message already says where."""

    def __init__(self, place: str, message: str) -> None:
        super().__init__(f"{place}: {message}" if place else message)


class Map(dict[str, Any]):
    def __init__(self, items: Any = (), place: str = "", places: Any = ()) -> None:
        super().__init__(items)
        self.place, self.places = place, dict(places)


class Items(list[Any]):
    def __init__(self, items: Any = (), place: str = "", places: Any = ()) -> None:
        super().__init__(items)
        self.place, self.places = place, dict(places)


Node = Map | Items


def place_of(node: Any, *path: Any) -> str:
    """Where the entry at `path` stands, or the nearest one above it."""
    place = getattr(node, "place", "")
    for key in path:
        if not isinstance(node, Node) or key not in node.places:
            break
        place, node = node.places[key], node[key]
    return str(place)


def entries(node: Node) -> Iterable[tuple[Any, Any]]:
    return node.items() if isinstance(node, Map) else enumerate(node)


def copied(node: Any) -> Any:
    return type(node)(node, node.place, node.places)


def from_python(value: Any, place: str = "", depth: int = 0) -> Any:
    """Other objects stay as they are. An entry's place is its dotted path."""
    if isinstance(value, np.generic) or (hasattr(value, "tolist") and _LISTS.search(place)):
        value = value.tolist()
    if isinstance(value, Node) or not isinstance(value, dict | list | tuple | range):
        return value
    if depth > MAX_DEPTH:
        raise RecipeError("", f"The recipe is nested more than {MAX_DEPTH} deep.")
    pairs: Iterable[tuple[Any, Any]] = enumerate(value)
    if isinstance(value, dict):
        pairs = ((str(key), child) for key, child in value.items())
    places, children = {}, {}
    for key, child in pairs:
        places[key] = f"{place}.{key}" if place else str(key)
        children[key] = from_python(child, places[key], depth + 1)
    if isinstance(value, dict):
        return Map(children, place, places)
    return Items(children.values(), place, places)


def to_python(value: Any) -> Any:
    if isinstance(value, Map):
        return {key: to_python(child) for key, child in value.items()}
    return [to_python(child) for child in value] if isinstance(value, Items) else value


def mapping(parent: Node, key: Any) -> Map:
    """The mapping under `key`; an empty one if nothing is there."""
    value = parent.get(key) if isinstance(parent, Map) else parent[key]
    if value is None:
        return Map(place=place_of(parent, key))
    if not isinstance(value, Map):
        raise RecipeError(place_of(parent, key), f"`{key}` must be a mapping, not {value!r:.60}.")
    return value


def listed(parent: Map, key: str) -> Items:
    """The list under `key`; one value is a list of one."""
    value, place = parent.get(key), place_of(parent, key)
    if isinstance(value, Items):
        return value
    return Items(place=place) if value is None else Items([value], place, {0: place})


def require_keys(node: Map, known: Iterable[str], what: str) -> None:
    for key in node:
        if key not in known:
            raise RecipeError(
                place_of(node, key), f'{what} has no key "{key}". {suggest(key, known)}'
            )


@contextmanager
def located(place: str, node: Mapping[str, Any] | None = None) -> Iterator[None]:
    """Say where bad input was written: at the key of `node` that the error names, or at `place`."""
    try:
        yield
    except RecipeError:
        raise
    except InputError as error:
        at = getattr(error, "at", ())
        exact = place_of(node, *at) if at else ""
        raise RecipeError(exact or place, str(error)) from error
