"""What can be checked of a claim before anything runs."""

from collections.abc import Mapping, Sequence
from typing import Any

from probekit.errors import InputError, suggest
from probekit.recipe.cell_spec import CellSpec
from probekit.results.claim import Claim, same
from probekit.results.columns import CELL_COLUMNS, ROW_COLUMNS
from probekit.results.recovered import Recovered


def check_claim(claim: Claim, cells: Sequence[CellSpec], derived: Sequence[str]) -> None:
    """`derived` are metrics that are computed from the probes' own."""
    units = ["seed", "group", "example", *_axes(cells)]
    if claim.over not in (None, *units):
        raise InputError(f'A claim cannot be over "{claim.over}". {suggest(claim.over, units)}')
    for selector in claim.selectors:
        _check_columns(selector, _selected(selector, cells), _axes(cells), derived)


def check_recovered(recovered: Recovered, cells: Sequence[CellSpec]) -> None:
    if recovered.ends[0] == recovered.ends[1]:
        raise InputError("`from` and `to` name the same cells.")
    for selector in recovered.ends:
        _check_columns(selector, _selected(selector, cells), _axes(cells), ())


def _axes(cells: Sequence[CellSpec]) -> list[str]:
    return list(dict.fromkeys(name for cell in cells for name in cell.axes))


def _selected(selector: Mapping[str, Any], cells: Sequence[CellSpec]) -> list[CellSpec]:
    chosen, named = list(cells), ("arm", "seed", *_axes(cells))
    for column in (name for name in selector if name in named):
        values = [cell.coordinates.get(column) for cell in chosen]
        chosen = [c for c, v in zip(chosen, values, strict=True) if same(v, selector[column])]
        if not chosen:
            hint = suggest(selector[column], (v for v in values if v is not None))
            raise InputError(f"No cell of this claim has {column}: {selector[column]}. {hint}")
    return chosen


def _check_columns(
    selector: Mapping[str, Any], cells: Sequence[CellSpec], axes: list[str], derived: Sequence[str]
) -> None:
    stages = {id(stage): (name, stage) for cell in cells for name, stage in cell.stages.items()}
    names = [name for name, _ in stages.values()]
    if "stage" in selector and str(selector["stage"]) not in names:
        raise InputError(
            f'There is no stage "{selector["stage"]}". {suggest(selector["stage"], names)}'
        )
    probes = [probe for _, stage in stages.values() for probe in stage.probes]
    if any(probe.metrics is None for probe in probes):
        return
    metrics = [*derived, *(metric for probe in probes for metric in probe.metrics or ())]
    metrics += [
        "batch_loss" for _, each in stages.values() if each.use == "train" and not each.probes
    ]
    if selector["metric"] not in metrics:
        raise InputError(
            f'No probe measures "{selector["metric"]}". {suggest(selector["metric"], metrics)}'
        )
    columns = [*CELL_COLUMNS, *ROW_COLUMNS, *axes, *(c for probe in probes for c in probe.columns)]
    columns += ["probe"] + [name for _, stage in stages.values() for name in stage.keep]
    for column in selector:
        if column not in columns:
            raise InputError(
                f'There is no column "{column}". {suggest(column, columns)} '
                "To select by a column of the data, name it in the stage's `keep`."
            )
