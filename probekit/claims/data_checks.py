"""What the data shows about a claim before anything runs."""

from collections.abc import Iterator, Mapping
from typing import Any

from probekit.claims.checks import as_measured, measuring, probes_of
from probekit.claims.claim import Choose, Claim, same
from probekit.claims.examples import ClaimExamples, Use
from probekit.components.probes import Readout
from probekit.data.splits import Split
from probekit.data.units import group_names, units
from probekit.execution.cautions import shared_inputs
from probekit.execution.resources import Resources
from probekit.ground.errors import InputError, suggest
from probekit.recipe.cell_spec import CellSpec
from probekit.recipe.recipe import Recipe
from probekit.recipe.tree import located
from probekit.stages.stage import Stage


class ClaimData:
    def __init__(self, recipe: Recipe, resources: Resources) -> None:
        self._recipe, self._resources = recipe, resources
        self._derived = {each.name: each.metric for each in recipe.recovered}

    def check(self) -> None:
        for claim in self._recipe.claims:
            with located(self._recipe.places[id(claim)]):
                sides = [self._measured(selector) for selector in claim.selectors]
                for selector, side in zip(claim.selectors, sides, strict=True):
                    _check_values(selector, side)
                if claim.over == "group":
                    _check_groups([each for side in sides for each in side])
                if claim.choose:
                    self._check_apart(claim, claim.choose, [each for s in sides for _, each in s])

    def doubts(self) -> Iterator[str]:
        """About the claims that are bound to be inconclusive."""
        examples = ClaimExamples(self._recipe, self._resources)
        for claim in self._recipe.claims:
            about = f'{self._recipe.places[id(claim)]}: the claim "{claim.says}"'
            if unit := self._lone_unit(claim):
                yield f"{about} has only one {unit}, so it will be inconclusive."
            elif reason := self._overlap(claim, examples):
                yield f"{about} will be inconclusive. {reason}"

    def _overlap(self, claim: Claim, examples: ClaimExamples) -> str | None:
        tuning = []
        if claim.choose:
            stage = claim.choose.stage
            metric = claim.choose.metric or claim.selectors[0]["metric"]
            tuned = self._measured(claim.left | {"stage": stage, "metric": metric})
            tuning = [Use(f'to choose the setting in "{stage}"', split) for _, split in tuned]
        for selector in claim.selectors:
            for spec, name in self._places(selector):
                whole = not selector.keys() & {*spec.stages[name].keep, "example", "group"}
                metric = str(selector["metric"])
                if whole and (reason := examples.overlap(spec, name, metric, more=tuning)):
                    return reason
        return None

    def _places(self, selector: Mapping[str, Any]) -> list[tuple[CellSpec, str]]:
        return measuring(as_measured(selector, self._derived), self._recipe.cells)

    def _measured(self, selector: Mapping[str, Any]) -> list[tuple[Stage, Split]]:
        """Each stage that may give the selector's rows, with its examples."""
        found = {}
        for spec, name in self._places(selector):
            stage, data = spec.stages[name], self._resources.data(spec, name)
            if data.splits and (id(stage), id(data)) not in found:
                probes = probes_of(as_measured(selector, self._derived)["metric"], stage).values()
                cell = stage.cell_for(self._resources.cell(spec, name, None), *probes)
                found[id(stage), id(data)] = stage, cell.examples
        return list(found.values())

    def _check_apart(self, claim: Claim, choose: Choose, judged: list[Split]) -> None:
        metric = choose.metric or claim.selectors[0]["metric"]
        tuning = self._measured(claim.left | {"stage": choose.stage, "metric": metric})
        both = f'The stages "{choose.stage}" and "{claim.left["stage"]}"'
        for tuned in {id(each): each for _, each in tuning}.values():
            for tested in {id(each): each for each in judged}.values():
                equal = tuned is tested or tuned.digest() == tested.digest()
                shared = len(tested) if equal else len(shared_inputs(tuned, tested))
                if 2 * shared > min(len(tested), len(tuned)):
                    raise InputError(
                        f"{both} measure the same examples ({shared:,} of {len(tested):,}), so the "
                        "choice would be judged on the examples that made it. Give each its own `split`."
                    )
                if groups := _groups(tuned) & _groups(tested):
                    raise InputError(
                        f'{both} both have examples of the group "{min(groups)}", so they are not '
                        "independent. Keep each group in one split."
                    )

    def _lone_unit(self, claim: Claim) -> str | None:
        places = [place for selector in claim.selectors for place in self._places(selector)]
        measured = [each for selector in claim.selectors for each in self._measured(selector)]
        over = None if claim.over == "seed" else claim.over
        if over is None and any(spec.trains for spec in self._recipe.cells):
            over = "seed"
        if over in (None, "group", "example"):
            if not measured or not all(_by_example(stage) for stage, _ in measured):
                return None  # a probe may bring its own interval
            grouped = over != "example" and any(_groups(split) for _, split in measured)
            counts = (len(set(units(s))) if grouped else len(s) for _, s in measured)
            return None if max(counts) > 1 else "group" if grouped else "example"
        values = {spec.coordinates.get(str(over)) for spec, _ in places} - {None}
        return over if len(values) == 1 else None


def _groups(examples: Split) -> set[str]:
    return set(group_names(examples).values())


def _by_example(stage: Stage) -> bool:
    return all(isinstance(probe, Readout) for probe in stage.probes)


def _check_groups(measured: list[tuple[Stage, Split]]) -> None:
    if measured and all(_by_example(s) and not _groups(examples) for s, examples in measured):
        raise InputError("The claim is over groups, and the data has no column `group`.")


def _check_values(selector: Mapping[str, Any], measured: list[tuple[Stage, Split]]) -> None:
    """Of the columns that are kept from the data."""
    for name, wanted in selector.items():
        if wanted is not None and measured and all(name in stage.keep for stage, _ in measured):
            values = [value for _, examples in measured for value in examples.column(name)]
            present = dict.fromkeys(v if isinstance(v, int | float) else str(v) for v in values)
            if not any(same(value, wanted) for value in present):
                raise InputError(f"No example has {name}: {wanted}. {suggest(wanted, present)}")
