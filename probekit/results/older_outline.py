"""An outline for a folder that stores none. Its settings are those of each arm's first cell, so its
recipe has to tell which of them are swept."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from probekit.ground.options import snake_case
from probekit.report.outline import Path, Setting, flattened, stored

_OF_A_CELL = ("model", "data", "stages", "interventions")


class _Written(NamedTuple):
    use: str | None
    """The plugin that it stands in, if that is written beside it."""
    key: str
    axes: set[str]


def outline(run: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """`settings` are the run's, as far as they may be shown."""
    recipe, outlines = run["recipe"], {}
    common = {key: recipe.get(key) for key in _OF_A_CELL}
    for arm, parts in settings.items():
        axes = next(list(cell["axes"]) for cell in run["cells"] if cell["arm"] == arm)
        own = (recipe.get("arms") or {}).get(arm) or {}
        written = [*_written(common, axes), *_written(own, axes)]
        outlines[arm] = stored(_settings(parts, written, axes))
    return outlines


def _settings(
    parts: Mapping[str, Any], written: Sequence[_Written], axes: Sequence[str]
) -> dict[Path, Setting]:
    plugins: dict[Path, Any] = {("model",): parts["model"], ("data",): parts["data"]}
    for kind in ("stages", "interventions"):
        plugins |= {(kind, name): plugin for name, plugin in parts[kind].items()}
    flat = {at: value for path, plugin in plugins.items() for at, value in flattened(plugin, path)}
    settings = {}
    for path, value in flat.items():
        uses = None, flat.get(path[:-1]), *path[-2:-1]
        own = [entry for entry in written if entry.key == path[-1] and entry.use in uses]
        if path[0] == "interventions" and path[2:] and not own:
            continue
        around = [entry for entry in written if entry.key in path[:-1]]
        swept = [axis for axis in axes if any(axis in entry.axes for entry in (*own, *around))]
        settings[path] = Setting([] if swept else [value], swept)
    for entry in written:
        if entry.key == "enabled" and entry.axes:
            paths = [p for p in plugins if p[0] == "interventions" and entry.use in (None, flat[p])]
            for path in paths or [("interventions", entry.use or "an intervention")]:
                settings[path] = Setting([flat.get(path, path[1]), None], sorted(entry.axes))
    return settings


def _written(node: Any, axes: Sequence[str]) -> Iterator[_Written]:
    if isinstance(node, list):
        for item in node:
            yield from _written(item, axes)
    elif isinstance(node, dict) and "sweep" in node:
        values = node["sweep"]  # its labels are no keys
        yield from _written(list(values.values()) if isinstance(values, dict) else values, axes)
    elif isinstance(node, dict):
        use = node.get("use")
        use = snake_case(use.strip("<>").rpartition(":")[2]) if isinstance(use, str) else None
        for dotted, value in node.items():
            key = dotted.rpartition(".")[2]
            yield _Written(use, key, _axes_in(value, key).intersection(axes))
            yield from _written(value, axes)


def _axes_in(value: Any, key: str) -> set[str]:
    if isinstance(value, list):
        return set().union(*(_axes_in(item, key) for item in value))
    if isinstance(value, dict) and "from" in value:  # an artifact is one setting
        return set().union(*(_axes_in(inner, name) for name, inner in value.items()))
    if isinstance(value, dict):
        return {value.get("as", key)} if "sweep" in value else set()
    references = re.findall(r"\$(?:\w+|\{.*?\})", str(value))
    return set(re.findall(r"\w+", " ".join(references)))
