"""What can be checked of a claim before anything runs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from probekit.claims.claim import Claim, same
from probekit.claims.recovered import Recovered
from probekit.components.probes import Probe
from probekit.ground.errors import InputError, suggest
from probekit.ground.options import describe
from probekit.recipe.cell_spec import CellSpec
from probekit.results.reserved import CELL_COLUMNS, ROW_COLUMNS
from probekit.stages.stage import Stage


def check_claim(claim: Claim, cells: Sequence[CellSpec], derived: Mapping[str, str]) -> None:
    """`derived` are metrics that are computed from the probes' own, each with its origin."""
    units = ["seed", "group", "example", *_axes(cells)]
    if claim.over not in (None, *units):
        raise InputError(f'A claim cannot be over "{claim.over}". {suggest(claim.over, units)}')
    chosen = claim.choose.over if claim.choose else ()
    repeats = [claim.over if claim.over in _axes(cells) else "seed"]
    sides = [_selected(selector, cells) for selector in claim.selectors]
    for selector, side in zip(claim.selectors, sides, strict=True):
        _check_columns(selector, side, _axes(cells), derived)
        _check_one_setting(as_measured(selector, derived), side, [*repeats, *chosen])
    if claim.over in _axes(cells) and not any(claim.over in _axes(side) for side in sides):
        raise InputError(f'No cell of this claim has the axis "{claim.over}", which it is over.')
    if choose := claim.choose:
        tuning = {"stage": choose.stage} | dict.fromkeys(chosen)
        for metric in (choose.metric or claim.selectors[0]["metric"], *choose.subject_to):
            _check_columns(tuning | {"metric": metric}, sides[0], _axes(cells), derived)
        for name in set(chosen) & set(_axes(cells)) - set(_axes(sides[0])):
            raise InputError(f'No cell that `left` names has the axis "{name}" to choose from.')


def as_measured(selector: Mapping[str, Any], derived: Mapping[str, str]) -> dict[str, Any]:
    return {**selector, "metric": derived.get(selector["metric"], selector["metric"])}


def measuring(selector: Mapping[str, Any], cells: Sequence[CellSpec]) -> list[tuple[CellSpec, str]]:
    """The cells and stages whose rows a selector may name."""
    return [
        (cell, name)
        for cell in _selected(selector, cells)
        for name, stage in cell.stages.items()
        if name == str(selector.get("stage", name)) and probes_of(selector["metric"], stage)
    ]


def probes_of(metric: str, stage: Stage) -> dict[str, Probe]:
    """By name, the stage's probes that may yield a metric."""
    named = stage.named_probes.items()
    return {name: probe for name, probe in named if metric in (probe.metrics or [metric])}


def _check_one_setting(
    selector: Mapping[str, Any], cells: Sequence[CellSpec], free: Sequence[str | None]
) -> None:
    """Rows that are bound to come twice, because the same probe measures them in two places."""
    if {"cell", "step", "epoch"} & {*selector, *free}:
        return
    metric, places = selector["metric"], dict[object, list[dict[str, Any]]]()
    for cell, stage in measuring(selector, cells):
        makers = probes_of(metric, cell.stages[stage])
        for name, probe in makers.items():
            if name == selector.get("probe", name) or len(makers) == 1:
                at = cell.coordinates | {"stage": stage, "probe": name}
                # With other options, or in another stage, a probe may yield other rows.
                narrowed = probe.metrics is None or not set(selector) <= {"metric", *at}
                options = repr(describe(probe) | {"name": None})
                places.setdefault((options, narrowed and (stage, name)), []).append(at)
    for found in places.values():
        names = dict.fromkeys(name for at in found for name in at if name not in free)
        if differing := [name for name in names if _differs(name, found, free)]:
            raise InputError(
                f"Several rows of {metric} are left for one side. They differ in "
                f"{', '.join(differing)}: choose in the selector."
            )


def _differs(name: str, places: Sequence[Mapping[str, Any]], free: Sequence[str | None]) -> bool:
    """An axis that `zip` moves with a free one tells no more rows apart than that one does."""
    moving = () if name in ("arm", "seed", "stage", "probe") else [each for each in free if each]
    points = {(at.get(name), *map(at.get, moving)) for at in places}
    return len(points) > len({point[1:] for point in points})


def check_parts(claim: Claim, recovered: Recovered, cells: Sequence[CellSpec]) -> None:
    kept = {name for cell in cells for stage in cell.stages.values() for name in stage.keep}
    for selector in (each for each in claim.selectors if each["metric"] == recovered.name):
        for name in sorted(kept.intersection(selector) - set(recovered.by)):
            raise InputError(
                f"{recovered.name} is a fraction of all the examples together. For one of each "
                f'"{name}", give it `by: {name}`.'
            )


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
    selector: Mapping[str, Any],
    cells: Sequence[CellSpec],
    axes: list[str],
    derived: Collection[str],
) -> None:
    stages = {id(stage): (name, stage) for cell in cells for name, stage in cell.stages.items()}
    names = [name for name, _ in stages.values()]
    if "stage" in selector and str(selector["stage"]) not in names:
        raise InputError(
            f'There is no stage "{selector["stage"]}". {suggest(selector["stage"], names)}'
        )
    if "stage" in selector and selector["metric"] not in derived:
        stages = {key: each for key, each in stages.items() if each[0] == str(selector["stage"])}
    probes = [probe for _, stage in stages.values() for probe in stage.probes]
    if any(probe.metrics is None for probe in probes):
        return
    metrics = [*derived, *(metric for probe in probes for metric in probe.metrics or ())]
    metrics += [
        "batch_loss" for _, each in stages.values() if each.use == "train" and not each.probes
    ]
    if selector["metric"] not in metrics:
        where = f' of the stage "{selector["stage"]}"' if "stage" in selector else ""
        raise InputError(
            f'No probe{where} measures "{selector["metric"]}". {suggest(selector["metric"], metrics)}'
        )
    columns = [*CELL_COLUMNS, *ROW_COLUMNS, *axes, *(c for probe in probes for c in probe.columns)]
    columns += ["probe"] + [name for _, stage in stages.values() for name in stage.keep]
    for column in selector:
        if column not in columns:
            raise InputError(
                f'There is no column "{column}". {suggest(column, columns)} '
                "To select by a column of the data, name it in the stage's `keep`."
            )
