"""Probes: what is measured in one cell."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from probekit.components.cell import Cell
from probekit.data.splits import Split
from probekit.model import Model
from probekit.options import Component
from probekit.tokens.positions import Position

Row = Mapping[str, Any]
"""`metric` and `value`; optionally `example`, `group`, `low`, `high` and columns of its own."""


class Probe(Component):
    """Implement `measure`. It runs in eval mode without gradients."""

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
