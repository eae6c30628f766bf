"""The keys of stored work: digests of everything that decides it, and of nothing else."""

import time
import uuid
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from probekit.components.architectures import Architecture, Live
from probekit.components.datasets import Dataset
from probekit.components.interventions import TIMING, Intervention
from probekit.data.codec import Codec
from probekit.execution.resources import Resources
from probekit.ground.digests import digest
from probekit.ground.options import Component, components_in, defined_at, describe, is_importable
from probekit.recipe.cell_spec import CellSpec
from probekit.recipe.plugin_files import own_code
from probekit.stages.stage import Stage
from probekit.usercode.pins import held_digest, installed_versions, used_versions
from probekit.usercode.reach import ReachedCode, note_outdated
from probekit.usercode.snapshot import current

_LIBRARIES = ("torch", "numpy", "transformers", "tokenizers", "scikit-learn", "scipy", "sacrebleu")


def library_versions() -> dict[str, str]:
    """Of those that all work uses, and of those that some of this run's work does."""
    used = current().libraries
    return _common_versions() | dict.fromkeys(sorted(used), "absent") | installed_versions(used)


@cache
def _common_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}


class Keys:
    def __init__(self, resources: Resources, threads: int | None) -> None:
        self._resources = resources
        self._ground = digest(_common_versions(), threads)
        self._run = uuid.uuid4().hex
        self._known: dict[int, tuple[str, object]] = {}
        self._unprobed: dict[int, Stage] = {}
        self._read, self._versions = cache(_read), cache(used_versions)
        self._held_digest = cache(held_digest)
        self.code: dict[str, str] = {}
        """By plugin, the digest of its code and of the local modules that this imports."""
        self.live = False
        """Some key holds a Python object of this process, so no later run can use it."""

    def start(self, spec: CellSpec) -> str:
        """The state in which a cell begins."""
        return digest(self._ground, self.component(spec.model), self.data(spec, None), spec.seed)

    def data(self, spec: CellSpec, stage: str | None) -> str:
        data = self._resources.data(spec, stage)
        if isinstance(spec.model, Live):  # nothing is reused, so contents need not be read
            return self._identity(data)

        def make() -> str:
            dataset, tokenizer = self._resources.dataset(spec, stage), data.tokenizer
            words = None
            if tokenizer is not None:
                words = self._once(tokenizer, lambda: Codec.of(tokenizer).digest())
            return digest(self.component(dataset), data.digest, words)

        return self._once(data, make)

    def component(self, component: Component | None) -> str:
        """Of its options, files and code. When an intervention acts is the plan's concern."""
        return "" if component is None else self._once(component, lambda: self._digest(component))

    def unprobed(self, stage: Stage) -> str:
        """Of a stage, but for what it measures."""
        if id(stage) not in self._unprobed:
            self._unprobed[id(stage)] = stage.model_copy(update={"probes": (), "keep": ()})
        return self.component(self._unprobed[id(stage)])

    def _digest(self, component: Component) -> str:
        options = describe(component, self._leaf)
        if isinstance(component, Intervention):
            options = {k: v for k, v in options.items() if k not in ("id", *TIMING)}
            # A model may supply what was left unsaid, so that differs from stating the default.
            options["stated"] = sorted(component.model_fields_set & set(options))
        if isinstance(component, Dataset):  # what it loads has a digest of its own
            options.pop("note", None)
        if isinstance(component, Architecture):
            options["device"] = str(options["device"]).partition(":")[0]
            options["loads"] = current().asked.get(digest(describe(component)), [])
        inside = list(components_in(component))
        code = [self._once(type(part), partial(self._code, type(part))) for part in inside]
        fingerprints = [part.fingerprint() for part in inside]
        if not self.live:
            self.code |= dict(zip((part.use for part in inside), code, strict=True))
        libraries = frozenset(name for part in inside for name in part.used_libraries())
        return digest(options, code, fingerprints, self._versions(libraries))

    def _code(self, cls: type[Component]) -> str:
        """The code of its packages, probekit's too, if that is the code that is running."""
        classes = [base for base in cls.__mro__ if issubclass(base, Component)]
        if self.live or not all(map(is_importable, classes)):
            return self._identity(cls)
        digests = []
        for base in classes:
            package = base.__module__.partition(".")[0]
            if own := own_code(package):
                digests.append(digest(package, own.fingerprint(), used_versions(own.libraries())))
                continue
            code, edited_at, outdated = self._read(package)
            if defined_at(base) < edited_at <= time.time_ns():
                outdated = package
            if outdated:
                note_outdated(outdated)
                return self._identity(cls)
            digests.append(code)
        return digest(cls.__qualname__, digests)

    def _leaf(self, value: Any) -> str:
        return self._held_digest(value) if isinstance(value, Path) else self._identity(value)

    def _identity(self, value: object) -> str:
        self.live = True
        return f"{self._run}:{id(value)}"

    def _once(self, value: object, make: Callable[[], str]) -> str:
        if id(value) not in self._known:
            self._known[id(value)] = make(), value
        return self._known[id(value)][0]


def _read(package: str) -> tuple[str, int, str | None]:
    """The digest of a package with the local modules that it imports, when it was last edited, and
    one of those modules of which this process may hold an older version."""
    reached = ReachedCode.reached(current(), [package])
    others = sorted(reached.files.keys() - {package, "probekit"})
    return reached.digest, reached.edited_at(package), next(filter(reached.outdated, others), None)
