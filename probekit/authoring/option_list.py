"""A class's options in words: what each takes, its default and its meaning."""

import inspect
import json
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from probekit.ground.options import Component, plain
from probekit.stages.metric import Metric

Group = type[BaseModel]
"""The class of a mapping with options of its own, such as a span."""

_WORDS = {str: "text", int: "integer", float: "number", bool: "true/false", Metric: "readout"}
_COUNTABLE = ("text", "integer", "number", "path", "probe", "optimizer")


@dataclass(frozen=True)
class Option:
    name: str
    hint: Any
    required: bool
    default: str
    """As JSON. It is empty where there is none to show."""
    meaning: str
    declared_by: type[BaseModel]


def options_of(cls: type[BaseModel]) -> Iterator[Option]:
    """Its own options, and then those that it inherits."""
    remaining = dict(cls.model_fields)
    for base in cls.__mro__:
        for name in inspect.get_annotations(base):
            field = remaining.pop(name, None)
            if field is None:
                continue
            meaning = " ".join((field.description or "").split())
            # A model may supply an option that has no default, and its meaning then says so.
            required = field.is_required() and "Default" not in meaning
            default = _default_of(field)
            yield Option(field.alias or name, field.annotation, required, default, meaning, base)


def _default_of(field: FieldInfo) -> str:
    default = None if field.is_required() else field.get_default(call_default_factory=True)
    if default in (None, (), {}, "") or _is_group(type(default)):
        return ""
    if field.annotation is float:
        default = float(default)
    return json.dumps(plain(default, str), ensure_ascii=False)


def groups_in(hint: Any) -> list[Group]:
    if _is_group(hint):
        return [hint]
    inner = (group for part in typing.get_args(hint) for group in groups_in(part))
    return list(dict.fromkeys(inner))


def type_in_words(hint: Any, name_group: Callable[[Group], str]) -> str:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return type_in_words(parts[0], name_group)
    if origin is Literal:
        return ", ".join(f"`{part}`" for part in parts)
    if origin in (typing.Union, types.UnionType):
        choices = (type_in_words(part, name_group) for part in parts if part is not types.NoneType)
        return " or ".join(dict.fromkeys(choices))
    if origin is tuple and parts[-1] is not ...:
        return f"[{', '.join(type_in_words(part, name_group) for part in parts)}]"
    if origin in (tuple, list):
        item = type_in_words(parts[0], name_group)
        return f"{item}s" if item in _COUNTABLE else f"list of {_bracketed(item)}"
    if origin in (dict, Mapping) and groups_in(hint):
        return f"mapping to {_bracketed(type_in_words(parts[1], name_group))}"
    if origin in (dict, Mapping):
        return "mapping"
    if _is_group(hint):
        return name_group(hint)
    return _WORDS.get(hint) or str(getattr(hint, "__name__", hint)).lower()


def _bracketed(words: str) -> str:
    return f"({words})" if " or " in words or "`, `" in words else words


def _is_group(hint: Any) -> bool:
    is_model = inspect.isclass(hint) and issubclass(hint, BaseModel)
    return is_model and not issubclass(hint, Component) and hint is not Metric
