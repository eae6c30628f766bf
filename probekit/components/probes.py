"""Probes: what is measured in one cell."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from probekit.components.options import Component
from probekit.data.data import Data
from probekit.data.splits import Split
from probekit.errors import InputError
from probekit.hooks.positions import Position
from probekit.models.model import Model
from probekit.randomness import generator

if TYPE_CHECKING:
    from probekit.components.training import Objective

Row = Mapping[str, Any]
"""`metric` and `value`; optionally `example`, `group`, `low`, `high` and columns of its own."""


@dataclass(frozen=True)
class Cell:
    """A cell as probes and objectives see it, with its interventions attached.

    It does not say which arm it is, because arms that begin alike share their measurements.
    """

    _model: Model | None
    data: Data
    split: str | None = None
    seed: int = 0
    stage: str = ""
    inputs: Mapping[str, Any] = field(default_factory=dict)
    """The stage's keywords for the model: call `cell.model(batch, **cell.inputs)`."""
    step: int | None = None
    """In training, the step that is being taken or was just taken, from 1."""
    last_step: bool = True
    loss: float | None = None
    """In training, the loss of that step's batch before the step."""
    batch_size: int = 32
    objective: "Objective | None" = None
    """That of this `train` stage, or of the latest one."""
    outputs: Sequence[Mapping[str, Any]] = ()
    """In a `generate` stage: for each example its `example`, `output`, `output_ids` and `eos`."""

    @property
    def model(self) -> Model:
        if self._model is None:
            raise InputError("This probe needs a `model` in the recipe.")
        return self._model

    @property
    def examples(self) -> Split:
        """What the stage measures: its `split`, by default the held-out one."""
        return self.data.split(self.split)

    def generator(self, *salt: object) -> torch.Generator:
        """A generator of the seed, the stage and `salt`. Add `cell.step` for new draws each step."""
        return generator(self.seed, self.stage, *salt)


class Probe(Component):
    """Implement `measure`. It runs in eval mode without gradients."""

    _method: ClassVar[str | None] = "measure"
    metrics: ClassVar[tuple[str, ...] | None] = None
    """The metrics that it may yield. If given, a claim's typo is caught before the run."""
    columns: ClassVar[tuple[str, ...]] = ()
    """Its own columns. If given, a clash with an axis is caught before the run."""

    def measure(self, cell: Cell) -> Iterable[Row]:
        """Yield rows. Leave out what is undefined: NaN fails the cell."""
        raise NotImplementedError(f"{type(self).__name__} must implement measure(cell).")

    def check(self, cell: Cell) -> None:
        """Raise `InputError` for what is bound to fail. `cell.model` may have no weights yet."""


@dataclass(frozen=True)
class Request:
    """What a `Readout` needs of a forward pass."""

    positions: tuple[Position, ...] = (-1,)
    token: int | None = None
    """Read wherever this token stands, in place of `positions`."""
    target: str | None = None
    """A column of answers that are fed after the prompts, as `generated` tokens."""
    sites: tuple[str, ...] = ()
    baseline: bool = False


@dataclass(frozen=True)
class Reading:
    """One cell's part of a pass, at the n requested positions."""

    model: Model
    examples: Split
    logits: Tensor
    """Float32 `[batch, n, vocabulary]`, or `[batch, n, k]` for the readout's `candidates`."""
    valid: Tensor
    """`[batch, n]`, false where a row has fewer positions than the longest."""
    labels: Tensor
    """`[batch, n]`: the token that follows, or -100."""
    candidates: Tensor | None
    activations: Mapping[str, Tensor]
    """`[batch, n, ...]` for each requested site."""
    baseline: Tensor | None
    """Like `logits`, of the unedited model."""


class Readout(Probe):
    """A probe of each example's forward pass. Saying what it needs lets many cells share one."""

    _method: ClassVar[str | None] = None

    def request(self, model: Model) -> Request:
        return Request()

    def candidates(self, model: Model, examples: Split) -> Tensor | None:
        """The only token ids `[batch, k]` whose logits it reads, so that no others are computed."""
        return None

    def read(self, reading: Reading) -> Iterable[Row]:
        """Yield rows whose `value` is a `[batch]` tensor."""
        raise NotImplementedError(f"{type(self).__name__} must implement read(reading).")

    def check(self, cell: Cell) -> None:
        request = self.request(cell.model)
        cell.model.find_sites([site for site in request.sites if not site.startswith("added.")])
        if request.target:
            cell.examples.column(request.target)
        self.candidates(cell.model, cell.examples)
