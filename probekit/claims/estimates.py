"""From rows to an estimate and its error: which units are independent, and which errors count."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd

from probekit.claims import statistics
from probekit.claims.independence import OF_DATA, in_units, stated_unit
from probekit.claims.scales import UNKNOWN, Scale
from probekit.claims.statistics import Interval, Spread, Term, alike
from probekit.ground.errors import InputError

_FEWEST_ALIKE = 6  # so many equal signs are needed for a sign test to reach 5%


class Side(NamedTuple):
    weight: float
    rows: pd.DataFrame
    scale: Scale = UNKNOWN

    @property
    def whole_set(self) -> bool:
        return bool(self.rows["example"].isna().all())

    @property
    def own_interval(self) -> Spread | None:
        """The interval that a metric of a whole set brings."""
        if not self.whole_set or self.rows[["low", "high"]].isna().any(axis=None):
            return None
        return statistics.stated(*self.rows[["value", "low", "high"]].mean()).times(self.weight)

    def by(self, *units: str) -> Any:
        """Each unit's weighted mean; a bare number if the rows have no such unit."""
        if self.rows[units[0]].isna().all():
            return self.weight * float(self.rows["value"].mean())
        if self.rows[units[0]].isna().any():
            raise InputError(f"Some rows of one side have no `{units[0]}`. Name the arm.")
        return self.weight * self.rows.groupby(list(units))["value"].mean()

    def term(self, weighted: Any, of_rows: bool = True) -> Term:
        """From its part of each unit's value."""
        units = weighted.to_numpy() / (self.weight or 1)
        rows = self.rows["value"].to_numpy() if of_rows else units
        return Term(self.weight, units, rows, self.scale)


@dataclass(frozen=True)
class Estimate:
    """Of the sum of the sides."""

    value: float | None = None
    n: int | None = None
    spread: Spread | None = None
    lack: str = ""
    """Why there is no spread."""
    crossed: tuple[str, int] | None = None
    """A second unit whose error counts too, and how many there are."""
    agree: bool = False


def mean_interval(
    rows: pd.DataFrame,
    over: str | None = None,
    minus: pd.DataFrame | None = None,
    scale: Scale = UNKNOWN,
) -> Interval:
    """The mean of one setting's rows of a metric, with the 95% interval that a claim would get.

    `over` is the independent unit. Default: seeds if there are several, else groups, else examples.
    With `minus`, rows that pair with them, it is that of their difference. `scale` is the metric's,
    from `result.scale`, and a mean's bounds stay within it. They are NaN where the rows are too few to
    give both.
    """
    parts = [rows] if minus is None else [rows, minus]
    parts = in_units(parts, [{}] * len(parts), by_group=over != "example")
    sides = [Side(weight, part, scale) for weight, part in zip((1, -1), parts, strict=False)]
    mean = estimate(sides, unit_of(sides, over, rows["seed"].nunique() > 1))
    value = math.nan if mean.value is None else mean.value
    if mean.spread:
        bounds = mean.spread.around(value)
        if all(map(math.isfinite, bounds)):
            within = minus is None and scale.low <= value <= scale.high
            low, high, _ = scale if within else UNKNOWN
            return Interval(value, max(bounds.low, low), min(bounds.high, high))
    return Interval(value, math.nan, math.nan)


def unit_of(sides: Sequence[Side], stated: str | None, trains: bool) -> str:
    """What the estimate is over."""
    unit = stated_unit(stated, trains)
    if unit == "example" and not any(side.whole_set for side in sides):
        return _data_unit(sides)  # equal inputs are one unit even so
    if unit is not None:
        return unit
    if all(side.whole_set for side in sides):
        alone = all(side.own_interval and side.rows["seed"].nunique() == 1 for side in sides)
        return "group" if alone else "seed"
    return _data_unit(sides)


def estimate(sides: Sequence[Side], over: str, picked_from: int = 1) -> Estimate:
    """`picked_from`: the left side is the best of so many settings. They were ranked on other
    examples, but with the same seeds and draws, whose luck so goes with the best."""
    left = sides[0].rows
    among = {name: picked_from if left[name].nunique() > 1 else 1 for name in ("seed", over)}
    if over in OF_DATA and all(side.own_interval for side in sides):
        value = sum(side.weight * float(side.rows["value"].mean()) for side in sides)
        mean = Estimate(value, spread=_error_of_data(sides))
    else:
        mean = _over_units(sides, over)
    if over not in OF_DATA and mean.spread:
        mean = replace(mean, spread=mean.spread.best_of(among[over]))
    if over not in (*OF_DATA, "seed"):
        return _with_data(mean, sides, over)
    if mean.value is None or all(side.rows["seed"].nunique() == 1 for side in sides):
        return mean
    if over in OF_DATA:
        return _with_seeds(mean, sides, over, among["seed"])
    if not (data := _error_of_data(sides)):
        return mean
    terms = [side.term(side.by("seed")) for side in sides]
    seeds = statistics.over_repeats(_sum(sides, "seed").to_numpy(), terms).best_of(among["seed"])
    if all(side.whole_set for side in sides):
        both = statistics.combined(f"{seeds.method} widened by the metric's own", seeds, data)
        return replace(mean, spread=both, lack="", agree=False)
    return replace(mean, spread=_both(seeds, data), lack="", crossed=_counted(sides), agree=False)


def _counted(sides: Sequence[Side]) -> tuple[str, int]:
    """The data's unit, and how many there are."""
    unit = _data_unit(sides)
    return unit, max(side.rows[unit].nunique() for side in sides)


def _data_unit(sides: Sequence[Side]) -> str:
    return "group" if all(side.rows["group"].notna().all() for side in sides) else "example"


def _sum(sides: Sequence[Side], *units: str) -> Any:
    return sum(side.by(*units) for side in sides)


def _over_units(sides: Sequence[Side], over: str) -> Estimate:
    parts = [side.by(over) for side in sides]
    swept = [part for part in parts if not isinstance(part, float)]
    if not swept:
        metric = sides[0].rows["metric"].iloc[0]
        raise InputError(f"The rows of {metric} have no `{over}`, so the claim cannot be over it.")
    total: Any = sum(parts)
    if total.isna().any():
        return Estimate(lack=f"The {over} {total.index[total.isna()][0]} is on one side only.")
    values = total.to_numpy()
    mean = Estimate(float(values.mean()), len(values))
    if len(values) < 2:
        return replace(mean, lack=f"There is only one {over}, so no interval.")
    if over not in OF_DATA and all(alike(part.to_numpy()) for part in swept):
        lack = f"Changing the {over} changed nothing, so these are not {len(values)} measurements."
        return replace(mean, lack=lack)
    if over != "seed" and alike(values) and len(values) < _FEWEST_ALIKE:
        lack = f"Only {len(values)} units, all alike, say nothing of the spread."
        return replace(mean, lack=lack)
    # A seed's or an axis's value is itself a mean, and is not right or wrong as its examples are.
    terms = [
        side.term(part, of_rows=over in OF_DATA)
        for side, part in zip(sides, parts, strict=True)
        if not isinstance(part, float)
    ]
    if len(swept) < len(sides):
        return replace(mean, spread=statistics.over_repeats(values, terms, prediction=True))
    spread = statistics.spread_of(terms, repeats=over not in OF_DATA)
    return replace(mean, spread=spread, agree=alike(values))


def _with_data(mean: Estimate, sides: Sequence[Side], axis: str) -> Estimate:
    """The values of an axis share the examples as seeds do, so other examples would move the mean."""
    if not mean.spread or not (data := _error_of_data(sides, axis)):
        return mean
    method = f"{mean.spread.method}, widened by the error of the examples"
    mean = replace(mean, spread=statistics.combined(method, mean.spread, data), agree=False)
    if any(side.whole_set for side in sides):
        return mean
    return replace(mean, crossed=_counted(sides))


def _with_seeds(mean: Estimate, sides: Sequence[Side], unit: str, picked_from: int) -> Estimate:
    """A side that names its seed is compared with each seed of the other."""
    parts = [side.by("seed") for side in sides]
    total: Any = sum(part if len(part) > 1 else part.item() for part in parts)
    if total.isna().any():
        lack = f"The seed {total.index[total.isna()][0]} is on one side only."
        return replace(mean, spread=None, lack=lack)
    if not mean.spread or all(alike(part.to_numpy()) for part in parts):
        return mean
    seeds = statistics.student(total.to_numpy()).best_of(picked_from)
    both = _both(seeds, _without_noise(mean.spread, sides, unit))
    return replace(mean, spread=both, crossed=("seed", len(total)), agree=False)


def _both(seeds: Spread, data: Spread) -> Spread:
    method = f"{data.method}, combined with a t interval over the seeds"
    return statistics.combined(method, seeds, data)


def _error_of_data(sides: Sequence[Side], repeats: str = "seed") -> Spread | None:
    """How far other examples would move the mean. None where the repeats share none."""
    if any(side.whole_set for side in sides) or _sum(sides, "example").isna().any():
        parts = [
            side.own_interval if side.whole_set else _error_of_data([side], repeats)
            for side in sides
        ]
        known = [part for part in parts if part]
        return statistics.correlated(known) if known else None
    unit, rows = _data_unit(sides), sides[0].rows
    sizes = rows.groupby(unit)["example"].nunique()
    if len(sizes) < 2 or not any(side.rows["example"].duplicated().any() for side in sides):
        return None
    terms = []
    for side in sides:  # a group weighs as its examples do
        mean = side.by("example").mean()
        terms.append(side.term(mean + (side.by(unit) - mean) * sizes / sizes.mean()))
    return _without_noise(statistics.spread_of(terms), sides, unit, repeats)


def _without_noise(
    spread: Spread, sides: Sequence[Side], unit: str, repeats: str = "seed"
) -> Spread:
    """What differs from repeat to repeat within a unit is in the repeats' spread already, so it is
    taken out of the units', as in a two-way analysis of variance."""
    if any(side.whole_set for side in sides):
        return spread
    swept = [side for side in sides if side.rows[repeats].notna().any()]
    fixed = [side for side in sides if side.rows[repeats].isna().all()]
    table = _sum(swept, unit, repeats).unstack().add(_sum(fixed, unit), axis=0).to_numpy()
    if pd.isna(table).any() or min(table.shape) < 2:  # [unit, repeat]
        return spread
    if all(map(alike, table.T)) and not alike(table):  # only the repeat matters
        return spread.times(0)
    if not spread.normal:
        return spread
    noise = (table - table.mean(0)).var(1, ddof=1).sum() / (len(table) - 1)
    noise *= 1 / table.shape[1] + len(fixed)  # a prediction interval has that of one more repeat
    return spread.times(math.sqrt(max(0, 1 - noise / table.mean(1).var(ddof=1))))
