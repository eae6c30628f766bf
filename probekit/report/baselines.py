"""The one rule by which a cell's outputs are paired with those of a baseline."""

from collections.abc import Mapping
from typing import Any

from probekit.report.reportable import Reportable


def baselines(result: Reportable, native: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each cell, those that could be its baseline. The pairing is clear where there is one.

    A baseline has the `native` values, and the cell's own seed and value on every other axis that
    both have. It is in the cell's arm if one there fits.
    """
    table = result.cells.astype(object)
    cells = table.where(table.notna(), None).to_dict("records")
    held = [name for name in ("seed", *result.axes) if name not in native]
    # By the axes that they have, the native cells with each combination of values.
    pools: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for cell in cells:
        if all(cell[name] == value for name, value in native.items()):
            pools.setdefault(tuple(name for name in held if cell[name] is not None), []).append(
                cell
            )
    indices: dict[object, dict[tuple[Any, ...], list[dict[str, Any]]]] = {}
    found = {}
    for cell in cells:
        fits = []
        for axes, pool in pools.items():
            shared = tuple(name for name in axes if cell[name] is not None)
            if (index := indices.get((axes, shared))) is None:
                index = indices[axes, shared] = {}
                for each in pool:
                    index.setdefault(tuple(each[name] for name in shared), []).append(each)
            fits += index.get(tuple(cell[name] for name in shared), [])
        own = [each for each in fits if each["arm"] == cell["arm"]]
        found[cell["cell"]] = [each["cell"] for each in own or fits]
    return found
