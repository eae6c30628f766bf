"""What a report is made from. Findings are stored as JSON-like data, so it needs no plugin."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from probekit.ground.errors import InputError, suggest
from probekit.report.specs import Spec, has, rows_of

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
    fields: Mapping[str, str] = field(default_factory=dict)
    """Columns of its data, with their names for the reader. The rows that have them all are what
    its tooltips show and its CSV holds. Default: the fields that it encodes."""
    parts: Sequence[str] = ()
    """For a graph, the columns that name the parts at a row's ends. The reader can then choose a
    part, to have its rows marked and listed."""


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
    fields: Mapping[str, str] = field(default_factory=dict)
    """Of every chart, as in `Chart`."""
    parts: Sequence[str] = ()
    """As in `Chart`."""

    def _repr_html_(self) -> str:
        from probekit.report.figures import figure_of, in_notebook
        from probekit.report.style import Styles

        return in_notebook(figure_of(as_data(self), Styles()))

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
        spec = _spec(finding.chart, finding)
        return {"kind": "chart", **words, "spec": spec, "cells": list(finding.cells)}
    specs = {str(label): _spec(chart, finding) for label, chart in finding.charts.items()}
    start = str(finding.start or next(iter(specs), ""))
    if start not in specs:
        raise InputError(f'"{finding.title}" has no chart "{start}" to start with.')
    return {"kind": "charts", **words, "control": finding.control, "specs": specs, "start": start}


def _spec(chart: Any, finding: Chart | Charts) -> Any:
    """Vega-Lite leaves `usermeta` to its users, so the fields go wherever the chart does."""
    spec = dict(_vega_lite(chart))
    for name, columns in (("fields", finding.fields), ("parts", finding.parts)):
        if not columns:
            continue
        if isinstance(columns, str) or isinstance(columns, Mapping) != (name == "fields"):
            kind = "a mapping from columns to names" if name == "fields" else "a list of columns"
            raise InputError(f'`{name}` of "{finding.title}" must be {kind}.')
        _require_rows(spec, list(columns), f'`{name}` of "{finding.title}"')
        stored = {k: str(v) for k, v in finding.fields.items()} if name == "fields" else columns
        spec["usermeta"] = spec.get("usermeta", {}) | {name: stored}
    return spec


def _require_rows(spec: Spec, columns: Sequence[str], owner: str) -> None:
    rows = [row for row in rows_of(spec) if row]
    if not rows or any(has(row, columns) for row in rows):
        return
    nearest = max(rows, key=lambda row: len(row.keys() & set(columns)))
    missing = next(column for column in columns if column not in nearest)
    raise InputError(f'{owner}: its rows have no column "{missing}". {suggest(missing, nearest)}')


def _vega_lite(chart: Any) -> Any:
    if isinstance(chart, Mapping):
        return chart
    import altair as alt

    with alt.data_transformers.disable_max_rows():
        spec = chart.to_dict(validate=False)
    spec.get("config", {}).pop("view", None)  # Altair's default size
    return spec


def _native(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
