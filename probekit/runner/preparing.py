"""From interventions as a user gives them to ones that are named, built and ready to be attached."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from probekit.data.data import Data, LatestData
from probekit.ground.errors import InputError
from probekit.hooks.scope import Scope
from probekit.runner import building
from probekit.runner.added import Origin
from probekit.runner.building import Attachable, BuiltIntervention, builds, name_all
from probekit.runner.runner import Runner

Remembered = Callable[..., BuiltIntervention]
"""`Loop.prepared`, at a step."""


@dataclass(frozen=True)
class Preparer:
    runner: Runner
    model: Any
    """The `pk.Model` that a `build` is given."""
    hooks: Callable[[Scope], Any]
    """Makes the `pk.Hooks` that an `attach` is given."""

    def with_origins(
        self, items: Sequence[Attachable], data: Any, seed: int
    ) -> dict[BuiltIntervention, Origin | None]:
        """As `Model.intervene` makes them for training, with what each was built from."""
        items = [item for item in items if item.enabled]
        given = LatestData().read(data if any(map(builds, items)) else None)
        return {
            bound: building.origin_of(bound.item, given, seed) if builds(bound.item) else None
            for bound in self.for_training(items, given, seed)
        }

    def for_training(
        self,
        items: Sequence[Attachable],
        data: Data,
        seed: int,
        remembered: Remembered | None = None,
    ) -> list[BuiltIntervention]:
        """As in a stage, each is built with the modules that those before it have added."""
        ready: list[BuiltIntervention] = []
        with ExitStack() as stack:
            for bound in self.in_turn(items, data, seed, remembered):
                ready.append(bound)
                if bound.adds_module and any(map(builds, items[len(ready) :])):
                    bound.attach(self.runner, stack)
        return ready

    def in_turn(
        self,
        items: Sequence[Attachable],
        data: Data,
        seed: int,
        remembered: Remembered | None = None,
    ) -> Iterator[BuiltIntervention]:
        """Each is built when it is asked for."""
        attached = [scope.name for scope in self.runner.manager.scopes()]
        names = name_all([(item.id, item.use) for item in items], attached)
        for item, name in zip(items, names, strict=True):
            if item.during:
                raise InputError(
                    f"{name} has `during`, which names a recipe's stages. Leave it out."
                )
            item = building.with_sites(item, self.model, seed)
            whole = building.supplied(self.runner, item)
            if builds(item):
                origin = partial(building.origin_of, whole, data, 0)
                self.runner.added.require_unambiguous(name, origin, [*names, *attached])
            build = partial(self.bind, item, name, data, seed, keep=True)
            reuse = partial(self.attachable, whole, name, seed)
            yield remembered(whole, name, data, seed, build, reuse) if remembered else build()

    def bind(
        self, item: Attachable, name: str, data: Data, seed: int, keep: bool = False
    ) -> BuiltIntervention:
        """Run an intervention's `build`. With `keep`, a module that it built before may serve again."""
        item = building.supplied(self.runner, item)
        build = partial(building.build, self.runner, self.model, item, name, data, seed)
        built = None
        if builds(item) and keep:
            origin = building.origin_of(item, data, seed)
            built = self.runner.added.kept_or_built(name, origin, build)
        elif builds(item):
            built = build()
        return self.attachable(item, name, seed, built)

    def attachable(
        self, item: Attachable, name: str, seed: int = 0, built: Any = None
    ) -> BuiltIntervention:
        return BuiltIntervention(
            name, item, built, seed, lambda scope: item.attach(self.hooks(scope))
        )


def require_unscheduled(items: Sequence[Attachable]) -> None:
    for item in items:
        if building.scheduled(item):
            raise InputError(
                f"{item.id or item.use} has a schedule, so it must know the training step. Pass "
                "`step=` to model.intervene(), or use pk.callback."
            )
