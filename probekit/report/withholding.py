"""What stands in a report for a value that it may not show."""

from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any

from probekit.ground.contents import content_digest
from probekit.report.paths import Paths

OF_PLUGINS = ("model", "data", "stages", "interventions", "axes", "arms", "analyses")
"""The keys of a recipe under which plugins' options stand."""
_LARGEST_SIZE = 100_000  # a greater number may be someone's id
_MOST_KEYS = 30
_NAMES = ("use", "site", "name", "path", "factory", "during", "as", "device", "dtype")


def withheld(value: Any, other: Callable[[Any], Any]) -> Any:
    """Keys, switches and sizes stay. Four digits of a digest let `compare` see a difference.
    `other` describes a value that is neither text, number nor container."""
    if isinstance(value, Mapping) and len(value) <= _MOST_KEYS:
        return {str(key): withheld(inner, other) for key, inner in value.items()}
    if isinstance(value, Mapping | list | tuple) and value:
        return f"<private: {len(value):,} values, {content_digest(value)[:4]}>"
    large = isinstance(value, int | float) and abs(value) >= _LARGEST_SIZE
    if large or isinstance(value, str | PathLike):
        return f"<private {content_digest(str(value))[:4]}>"
    return other(value)


def holds_plugins(items: list[Any]) -> bool:
    return any(
        (isinstance(item, Mapping) and ("use" in item or "sweep" in item))
        or (isinstance(item, list) and holds_plugins(item))
        or hasattr(item, "use")
        for item in items
    )


def is_verbatim(run: Mapping[str, Any]) -> bool:
    """Early runs stored their recipe and their errors word for word."""
    return "shown_columns" not in run


def with_names_only(run: Mapping[str, Any]) -> dict[str, Any]:
    """A run whose plugins are not at hand to say which options may be shown. Of the texts in its
    recipe, only those stay that name a plugin, a site or a file."""
    paths = Paths()

    def options(value: Any, key: str = "") -> Any:
        if isinstance(value, Mapping) and key not in ("arguments", "inputs", "config"):
            return {name: options(inner, name.rpartition(".")[2]) for name, inner in value.items()}
        if isinstance(value, list) and (key in (*_NAMES, "probes") or holds_plugins(value)):
            return [options(inner, "use" if key == "probes" else key) for inner in value]
        if isinstance(value, str) and (key in _NAMES or value.startswith("<private")):
            return paths.in_option(value)
        return withheld(value, lambda plain: plain)

    def texts(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: texts(inner) for name, inner in value.items()}
        if isinstance(value, list):
            return list(map(texts, value))
        return paths.in_text(value) if isinstance(value, str) else value

    recipe = {k: options(v, k) if k in OF_PLUGINS else texts(v) for k, v in run["recipe"].items()}
    cells = [cell | {"error": texts(cell["error"])} for cell in run["cells"]]
    said = {key: texts(run[key]) for key in ("notes", "claims", "data") if key in run}
    own = {"recipe": recipe, "settings": options(run["settings"]), "cells": cells}
    return {"shown_columns": ["reference"], **run, **said, **own}
