"""Reaching one tensor in whatever tuples, lists and mappings a module packs it."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

Path = tuple[Any, ...]
"""The keys that lead to a tensor."""


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | tuple | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(part)


def first_tensor(value: Any) -> Tensor | None:
    return value if isinstance(value, Tensor) else next(tensors_in(value), None)


def members(value: Any) -> list[Any]:
    """The keys of a container's members, in order. A tensor has none."""
    if isinstance(value, dict):
        return list(value)
    return list(range(len(value))) if isinstance(value, tuple | list) else []


def with_tensor(value: Any, new: Tensor, member: int | None = None) -> Any:
    """A copy of `value`, of the same type, with its first tensor replaced, or that of a member."""
    if isinstance(value, Tensor):
        return new
    keys = members(value) if member is None else [members(value)[member]]
    key = next(key for key in keys if first_tensor(value[key]) is not None)
    changed = list(value) if isinstance(value, tuple) else copy.copy(value)
    changed[key] = with_tensor(value[key], new)
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(changed)  # `_make` is a namedtuple's
    return changed


def mapped(value: Any, change: Callable[[Path, Tensor], Tensor], path: Path = ()) -> Any:
    """A copy of `value`, of the same type, with `change` applied to each of its tensors."""
    if isinstance(value, Tensor):
        return change(path, value)
    if not members(value):
        return value
    changed = list(value) if isinstance(value, tuple) else copy.copy(value)
    for key in members(value):
        changed[key] = mapped(value[key], change, (*path, key))
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(changed)
    return changed
