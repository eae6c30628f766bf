"""Verdicts on claims, from a paired Student t interval over independent units."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from probekit.errors import InputError
from probekit.results.claim import Claim, JudgedCell, Selector, same
from probekit.results.statistics import Interval, interval
from probekit.results.tables import select, varying

_FEWEST_ALIKE = 6  # so many equal signs are needed for a sign test to reach 5%


class _TooLittle(Exception):
    """The rows cannot decide the claim, for the reason given."""


def undecided(claim: Claim, reason: str, faulty: bool = False) -> dict[str, Any]:
    """`faulty`: the claim does not fit the rows, which is the recipe's fault."""
    numbers = dict.fromkeys(("estimate", "low", "high", "over", "n", "method"))
    stated = claim.model_dump(by_alias=True, exclude={"over"})
    return (
        {"says": claim.says, "verdict": "inconclusive", "reason": reason, "faulty": faulty}
        | numbers
        | stated
    )


@dataclass
class Judge:
    metrics: pd.DataFrame
    cells: Sequence[JudgedCell]
    failed: Collection[str]

    def verdict(self, claim: Claim) -> dict[str, Any]:
        found = undecided(claim, "")
        try:
            sides = [self._rows(selector) for selector in claim.selectors]
            estimate, low, high = self._estimate(claim, sides, found)
        except _TooLittle as reason:
            return found | {"reason": str(reason)}
        found |= {"estimate": estimate, "low": low, "high": high}
        if claim.margin is not None:
            holds = -claim.margin <= low and high <= claim.margin
            fails = low > claim.margin or high < -claim.margin
        else:
            holds, fails = (high < 0, low > 0) if claim.relation == "below" else (low > 0, high < 0)
        if holds or fails:
            return found | {"verdict": "supported" if holds else "refuted"}
        edge = "zero" if claim.margin is None else "an edge of the margin"
        return found | {"reason": f"The interval includes {edge}."}

    def _rows(self, selector: Selector) -> pd.DataFrame:
        axes = {name for cell in self.cells for name in cell.coordinates} & set(selector)
        for cell in self.cells if self.failed else ():
            at = cell.coordinates
            if cell.id in self.failed and all(same(at.get(name), selector[name]) for name in axes):
                raise _TooLittle(f"The cell {cell.id} failed.")
        return select(self.metrics, selector, last=True)

    def _estimate(self, claim: Claim, sides: list[pd.DataFrame], found: dict[str, Any]) -> Interval:
        """`found` gets what is known even where no interval can be had."""
        whole_set = all(rows["example"].isna().all() for rows in sides)
        own = whole_set and all(rows[["low", "high"]].notna().all(axis=None) for rows in sides)
        over = found["over"] = claim.over or self._unit(sides, whole_set, own)
        if own and over in ("group", "example"):
            if several := [rows for rows in sides if len(rows) > 1]:
                raise _several(several[0], [], "one side")
            found["method"] = "the metric's own interval"
            return _combined(claim, sides)
        values = [_by_unit(rows, over) for rows in sides]
        if all(isinstance(each, float) for each in values):
            raise InputError(
                f"The rows of {claim.metric} have no `{over}`, so the claim cannot be over it."
            )
        terms: list[Any] = [*values, claim.right]
        left, right = terms[:2]
        predicts = len(values) == 2 and any(isinstance(each, float) for each in values)
        differences = left - claim.factor * right
        if differences.isna().any():
            raise _TooLittle(
                f"The {over} {differences.index[differences.isna()][0]} is on one side only."
            )
        bounds = interval(differences, predicts)
        method = (
            "prediction interval"
            if predicts
            else "paired t interval"
            if values[1:]
            else "t interval"
        )
        found |= {"n": len(differences), "estimate": bounds.estimate, "method": method}
        if len(differences) < 2:
            raise _TooLittle(f"There is only one {over}, so no interval.")
        if own and claim.over is None:  # every seed saw the same examples, so their error remains
            found["method"] += " widened by the metric's own"
            return interval(differences, own=_combined(claim, sides)[1:])
        if over not in ("group", "example") and all(map(_constant, values)):
            raise _TooLittle(
                f"Changing the {over} changed nothing, so these are not {len(differences)} measurements."
            )
        if over != "seed" and _constant(differences) and len(differences) < _FEWEST_ALIKE:
            raise _TooLittle(
                f"Only {len(differences)} units, all alike, say nothing of the spread."
            )
        return bounds

    def _unit(self, sides: list[pd.DataFrame], whole_set: bool, own: bool) -> str:
        seeds = max(rows["seed"].nunique() for rows in sides)
        if whole_set:
            return "group" if own and seeds == 1 else "seed"
        if any(cell.trains for cell in self.cells):
            return "seed"
        return "group" if all(rows["group"].notna().all() for rows in sides) else "example"


def _by_unit(rows: pd.DataFrame, over: str) -> Any:
    """A value for each unit, its examples averaged; a bare number if the rows have no such unit."""
    keys = list(dict.fromkeys([over, "example"]))
    if rows.duplicated(keys).any():
        raise _several(rows, keys, f"one {over}")
    sources = rows[
        ["cell", "stage", *[over] * (over not in ("group", "example"))]
    ].drop_duplicates()
    if (
        len(sources) > (sources[over].nunique(dropna=False) if over in sources else 1)
        or rows["stage"].nunique() > 1
    ):
        raise _several(rows.drop(columns=list({"example", "group", over})), [], "one side")
    if rows[over].isna().all():
        return float(rows["value"].mean())
    if rows[over].isna().any():
        raise InputError(f"Some rows of one side have no `{over}`. Name the arm.")
    return rows.groupby(over)["value"].mean()


def _several(rows: pd.DataFrame, keys: Sequence[str], what: str) -> InputError:
    columns = ", ".join(varying(rows, keys))
    cure = (
        f"They differ in {columns}: choose in the selector." if columns else "Two probes yield it."
    )
    return InputError(f"Several rows of {rows['metric'].iloc[0]} are left for {what}. {cure}")


def _combined(claim: Claim, sides: list[pd.DataFrame]) -> Interval:
    """Two such intervals may be correlated in any way, so their widths are added."""
    bounds = [rows[["value", "low", "high"]].mean().tolist() for rows in sides]
    left, right = bounds[0], [claim.factor * x for x in (bounds[1:] or [[claim.right] * 3])[0]]
    return Interval(left[0] - right[0], left[1] - max(right[1:]), left[2] - min(right[1:]))


def _constant(values: Any) -> bool:
    """To within the rounding by which batches differ."""
    return isinstance(values, float) or math.isclose(values.min(), values.max(), rel_tol=1e-6)
