"""What the data shows about a claim before anything runs."""

from collections.abc import Mapping
from itertools import product
from typing import Any

from probekit.claims.claim import Choose, Claim
from probekit.claims.design import JudgedStage
from probekit.claims.examples import ClaimExamples, Use
from probekit.claims.independence import OF_DATA, stated_unit
from probekit.claims.selectors import same
from probekit.data.splits import Split
from probekit.data.units import group_names, stated_groups, units
from probekit.ground.errors import InputError, suggest

_Measured = list[tuple[JudgedStage, Split]]


def check_data(claim: Claim, examples: ClaimExamples) -> None:
    measured: _Measured = []
    for selector in claim.selectors:
        side = _measured(selector, examples)
        _check_values(selector, side)
        measured += side
    if claim.over == "group" and _by_example(measured) and not _has_groups(measured):
        raise InputError("The claim is over groups, and the data has no column `group`.")
    if claim.choose:
        _check_apart(claim, claim.choose, measured, examples)


def doubt(claim: Claim, examples: ClaimExamples) -> str | None:
    """A warning, if the claim is bound to be inconclusive."""
    about = f'{examples.design.written_at[id(claim)]}: the claim "{claim.says}"'
    if unit := _lone_unit(claim, examples):
        return f"{about} has only one {unit}, so it will be inconclusive."
    if reason := _overlap(claim, examples):
        return f"{about} will be inconclusive. {reason}"
    return None


def _measured(selector: Mapping[str, Any], examples: ClaimExamples) -> _Measured:
    """Each stage that may give the selector's rows, with its examples."""
    distinct = {}
    for cell, name in examples.design.places(selector):
        stage = cell.stages[name]
        probes = examples.design.probes(selector["metric"], stage).values()
        if examples.design.reporters(selector["metric"], cell, name):
            split = examples.inputs.measured(cell, name)
        else:
            split = examples.inputs.measured(cell, name, *probes)
        if split is not None:
            distinct[id(stage), id(split)] = stage, split
    return list(distinct.values())


def _tuned_on(claim: Claim, choose: Choose, examples: ClaimExamples) -> list[Split]:
    selector = claim.left | {"stage": choose.stage, "metric": claim.ranked_by}
    return list(dict.fromkeys(split for _, split in _measured(selector, examples)))


def _check_values(selector: Mapping[str, Any], measured: _Measured) -> None:
    """Of the columns that are kept from the data."""
    for name, wanted in selector.items():
        if wanted is not None and measured and all(name in stage.keep for stage, _ in measured):
            values = [value for _, split in measured for value in split.column(name)]
            present = dict.fromkeys(v if isinstance(v, int | float) else str(v) for v in values)
            if not any(same(value, wanted) for value in present):
                raise InputError(f"No example has {name}: {wanted}. {suggest(wanted, present)}")


def _check_apart(claim: Claim, choose: Choose, judged: _Measured, examples: ClaimExamples) -> None:
    both = f'The stages "{choose.stage}" and "{claim.left["stage"]}"'
    tested_on = dict.fromkeys(split for _, split in judged)
    for tuned, tested in product(_tuned_on(claim, choose, examples), tested_on):
        equal = tuned is tested or tuned.digest() == tested.digest()
        shared = len(tested) if equal else len(examples.same_inputs(tested, tuned))
        if 2 * shared > min(len(tested), len(tuned)):
            raise InputError(
                f"{both} measure the same examples ({shared:,} of {len(tested):,}), so the "
                "choice would be judged on the examples that made it. Give each its own `split`."
            )
        if groups := {*stated_groups(tuned).values()} & {*stated_groups(tested).values()}:
            raise InputError(
                f'{both} both have examples of the group "{min(groups)}", so they are not '
                "independent. Keep each group in one split."
            )


def _lone_unit(claim: Claim, examples: ClaimExamples) -> str | None:
    """The claim's unit, if there is only one of it."""
    design = examples.design
    over = stated_unit(claim.over, any(cell.trains for cell in design.cells))
    if over is not None and over not in OF_DATA:
        cells = (cell for side in claim.selectors for cell, _ in design.places(side))
        values = {cell.coordinates.get(over) for cell in cells} - {None}
        return over if len(values) == 1 else None
    measured = [pair for side in claim.selectors for pair in _measured(side, examples)]
    if not _by_example(measured):
        return None  # a probe may bring its own interval
    if over != "example" and _has_groups(measured):
        return None if any(len(set(units(split))) > 1 for _, split in measured) else "group"
    return None if any(len(split) > 1 for _, split in measured) else "example"


def _overlap(claim: Claim, examples: ClaimExamples) -> str | None:
    tuning = []
    if choose := claim.choose:
        tuning = [Use.to_choose(choose.stage, s) for s in _tuned_on(claim, choose, examples)]
    for selector in claim.selectors:
        for cell, stage in examples.design.places(selector):
            if selector.keys() & {*cell.stages[stage].keep, "example", "group"}:
                continue  # the part of the examples that it names may be held out
            if reason := examples.overlap(cell, stage, str(selector["metric"]), more=tuning):
                return reason
    return None


def _by_example(measured: _Measured) -> bool:
    """Whether there are probes, and each is known to give one row for each example."""
    return bool(measured) and all(len(s.readouts) == len(s.probes) for s, _ in measured)


def _has_groups(measured: _Measured) -> bool:
    return any(group_names(split) for _, split in measured)
