"""What a report needs to explain a run without its plugins: an outline, and definitions."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from probekit.components.architectures import Live
from probekit.components.artifact_source import model_name
from probekit.recipe.cell_spec import CellSpec
from probekit.recipe.disclosure import Disclosure
from probekit.recipe.recipe import Recipe
from probekit.report.outline import Path, Setting, flattened, stored
from probekit.results.definitions import OF_TRAINING, Stated, gathered
from probekit.runner.building import knobs_of

_Point = Mapping[str, Any]
"""A cell's values of the axes."""


def definitions(recipe: Recipe, metrics: Collection[str]) -> dict[str, str]:
    texts = gathered(_stated(recipe.cells), recipe.design.recovered, metrics)
    return {metric: recipe.disclosure.paths.in_text(text) for metric, text in texts.items()}


def _stated(cells: Sequence[CellSpec]) -> Iterator[Stated]:
    seen = set()
    for spec in cells:
        for name, stage in spec.stages.items():
            reporters = {key: x for key, x in spec.acting(name).items() if x.state_metrics}
            key = spec.arm, name, id(stage), *map(id, reporters.values())
            if key in seen:
                continue
            seen.add(key)
            place = {"stage": name, "arm": spec.arm}
            for called, probe in stage.named_probes.items():
                yield place | {"probe": called}, probe.metric_definitions
            for called, item in reporters.items():
                yield place | {"probe": called}, item.metric_definitions
            if stage.trains:
                yield place | {"probe": stage.use}, OF_TRAINING


def outline(recipe: Recipe) -> dict[str, list[dict[str, Any]]]:
    arms: dict[str, list[CellSpec]] = {}
    for spec in recipe.cells:
        if spec.seed == recipe.cells[0].seed and not spec.nudged:
            arms.setdefault(spec.arm, []).append(spec)
    parts = _Parts(recipe.disclosure)
    return {arm: stored(_settings(cells, parts)) for arm, cells in arms.items()}


class _Parts:
    """The settings of cells' plugins, each as JSON. Most cells share theirs, so they are kept."""

    def __init__(self, disclosure: Disclosure) -> None:
        self._disclosure = disclosure
        self._known: dict[tuple[Path, int], dict[Path, str]] = {}

    def of(self, spec: CellSpec) -> Iterator[dict[Path, str]]:
        yield self._flat(("model",), spec.model)
        yield self._flat(("data",), spec.data)
        for name, stage in spec.stages.items():
            yield self._flat(("stages", name), stage)
        for name, item in spec.interventions.items():
            yield self._flat(("interventions", name), item, item.model_fields_set)
        for (name, during), item in spec.turned.items():
            usual = spec.interventions[name]
            knobs = {
                knob for knob in knobs_of(item) if getattr(item, knob) is not getattr(usual, knob)
            }
            path = "interventions", f"{name} in {during}"
            own = {path: json.dumps(f"{name}, turned"), (*path, "during"): json.dumps([during])}
            yield self._flat(path, item, knobs) | own

    def _flat(
        self, path: Path, plugin: Any, only: Collection[str] | None = None
    ) -> dict[Path, str]:
        if (path, id(plugin)) not in self._known:
            options = self._disclosure.settings(plugin)
            if isinstance(plugin, Live):
                options["name"] = model_name(plugin.model)
            if only is not None:
                options = {key: value for key, value in options.items() if key in ("use", *only)}
            self._known[path, id(plugin)] = {
                at: json.dumps(x) for at, x in flattened(options, path)
            }
        return self._known[path, id(plugin)]


def _settings(cells: Sequence[CellSpec], parts: _Parts) -> dict[Path, Setting]:
    points: dict[int, tuple[dict[Path, str], list[_Point]]] = {}
    for spec in cells:
        for part in parts.of(spec):
            points.setdefault(id(part), (part, []))[1].append(spec.axes)
    found: dict[Path, dict[str, list[_Point]]] = {}
    for part, where in points.values():
        for path, value in part.items():
            found.setdefault(path, {}).setdefault(value, []).extend(where)
    settings = {}
    for path, by_value in found.items():
        # An option is missing only where its plugin is there without it.
        owners = found.get(path[:-1], {}).values() if len(path) > 2 else [[c.axes for c in cells]]
        if sum(map(len, by_value.values())) < sum(map(len, owners)):
            having = {id(point) for where in by_value.values() for point in where}
            lacking = [point for where in owners for point in where if id(point) not in having]
            by_value = {**by_value, "null": [*by_value.get("null", ()), *lacking]}
        settings[path] = Setting(list(map(json.loads, by_value)), _followed(by_value))
    return settings


def _followed(by_value: Mapping[str, Sequence[_Point]]) -> list[str]:
    """The axes that are needed to tell a setting's value."""
    if len(by_value) < 2:
        return []

    def decide(axes: Sequence[str]) -> bool:
        keys = [{tuple(p[axis] for axis in axes) for p in where} for where in by_value.values()]
        return sum(map(len, keys)) == len(set().union(*keys))

    axes = list(next(iter(by_value.values()))[0])
    for axis in reversed(axes.copy()):
        if decide(others := [other for other in axes if other != axis]):
            axes = others
    return axes
