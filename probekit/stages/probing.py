"""Running a probe that makes its own passes. If memory runs out, it starts again with fewer tokens."""

import torch

from probekit.components.artifact_source import stamped
from probekit.components.cell import Cell
from probekit.components.probes import Probe, artifact_name
from probekit.ground.errors import InputError, ProbekitError
from probekit.ground.randomness import seeded
from probekit.model import runner_of
from probekit.report.findings import Finding, as_data
from probekit.results.artifacts import Artifact, pack
from probekit.results.matrices import require_fitting
from probekit.stages.record import Record


def measure_probe(name: str, probe: Probe, cell: Cell, record: Record) -> None:
    """Add what it yields to `record`. A failed attempt adds nothing."""

    def attempt() -> Record:
        made = Record(artifacts=dict(record.artifacts))
        with seeded(cell.seed, cell.stage, cell.step, probe.use):
            for yielded in probe.measure(cell):
                if isinstance(yielded, Artifact):
                    _keep(yielded, probe, cell, made)
                elif isinstance(yielded, Finding):
                    made.findings.append(as_data(yielded))
                else:
                    made.add(name, yielded)
        return made

    made = runner_of(cell.model).budget.fitting(attempt, name) if cell.has_model else attempt()
    record.rows += made.rows
    record.artifacts |= made.artifacts
    record.findings += made.findings


def _keep(artifact: Artifact, probe: Probe, cell: Cell, record: Record) -> None:
    if (name := artifact_name(probe, artifact.name)) in record.artifacts:
        raise InputError(f'Two artifacts of one stage are called "{name}". Give a probe a `name`.')
    if not all(torch.as_tensor(x).isfinite().all() for x in artifact.values()):
        raise ProbekitError(f"The artifact {name} holds values that are NaN or infinite.")
    require_fitting(artifact)
    model = cell.model if cell.has_model else None
    fitted_on = [] if probe.writes_files else probe.fitted_on(cell)
    record.artifacts[name] = pack(stamped(artifact, model, fitted_on))
