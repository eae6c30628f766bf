"""What the recipe alone shows to be wrong with a claim."""

from collections.abc import Collection, Mapping, Sequence
from itertools import product
from typing import Any, cast

from probekit.claims.claim import Claim
from probekit.claims.design import Design, JudgedCell, axes_of, reporting, select_cells, stages_of
from probekit.claims.recovered import Recovered
from probekit.ground.errors import InputError, suggest
from probekit.ground.options import Component, describe


def check_claim(claim: Claim, design: Design) -> None:
    units = ["seed", "group", "example", *design.axes]
    if claim.over not in (None, *units):
        raise InputError(f'A claim cannot be over "{claim.over}". {suggest(claim.over, units)}')
    over_axis = claim.over in design.axes
    free = [str(claim.over) if over_axis else "seed", *(claim.choose.over if claim.choose else ())]
    sides = [select_cells(design.cells, selector) for selector in claim.selectors]
    for selector, cells in zip(claim.selectors, sides, strict=True):
        _check_columns(selector, cells, design, design.derived)
        _check_one_setting(selector, free, design)
    if over_axis and not any(claim.over in axes_of(cells) for cells in sides):
        raise InputError(f'No cell of this claim has the axis "{claim.over}", which it is over.')
    if choose := claim.choose:
        tuning = {"stage": choose.stage} | dict.fromkeys(choose.over)
        for metric in (claim.ranked_by, *choose.subject_to):
            _check_columns(tuning | {"metric": metric}, sides[0], design, design.derived)
        for name in choose.over:
            if name in design.axes and name not in axes_of(sides[0]):
                raise InputError(f'No cell that `left` names has the axis "{name}" to choose from.')
    for fraction, selector in product(design.recovered, claim.selectors):
        parts = design.kept.intersection(selector) - set(fraction.by)
        if parts and selector["metric"] == fraction.name:
            raise InputError(
                f"{fraction.name} is a fraction of all the examples together. For one of each "
                f'"{min(parts)}", give it `by: {min(parts)}`.'
            )


def check_recovered(fraction: Recovered, design: Design) -> None:
    if fraction.ends[0] == fraction.ends[1]:
        raise InputError("`from` and `to` name the same cells.")
    for selector in fraction.ends:
        _check_columns(selector, select_cells(design.cells, selector), design, derived=())


def _check_one_setting(selector: Mapping[str, Any], free: Sequence[str], design: Design) -> None:
    """Refuse rows that are bound to come twice, because the same probe measures them in two places.
    They may differ in the `free` columns."""
    if {"cell", "step", "epoch"} & {*selector, *free}:
        return
    alike: dict[object, list[dict[str, Any]]] = {}
    for cell, stage in design.places(selector):
        probes = design.probes(selector["metric"], cell.stages[stage])
        for name, probe in probes.items():
            if name == selector.get("probe", name) or len(probes) == 1:
                at = cell.coordinates | {"stage": stage, "probe": name}
                # With other options, or in another stage, a probe may yield other rows.
                narrowed = probe.metrics is None or not set(selector) <= {"metric", *at}
                options = repr(describe(cast(Component, probe)) | {"name": None})
                alike.setdefault((options, (stage, name) if narrowed else None), []).append(at)
        for name in design.reporters(selector["metric"], cell, stage):
            at = cell.coordinates | {"stage": stage, "probe": name}
            if name == selector.get("probe", name):
                alike.setdefault(None if set(selector) <= {"metric", *at} else stage, []).append(at)
    metric = design.derived.get(selector["metric"], selector["metric"])
    for points in alike.values():
        columns = dict.fromkeys(column for at in points for column in at if column not in free)
        if differing := [column for column in columns if _differs(column, points, free)]:
            raise InputError(
                f"Several rows of {metric} are left for one side. They differ in "
                f"{', '.join(differing)}: choose in the selector."
            )


def _differs(column: str, points: Sequence[Mapping[str, Any]], free: Sequence[str]) -> bool:
    """An axis that `zip` moves with a free one tells no more rows apart than that one does."""
    moving = () if column in ("arm", "seed", "stage", "probe") else free
    distinct = {(at.get(column), *map(at.get, moving)) for at in points}
    return len(distinct) > len({point[1:] for point in distinct})


def _check_columns(
    selector: Mapping[str, Any],
    cells: Sequence[JudgedCell],
    design: Design,
    derived: Collection[str],
) -> None:
    """That these cells have its stage, its metric and its columns, if their probes say so much."""
    metric, stages, where = selector["metric"], stages_of(cells), ""
    if "stage" in selector:
        wanted, names = str(selector["stage"]), [name for name, _ in stages]
        if wanted not in names:
            raise InputError(f'There is no stage "{wanted}". {suggest(wanted, names)}')
        where = f' of the stage "{wanted}"'
        if metric not in derived:
            stages = [(name, stage) for name, stage in stages if name == wanted]
    probes = [probe for _, stage in stages for probe in stage.probes]
    if any(probe.metrics is None for probe in probes):
        return
    metrics = [*derived, *(name for probe in probes for name in probe.metrics or ())]
    for cell in cells:
        for name in cell.stages:
            if name == str(selector.get("stage", name)):
                metrics += [
                    m for item in reporting(cell, name).values() for m in item.state_metrics
                ]
    if any(stage.trains and not stage.probes for _, stage in stages):
        metrics.append("batch_loss")
    if metric not in metrics:
        raise InputError(f'No probe{where} measures "{metric}". {suggest(metric, metrics)}')
    columns = [*design.reserved, *design.axes]
    columns += [column for probe in probes for column in probe.columns]
    columns += ["probe", *(column for _, stage in stages for column in stage.keep)]
    for column in selector:
        if column not in columns:
            raise InputError(
                f'There is no column "{column}". {suggest(column, columns)} '
                "To select by a column of the data, name it in the stage's `keep`."
            )
