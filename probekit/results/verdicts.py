"""Verdicts on claims, from an interval over independent units."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from probekit.results import choosing
from probekit.results.claim import Choose, Claim, JudgedCell, Selector, same
from probekit.results.estimates import Side, default_unit, estimate
from probekit.results.statistics import ALPHA, Spread
from probekit.results.tables import require_one_setting, select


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
        found = self.found | {"low": low, "high": high, "level": 1 - alpha}
        if (margin := self.claim.margin) is not None:
            holds, fails = -margin <= low and high <= margin, low > margin or high < -margin
        elif self.claim.relation == "below":
            holds, fails = high < 0, low > 0
        else:
            holds, fails = low > 0, high < 0
        if holds or fails:
            return found | {"verdict": "supported" if holds else "refuted"}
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

    def evidence(self, claim: Claim) -> Evidence:
        evidence, selectors = Evidence.none(claim, ""), claim.selectors
        try:
            if claim.choose:
                evidence.found |= self._choice(claim, claim.choose)
                selectors = choosing.bound(claim, evidence.found["chosen"], self.metrics)
            rows = [self._rows(selector) for selector in selectors]
        except _TooLittle as reason:
            evidence.found["reason"] = str(reason)
            return evidence
        if claim.choose:
            evidence.found["judged"] = selectors
            choosing.require_other_examples(claim.choose, selectors[0], rows[0], self.metrics)
        sides = [Side(*pair) for pair in zip((1, -claim.factor), rows, strict=False)]
        over = claim.over or default_unit(sides, any(cell.trains for cell in self.cells))
        for each in rows:
            repeats = ["seed"] if over in ("group", "example") else [over]
            require_one_setting(each, repeats, "one side")
        found = estimate(sides, over, stated=bool(claim.over))
        offset = 0 if isinstance(claim.right, dict) else claim.factor * claim.right
        evidence.spread = found.spread
        evidence.found |= {
            "estimate": None if found.value is None else found.value - offset,
            "sides": _sides(rows, claim.right, over),
            "over": over,
            "n": found.n,
            "method": found.spread and found.spread.method,
            "reason": found.lack,
            "crossed": found.crossed and list(found.crossed),
            "agree": found.agree,
        }
        return evidence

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
