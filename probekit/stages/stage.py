"""What every stage has. By itself it only runs its probes."""

from functools import partial
from typing import Any

import torch
from pydantic import PositiveInt, field_validator

from probekit.components.artifacts import stamped
from probekit.components.cell import Cell
from probekit.components.probes import Probe, Readout, artifact_name
from probekit.components.sources import Dataset
from probekit.data.columns import Column
from probekit.data.splits import Split
from probekit.errors import InputError, ProbekitError
from probekit.options import Component, Many
from probekit.randomness import seeded
from probekit.report.findings import Finding, as_data
from probekit.results.artifacts import Artifact, pack
from probekit.results.columns import CELL_COLUMNS, ROW_COLUMNS
from probekit.runner.batching import BATCH_TOKENS
from probekit.runner.building import name_all
from probekit.stages.batching import Batch
from probekit.stages.forward import read_out
from probekit.stages.record import Record


class Stage(Component):
    """Run the probes, and nothing else."""

    data: Dataset | None = None
    """In place of the recipe's."""
    split: str | None = None
    """Default: `train` in training; otherwise the held-out one, or the only one."""
    probes: tuple[Probe, ...] = ()
    keep: Many[str] = ()
    """Columns of the data to copy into each example's rows, so that claims and charts can use them."""
    inputs: dict[str, Any] = {}
    """Keywords for every call of the model."""
    batch_tokens: PositiveInt = BATCH_TOKENS
    """The most tokens in one measuring pass, over all the cells that share it. It bounds memory."""

    @property
    def readouts(self) -> list[Readout]:
        return [probe for probe in self.probes if isinstance(probe, Readout)]

    @property
    def named_probes(self) -> dict[str, Probe]:
        stated = [probe.name if isinstance(probe.name, str) else None for probe in self.probes]
        names = name_all([(None, n or p.use) for n, p in zip(stated, self.probes, strict=True)])
        return dict(zip(names, self.probes, strict=True))

    @property
    def shares_work(self) -> bool:
        """Whether `exercise` does anything."""
        return bool(self.readouts)

    def check(self, cell: Cell) -> None:
        """Raise `InputError` for what is bound to fail. The model has no weights yet."""
        for name in self.keep:
            cell.examples.column(name)
        if self.readouts:
            cell.model.reader.prompts(cell.examples)

    def exercise(self, cell: Cell, batch: Batch) -> None:
        """The work that cells can share. It goes into the records of the batch's cells."""
        read_out(
            cell, {n: p for n, p in self.named_probes.items() if isinstance(p, Readout)}, batch
        )

    def measure(self, cell: Cell, record: Record) -> None:
        """Run the probes that need a cell to themselves."""
        for name, probe in self.named_probes.items():
            if not isinstance(probe, Readout):
                with seeded(cell.seed, cell.stage, cell.step, probe.use):
                    for made in probe.measure(cell):
                        if isinstance(made, Artifact):
                            _keep(made, probe, cell, record)
                        elif isinstance(made, Finding):
                            record.findings.append(as_data(made))
                        else:
                            record.add(name, made)

    def label(self, cell: Cell, record: Record) -> None:
        """Give each example's rows its `group`, without which claims would count it alone, and `keep`."""
        record.tell_probes_apart()
        rows = [row for row in record.rows if "example" in row]
        if not rows or not cell.data.splits:
            return
        examples = cell.examples
        for name in ["group"] * examples.has("group") + list(self.keep):
            values = cell.data.remember((name, cell.split), partial(_by_example, examples, name))
            for row in rows:
                if (value := values.get(row["example"])) is not None:
                    row.setdefault(name, value)

    @field_validator("keep")
    @classmethod
    def _not_reserved(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if taken := set(names) & {*CELL_COLUMNS, *ROW_COLUMNS}:
            raise ValueError(f'"{min(taken)}" is a reserved column')
        return names


def _keep(artifact: Artifact, probe: Probe, cell: Cell, record: Record) -> None:
    if (name := artifact_name(probe, artifact.name)) in record.artifacts:
        raise InputError(f'Two artifacts of one stage are called "{name}". Give a probe a `name`.')
    if not all(torch.as_tensor(each).isfinite().all() for each in artifact.values()):
        raise ProbekitError(f"The artifact {name} holds values that are NaN or infinite.")
    record.artifacts[name] = pack(stamped(artifact, cell.model if cell.has_model else None))


def _by_example(examples: Split, column: str) -> dict[str, Any]:
    values = ((each["id"], Column(column).of(each)) for each in examples)
    kept = (int, float) if column != "group" else ()
    return {name: v if isinstance(v, kept) else str(v) for name, v in values if v is not None}


class Forward(Stage):
    """Pass each example through the model, for the probes to read."""
