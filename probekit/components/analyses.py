"""Analyses: what is concluded from the rows of all cells."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from probekit.components.options import Component

if TYPE_CHECKING:
    import pandas as pd

    from probekit.results.result import Result


@dataclass(frozen=True)
class Table:
    title: str
    frame: "pd.DataFrame"
    caption: str = ""


@dataclass(frozen=True)
class Chart:
    title: str
    chart: Any
    """An Altair chart that holds its data. Aggregate first, and put no dot in a column's name."""
    caption: str = ""
    cells: Sequence[str] = ()
    """The ids of the cells that it shows. Default: all that finished."""


@dataclass(frozen=True)
class Verdict:
    title: str
    verdict: str
    """A few plain words."""
    caption: str = ""


@dataclass(frozen=True)
class OutputView:
    """How the report lays out generated texts: down `knob`, marked against those at `native`."""

    title: str
    knob: str | None = None
    native: Mapping[str, Any] = field(default_factory=dict)
    """Values of axes, or of `arm`, at which the model is unedited."""
    caption: str = ""


Finding = Table | Chart | Verdict | OutputView


class Analysis(Component):
    """Implement `analyse`. What it yields is stored as data, so a report is rebuilt without it."""

    _method: ClassVar[str | None] = "analyse"

    def analyse(self, result: "Result") -> Iterable[Finding]:
        raise NotImplementedError(f"{type(self).__name__} must implement analyse(result).")
