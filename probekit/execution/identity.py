"""What a result folder must know of a run before it lets it in: which recipe it is, which weights
it will save, and which files it reads.

Unlike the keys of stored work, these digests rest on no version of probekit or of a library.
"""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel
from torch import Tensor

from probekit.components.artifact_source import model_name
from probekit.components.datasets import Dataset, Inline
from probekit.execution.plan import Plan
from probekit.ground.contents import contents
from probekit.ground.digests import digest_file, digest_path
from probekit.ground.options import Component
from probekit.model import Model
from probekit.recipe.cell_spec import CellSpec
from probekit.recipe.tree import to_python
from probekit.results.holdings import Newcomer
from probekit.results.origin import Origin, intervention_mark, mark, stage_marks

_PLACEMENT = ("device", "dtype")
_MEASURING = ("probes", "every", "keep", "eval_split", "batch_tokens", "save_weights")
"""The options of a `train` stage that leave its weights as they are."""


def introduce(plan: Plan, folder: Path, replace: bool) -> Newcomer:
    recipe, marks = plan.recipe, _Marks(plan)
    file, text = [], None
    if recipe.path:
        file = [mark(str(recipe.path)), mark(os.path.relpath(recipe.path, folder.resolve()))]
        text = mark(digest_file(recipe.path)) if recipe.path.is_file() else None
    first_seed = recipe.header.seeds[0]
    specs = [spec for spec in recipe.cells if spec.seed == first_seed and not spec.nudged]
    cells = {marks.cell(spec) for spec in specs}
    outline = {part for spec in specs for part in marks.outline(spec)}
    weights = {
        (spec.id, stage): marks.weights(spec, stage)
        for spec in recipe.cells
        for stage in spec.saving
    }
    weights |= {
        (spec.id, stage): mark("added", marks.weights(spec, stage))
        for spec in recipe.cells
        for stage in spec.saving_added
    }
    origin = Origin(file, text, sorted(cells), sorted(outline))
    reads = set(marks.reads(folder.resolve()))
    return Newcomer(origin, recipe.path, to_python(recipe.tree), weights, reads, replace)


class _Marks:
    def __init__(self, plan: Plan) -> None:
        self._recipe, self._resources = plan.recipe, plan.resources
        self._base = plan.recipe.path.parent if plan.recipe.path else Path.cwd()
        self._known: dict[object, Any] = {}
        self._contents = cache(digest_path)

    def cell(self, spec: CellSpec) -> str:
        stages = {name: self._stage(spec, name, ()) for name in spec.stages}
        return mark(self._model(spec), stages)

    def weights(self, spec: CellSpec, stage: str) -> str:
        trained = [*spec.trained_before(stage), stage]
        stages = [self._stage(spec, name, _MEASURING) for name in trained]
        return mark(self._model(spec), stages, spec.seed)

    def outline(self, spec: CellSpec) -> Iterator[str]:
        dataset = self._resources.dataset(spec)
        yield from self._once(("providers", id(spec.model), id(dataset)), self._providers, spec)
        for name, stage in spec.stages.items():
            yield from stage_marks(name, stage.use, [probe.use for probe in stage.probes])
        yield from (intervention_mark(item.use) for item in spec.interventions.values())

    def _providers(self, spec: CellSpec) -> list[str]:
        """By their options, with files by name: data that is corrected is still that data."""
        marks, dataset = [], self._resources.dataset(spec)
        if spec.model:
            marks.append(mark("model", _without(_stated(spec.model, self._by_name), _PLACEMENT)))
        if isinstance(dataset, Inline):
            marks.append(mark("data", self._resources.data(spec).digest))
        elif dataset:
            marks.append(mark("data", _stated(dataset, self._by_name)))
        return marks

    def _model(self, spec: CellSpec) -> object:
        if spec.model is None:
            return None
        fingerprint = self._once(("fingerprint", id(spec.model)), spec.model.fingerprint)
        return [_without(self._options(spec.model), ["device"]), fingerprint]

    def _stage(self, spec: CellSpec, name: str, ignored: Collection[str]) -> object:
        options = _without(self._options(spec.stages[name]), ["data", *ignored])
        acting = [_without(self._options(i), ["id", "during"]) for i in spec.acting(name).values()]
        acting += [self._options(spec.saved[n]) for n in spec.acting(name) if n in spec.saved]
        if source := spec.stages[name].source:
            dataset: Any = spec.stages[name].data
            return [options, acting, self._options(dataset), self._stage(spec, source, ("keep",))]
        return [options, acting, self._resources.data(spec, name).digest]

    def _options(self, component: Component) -> Any:
        return self._once(id(component), _stated, component, self._by_contents)

    def _once(self, key: object, make: Callable[..., Any], *arguments: object) -> Any:
        if key not in self._known:
            self._known[key] = make(*arguments)
        return self._known[key]

    def _by_name(self, value: str | Path) -> str:
        return os.path.relpath(value, self._base) if Path(value).is_absolute() else str(value)

    def _by_contents(self, value: str | Path) -> str:
        if isinstance(value, Path) and value.exists():
            return self._contents(value)
        return Path(value).name if Path(value).is_absolute() else str(value)

    def reads(self, folder: Path) -> Iterator[Path]:
        """Any text among the options may be a path, such as an argument of the user's function."""
        named: set[str | Path] = set()
        parts = {id(part): part for spec in self._recipe.cells for part in spec.parts}
        _stated([*self._recipe.analyses, *parts.values()], named.add)
        for value in named - {"", "."}:
            given = os.path.expanduser(value)  # noqa: PTH111  (Path's raises for a text like "~5")
            for path in filter(os.path.exists, (self._base / given, Path(given))):
                links = [link for link in path.glob("*") if link.is_symlink()]
                for target in map(Path.resolve, (path, *links)):
                    whole = target == folder and isinstance(value, Path)  # a word may be its name
                    if whole or not folder.is_relative_to(target):
                        yield target


def _stated(value: Any, text: Callable[[str | Path], object]) -> Any:
    """JSON-like, without the options that have their defaults, and with `text` of each text and path."""
    if isinstance(value, str | Path):
        return text(value)
    if isinstance(value, Inline):
        return None  # its digest stands for it
    if isinstance(value, BaseModel):
        names = (name for name in sorted(value.model_fields_set) if _matters(value, name))
        stated = {name: _stated(getattr(value, name), text) for name in names}
        return {"use": value.use, **stated} if isinstance(value, Component) else stated
    if isinstance(value, Mapping):
        return {str(key): _stated(value[key], text) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return [_stated(member, text) for member in value]
    if isinstance(value, Model):
        return [model_name(value), sum(parameter.numel() for parameter in value.parameters())]
    if isinstance(value, int | float | Tensor | np.ndarray | None):
        return contents(value)
    return str(getattr(value, "__name__", type(value).__name__))


def _matters(options: BaseModel, name: str) -> bool:
    """Neither a default that is written out nor a data set's note makes another recipe."""
    value, default = getattr(options, name), type(options).model_fields[name].default
    if isinstance(value, str | int | float | None) and value == default:
        return False
    return not (isinstance(options, Dataset) and name == "note")


def _without(options: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}
