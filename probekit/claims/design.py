"""What claims know of an experiment. Its cells, stages and probes fit these protocols as they are."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from probekit.claims.claim import Claim
from probekit.claims.recovered import Recovered
from probekit.claims.scales import Scale
from probekit.claims.selectors import same
from probekit.ground.errors import InputError, suggest


class JudgedProbe(Protocol):
    @property
    def use(self) -> str: ...
    @property
    def metrics(self) -> Sequence[str] | None: ...
    @property
    def metric_scales(self) -> Mapping[str, Scale]: ...
    @property
    def columns(self) -> Sequence[str]: ...


class JudgedIntervention(Protocol):
    @property
    def state_metrics(self) -> Sequence[str]: ...
    @property
    def metric_scales(self) -> Mapping[str, Scale]: ...


class JudgedStage(Protocol):
    @property
    def trains(self) -> bool: ...
    @property
    def source(self) -> str | None: ...
    @property
    def keep(self) -> Sequence[str]: ...
    @property
    def probes(self) -> Sequence[JudgedProbe]: ...
    @property
    def readouts(self) -> Sequence[JudgedProbe]: ...
    @property
    def named_probes(self) -> Mapping[str, JudgedProbe]: ...


class JudgedCell(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def axes(self) -> Mapping[str, Any]: ...
    @property
    def coordinates(self) -> dict[str, Any]: ...
    @property
    def trains(self) -> bool: ...
    @property
    def stages(self) -> Mapping[str, JudgedStage]: ...
    def acting(self, stage: str) -> Mapping[str, JudgedIntervention]: ...


Place = tuple[JudgedCell, str]
"""A cell, and the name of one of its stages."""


@dataclass(frozen=True)
class Design:
    cells: Sequence[JudgedCell]
    claims: Sequence[Claim]
    recovered: Sequence[Recovered]
    correction: str
    written_at: Mapping[int, str]
    """The file and line of each claim and fraction, by its identity."""
    reserved: Sequence[str]
    """The columns that every table of metrics has."""

    @cached_property
    def axes(self) -> list[str]:
        return axes_of(self.cells)

    @cached_property
    def kept(self) -> set[str]:
        """The columns that stages copy from the data into the rows."""
        return {column for _, stage in stages_of(self.cells) for column in stage.keep}

    @cached_property
    def derived(self) -> dict[str, str]:
        """For each fraction recovered, the metric that it is computed from."""
        return {fraction.name: fraction.metric for fraction in self.recovered}

    def probes(self, metric: str, stage: JudgedStage) -> dict[str, JudgedProbe]:
        """By name, the stage's probes that may yield a metric, or the one that it is computed from."""
        metric = self.derived.get(metric, metric)
        named = stage.named_probes.items()
        return {name: probe for name, probe in named if metric in (probe.metrics or [metric])}

    def reporters(self, metric: str, cell: JudgedCell, stage: str) -> list[str]:
        """As `probes`, the ids of the interventions that keep the metric in their state."""
        metric = self.derived.get(metric, metric)
        acting = reporting(cell, stage).items()
        return [name for name, item in acting if metric in item.state_metrics]

    def places(self, selector: Mapping[str, Any]) -> list[Place]:
        """Where the rows that a selector names may come from."""
        metric = selector["metric"]
        return [
            (cell, name)
            for cell in select_cells(self.cells, selector)
            for name, stage in cell.stages.items()
            if name == str(selector.get("stage", name))
            if self.probes(metric, stage) or self.reporters(metric, cell, name)
        ]

    def claimed_places(self) -> list[Place]:
        """All that a verdict may rest on."""
        selectors = [selector for claim in self.claims for selector in claim.selectors]
        claimed = {selector["metric"] for selector in selectors}
        for fraction in self.recovered:
            if fraction.name in claimed:
                selectors += fraction.ends
        return list(dict.fromkeys(place for side in selectors for place in self.places(side)))


def reporting(cell: JudgedCell, stage: str) -> dict[str, JudgedIntervention]:
    """By id, the interventions that keep metrics in their state. Training records none."""
    if cell.stages[stage].trains:
        return {}
    return {name: item for name, item in cell.acting(stage).items() if item.state_metrics}


def select_cells(cells: Sequence[JudgedCell], selector: Mapping[str, Any]) -> list[JudgedCell]:
    """By arm, seed and axes. The selector's other columns choose among a cell's rows."""
    chosen = [(cell, cell.coordinates) for cell in cells]
    known = {name for _, at in chosen for name in at}
    for column, wanted in selector.items():
        if column not in known:
            continue
        present = [at[column] for _, at in chosen if column in at]
        chosen = [(cell, at) for cell, at in chosen if same(at.get(column), wanted)]
        if not chosen:
            hint = suggest(wanted, present)
            raise InputError(f"No cell of this claim has {column}: {wanted}. {hint}")
    return [cell for cell, _ in chosen]


def axes_of(cells: Iterable[JudgedCell]) -> list[str]:
    return list(dict.fromkeys(name for cell in cells for name in cell.axes))


def stages_of(cells: Iterable[JudgedCell]) -> list[tuple[str, JudgedStage]]:
    """Each distinct stage after its name. Most cells share theirs."""
    stages = {id(stage): (name, stage) for cell in cells for name, stage in cell.stages.items()}
    return list(stages.values())
