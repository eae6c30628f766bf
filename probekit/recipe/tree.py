"""A recipe as mappings and lists that remember where each entry was written."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from probekit.ground.errors import InputError, suggest

MAX_DEPTH = 32
TOO_DEEP = f"The recipe is nested more than {MAX_DEPTH} deep."
# Where an array stands for a list. Elsewhere it is data or a vector.
_LISTS = re.compile(r"\b(sweep|seeds|axes\.\w+)$")


class RecipeError(InputError):
    """Its message already says where."""

    def __init__(self, place: str, message: str) -> None:
        super().__init__(f"{place}: {message}" if place else message)


class _Placed:
    def __init__(self, items: Any = (), place: str = "", places: Any = ()) -> None:
        super().__init__(items)  # type: ignore[call-arg]
        self.place, self.places = place, dict(places)

    def place_of(self, key: Any) -> str:
        """Where that entry stands, or else where this node does."""
        return self.places.get(key, self.place)

    def copy(self) -> Any:
        return type(self)(self, self.place, self.places)

    def mapping(self: Any, key: Any) -> "Map":
        """The mapping under `key`; an empty one if nothing is there."""
        value = self.get(key) if isinstance(self, Map) else self[key]
        if value is None:
            return Map(place=self.place_of(key))
        if not isinstance(value, Map):
            raise RecipeError(self.place_of(key), f"`{key}` must be a mapping, not {value!r:.60}.")
        return value


class Items(_Placed, list[Any]):
    def items(self) -> Iterable[tuple[int, Any]]:
        return enumerate(self)


class Map(_Placed, dict[str, Any]):
    def listed(self, key: str) -> Items:
        """The list under `key`; one value is a list of one."""
        value, place = self.get(key), self.place_of(key)
        if isinstance(value, Items):
            return value
        return Items(place=place) if value is None else Items([value], place, {0: place})

    def require_keys(self, known: Iterable[str], what: str) -> None:
        for key in self:
            if key not in known:
                message = f'{what} has no key "{key}". {suggest(key, known)}'
                raise RecipeError(self.place_of(key), message)


Node = Map | Items


def from_python(value: Any, place: str = "", depth: int = 0) -> Any:
    """Other objects stay as they are. An entry's place is its dotted path."""
    if isinstance(value, np.generic) or (hasattr(value, "tolist") and _LISTS.search(place)):
        value = value.tolist()
    if isinstance(value, Node) or not isinstance(value, dict | list | tuple | range):
        return value
    if depth > MAX_DEPTH:
        raise RecipeError("", TOO_DEEP)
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


@contextmanager
def located(place: str, node: Any = None) -> Iterator[None]:
    """Say where bad input was written: at the key of `node` that the error names, or at `place`."""
    try:
        yield
    except RecipeError:
        raise
    except InputError as error:
        at = getattr(error, "at", ())
        exact = getattr(node, "place", "") if at else ""
        for key in at:
            if not isinstance(node, Node) or key not in node.places:
                break
            exact, node = node.places[key], node[key]
        raise RecipeError(exact or place, str(error)) from error
