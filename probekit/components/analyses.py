"""Analyses: what is concluded from the rows of all cells."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar

from probekit.ground.options import Component
from probekit.report.findings import Finding

if TYPE_CHECKING:  # pandas is slow to import
    from probekit.results.result import Result

DEFAULT_ANALYSIS = "overview"
"""That of a recipe which names none."""


class Analysis(Component):
    """Implement `analyse`. What it yields is stored as data, so a report is rebuilt without it."""

    overlays_runs: ClassVar[bool] = False
    """`compare` draws its charts again, with the runs as one more axis. Only probekit's own analyses
    are asked, since a comparison runs no code that a recipe names."""

    def analyse(self, result: "Result") -> Iterable[Finding]:
        raise NotImplementedError(f"{type(self).__name__} must implement analyse(result).")
