"""What one cell gives in one stage, as JSON-like data."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from probekit.components.probes import Row
from probekit.ground.errors import InputError, ProbekitError
from probekit.results.reserved import CELL_COLUMNS
from probekit.runner.building import require_fired

_PROBE = " probe"  # no probe's own column
_REPORTER = "intervention "  # before an id, so that it is no probe's name


@dataclass(frozen=True)
class Failure:
    message: str
    traceback: str = ""


@dataclass
class Record:
    rows: list[dict[str, Any]] = field(default_factory=list)
    """A `value` stays True or False, which says that its metric is right or wrong."""
    outputs: list[dict[str, Any]] = field(default_factory=list)
    fires: dict[str, dict[str, int]] = field(default_factory=dict)
    """By intervention and site. One without sites has the passes that it saw, under `""`."""
    seconds: float = 0
    notes: list[str] = field(default_factory=list)
    """What the user should know about how it came about."""
    artifacts: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By name, packed."""
    findings: list[dict[str, Any]] = field(default_factory=list)
    """What its probes want shown in the report."""
    splits_read: dict[str, list[str]] = field(default_factory=dict)
    """By intervention, the splits that its `build` asked for."""

    @property
    def has_examples(self) -> bool:
        return any("example" in row for row in self.rows)

    def add(self, probe: str, row: Row) -> None:
        self.rows.append(checked_row(probe, row))

    def rows_of(self, probes: Collection[str]) -> list[dict[str, Any]]:
        """Until they are finished, the rows that some probes yielded."""
        return [row for row in self.rows if row[_PROBE] in probes]

    def report(self, intervention: str, row: Row) -> None:
        """As `add`, for a metric that an intervention keeps in its state."""
        self.add(_REPORTER + intervention, row)

    def reported_rows(self) -> list[dict[str, Any]]:
        """Until they are finished, the rows that came by `report`."""
        return [row for row in self.rows if row[_PROBE].startswith(_REPORTER)]

    def tell_probes_apart(self) -> None:
        """Finish the rows. Those of a metric that several probes yield get the column `probe`."""
        makers: dict[str, set[str]] = {}
        for row in self.rows:
            makers.setdefault(row["metric"], set()).add(row[_PROBE])
        for row in self.rows:
            probe = row.pop(_PROBE)
            if len(makers[row["metric"]]) > 1:
                row.setdefault("probe", probe.removeprefix(_REPORTER))

    def count(self, name: str, fires: Mapping[str, int]) -> None:
        for site, count in fires.items():
            total = self.fires.setdefault(name, {})
            total[site] = total.get(site, 0) + count

    def require_fired(self) -> None:
        for name, fires in self.fires.items():
            require_fired(name, fires)


Outcome = Record | Failure
"""What has come of one cell in one stage."""


def checked_row(probe: str, row: Row) -> dict[str, Any]:
    """What a probe has yielded, as a record holds it."""
    named = isinstance(row, Mapping) and isinstance(row.get("metric"), str)
    if not named or "value" not in row:
        raise InputError(f"{probe} must yield rows with a `metric` and a `value`, not {row!r}.")
    if reserved := [name for name in CELL_COLUMNS if name in row]:
        raise InputError(f'{probe} may not yield the column "{reserved[0]}": it is reserved.')
    scalars = ((name, _scalar(probe, value)) for name, value in row.items())
    kept = {name: value for name, value in scalars if value is not None}
    if not isinstance(kept.get("value"), int | float):
        shown = f"{row['value']!r:.40}" if "value" in kept else "NaN or infinite"
        raise ProbekitError(f"{probe} measured a {row['metric']} that is {shown}.")
    if not str(kept.get("group", "")).strip():  # a blank cell of a table
        kept.pop("group", None)
    names = {name: str(kept[name]) for name in ("example", "group") if name in kept}
    value = kept["value"] if isinstance(kept["value"], bool) else float(kept["value"])
    return kept | names | {"value": value, _PROBE: probe}


def _scalar(probe: str, value: Any) -> Any:
    if hasattr(value, "tolist"):  # a tensor, an array or a NumPy number
        value = value.tolist()
    if not isinstance(value, str | int | float | None):
        raise InputError(f"{probe} must yield numbers and texts, one at a time, not {value!r:.60}.")
    return None if isinstance(value, float) and not math.isfinite(value) else value
