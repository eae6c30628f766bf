"""What every stage has. By itself it only runs its probes."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from pydantic import PositiveInt, field_validator

from probekit.components.architectures import Architecture
from probekit.components.cell import Cell
from probekit.components.datasets import Dataset, FromOutputs
from probekit.components.interventions import Intervention
from probekit.components.probes import Probe, Readout
from probekit.components.training import Objective, Optimizer
from probekit.data.columns import Column
from probekit.data.data import Data
from probekit.data.splits import Split
from probekit.data.units import group_names
from probekit.ground.options import Component, Many
from probekit.model import runner_of
from probekit.results.reserved import CELL_COLUMNS, ROW_COLUMNS
from probekit.runner.batching import BATCH_TOKENS
from probekit.runner.building import name_all
from probekit.stages.probing import measure_probe
from probekit.stages.readouts import read_out
from probekit.stages.record import Record
from probekit.stages.reporting import after_prompts, record_state, reports
from probekit.stages.shared_batch import Batch, Member


class Stage(Component):
    """Run the probes, and nothing else."""

    trains: ClassVar[bool] = False
    """It runs the training loop, if only for no steps: see `changes_weights`."""
    generates: ClassVar[bool] = False
    """It writes an output for each example."""

    data: Dataset | None = None
    """The data of this stage, in place of the recipe's."""
    split: str | None = None
    """The split that it runs on. Default: `train` in training and for a probe that fits an artifact;
    otherwise the held-out one, or the only one."""
    probes: tuple[Probe, ...] = ()
    """What is measured."""
    keep: Many[str] = ()
    """Columns of the data to copy into each example's rows, so that claims and charts can use them."""
    inputs: dict[str, Any] = {}
    """Keywords for every call of the model."""
    batch_tokens: PositiveInt = BATCH_TOKENS
    """The most tokens in one measuring pass, over all the cells that share it. It bounds the memory
    of every probe, and is halved if the device runs out all the same."""

    @property
    def source(self) -> str | None:
        """The earlier stage whose outputs are its data."""
        return self.data.stage if isinstance(self.data, FromOutputs) else None

    @property
    def changes_weights(self) -> bool:
        """Whether it takes at least one training step."""
        return False

    @property
    def saves_weights(self) -> bool:
        """Whether the weights at its end go into the result folder."""
        return False

    @property
    def saves_added(self) -> bool:
        """Whether the modules that its interventions added become artifacts."""
        return False

    @property
    def autocasts(self) -> bool:
        """Whether it computes in 16 bits, whatever the model's dtype."""
        return False

    @property
    def measures(self) -> bool:
        """Whether it runs on the examples of its cell."""
        return self.generates or bool(self.probes)

    @property
    def splits_read(self) -> list[str | None]:
        """The splits of its cell's data that the model is run on. None is the default one."""
        return [self.split]

    @property
    def training_objective(self) -> Objective | None:
        return None

    @property
    def training_optimizers(self) -> tuple[Optimizer, ...]:
        return ()

    def trained_on(self, data: Data) -> Split | None:
        """The examples that it changes the weights by. None if it changes none."""
        return None

    def length(self, data: Data) -> int:
        """The number of its training steps."""
        return 0

    def window(self, item: Intervention, data: Data) -> tuple[int, int]:
        """`item` acts in the steps after the first number, up to and including the second."""
        return 0, 1

    def prepare(self, cell: Cell) -> Cell:
        """The cell, with all that this stage settles about it."""
        return replace(cell, split=self.split, inputs=self.inputs, generates=self.generates)

    @property
    def named_probes(self) -> dict[str, Probe]:
        names = name_all([(None, probe.name or probe.use) for probe in self.probes])
        return dict(zip(names, self.probes, strict=True))

    @property
    def readouts(self) -> list[Readout]:
        return [probe for probe in self.probes if isinstance(probe, Readout)]

    @property
    def shares_work(self) -> bool:
        """Whether `exercise` does anything."""
        return self.generates or bool(self.readouts)

    @property
    def probes_each_cell(self) -> bool:
        """Whether `measure` does anything."""
        return len(self.readouts) < len(self.probes)

    @property
    def shares_seeds(self) -> bool:
        """Whether `exercise` goes by each member's own seed, so that seeds can share a batch."""
        return False

    def cell_for(self, cell: Cell, *probes: Probe) -> Cell:
        """The cell as these probes see it. What fits reads `train`, unless a split is named."""
        fits = bool(probes) and all(probe.fits_artifact for probe in probes)
        if fits and cell.split is None and "train" in cell.data.splits and not cell.generates:
            return replace(cell, split="train")
        return cell

    def check_data(self, cell: Cell) -> None:
        """Raise `InputError` for data that it cannot go through. The cell may lack its model."""

    def check_fits(self, architecture: Architecture, data: Data) -> None:
        """Raise `InputError` if the model would not fit on its device in this stage."""

    def check(self, cell: Cell) -> None:
        """Raise `InputError` for what is bound to fail. The model has no weights yet."""
        for name in self.keep:
            self.cell_for(cell, *self.probes).examples.column(name)
        if self.readouts:
            cell.model.prompt_ids(cell.examples)

    def exercise(self, cell: Cell, batch: Batch) -> None:
        """The work that cells can share. It goes into the records of the batch's cells."""
        readouts = {name: p for name, p in self.named_probes.items() if isinstance(p, Readout)}
        read_out(cell, readouts, batch)

    def report(self, cell: Cell, member: Member) -> None:
        """Record the metrics that a cell's interventions keep in their state."""
        if reports(member):
            passes = partial(after_prompts, cell, member, self.batch_tokens)
            record_state(cell, member, runner_of(cell.model).budget.fitting(passes))

    def measure(self, cell: Cell, record: Record) -> None:
        """Run the probes that need a cell to themselves."""
        for name, probe in self.named_probes.items():
            if isinstance(probe, Readout):
                continue
            probed = self.cell_for(cell, probe)
            measure_probe(name, probe, probed, record)

    def label(self, cell: Cell, record: Record) -> None:
        """Give each example's rows its `group`, without which claims would count it alone, and `keep`."""
        for fits in (False, True):
            probes = {n: p for n, p in self.named_probes.items() if p.fits_artifact == fits}
            rows = [row for row in record.rows_of(probes) if "example" in row]
            if rows and cell.data.splits:
                self._label(self.cell_for(cell, *probes.values()), rows)
        if reported := record.reported_rows():
            self._label(cell, reported)
        record.tell_probes_apart()

    def _label(self, cell: Cell, rows: list[dict[str, Any]]) -> None:
        for name in ("group", *self.keep):
            read = partial(_by_example, cell.examples, name)
            values = cell.data.remember((name, cell.split, cell.samples), read)
            for row in rows:
                if (value := values.get(row["example"])) is not None:
                    row.setdefault(name, value)

    @field_validator("keep")
    @classmethod
    def _not_reserved(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if taken := set(names) & {*CELL_COLUMNS, *ROW_COLUMNS}:
            raise ValueError(f'"{min(taken)}" is a reserved column')
        return names


def _by_example(examples: Split, column: str) -> dict[str, Any]:
    if column == "group":
        return group_names(examples)
    values = ((example["id"], Column(column).of(example)) for example in examples)
    return {
        name: v if isinstance(v, int | float) else str(v) for name, v in values if v is not None
    }
