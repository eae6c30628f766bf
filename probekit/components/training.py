"""What a `train` stage minimises, and how."""

import math
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt
from torch import Tensor, nn

from probekit.components.cell import Cell
from probekit.data.splits import Split
from probekit.ground.options import Component, Many


class Objective(Component):
    """What a `train` stage minimises. Implement `loss`."""

    def loss(self, cell: Cell, batch: Split) -> Tensor:
        """The mean loss of one batch, as a scalar."""
        raise NotImplementedError(f"{type(self).__name__} must implement loss(cell, batch).")

    def count_terms(self, cell: Cell, batch: Split) -> float:
        """How many things `loss` is the mean of, by which `accumulate` weights the parts of a batch.
        Default: the examples."""
        return len(batch)


class Optimizer(Component):
    """Implement `create`. The optimizer must skip a parameter whose `grad` is None, and keep all its
    state in `state`, as tensors and numbers."""

    sparse: ClassVar[bool] = False
    """It takes sparse gradients. Other optimizers get them made dense."""

    parameters: Many[str] = ("*",)
    """Patterns of the parameters that it trains. A parameter goes to the first optimizer that matches it."""
    optional: bool = False
    """Allow patterns that match nothing, for arms that lack those parameters."""
    lr: NonNegativeFloat = 1e-3
    """The learning rate."""
    warmup: NonNegativeInt = 0
    """Steps over which the rate rises linearly."""
    warmup_from: Annotated[float, Field(ge=0, le=1)] = 0.25
    """The share of `lr` at the first step."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """After the warm-up: stay, or fall towards zero at the stage's end."""

    def create(self, parameters: Mapping[str, nn.Parameter]) -> torch.optim.Optimizer:
        """A torch optimizer of these. The stage sets its `lr` before each step."""
        raise NotImplementedError(f"{type(self).__name__} must implement create(parameters).")

    def unused_options(self) -> dict[str, str]:
        return {} if self.warmup else {"warmup_from": "`warmup` is 0"}

    def rate(self, step: int, total: int) -> float:
        """The learning rate of step `step`, counted from 1."""
        if step <= self.warmup:
            return self.lr * (self.warmup_from + (1 - self.warmup_from) * (step - 1) / self.warmup)
        done = (step - 1 - self.warmup) / (total - self.warmup)
        shapes = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.lr * shapes[self.schedule]
