"""The options of the `train` stage, and the timetable that follows from them."""

from dataclasses import replace
from typing import ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from probekit.components.architectures import Architecture
from probekit.components.cell import Cell
from probekit.components.interventions import Intervention
from probekit.components.probes import Answering
from probekit.components.training import Objective, Optimizer
from probekit.data.data import Data
from probekit.data.splits import Split
from probekit.ground.errors import InputError
from probekit.ground.options import Many
from probekit.runner.building import scheduled
from probekit.stages.order import Order, Ordering
from probekit.stages.stage import Stage


class Train(Stage):
    """Train the model. A model may bring its own defaults for these options."""

    trains: ClassVar[bool] = True

    passes: NonNegativeInt | None = None
    """How often each example is seen. Give this or `steps`."""
    steps: NonNegativeInt | None = None
    """The number of steps. With 0, the probes measure the untrained model."""
    batch_size: PositiveInt = 32
    """Examples in a step. Where it does not divide a pass, they are spread evenly over its steps."""
    objective: Objective
    """The loss that is minimised. Default: `next_token`."""
    optimizers: tuple[Optimizer, ...]
    """A parameter goes to the first that matches it, and stays fixed if none does. Default: `adamw`."""
    order: Ordering = "replay"
    """`replay`: one seeded order for every pass. `file`: as the data has it. `shuffle`: a new order
    for each pass. `mixed`: one shuffle of all passes' examples together."""
    balance: str | None = None
    """A column whose classes get equal shares of each batch."""
    accumulate: PositiveInt = 1
    """Cut each batch into this many parts, to save memory. The loss and gradient are the whole batch's."""
    clip: PositiveFloat | None = None
    """The greatest norm of all gradients together."""
    autocast: Literal["bfloat16"] | None = None
    """Compute in this dtype where that is safe. The weights keep their own."""
    compile: Many[str] = ()
    """Modules to pass through `torch.compile`. No site may lie inside one."""
    mode: Literal["train", "eval"] = "train"
    """`eval` trains without dropout."""
    every: PositiveInt | Literal["pass", "end"] = "pass"
    """When the probes run. A number of steps also includes the end of each pass."""
    eval_split: str | None = None
    """The split that the probes measure. Default: the held-out one."""
    save_weights: bool | Literal["trained"] = False
    """Keep all of the model's weights in the result folder, under `checkpoints/`. `trained` keeps
    only those that have changed, and the modules that interventions added."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if (self.passes is None) == (self.steps is None):
            raise ValueError("give either `passes` or `steps`")
        if self.balance and self.order == "mixed":
            raise ValueError("`balance` cannot be used with the order `mixed`")
        return self

    @property
    def changes_weights(self) -> bool:
        return bool(self.steps or self.passes)

    @property
    def saves_weights(self) -> bool:
        return bool(self.save_weights)

    @property
    def autocasts(self) -> bool:
        return self.autocast is not None

    @property
    def splits_read(self) -> list[str | None]:
        return ["train", self.eval_split] if self.probes else ["train"]

    @property
    def training_objective(self) -> Objective:
        return self.objective

    @property
    def training_optimizers(self) -> tuple[Optimizer, ...]:
        return self.optimizers

    def trained_on(self, data: Data) -> Split | None:
        return self.examples(data) if self.changes_weights else None

    def prepare(self, cell: Cell) -> Cell:
        cell, data = super().prepare(cell), self._view(cell.data)
        return replace(cell, data=data, split=self.eval_split, batch_size=self.batch_size)

    def examples(self, data: Data) -> Split:
        return data.split(self.split or "train")

    def _view(self, data: Data) -> Data:
        """The data in which `train` means what this stage trains on."""
        if self.split in (None, "train"):
            return data
        splits = {**data.splits, "train": self.examples(data)}
        renamed = Data(splits, data.tokenizer, data.vocab_size, data.note)
        return data.remember(("trained on", self.split), lambda: renamed)

    def steps_a_pass(self, data: Data) -> int:
        return -(-len(self.examples(data)) // self.batch_size)

    def length(self, data: Data) -> int:
        return self.steps or (self.passes or 0) * self.steps_a_pass(data)

    def window(self, item: Intervention, data: Data) -> tuple[int, int]:
        a_pass, length = self.steps_a_pass(data), self.length(data)
        if not scheduled(item):
            return 0, max(length, 1)
        after = item.after_steps or (item.after_passes or 0) * a_pass
        until = min(item.until_steps or (item.until_passes or 0) * a_pass or length, length)
        if after >= until:
            raise InputError(
                f"{item.use} would never act: it starts after step {after} and ends at step "
                f"{until}. The stage has {length} steps, {a_pass} in a pass."
            )
        return after, until

    def probes_at(self, step: int, a_pass: int, length: int) -> bool:
        if self.every == "end" or step == length:
            return step == length
        return step % a_pass == 0 or (self.every != "pass" and step % self.every == 0)

    def batches(self, cell: Cell) -> Order:
        examples, length = self.examples(cell.data), self.length(cell.data)
        return Order(cell, examples, self.order, self.batch_size, length, self.balance)

    def unused_options(self) -> dict[str, str]:
        if self.probes:
            return {}
        return dict.fromkeys(("eval_split", "keep"), "the stage has no probes")

    def check_data(self, cell: Cell) -> None:
        self.batches(cell)

    def check_fits(self, architecture: Architecture, data: Data) -> None:
        architecture.check_training(data, self.batch_size, self.accumulate, self.autocasts)

    def check(self, cell: Cell) -> None:
        super().check(cell)
        self.batches(cell)
        if self.accumulate > 1:  # an objective that is no mean over its examples refuses that
            self.objective.count_terms(cell, self.examples(cell.data).take([0]))
        if isinstance(self.objective, Answering):
            for answers in self.objective.answer_columns():
                cell.model.find_answers(self.examples(cell.data), answers)
        cell.model.find_sites(self.compile)
