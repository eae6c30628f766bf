"""The plugins and their options in words, read from the classes themselves."""

import inspect
import json
import textwrap
import types
import typing
from collections.abc import Iterator, Mapping
from importlib.metadata import EntryPoint
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel

from probekit.components.interventions import Edit
from probekit.components.registry import KINDS, SINGULAR, installed, load, package_of
from probekit.ground.errors import InputError, suggest
from probekit.ground.options import Component, plain
from probekit.recipe.cell_plugins import STAGES
from probekit.stages.metric import Metric
from probekit.stages.stage import Stage

_WORDS = {
    str: "text",
    int: "integer",
    float: "number",
    bool: "true/false",
    Path: "path",
    Any: "any",
}
Found = tuple[str, EntryPoint, type[Component] | InputError]


def _plugins(name: str | None = None) -> Iterator[Found]:
    for kind, names in installed().items():
        for point in (p for key in sorted(names) if name in (None, key) for p in names[key]):
            try:
                yield kind, point, load(kind, point)
            except InputError as error:
                yield kind, point, error


def overview() -> Iterator[str]:
    latest = ""
    for kind, point, found in _plugins():
        if kind != latest:
            yield f"{chr(10) * bool(latest)}{kind}"
        latest = kind
        broken = isinstance(found, InputError)
        about = str(found) if broken else textwrap.shorten(_about(found), 80, placeholder="...")
        if len(installed()[kind][point.name]) > 1:
            about = f'Its name is taken twice: write "{package_of(point)}:{point.name}". {about}'
        yield f"  {point.name:20} {package_of(point):14} {about}"
    yield f"\nstages\n  {', '.join(STAGES)}\n\n`probekit plugins NAME` shows the options."


def details(name: str) -> Iterator[str]:
    found = [
        (f"{SINGULAR[kind]} from {package_of(point)}", cls) for kind, point, cls in _plugins(name)
    ]
    found += [("stage", STAGES[name])] if name in STAGES else []
    if not found:
        known = [*STAGES, *(each for names in installed().values() for each in names)]
        raise InputError(f'There is no plugin "{name}". {suggest(name, known)}')
    for origin, cls in found:
        if isinstance(cls, InputError):
            raise cls
        yield f"{name} ({origin})\n\n{inspect.cleandoc(cls.__doc__ or '')}\n"
        for option, kind, default, meaning in _options(cls):
            yield f"  {option}: {kind}" + (f" = {default}" if default else "")
            yield from textwrap.wrap(
                meaning, 100, initial_indent=" " * 6, subsequent_indent=" " * 6
            )
        yield ""


def markdown() -> Iterator[str]:
    yield "# Reference\n\nGenerated from the options by `probekit plugins --markdown`.\n"
    yield "## Stages\n\nEvery stage takes these options. One without `use` only runs its probes.\n"
    yield from _table(Stage, None)
    for name, stage in STAGES.items():
        yield f"### `{name}`\n\n{_about(stage)}\n"
        yield from _table(stage, Stage)
    latest = ""
    for kind, point, found in _plugins():
        if kind != latest:
            yield f"## {kind.capitalize()}\n"
            if KINDS[kind].model_fields:
                yield f"Every {SINGULAR[kind]} takes these options.\n"
                yield from _table(KINDS[kind], None)
            if kind == "interventions":
                yield "An *edit* also takes these.\n"
                yield from _table(Edit, KINDS[kind])
        latest = kind
        if not isinstance(found, InputError):
            edit = issubclass(found, Edit)
            yield f"### `{point.name}`{' (edit)' * edit}\n\n{inspect.cleandoc(found.__doc__ or '')}\n"
            yield from _table(found, Edit if edit else KINDS[kind])


def _about(cls: Any) -> str:
    return " ".join((cls.__doc__ or "").strip().split("\n\n")[0].split())


def _table(cls: type[BaseModel], base: type[BaseModel] | None) -> Iterator[str]:
    inherited = set(_options(base)) if base else set()
    if rows := [row for row in _options(cls) if row not in inherited]:
        yield "| Option | Takes | Default | Meaning |\n|---|---|---|---|"
        for option, kind, default, meaning in rows:
            default = f"`{default}`" if default else ""
            yield (
                "| "
                + " | ".join(t.replace("|", r"\|") for t in (f"`{option}`", kind, default, meaning))
                + " |"
            )
        yield ""


def _options(cls: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, str, str, str]]:
    """Name, type, default and meaning: a plugin's own options before those that it inherits."""
    depth = {
        name: i
        for i, c in enumerate(reversed(cls.__mro__))
        for name in vars(c).get("__annotations__", ())
    }
    for name, field in sorted(cls.model_fields.items(), key=lambda pair: -depth[pair[0]]):
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        shown = (
            ""
            if default in (None, (), {}, "")
            else json.dumps(plain(default, str), ensure_ascii=False)
        )
        nested: list[type[BaseModel]] = []
        kind = _type(field.annotation, nested)
        meaning = " ".join((field.description or "").split())
        required = field.is_required() and "Default" not in meaning
        yield prefix + (field.alias or name), kind + " (required)" * required, shown, meaning
        for each in dict.fromkeys(nested):
            yield from _options(each, f"{prefix}{name}.")


def _type(hint: Any, nested: list[type[BaseModel]]) -> str:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return _type(parts[0], nested)
    if origin is Literal:
        return ", ".join(f"`{part}`" for part in parts)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(
            dict.fromkeys(_type(p, nested) for p in parts if p is not types.NoneType)
        )
    if origin is tuple and parts[-1] is not ...:
        return f"[{', '.join(_type(part, nested) for part in parts)}]"
    if origin in (tuple, list):
        return (
            f"list of ({each})" if " " in (each := _type(parts[0], nested)) else f"list of {each}"
        )
    if origin in (dict, Mapping):
        return "mapping"
    if hint is Metric:
        return "readout"
    if inspect.isclass(hint) and issubclass(hint, BaseModel) and not issubclass(hint, Component):
        nested.append(hint)
        return "mapping"
    return _WORDS.get(hint) or str(getattr(hint, "__name__", hint)).lower()
