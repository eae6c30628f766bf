"""What a result needs to know of its recipe in order to draw itself later."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from probekit.components.interventions import Edit
from probekit.components.probes import Probe
from probekit.recipe.cell_spec import CellSpec
from probekit.recipe.recipe import Recipe
from probekit.report.findings import Finding
from probekit.results.result import Result


@dataclass
class ProbePicture:
    """A probe's `draw`, as one more analysis of the result."""

    probe: Probe
    name: str
    stage: str
    cells: list[str] = field(default_factory=list)

    @property
    def use(self) -> str:
        return self.probe.use

    def analyse(self, result: Result) -> Iterable[Finding]:
        measured = set(result.metrics["metric"])
        if not (metrics := [name for name in type(self.probe).pictured if name in measured]):
            return ()
        rows = result.rows(metrics, last=False)  # type: ignore[arg-type]
        own = rows["stage"] == self.stage
        if "probe" in rows:
            own &= rows["probe"].isna() | (rows["probe"] == self.name)
        rows = rows[own & rows["cell"].isin(self.cells)]
        if rows["step"].notna().any():
            rows = rows[rows["step"] == rows.groupby("cell")["step"].transform("max")]
        return self.probe.draw(rows, result) if len(rows) else ()


def probe_pictures(recipe: Recipe, run: dict[str, Any]) -> list[ProbePicture]:
    """One for each probe of a stage that draws, however many cells it has. It notes in `run`
    which metrics they show, and which axes a chart can label with tokens."""
    pictures: dict[tuple[str, str, type], ProbePicture] = {}
    for spec in recipe.cells:
        for stage_name, stage in spec.stages.items():
            if not any(type(probe).pictured for probe in stage.probes):
                continue
            for name, probe in stage.named_probes.items():
                if type(probe).pictured:
                    new = ProbePicture(probe, name, stage_name)
                    pictures.setdefault((stage_name, name, type(probe)), new).cells.append(spec.id)
    metrics = (name for one in pictures.values() for name in type(one.probe).pictured)
    run |= {"pictured": list(dict.fromkeys(metrics)), "position_axes": _position_axes(recipe)}
    return list(pictures.values())


def _position_axes(recipe: Recipe) -> list[str]:
    """The axes whose value is the one position of an edit, in cells that are fed the same tokens."""
    axes = []
    for axis in recipe.axes:
        cells = [spec for spec in recipe.cells if axis in spec.axes]
        if all(_edits_at(spec, spec.axes[axis]) and _fed_alike(spec, cells[0]) for spec in cells):
            axes.append(axis)
    return axes


def _edits_at(spec: CellSpec, position: object) -> bool:
    edits = (item for item in spec.interventions.values() if isinstance(item, Edit))
    return type(position) is int and any(edit.positions == (position,) for edit in edits)


def _fed_alike(one: CellSpec, other: CellSpec) -> bool:
    return one.model is other.model and one.data is other.data and one.stages is other.stages
