"""From the rows of all cells to verdicts on claims, by an interval over independent units."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from probekit.claims import choosing, unscored
from probekit.claims.claim import Choose, Claim, Selector
from probekit.claims.design import Design, JudgedCell, reporting, select_cells
from probekit.claims.estimates import Side, estimate, unit_of
from probekit.claims.examples import ClaimExamples
from probekit.claims.independence import OF_DATA, in_units, on_shared_groups
from probekit.claims.scales import RIGHT_OR_WRONG, UNKNOWN, Scale
from probekit.claims.selectors import require_one_setting, select
from probekit.claims.statistics import ALPHA, Spread
from probekit.claims.wording import JUDGED_BY
from probekit.ground.errors import InputError
from probekit.ground.words import as_written, counted


class _TooLittle(Exception):
    """The rows cannot decide the claim, for the reason given."""


@dataclass
class Evidence:
    claim: Claim
    entry: dict[str, Any]
    """The verdict as it is stored, while that is `inconclusive`."""
    spread: Spread | None = None
    extremes: Sequence[tuple[float, Spread]] = ()
    """The estimate and its spread if the missing scores all speak against it, and all for it."""

    @classmethod
    def none(cls, claim: Claim, reason: str, faulty: bool = False) -> "Evidence":
        """`faulty`: the claim does not fit the rows, which is the recipe's fault."""
        numbers = dict.fromkeys(("estimate", "sides", "low", "high", "over", "n", "method"))
        head = {"says": claim.says, "verdict": "inconclusive", "reason": reason, "faulty": faulty}
        return cls(claim, head | numbers | claim.model_dump(by_alias=True, exclude={"over"}))

    def verdict(self, alpha: float = ALPHA) -> dict[str, Any]:
        if self.spread is None:
            return self.entry
        _, low, high = self.spread.around(self.entry["estimate"], alpha)
        decided = self._decision(low, high)
        for extreme, spread in self.extremes:
            _, least, most = spread.around(extreme, alpha)
            low, high = min(low, least), max(high, most)
        ends = {"low": low, "high": high}
        entry = self.entry | {k: v if math.isfinite(v) else None for k, v in ends.items()}
        entry["level"] = 1 - alpha
        if verdict := self._decision(low, high):
            return entry | {"verdict": verdict}
        if decided:
            return entry | {"reason": "The outputs without a score could change the verdict."}
        if math.isinf(low) or math.isinf(high):
            return entry | {"reason": self.spread.doubt}
        edge = "zero" if self.claim.margin is None else "an edge of the margin"
        return entry | {"reason": f"The interval includes {edge}."}

    def _decision(self, low: float, high: float) -> str | None:
        if (margin := self.claim.margin) is not None:
            holds, fails = -margin <= low and high <= margin, low > margin or high < -margin
        elif self.claim.relation == "below":
            holds, fails = high < 0, low > 0
        else:
            holds, fails = low > 0, high < 0
        if holds:
            return "supported"
        return "refuted" if fails else None


def side_means(rows: Sequence[pd.DataFrame], right: Any, over: str) -> list[float]:
    """The means of the left and the right, each unit weighing as it does in their difference."""
    means = [float(pd.Series(Side(1, side).by(over)).mean()) for side in rows]
    return means if isinstance(right, dict) else [*means, right]


def holm(evidence: Sequence[Evidence]) -> list[dict[str, Any]]:
    """Holm's correction: the claims that are still open share the 5%, until no more are decided."""
    verdicts, undecided = [weighed.entry for weighed in evidence], list(range(len(evidence)))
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
    examples: ClaimExamples | None = None
    nudged: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The metrics of 16-bit cells once more, with their rounding disturbed."""
    narrow: Collection[tuple[str, str]] = ()
    """The cells and stages that should have such rows."""

    def evidence(self, claim: Claim) -> Evidence:
        evidence = Evidence.none(claim, "")
        try:
            self._weigh(claim, evidence)
        except _TooLittle as reason:
            evidence.entry["reason"] = str(reason)
        return evidence

    def _weigh(self, claim: Claim, evidence: Evidence) -> None:
        selectors = claim.selectors
        if claim.choose:
            for metric in (claim.ranked_by, *claim.choose.subject_to):
                self._require_scores({"metric": metric, "stage": claim.choose.stage})
            for selector in selectors:
                self._require_scores(selector)
            evidence.entry |= self._choice(claim, claim.choose)
            selectors = choosing.bound(claim, evidence.entry["chosen"], self.metrics)
        rows = [self._rows(selector) for selector in selectors]
        if claim.choose:
            evidence.entry["judged"] = selectors
            choosing.require_other_examples(claim.choose, selectors[0], rows[0], self.metrics)
        gaps = [unscored.gaps(self.metrics, selector) for selector in selectors]
        scored, rows = rows, _filled(rows, gaps, [side["value"].mean() for side in rows])
        sides = self._in_units(claim, rows)
        over = unit_of(sides, claim.over, any(cell.trains for cell in self.cells))
        for side in rows:
            require_one_setting(side, ["seed" if over in OF_DATA else over], "one side")
        mean = estimate(sides, over, evidence.entry.get("chosen_among", 1))
        offset = 0 if isinstance(claim.right, dict) else claim.factor * claim.right
        evidence.entry |= {
            "estimate": None if mean.value is None else mean.value - offset,
            "sides": side_means([side.rows for side in sides], claim.right, over),
            "over": over,
            "n": mean.n,
            "reason": mean.lack,
            "crossed": list(mean.crossed) if mean.crossed else None,
            "agree": mean.agree,
        }
        self._require_held_out(claim, rows)
        if not mean.spread:
            return
        spread = self._with_rounding(mean.spread, sides, selectors)
        method = spread.method + self._narrowing(claim, rows, over)
        if lacking := sum(map(len, gaps)):
            method += f", widened for {counted(lacking, 'output')} without a score"
            for side, missing in zip(sides, gaps, strict=True):
                if len(missing) and math.isinf(side.scale.high - side.scale.low):
                    raise _TooLittle("Some outputs have no score, and the metric has no bounds.")
            extremes = []
            for scores in _extreme_scores(sides):
                worst = self._in_units(claim, _filled(scored, gaps, scores))
                mean = estimate(worst, over, evidence.entry.get("chosen_among", 1))
                if mean.value is None or not mean.spread:
                    raise _TooLittle(mean.lack)
                rounded = self._with_rounding(mean.spread, worst, selectors)
                extremes.append((mean.value - offset, rounded))
            evidence.extremes = extremes
        evidence.spread, evidence.entry["method"] = spread, method

    def _narrowing(self, claim: Claim, rows: Sequence[pd.DataFrame], over: str) -> str:
        """What a claim leaves out, because it states another unit or because a side kept no output."""
        said = ""
        one_seed = all(side["seed"].nunique() == 1 for side in rows)
        if over != "seed" and one_seed and any(cell.trains for cell in self.cells):
            said += ", for this one seed's training"
        if claim.over == "example" and any(side["group"].notna().any() for side in rows):
            said += ", without regard to groups"
        paired = self._paired(rows)
        if sum(map(len, paired)) < sum(map(len, rows)):
            groups = pd.concat([side["group"].fillna(side["example"]) for side in rows]).nunique()
            said += f", on the {paired[0]['group'].nunique():,} of {groups:,} groups that both sides have"
        return said

    def _paired(self, rows: Sequence[pd.DataFrame]) -> Sequence[pd.DataFrame]:
        if len(rows) == 1 or not self.examples or not any(map(self.examples.are_outputs, rows)):
            return rows
        paired = on_shared_groups(rows)
        if paired[0].empty:
            raise _TooLittle("No group has outputs on both sides, so none can be paired.")
        return paired

    def _in_units(self, claim: Claim, rows: Sequence[pd.DataFrame]) -> list[Side]:
        rows = self._paired(rows)
        repeated = [self.examples.repeated(side) if self.examples else {} for side in rows]
        grouped = in_units(rows, repeated, by_group=claim.over != "example")
        return [
            Side(weight, side, self.scales.get(side["metric"].iloc[0], UNKNOWN))
            for weight, side in zip((1, -claim.factor), grouped, strict=False)
        ]

    def _require_held_out(self, claim: Claim, rows: Sequence[pd.DataFrame]) -> None:
        if self.examples is None:
            return
        tuning = choosing.tuning_rows(claim, claim.choose, self.metrics) if claim.choose else None
        for side in rows:
            if reason := self.examples.flattered(side, tuning):
                raise _TooLittle(reason)

    def _with_rounding(
        self, spread: Spread, sides: Sequence[Side], selectors: Sequence[Selector]
    ) -> Spread:
        shifts = []
        for side, selector in zip(sides, selectors, strict=True):
            places = zip(side.rows["cell"], side.rows["stage"], strict=True)
            if any(place in self.narrow for place in places):
                shifts.append(abs(side.weight * self._shift(selector)))
        return spread.plus(sum(shifts), "16-bit rounding") if shifts else spread

    def _shift(self, selector: Selector) -> float:
        """By how much rounding moves a side's mean. In training that is known for the last step."""
        at_end = {name: value for name, value in selector.items() if name not in ("step", "epoch")}
        try:
            again = select(self.nudged, at_end, last=True)
        except InputError:
            raise _TooLittle(
                "The model has 16 bits, and with its rounding disturbed this could not be measured. "
                "Use float32."
            ) from None
        first = select(self.metrics, at_end, last=True)
        first = first[first["cell"].isin(again["cell"])]
        return float(again["value"].mean() - first["value"].mean())

    def _rows(self, selector: Selector) -> pd.DataFrame:
        self._require_finished(selector)
        self._require_scores(selector)
        return select(self.metrics, selector, last=True)

    def _require_scores(self, selector: Selector) -> None:
        metric = str(selector["metric"])
        base = self.examples.design.derived.get(metric) if self.examples else None
        if base and len(unscored.gaps(self.metrics, {"metric": base})):
            raise _TooLittle(f"Some outputs have no score for {base}, which could change {metric}.")
        if len(unscored.gaps(self.metrics, selector)):
            try:
                select(self.metrics, selector, last=True)
            except InputError:
                raise _TooLittle(f"No output of one side has a score for {metric}.") from None

    def _require_finished(self, selector: Selector) -> None:
        if not self.failed:
            return
        for cell in select_cells(self.cells, selector):
            if cell.id in self.failed:
                raise _TooLittle(f"The cell {cell.id} failed.")

    def _choice(self, claim: Claim, choose: Choose) -> dict[str, Any]:
        self._require_finished(claim.left)
        for right in claim.selectors[1:]:  # only its cells at the chosen setting will be needed
            if all(cell.id in self.failed for cell in select_cells(self.cells, right)):
                self._require_finished(right)
        ranked = choosing.candidates(claim, choose, self.metrics)
        if ranked.empty:
            raise _TooLittle(f'No setting meets `subject_to` in the stage "{choose.stage}".')
        [best] = ranked.head(1).reset_index().to_dict("records")
        score = best.pop("value")
        chosen = {name: None if pd.isna(v) else as_written(v) for name, v in best.items()}
        return {"chosen": chosen, "chosen_value": score, "chosen_among": len(ranked)}


def _filled(
    rows: Sequence[pd.DataFrame], gaps: Sequence[pd.DataFrame], scores: Sequence[float]
) -> list[pd.DataFrame]:
    """Each side's rows, with that side's score for the examples that have none."""
    return [
        pd.concat([side, missing.assign(value=score)]) if len(missing) else side
        for side, missing, score in zip(rows, gaps, scores, strict=True)
    ]


def _extreme_scores(sides: Sequence[Side]) -> list[list[float]]:
    """A score for each side under which their sum is least, and one under which it is greatest."""
    ends = [(s.scale.low, s.scale.high)[:: 1 if s.weight > 0 else -1] for s in sides]
    return [list(scores) for scores in zip(*ends, strict=True)]


def scales_of(
    measured: Iterable[tuple[JudgedCell, str, Iterable[Mapping[str, Any]]]],
) -> dict[str, Scale]:
    """What the plugins say of each metric, from each cell's stage with the rows that it yielded."""
    by_metric: dict[str, set[Scale]] = {}
    for cell, stage, rows in measured:
        for metric, kind in {(row["metric"], type(row["value"])) for row in rows}:
            stated = [
                probe.metric_scales.get(metric, UNKNOWN)
                for probe in cell.stages[stage].probes
                if metric in probe.metric_scales or metric in (probe.metrics or ())
            ]
            stated += [
                item.metric_scales.get(metric, UNKNOWN)
                for item in reporting(cell, stage).values()
                if metric in item.state_metrics
            ]
            scales = [RIGHT_OR_WRONG] if kind is bool else stated or [UNKNOWN]
            by_metric.setdefault(metric, set()).update(scales)
    widest = {}
    for metric in sorted(by_metric):  # several probes may yield it
        lows, highs, tails = zip(*by_metric[metric], strict=True)
        widest[metric] = Scale(min(lows), max(highs), any(tails))
    return widest


def with_recovered(design: Design, metrics: pd.DataFrame, problems: list[str]) -> pd.DataFrame:
    """A fraction that cannot be taken is added to `problems`."""
    for fraction in design.recovered:
        try:
            metrics = pd.concat([metrics, fraction.rows(metrics, design.kept)], ignore_index=True)
        except InputError as error:
            problems.append(f"{design.written_at[id(fraction)]}: {error}")
    return metrics


def verdicts(design: Design, judge: Judge, problems: list[str]) -> dict[str, Any]:
    """The entries of `run.json` that are about claims. A faulty claim is added to `problems`."""
    evidence = []
    for claim in design.claims:
        try:
            evidence.append(judge.evidence(claim))
        except InputError as error:
            evidence.append(Evidence.none(claim, str(error), faulty=True))
            problems.append(f"{design.written_at[id(claim)]}: {error}")
    corrected = design.correction == "holm"
    return {
        "judged_by": JUDGED_BY,
        "correction": design.correction,
        "claims": holm(evidence) if corrected else [weighed.verdict() for weighed in evidence],
        "scales": {  # JSON has no infinity
            metric: {key: value for key, value in scale._asdict().items() if math.isfinite(value)}
            for metric, scale in judge.scales.items()
            if scale != UNKNOWN
        },
    }
