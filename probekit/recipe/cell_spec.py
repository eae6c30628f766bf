"""One cell as the recipe lays it down: validated plugins, with every axis filled in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from probekit.components.architectures import Architecture
from probekit.components.artifact_source import awaited
from probekit.components.datasets import Dataset
from probekit.components.interventions import Intervention
from probekit.components.saved_modules import Saved
from probekit.components.training import Objective
from probekit.ground.options import Component
from probekit.runner.building import builds, scheduled
from probekit.stages.stage import Stage


@dataclass(frozen=True, eq=False)
class CellSpec:
    arm: str
    axes: Mapping[str, Any]
    seed: int
    model: Architecture | None
    data: Dataset | None
    stages: Mapping[str, Stage]
    interventions: Mapping[str, Intervention]
    """The enabled ones by id, in the order in which they apply."""
    turned: Mapping[tuple[str, str], Intervention] = field(default_factory=dict)
    """By id and stage, an intervention with the values that its knobs have there, if they are turned."""
    saved: Mapping[str, Saved] = field(default_factory=dict)
    """By id, the weights with which an intervention's module starts."""
    untrained: frozenset[str] = frozenset()
    """The ids whose module is a new one, even if the model holds a trained one."""
    nudged: str | None = None
    """If it only repeats another cell to measure its rounding: the stage in which it does."""

    @property
    def id(self) -> str:
        point = (f"{name}={label}" for name, label in self.axes.items())
        name = " ".join([self.arm, *point, f"seed={self.seed}"])
        return f"{name} (nudged in {self.nudged})" if self.nudged else name

    @property
    def coordinates(self) -> dict[str, Any]:
        return {"arm": self.arm, "seed": self.seed, **self.axes}

    @property
    def trains(self) -> bool:
        return any(stage.trains for stage in self.stages.values())

    @property
    def saving(self) -> list[str]:
        """The stages whose weights go into the result folder."""
        return [name for name, s in self.stages.items() if s.saves_weights and not self.nudged]

    @property
    def saving_added(self) -> list[str]:
        """The stages whose added modules become artifacts."""
        return [name for name, stage in self.stages.items() if stage.saves_added]

    @property
    def parts(self) -> list[Component | None]:
        items = *self.interventions.values(), *self.turned.values(), *self.saved.values()
        return [self.model, self.data, *self.stages.values(), *items]

    def acting(self, stage: str) -> dict[str, Intervention]:
        return {
            name: self.turned.get((name, stage), item)
            for name, item in self.interventions.items()
            if item.during is None or stage in item.during
        }

    def first_stage(self, name: str) -> str:
        """Where an intervention first acts, and so is built."""
        during = self.interventions[name].during
        return next(stage for stage in self.stages if during is None or stage in during)

    def foundation(self, name: str) -> list[str]:
        """The interventions whose added modules are part of the model when `name` is built: those
        that act whenever it does, and are written or trained before it."""
        item, names = self.interventions[name], list(self.interventions)
        if not builds(item):
            return []
        trained = {n for s in self.trained_before(self.first_stage(name)) for n in self.acting(s)}
        return [
            other
            for other, builder in self.interventions.items()
            if builds(builder)
            and not scheduled(builder)
            and set(item.during or self.stages) <= set(builder.during or self.stages)
            and (names.index(other) < names.index(name) or (other != name and other in trained))
        ]

    def makers(self, name: str) -> list[str]:
        """The stages whose artifacts an intervention takes."""
        return [str(option.stage) for option in awaited(self.interventions[name]).values()]

    def makers_for_probes(self, stage: str) -> list[str]:
        """The stages whose artifacts the probes of this one take."""
        probes = self.stages[stage].probes
        return [str(option.stage) for probe in probes for option in awaited(probe).values()]

    def sources(self, stage: str) -> list[str]:
        """The stage whose outputs this one reads, the one whose outputs that reads, and so on."""
        source = self.stages[stage].source
        return [source, *self.sources(source)] if source else []

    def before(self, stage: str) -> list[str]:
        names = list(self.stages)
        return names[: names.index(stage)]

    def trained_before(self, stage: str) -> list[str]:
        return [name for name in self.before(stage) if self.stages[name].trains]

    def objective(self, stage: str) -> Objective | None:
        """That of this stage, or of the latest stage before it that took a training step."""
        stages = (self.stages[name] for name in [stage, *reversed(self.before(stage))])
        return next((s.training_objective for s in stages if s.changes_weights), None)
