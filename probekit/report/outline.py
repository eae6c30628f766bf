"""`run["outline"]`: for each arm, its resolved settings, with the axes that each one follows."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Path = tuple[str, ...]
"""Such as `("stages", "fit", "optimizers", "adamw", "lr")`, or `("interventions", ID, "site")`."""
_OF_KEYWORDS = ("inputs", "config", "arguments")


class Setting(NamedTuple):
    """An option, or a plugin, whose value is then its name."""

    values: Sequence[Any]
    """The different ones in the arm's cells. None stands for a plugin that a cell lacks. A folder of
    an earlier release has none for a setting that is swept."""
    axes: Sequence[str] = ()
    """Those that it changes with."""


Arm = Mapping[Path, Setting]


def stored(arm: Arm) -> list[dict[str, Any]]:
    return [
        {"path": list(path), "values": list(setting.values), "axes": list(setting.axes)}
        for path, setting in arm.items()
    ]


def arms_of(run: Mapping[str, Any]) -> dict[str, Arm]:
    return {
        arm: {tuple(entry["path"]): Setting(entry["values"], entry["axes"]) for entry in entries}
        for arm, entries in run["outline"].items()
    }


def flattened(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """The settings in a plugin's options, as they are in `run["settings"]`."""
    if _is_plugin(value):
        yield path, value["use"]
        yield from _options(value, path)
    elif isinstance(value, list) and value and all(map(_is_plugin, value)):
        uses = [plugin["use"] for plugin in value]
        yield path, uses
        for index, use in enumerate(uses):
            name = f"{use} {uses[:index].count(use) + 1}" if uses.count(use) > 1 else use
            yield from _options(value[index], (*path, name))
    elif isinstance(value, dict) and path[-1] in _OF_KEYWORDS:
        yield from (((*path, key), inner) for key, inner in value.items())
    else:
        yield path, value


def _options(plugin: Mapping[str, Any], path: Path) -> Iterator[tuple[Path, Any]]:
    for name, value in plugin.items():
        if name != "use":
            yield from flattened(value, (*path, name))


def _is_plugin(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("use"), str)
