"""What can be checked of a claim before anything runs."""

from collections.abc import Mapping, Sequence
from typing import Any

from probekit.errors import InputError, suggest
from probekit.recipe.cell_spec import CellSpec
from probekit.results.claim import Claim, same
from probekit.results.columns import CELL_COLUMNS, ROW_COLUMNS


def check_claim(claim: Claim, cells: Sequence[CellSpec]) -> None:
    axes = list(dict.fromkeys(name for cell in cells for name in cell.axes))
    units = ["seed", "group", "example", *axes]
    if claim.over not in (None, *units):
        raise InputError(f'A claim cannot be over "{claim.over}". {suggest(claim.over, units)}')
    for selector in claim.selectors:
        chosen = list(cells)
        for column in (name for name in selector if name in ("arm", "seed", *axes)):
            values = [cell.coordinates.get(column) for cell in chosen]
            chosen = [c for c, v in zip(chosen, values, strict=True) if same(v, selector[column])]
            if not chosen:
                hint = suggest(selector[column], (v for v in values if v is not None))
                raise InputError(f"No cell of this claim has {column}: {selector[column]}. {hint}")
        _check_columns(selector, chosen, axes)


def _check_columns(selector: Mapping[str, Any], cells: Sequence[CellSpec], axes: list[str]) -> None:
    stages = {id(stage): (name, stage) for cell in cells for name, stage in cell.stages.items()}
    names = [name for name, _ in stages.values()]
    if "stage" in selector and str(selector["stage"]) not in names:
        raise InputError(
            f'There is no stage "{selector["stage"]}". {suggest(selector["stage"], names)}'
        )
    probes = [probe for _, stage in stages.values() for probe in stage.probes]
    if any(probe.metrics is None for probe in probes):
        return
    metrics = [metric for probe in probes for metric in probe.metrics or ()]
    metrics += [
        "batch_loss" for _, each in stages.values() if each.use == "train" and not each.probes
    ]
    if selector["metric"] not in metrics:
        raise InputError(
            f'No probe measures "{selector["metric"]}". {suggest(selector["metric"], metrics)}'
        )
    columns = [*CELL_COLUMNS, *ROW_COLUMNS, *axes, *(c for probe in probes for c in probe.columns)]
    columns += [name for _, stage in stages.values() for name in stage.keep]
    for column in selector:
        if column not in columns:
            raise InputError(
                f'There is no column "{column}". {suggest(column, columns)} '
                "To select by a column of the data, name it in the stage's `keep`."
            )
