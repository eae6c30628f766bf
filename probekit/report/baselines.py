"""Which cell's outputs another's are compared with."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import product
from typing import Any

from probekit.data.frames import as_rows
from probekit.report.findings import Reportable

_Cells = list[dict[str, Any]]


def baselines(result: Reportable, native: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each cell, those that could be its baseline. The pairing is clear where there is one.

    A baseline has the `native` values, and the cell's own seed and value on every other axis that
    both have. It is in the cell's arm if one there fits.
    """
    cells = as_rows(result.cells)
    held = [name for name in ("seed", *result.axes) if name not in native]
    natives = [cell for cell in cells if all(cell[name] == native[name] for name in native)]
    pools, groups = _by_axes(natives, held), _by_axes(cells, held)
    fits: dict[str, _Cells] = defaultdict(list)
    for pool_axes, axes in product(pools, groups):
        shared = [name for name in axes if name in pool_axes]
        by_values = defaultdict(list)
        for baseline in pools[pool_axes]:
            by_values[tuple(baseline[name] for name in shared)].append(baseline)
        for cell in groups[axes]:
            fits[cell["cell"]] += by_values[tuple(cell[name] for name in shared)]
    names = {}
    for cell in cells:
        in_its_arm = [other for other in fits[cell["cell"]] if other["arm"] == cell["arm"]]
        names[cell["cell"]] = [other["cell"] for other in in_its_arm or fits[cell["cell"]]]
    return names


def _by_axes(cells: _Cells, axes: list[str]) -> dict[tuple[str, ...], _Cells]:
    """By those of the axes that they have."""
    groups = defaultdict(list)
    for cell in cells:
        groups[tuple(name for name in axes if cell[name] is not None)].append(cell)
    return groups
