"""Which cell's outputs another's are compared with."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import pandas as pd

from probekit.claims.controls import partners
from probekit.report.reportable import Reportable


def baselines(result: Reportable, native: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each cell, those that could be its baseline. The pairing is clear where there is one.

    A baseline has the `native` values, and the cell's own seed and value on every other axis that
    both have. It is in the cell's arm if one there fits.
    """
    cells = result.cells[["cell", "arm", "seed", *result.axes]]
    natives = cells
    for name, value in native.items():
        natives = natives[natives[name].isna() if value is None else natives[name] == value]
    arms = dict(zip(cells["cell"], cells["arm"], strict=True))
    fits: dict[str, list[str]] = {cell: [] for cell in arms}
    for pool, group in product(_by_axes(natives), _by_axes(cells.set_index("cell"))):
        paired = partners(group, pool, native, ["arm"], several=True)
        for cell, baseline in paired["cell"].dropna().items():
            fits[cell].append(baseline)
    return {
        cell: [name for name in names if arms[name] == arms[cell]] or names
        for cell, names in fits.items()
    }


def _by_axes(cells: pd.DataFrame) -> list[pd.DataFrame]:
    """In groups that have the same axes, each without the columns of the others."""
    groups: dict[tuple[bool, ...], list[int]] = {}
    for position, filled in enumerate(cells.notna().to_numpy().tolist()):
        groups.setdefault(tuple(filled), []).append(position)
    return [cells.iloc[positions, list(filled)] for filled, positions in groups.items()]
