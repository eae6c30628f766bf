"""What analyses yield. It is stored as JSON-like data, so a report is rebuilt without any plugin."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from probekit.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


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


@dataclass(frozen=True)
class Shaded:
    """Texts whose tokens are shaded by a value."""

    title: str
    lines: Sequence[tuple[str, Sequence[str], Sequence[float]]]
    """Each has a label, its tokens, and a value for each token."""
    caption: str = ""


Finding = Table | Chart | Verdict | OutputView | Shaded


def as_data(finding: Finding) -> dict[str, Any]:
    return json.loads(json.dumps(_stored(finding), default=_native))


def _stored(finding: Finding) -> dict[str, Any]:
    for cls, kind in ((Verdict, "verdict"), (OutputView, "outputs"), (Shaded, "shaded")):
        if isinstance(finding, cls):
            return {"kind": kind} | asdict(finding)
    if not isinstance(finding, Table | Chart):
        raise InputError(
            f"It must yield pk.Table, pk.Chart, pk.Verdict, pk.Shaded or pk.OutputView, not {finding!r:.60}."
        )
    words = {"title": finding.title, "caption": finding.caption}
    if isinstance(finding, Table):
        frame = finding.frame.reset_index(drop=not any(finding.frame.index.names))
        rows = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
        return {"kind": "table", **words, "columns": list(map(str, frame.columns)), "rows": rows}
    import altair as alt

    with alt.data_transformers.disable_max_rows():
        spec = finding.chart.to_dict(validate=False)
    spec.get("config", {}).pop("view", None)  # Altair's default size
    return {"kind": "chart", **words, "spec": spec, "cells": list(finding.cells)}


def _native(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
