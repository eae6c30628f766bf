"""Plugins by name. One is imported only when it is used, so a broken one spoils nothing else."""

import importlib
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import Distribution, EntryPoint, entry_points
from types import new_class
from typing import Any

from probekit.components.analyses import Analysis
from probekit.components.architectures import Architecture
from probekit.components.datasets import Dataset
from probekit.components.interventions import Edit, Intervention
from probekit.components.probes import Probe
from probekit.components.training import Objective, Optimizer
from probekit.ground.errors import InputError, cause, suggest
from probekit.ground.notes import note
from probekit.ground.options import Component, OptionError, snake_case, validate

KINDS: Mapping[str, type[Component]] = {
    "interventions": Intervention,
    "probes": Probe,
    "analyses": Analysis,
    "models": Architecture,
    "datasets": Dataset,
    "objectives": Objective,
    "optimizers": Optimizer,
}
SINGULAR = {kind: kind[:-1] for kind in KINDS} | {"analyses": "analysis", "datasets": "data set"}
_OURS = "probekit-lab"
_USE = ("use",)  # the key at which an error points
_METHODS = {Edit: "edit", Probe: "measure", Analysis: "analyse", Objective: "loss"}
"""The method that a bare function stands for."""


@cache
def installed() -> dict[str, dict[str, list[EntryPoint]]]:
    """Kind, then name, then every package's entry point of that name."""
    everything = entry_points()
    kinds: dict[str, dict[str, list[EntryPoint]]] = {kind: {} for kind in KINDS}
    for kind, names in kinds.items():
        for point in everything.select(group=f"probekit.{kind}"):
            names.setdefault(point.name, []).append(point)
    return kinds


def package_of(point: EntryPoint) -> str:
    return _name_of(point.dist) if point.dist else point.module


@cache
def _name_of(distribution: Distribution) -> str:
    return distribution.name  # each reading parses all of its metadata


def is_shipped(cls: type) -> bool:
    """Whether a class comes with probekit."""
    return cls.__module__.partition(".")[0] in _shipped_packages()


@cache
def _shipped_packages() -> set[str]:
    points = (p for names in installed().values() for named in names.values() for p in named)
    return {"probekit", *(p.module.partition(".")[0] for p in points if package_of(p) == _OURS)}


def load(kind: str, point: EntryPoint) -> type[Component]:
    about = f'The {SINGULAR[kind]} "{point.name}" from the package {package_of(point)}'
    try:
        loaded = point.load()
    except Exception as error:  # whatever a stranger's import raises
        raise InputError(f"{about} is broken. {cause(error)}") from error
    if not (inspect.isclass(loaded) and issubclass(loaded, KINDS[kind])):
        raise InputError(f"{about} is not a subclass of pk.{KINDS[kind].__name__}.")
    return loaded


@dataclass
class Registry:
    local: list[type[Component]] = field(default_factory=list)
    """Classes from a recipe's own `plugins` files, known by their names in snake case."""

    def find(self, kind: str, use: Any) -> type[Component]:
        """`use` is a name, `package:name`, a class, or a function."""
        base = KINDS[kind]
        if inspect.isclass(use) and issubclass(use, base):
            return use
        if callable(use) and not inspect.isclass(use):
            return _around(Edit if base is Intervention else base, use)
        if not isinstance(use, str):
            raise OptionError(f"`use` must name a plugin ({SINGULAR[kind]}), not {use!r}.", _USE)
        package, _, name = use.rpartition(":")
        local = {snake_case(cls.__name__): cls for cls in self.local if issubclass(cls, base)}
        if name in local and not package:
            if any(package_of(point) == _OURS for point in installed()[kind].get(name, ())):
                _note_shadowed(name, "the recipe's own file")
            return local[name]
        if name not in installed()[kind]:  # it may have been installed since, in a notebook
            importlib.invalidate_caches()
            installed.cache_clear()
        points = [p for p in installed()[kind].get(name, []) if package in ("", package_of(p))]
        if len(points) == 2 and [*map(package_of, points)].count(_OURS) == 1:
            points = [point for point in points if package_of(point) != _OURS]
            _note_shadowed(name, f"the package {package_of(points[0])}")
        if len(points) == 1:
            return load(kind, points[0])
        if points:
            packages = sorted(map(package_of, points))
            clash = f'The packages {" and ".join(packages)} each have a plugin "{name}".'
            raise OptionError(f'{clash} Say which: "{packages[0]}:{name}".', _USE)
        hint = suggest(name, [*local, *installed()[kind]])
        raise OptionError(f'There is no {SINGULAR[kind]} "{use}". {hint}', _USE)

    def create(self, kind: str, use: Any, options: Mapping[str, Any], context: Any = None) -> Any:
        cls = self.find(kind, use)
        name = use.rpartition(":")[2] if isinstance(use, str) else snake_case(cls.__name__)
        return validate(cls, name, options, (context or {}) | {"names": {cls: name}})


def _note_shadowed(name: str, origin: str) -> None:
    note(f"`{name}` is the plugin from {origin}. probekit's own is `{_OURS}:{name}`.")


def _around(base: type[Component], function: Callable[..., Any]) -> type[Component]:
    """A plugin class whose one method is `function`."""
    if base not in _METHODS:
        raise TypeError(f"A function cannot stand for a {base.__name__}. Write a class.")
    name = re.sub(r"\W", "", getattr(function, "__name__", "function"))
    body: dict[str, Any] = {"__module__": "__main__", "__doc__": function.__doc__}
    body[_METHODS[base]] = staticmethod(function)
    return new_class(name, (base,), exec_body=lambda namespace: namespace.update(body))


def intervention(use: Any, /, **options: Any) -> Intervention:
    """An installed intervention by name. A function `f(x, context)` in its place becomes an edit."""
    return Registry().create("interventions", use, options)
