"""What a report is made from. Findings are stored as JSON-like data, so it needs no plugin."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from probekit.ground.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Table:
    """A table for the report. `result.tables` has it by its title."""

    title: str
    frame: "pd.DataFrame"
    """Its index is shown if that has a name."""
    caption: str = ""


@dataclass(frozen=True)
class Chart:
    """A figure for the report. `result.figures` has it by its title."""

    title: str
    chart: Any
    """An Altair chart that holds its data, or Vega-Lite as a dict. Aggregate first, and put no dot
    in a column's name."""
    caption: str = ""
    cells: Sequence[str] = ()
    """The ids of the cells that it shows. Default: all that finished."""


@dataclass(frozen=True, repr=False)
class Charts:
    """Charts of which the reader sees one at a time. It shows itself in a notebook."""

    title: str
    control: str
    """What the reader chooses, such as `Head`."""
    charts: Mapping[str, Any]
    """Altair charts, by their labels."""
    caption: str = ""
    start: str | None = None
    """The label of the one that is shown first."""

    def _repr_html_(self) -> str:
        from probekit.report.figures import Figures, figure_of
        from probekit.report.style import Styles

        return cast(Figures, figure_of(as_data(self), Styles())).alone()

    def __repr__(self) -> str:
        return f"Charts({self.title}, {self.control}: {', '.join(self.charts)})"


@dataclass(frozen=True)
class Verdict:
    """An analysis's own conclusion, which the report shows beside those on claims."""

    title: str
    verdict: str
    """A few plain words."""
    caption: str = ""
    baseline: Mapping[str, Any] = field(default_factory=dict)
    """If it counts changed outputs: the values of axes that it compares with. The report then links
    to those outputs."""


@dataclass(frozen=True)
class OutputView:
    """How the report lays out generated texts: down `knob`, marked against those at `native`."""

    title: str
    knob: str | None = None
    """The axis whose values stand one below the other."""
    native: Mapping[str, Any] = field(default_factory=dict)
    """Values of axes, or of `arm`, at which the model is unedited."""
    caption: str = ""


@dataclass(frozen=True)
class Shaded:
    """Texts whose tokens are shaded by a value."""

    title: str
    lines: Sequence[tuple[str, Sequence[str], Sequence[float]]]
    """Each has a label, its tokens, and a value for each token."""
    caption: str = ""

    def _repr_html_(self) -> str:
        from probekit.report.notebook import pictures
        from probekit.report.style import Styles

        return pictures([as_data(self)], Styles())


Finding = Table | Chart | Charts | Verdict | OutputView | Shaded


class Reportable(Protocol):
    """What a report reads. `pk.Result` has all of it."""

    run: dict[str, Any]
    metrics: "pd.DataFrame"
    folder: Path | None
    failures: dict[str, tuple[str, str]]

    @property
    def outputs(self) -> "pd.DataFrame": ...
    @property
    def cells(self) -> "pd.DataFrame": ...
    @property
    def axes(self) -> list[str]: ...
    @property
    def findings(self) -> list[dict[str, Any]]: ...


def as_data(finding: Finding) -> dict[str, Any]:
    return json.loads(json.dumps(_stored(finding), default=_native))


def _stored(finding: Finding) -> dict[str, Any]:
    for cls, kind in ((Verdict, "verdict"), (OutputView, "outputs"), (Shaded, "shaded")):
        if isinstance(finding, cls):
            return {"kind": kind} | asdict(finding)
    if not isinstance(finding, Table | Chart | Charts):
        raise InputError(
            "It must yield pk.Table, pk.Chart, pk.Charts, pk.Verdict, pk.Shaded or pk.OutputView, "
            f"not {finding!r:.60}."
        )
    words = {"title": finding.title, "caption": finding.caption}
    if isinstance(finding, Table):
        frame = finding.frame.reset_index(drop=not any(finding.frame.index.names))
        rows = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
        return {"kind": "table", **words, "columns": list(map(str, frame.columns)), "rows": rows}
    if isinstance(finding, Chart):
        spec = _spec(finding.chart)
        return {"kind": "chart", **words, "spec": spec, "cells": list(finding.cells)}
    specs = {str(label): _spec(chart) for label, chart in finding.charts.items()}
    start = str(finding.start or next(iter(specs), ""))
    if start not in specs:
        raise InputError(f'"{finding.title}" has no chart "{start}" to start with.')
    return {"kind": "charts", **words, "control": finding.control, "specs": specs, "start": start}


def _spec(chart: Any) -> Any:
    if isinstance(chart, Mapping):
        return chart
    import altair as alt

    with alt.data_transformers.disable_max_rows():
        spec = chart.to_dict(validate=False)
    spec.get("config", {}).pop("view", None)  # Altair's default size
    return spec


def _native(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
