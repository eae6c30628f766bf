"""Verdicts on claims, from an interval over independent units."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import pandas as pd

from probekit.claims import choosing
from probekit.claims.claim import Choose, Claim, JudgedCell, Selector, same
from probekit.claims.estimates import Side, estimate, unit_of
from probekit.claims.independence import Repeated, in_units
from probekit.claims.scales import UNKNOWN, Scale
from probekit.claims.statistics import ALPHA, Spread
from probekit.ground.errors import InputError
from probekit.results.tables import require_one_setting, select


class Examples(Protocol):
    """What the data says about the examples behind some rows."""

    def repeated(self, rows: pd.DataFrame) -> Repeated: ...

    def flattered(self, rows: pd.DataFrame, chosen_on: pd.DataFrame | None) -> str | None:
        """Why they are not held out, if they are not."""


class _TooLittle(Exception):
    """The rows cannot decide the claim, for the reason given."""


@dataclass
class Evidence:
    claim: Claim
    found: dict[str, Any]
    """The verdict as it is stored, while that is `inconclusive`."""
    spread: Spread | None = None

    @classmethod
    def none(cls, claim: Claim, reason: str, faulty: bool = False) -> "Evidence":
        """`faulty`: the claim does not fit the rows, which is the recipe's fault."""
        numbers = dict.fromkeys(("estimate", "sides", "low", "high", "over", "n", "method"))
        head = {"says": claim.says, "verdict": "inconclusive", "reason": reason, "faulty": faulty}
        return cls(claim, head | numbers | claim.model_dump(by_alias=True, exclude={"over"}))

    def verdict(self, alpha: float = ALPHA) -> dict[str, Any]:
        if self.spread is None:
            return self.found
        _, low, high = self.spread.around(self.found["estimate"], alpha)
        ends = {"low": low, "high": high}
        found = self.found | {k: v if math.isfinite(v) else None for k, v in ends.items()}
        found["level"] = 1 - alpha
        if (margin := self.claim.margin) is not None:
            holds, fails = -margin <= low and high <= margin, low > margin or high < -margin
        elif self.claim.relation == "below":
            holds, fails = high < 0, low > 0
        else:
            holds, fails = low > 0, high < 0
        if holds or fails:
            return found | {"verdict": "supported" if holds else "refuted"}
        if math.isinf(low) or math.isinf(high):
            return found | {"reason": self.spread.doubt}
        edge = "zero" if margin is None else "an edge of the margin"
        return found | {"reason": f"The interval includes {edge}."}


def _sides(rows: Sequence[pd.DataFrame], right: Any, over: str) -> list[float]:
    """The means of the left and the right, each unit weighing as it does in their difference."""
    means = [float(pd.Series(Side(1, each).by(over)).mean()) for each in rows]
    return means if isinstance(right, dict) else [*means, right]


def stored_sides(claim: Mapping[str, Any], metrics: pd.DataFrame) -> list[float] | None:
    """For a verdict that was stored without them."""
    if claim["estimate"] is None:
        return None
    written = (each for each in (claim["left"], claim["right"]) if isinstance(each, dict))
    selectors = claim.get("judged") or [{"metric": claim["metric"]} | each for each in written]
    return _sides([select(metrics, s, last=True) for s in selectors], claim["right"], claim["over"])


def holm(evidence: Sequence[Evidence]) -> list[dict[str, Any]]:
    """Holm's correction: the claims that are still open share the 5%, until no more are decided."""
    verdicts, undecided = [each.found for each in evidence], list(range(len(evidence)))
    count = 0
    while len(undecided) != count:
        count = len(undecided)
        for index in undecided:
            verdicts[index] = evidence[index].verdict(ALPHA / count)
        undecided = [i for i in undecided if verdicts[i]["verdict"] == "inconclusive"]
    return verdicts


@dataclass
class Judge:
    metrics: pd.DataFrame
    cells: Sequence[JudgedCell]
    failed: Collection[str]
    scales: Mapping[str, Scale] = field(default_factory=dict)
    examples: Examples | None = None
    nudged: pd.DataFrame | None = None
    """The metrics of 16-bit cells once more, with their rounding disturbed."""
    narrow: Collection[tuple[str, str]] = ()
    """The cells and stages that should have such rows."""

    def evidence(self, claim: Claim) -> Evidence:
        evidence = Evidence.none(claim, "")
        try:
            self._weigh(claim, evidence)
        except _TooLittle as reason:
            evidence.found |= {"reason": str(reason), "method": None}
            evidence.spread = None
        return evidence

    def _weigh(self, claim: Claim, evidence: Evidence) -> None:
        selectors = claim.selectors
        if claim.choose:
            evidence.found |= self._choice(claim, claim.choose)
            selectors = choosing.bound(claim, evidence.found["chosen"], self.metrics)
        rows = [self._rows(selector) for selector in selectors]
        if claim.choose:
            evidence.found["judged"] = selectors
            choosing.require_other_examples(claim.choose, selectors[0], rows[0], self.metrics)
        sides = self._in_units(claim, rows)
        over = unit_of(sides, claim.over, any(cell.trains for cell in self.cells))
        for own in rows:
            require_one_setting(own, ["seed" if over in ("group", "example") else over], "one side")
        found = estimate(sides, over, evidence.found.get("chosen_among", 1))
        offset = 0 if isinstance(claim.right, dict) else claim.factor * claim.right
        evidence.found |= {
            "estimate": None if found.value is None else found.value - offset,
            "sides": _sides([side.rows for side in sides], claim.right, over),
            "over": over,
            "n": found.n,
            "reason": found.lack,
            "crossed": found.crossed and list(found.crossed),
            "agree": found.agree,
        }
        self._require_held_out(claim, rows)
        if found.spread:
            evidence.spread = self._with_rounding(found.spread, sides, selectors)
            evidence.found["method"] = evidence.spread.method + self._narrowing(claim, rows, over)

    def _narrowing(self, claim: Claim, rows: Sequence[pd.DataFrame], over: str) -> str:
        """What a claim leaves out of its error because it states another unit."""
        said = ""
        one_seed = all(own["seed"].nunique() == 1 for own in rows)
        if over != "seed" and one_seed and any(cell.trains for cell in self.cells):
            said += ", for this one seed's training"
        if claim.over == "example" and any(own["group"].notna().any() for own in rows):
            said += ", without regard to groups"
        return said

    def _in_units(self, claim: Claim, rows: Sequence[pd.DataFrame]) -> list[Side]:
        repeated = [self.examples.repeated(own) if self.examples else {} for own in rows]
        grouped = in_units(rows, repeated, by_group=claim.over != "example")
        return [
            Side(weight, own, self.scales.get(own["metric"].iloc[0], UNKNOWN))
            for weight, own in zip((1, -claim.factor), grouped, strict=False)
        ]

    def _require_held_out(self, claim: Claim, rows: Sequence[pd.DataFrame]) -> None:
        tuning = claim.choose and choosing.tuning_rows(claim, claim.choose, self.metrics)
        for own in rows:
            if self.examples and (reason := self.examples.flattered(own, tuning)):
                raise _TooLittle(reason)

    def _with_rounding(
        self, spread: Spread, sides: Sequence[Side], selectors: Sequence[Selector]
    ) -> Spread:
        shifts = [
            abs(side.weight * self._shift(selector))
            for side, selector in zip(sides, selectors, strict=True)
            if any(
                at in self.narrow for at in zip(side.rows["cell"], side.rows["stage"], strict=True)
            )
        ]
        return spread.plus(sum(shifts), "16-bit rounding") if shifts else spread

    def _shift(self, selector: Selector) -> float:
        """By how much rounding moves a side's mean. In training that is known for the last step."""
        assert self.nudged is not None
        at_end = {name: value for name, value in selector.items() if name not in ("step", "epoch")}
        try:
            again = select(self.nudged, at_end, last=True)
        except InputError:
            raise _TooLittle(
                "The model has 16 bits, and with its rounding disturbed this could not be measured. "
                "Use float32."
            ) from None
        first = select(self.metrics, at_end, last=True)
        return float(
            again["value"].mean() - first[first["cell"].isin(again["cell"])]["value"].mean()
        )

    def _rows(self, selector: Selector) -> pd.DataFrame:
        self._require_finished(selector)
        return select(self.metrics, selector, last=True)

    def _require_finished(self, selector: Selector) -> None:
        axes = {name for cell in self.cells for name in cell.coordinates} & set(selector)
        for cell in self.cells if self.failed else ():
            at = cell.coordinates
            if cell.id in self.failed and all(same(at.get(name), selector[name]) for name in axes):
                raise _TooLittle(f"The cell {cell.id} failed.")

    def _choice(self, claim: Claim, choose: Choose) -> dict[str, Any]:
        self._require_finished(claim.left)
        for selector in claim.selectors[1:]:
            if not any(c.id not in self.failed for c in self.cells if _holds(c, selector)):
                self._require_finished(selector)
        ranked = choosing.candidates(claim, choose, self.metrics)
        if ranked.empty:
            raise _TooLittle(f'No setting meets `subject_to` in the stage "{choose.stage}".')
        [best] = ranked.head(1).reset_index().to_dict("records")
        score = best.pop("value")
        best = {name: None if pd.isna(value) else value for name, value in best.items()}
        whole = {k: int(v) for k, v in best.items() if isinstance(v, float) and v.is_integer()}
        return {"chosen": best | whole, "chosen_value": score, "chosen_among": len(ranked)}


def _holds(cell: JudgedCell, selector: Selector) -> bool:
    return all(same(value, selector.get(name, value)) for name, value in cell.coordinates.items())
