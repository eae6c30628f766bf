"""A chart of a finished run, without running its recipe again."""

from typing import Any

from probekit.components.registry import Registry
from probekit.ground.errors import InputError
from probekit.report.figures import Figure, Figures, figure_of
from probekit.report.findings import as_data
from probekit.report.style import Styles
from probekit.results.result import Result


def figure(result: Result, use: Any, /, **options: Any) -> Figure | Figures:
    """The first chart of an analysis, such as `response`, `heatmap` or `curves`."""
    analysis = Registry().create("analyses", use, options)
    for finding in map(as_data, analysis.analyse(result)):
        if finding["kind"] in ("chart", "charts"):
            return figure_of(finding, Styles.of(result.run))
    raise InputError(f"{analysis.use} draws no chart.")
