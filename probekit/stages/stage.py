"""What every stage has. By itself it only runs its probes."""

from typing import Any

from pydantic import PositiveInt

from probekit.components.options import Component
from probekit.components.probes import Cell, Probe, Readout
from probekit.components.sources import Dataset
from probekit.models.passes import BATCH_TOKENS
from probekit.randomness import seeded
from probekit.stages.batching import Batch
from probekit.stages.forward import read_out
from probekit.stages.record import Record


class Stage(Component):
    """Run the probes, and nothing else."""

    data: Dataset | None = None
    """In place of the recipe's."""
    split: str | None = None
    """Default: `train` in training; otherwise `test`, `validation` or the only one."""
    probes: tuple[Probe, ...] = ()
    inputs: dict[str, Any] = {}
    """Keywords for every call of the model."""
    batch_tokens: PositiveInt = BATCH_TOKENS
    """The most tokens in one measuring pass, over all the cells that share it. It bounds memory."""

    @property
    def readouts(self) -> list[Readout]:
        return [probe for probe in self.probes if isinstance(probe, Readout)]

    def check(self, cell: Cell) -> None:
        """Raise `InputError` for what is bound to fail. The model has no weights yet."""
        if self.readouts:
            cell.model.reader.prompts(cell.examples)

    def exercise(self, cell: Cell, batch: Batch) -> None:
        """The work that cells can share. It goes into the records of the batch's members."""
        read_out(cell, self.readouts, batch)

    def measure(self, cell: Cell, record: Record) -> None:
        """Run the probes that need a cell to themselves."""
        for probe in self.probes:
            if not isinstance(probe, Readout):
                with seeded(cell.seed, cell.stage, cell.step, probe.use):
                    for row in probe.measure(cell):
                        record.add(probe.use, row)


class Forward(Stage):
    """Pass each example through the model, for the probes to read."""
