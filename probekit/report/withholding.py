"""What stands in a report for a value that it may not show."""

from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any

from probekit.ground.contents import content_digest

OF_PLUGINS = ("model", "data", "stages", "interventions", "axes", "arms", "analyses")
"""The keys of a recipe under which plugins' options stand."""
_LARGEST_SIZE = 100_000  # a greater number may be someone's id
_MOST_KEYS = 30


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
