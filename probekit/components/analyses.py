"""Analyses: what is concluded from the rows of all cells."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from probekit.ground.options import Component
from probekit.report.findings import Finding

if TYPE_CHECKING:  # pandas is slow to import
    from probekit.results.result import Result


class Analysis(Component):
    """Implement `analyse`. What it yields is stored as data, so a report is rebuilt without it."""

    def analyse(self, result: "Result") -> Iterable[Finding]:
        raise NotImplementedError(f"{type(self).__name__} must implement analyse(result).")
