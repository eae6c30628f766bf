"""The options of the `train` stage, and the timetable that follows from them."""

from dataclasses import replace
from typing import ClassVar, Literal, Self

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from probekit.components.architectures import Architecture
from probekit.components.cell import Cell
from probekit.components.interventions import Intervention
from probekit.components.probes import Answering
from probekit.components.training import Objective, Optimizer
from probekit.data.data import Data
from probekit.data.splits import Split
from probekit.ground.errors import InputError
from probekit.ground.options import Many
from probekit.runner.schedule import Window, window
from probekit.stages.stage import Stage

_UNKNOWN_PASS = "the length of a pass over outputs is not known before they are written"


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
    order: Literal["replay", "file", "shuffle", "mixed"] = "replay"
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
    save_weights: bool | Literal["trained", "added"] = False
    """Keep all of the model's weights in the result folder, under `checkpoints/`. `trained` keeps
    only those that have changed, and the modules that interventions added. `added` keeps each such
    module as an artifact, named by the intervention's id, which a recipe's `added` loads."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if (self.passes is None) == (self.steps is None):
            raise ValueError("give either `passes` or `steps`")
        if self.source and self.steps is None:
            raise ValueError(f"{_UNKNOWN_PASS}, so give `steps` in place of `passes`")
        if self.balance and self.order == "mixed":
            raise ValueError("`balance` cannot be used with the order `mixed`")
        return self

    @property
    def changes_weights(self) -> bool:
        return bool(self.steps or self.passes)

    @property
    def saves_weights(self) -> bool:
        return self.save_weights in (True, "trained")

    @property
    def saves_added(self) -> bool:
        return self.save_weights == "added"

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
        cell, data = super().prepare(cell), cell.data
        if self.split not in (None, "train"):  # so that `train` means what this stage trains on
            splits = {**data.splits, "train": self.examples(data)}
            renamed = Data(splits, data.tokenizer, data.vocab_size, data.note)
            data = data.remember(("trained on", self.split), lambda: renamed)
        return replace(cell, data=data, split=self.eval_split, batch_size=self.batch_size)

    def examples(self, data: Data) -> Split:
        return data.split(self.split or "train")

    def steps_a_pass(self, data: Data) -> int:
        return -(-len(self.examples(data)) // self.batch_size)

    def length(self, data: Data) -> int:
        return self.steps or (self.passes or 0) * self.steps_a_pass(data)

    def window(self, item: Intervention, data: Data) -> Window:
        if self.source and (item.after_passes is not None or item.until_passes is not None):
            raise InputError(
                f"{item.use} counts passes, and {_UNKNOWN_PASS}. Give it `after_steps` or "
                "`until_steps` instead."
            )
        return window(item, self.steps_a_pass(data), self.length(data))

    def probes_at(self, step: int, a_pass: int, length: int) -> bool:
        if self.every == "end" or step == length:
            return step == length
        return step % a_pass == 0 or (self.every != "pass" and step % self.every == 0)

    def unused_options(self) -> dict[str, str]:
        if self.probes:
            return {}
        return dict.fromkeys(("eval_split", "keep"), "the stage has no probes")

    def check_data(self, cell: Cell) -> None:
        Order(self, cell)

    def check_fits(self, architecture: Architecture, data: Data) -> None:
        architecture.check_training(data, self.batch_size, self.accumulate, self.autocasts)

    def check(self, cell: Cell) -> None:
        super().check(cell)
        if self.accumulate > 1:  # an objective that is no mean over its examples refuses that
            self.objective.count_terms(cell, self.examples(cell.data).take([0]))
        if isinstance(self.objective, Answering):
            for answers in self.objective.answer_columns():
                cell.model.find_answers(self.examples(cell.data), answers)
        cell.model.find_sites(self.compile)


class Order:
    """Which examples each step takes: a function of the step, so a fork needs no position."""

    def __init__(self, stage: Train, cell: Cell) -> None:
        self._cell, self._examples, self._ordering = cell, stage.examples(cell.data), stage.order
        self._a_pass, size = stage.steps_a_pass(cell.data), stage.batch_size
        self._passes = -(-stage.length(cell.data) // self._a_pass) or 1
        self._classes = _classes(self._examples, stage.balance, size) if stage.balance else None
        self._share = size // len(self._classes) if self._classes else size
        self._current: tuple[int, Tensor] | None = None

    def batch(self, step: int) -> Split:
        """The examples of a step, counted from 1."""
        done, index = divmod(step - 1, self._a_pass)
        number = done if self._ordering == "shuffle" else 0
        if self._current is None or self._current[0] != number:
            self._current = number, self._arrange(number)
        order = self._current[1]
        size, offset = len(order), 0
        if self._ordering == "mixed":  # one order holds all the passes
            size //= self._passes
            offset = done * size
        start, stop = (size * n // self._a_pass for n in (index, index + 1))
        return self._examples.take(order[offset + start : offset + stop].tolist())

    def _arrange(self, number: int) -> Tensor:
        generator = self._cell.generator("order", number)

        def shuffled(count: int) -> Tensor:
            in_order = self._ordering == "file"
            return torch.arange(count) if in_order else torch.randperm(count, generator=generator)

        size = len(self._examples)
        if self._classes is None:
            return shuffled(size * self._passes if self._ordering == "mixed" else size) % size
        places = torch.arange(self._a_pass * self._share)  # a small class starts over
        columns = [rows[shuffled(len(rows))][places % len(rows)] for rows in self._classes]
        return torch.stack(columns, 1).flatten()


def _classes(examples: Split, column: str, batch_size: int) -> list[Tensor]:
    members: dict[object, list[int]] = {}
    for index, value in enumerate(examples.column(column)):
        members.setdefault(value, []).append(index)
    most = min(map(len, members.values())) * len(members)
    if batch_size % len(members) or batch_size > most:
        raise InputError(
            f'To balance the {len(members)} classes of "{column}", batch_size must be a multiple '
            f"of {len(members)} and at most {most}, not {batch_size}."
        )
    return [torch.tensor(indices) for indices in members.values()]
