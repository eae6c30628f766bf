"""`decision_matrix`: is the effect owed to the cache's content, or to the training?"""

from collections.abc import Iterator
from typing import Annotated, Any

import altair as alt
import numpy as np
import pandas as pd
from pydantic import Field, PositiveFloat
from scipy.special import stdtrit

import probekit as pk
from probekit import kit
from probekit_basics.decodability.summary import Estimate, over_seeds
from probekit_identity.clustering import CRITERIA
from probekit_identity.equal_training import final_losses, lagging, unlike
from probekit_identity.judgement import (
    SMALLEST,
    SQUARES,
    Effect,
    Evidence,
    decodable,
    judge,
    listed,
    passes,
)

FEWEST_GROUPS = 5  # with fewer held-out groups in a class, a jackknife is not to be trusted


class DecisionMatrix(pk.Analysis):
    """Say whether a cluster needs the cache's own content, and whether the classes are decodable.

    It reads `self_clustering` and `decodability`. The effect is mechanical if any swap passes every
    criterion that the own content passes, and content-specific if each swap clearly fails one.
    """

    own: str = "own"
    """The arm with the content under test."""
    swaps: Annotated[pk.Many[str], Field(min_length=1)] = ("noise",)
    """The arms that differ from it only in a matched content."""
    baseline: str | None = None
    """An untrained arm. It is shown in the gradient, and plays no part in the verdict."""
    by: str = "arm"
    """The column that holds those names, if it is an axis."""
    where: dict[str, Any] = {}
    """Values of other axes, or of `stage`, that leave one cell for each name and seed."""
    centred: bool = False
    """Judge by centred cosines."""
    gate: Annotated[float, Field(ge=0, le=1)] = 0.8
    """The accuracy above which the classes are decodable. It is raised to the majority class's."""
    negligible: PositiveFloat = 0.1
    """If the own content passes nothing, "no effect" needs every interval to end below this."""
    loss_gap: PositiveFloat = 0.1
    """A swap whose last training loss exceeds the own arm's by more than this is not said to fail."""

    def analyse(self, result: pk.Result) -> Iterator[pk.Finding]:
        if unfinished := self._unfinished(result):
            reason = f"Not every cell of {listed(unfinished)} finished."
            yield pk.Verdict("Decision", "inconclusive", reason)
            return
        rows = self._criteria(result, self.own)
        own = {name: over_seeds(part) for name, part in rows.items()}
        others = {arm: self._evidence(result, rows, arm) for arm in self._arms[1:]}
        effect, reason = judge(own, {arm: others[arm] for arm in self.swaps}, self.negligible)
        compared = [self.own, *self.swaps]
        losses = final_losses(result, self.by, self._arms, self.where)
        doubt = _doubt(pd.concat(rows.values())) or unlike(result, self.by, compared, losses)
        if effect == "content-specific":
            doubt = doubt or lagging(losses, self.own, self.swaps, self.loss_gap)
        if doubt:
            effect, reason = "inconclusive", doubt
        column, remark = self._decodable(result)
        verdict: str = effect
        if (effect, True) in SQUARES and column is None:
            verdict += "; decodability unsettled"
        elif column is not None:
            verdict = SQUARES.get((effect, column), effect)
        if optimised := [name for name, part in rows.items() if part["optimised"].any()]:
            remark += f" The loss optimised {listed(optimised)}."
        if self.baseline:
            before = others[self.baseline]
            if already := list(filter(before.passes, before.criteria)):
                remark += f" {self.baseline} already passes {listed(already)}."
        if result.cells["seed"].nunique() == 1:
            remark += " With one seed, the intervals cover other prompts, and not other runs."
        yield pk.Verdict("Decision", verdict, f"{reason} {self._cosines} {remark}")
        caption = f"This run: {verdict}. The column is chosen by accuracy."
        yield _matrix(effect, column, caption)
        yield self._passed(result)
        gradient = [{self.by: self.own} | {name: str(value) for name, value in own.items()}]
        for arm, evidence in others.items():
            gradient.append({self.by: f"{self.own} − {arm}"})
            for name, shortfall in evidence.shortfalls.items():
                claimed = self._claimed(result, name, arm)
                gradient[-1][name] = "see its claim" if claimed else str(shortfall)
        for line, arm in zip(gradient, self._arms, strict=True):
            if self.own in losses and arm in losses:
                less = 0 if arm == self.own else losses[arm].loss
                line["last training loss"] = f"{losses[self.own].loss - less:z.3f}"
        caption = (
            "Differences are paired by seed and by held-out group, with 95% intervals. The own "
            f"content may do better than a swap and still not be necessary. {self._cosines}"
        )
        yield pk.Table("Specificity gradient", pd.DataFrame(gradient), caption)

    @property
    def _cosines(self) -> str:
        if self.centred:
            return "Centred cosines decided: crit1_centred, crit2_centred and crit3_centred."
        return "Raw cosines decided, and not centred ones."

    def _passed(self, result: pk.Result) -> pk.Table:
        """Every arm that finished and measured a criterion, also those outside the verdict."""
        rows = []
        for arm in result.cells[self.by].dropna().astype(str).unique():
            try:
                criteria = self._measured(result, arm) if self._finished(result, arm) else {}
            except pk.InputError:  # it is outside the verdict, and has an axis of its own
                continue
            row, passed = {self.by: arm}, []
            for name, part in criteria.items():
                estimate = over_seeds(part)
                row[part["metric"].iloc[0]] = f"{'yes' if passes(estimate) else 'no'}: {estimate}"
                if passes(estimate):
                    passed.append(name)
            if criteria:
                rows.append(row | {"passes": listed(passed) if passed else "none"})
        table = pd.DataFrame(rows)
        caption = (
            f"{self._cosines} An arm passes a criterion if its 95% interval lies above zero and its "
            f"mean is at least {SMALLEST:g}. Each criterion is about its arm's own in-group."
        )
        return pk.Table("What each arm passes", table.assign(passes=table.pop("passes")), caption)

    def _claimed(self, result: pk.Result, criterion: str, arm: str) -> bool:
        """A claim on the same difference has its own interval, and the report gives only that."""
        sides = [{self.by: name, **self.where} for name in (self.own, arm)]
        metric = f"{criterion}_centred" if self.centred else criterion
        return any(
            [claim["left"], claim["right"]] in (sides, sides[::-1])
            for claim in result.run["claims"]
            if claim["metric"] == metric and claim["factor"] == 1
        )

    @property
    def _arms(self) -> list[str]:
        return [self.own, *self.swaps, *filter(None, [self.baseline])]

    def _unfinished(self, result: pk.Result) -> list[str]:
        cells = result.cells
        if self.by not in cells:
            hint = kit.suggest(self.by, ["arm", *result.axes])
            raise pk.InputError(f'decision_matrix: there is no axis "{self.by}". {hint}')
        names = cells[self.by].astype(str)
        if self.own in self.swaps:
            raise pk.InputError(f'decision_matrix: "{self.own}" cannot be its own swap.')
        for arm in self._arms:
            if arm not in set(names):
                hint = kit.suggest(arm, cells[self.by].dropna().unique())
                raise pk.InputError(f'decision_matrix: there is no {self.by} "{arm}". {hint}')
        return [arm for arm in self._arms if not self._finished(result, arm)]

    def _finished(self, result: pk.Result, arm: str) -> bool:
        cells = result.cells["cell"][result.cells[self.by].astype(str) == arm]
        return bool(cells.isin(result.metrics["cell"]).all())

    def _rows(self, result: pk.Result, metric: str, arm: str) -> pd.DataFrame:
        if metric not in set(result.metrics["metric"]):
            return result.metrics[:0]
        rows = result.rows(metric, **self.where)
        rows = rows[rows[self.by].astype(str) == arm]
        keys = ["seed", "criterion", "group"] if metric == "pseudovalue" else ["seed"]
        if rows.duplicated(keys).any():
            raise pk.InputError(
                f'decision_matrix: "{arm}" has several values of {metric} for one seed. Choose '
                "its stage and its other axes with `where`."
            )
        return rows

    def _criteria(self, result: pk.Result, arm: str) -> dict[str, pd.DataFrame]:
        if criteria := self._measured(result, arm):
            return criteria
        raise pk.InputError(f'decision_matrix needs the probe self_clustering in "{arm}".')

    def _measured(self, result: pk.Result, arm: str) -> dict[str, pd.DataFrame]:
        criteria = {}
        for name in CRITERIA:
            # A criterion of attention has no centred form.
            metrics = [name, f"{name}_centred"] if self.centred else [name]
            for metric in metrics:
                if len(rows := self._rows(result, metric, arm)):
                    criteria[name] = rows.set_index("seed")
        return criteria

    def _evidence(self, result: pk.Result, own: dict[str, pd.DataFrame], arm: str) -> Evidence:
        theirs = self._criteria(result, arm)
        pseudovalues = [self._rows(result, "pseudovalue", name) for name in (self.own, arm)]
        shortfalls = {}
        for name, rows in own.items():
            if name not in theirs and arm == self.baseline:
                continue
            if name not in theirs or set(theirs[name]["formula"]) != set(rows["formula"]):
                raise pk.InputError(
                    f'decision_matrix: "{arm}" does not measure {name} as "{self.own}" does, by '
                    f"{rows['formula'].iloc[0]}. A swap needs a cache, and the same in-group."
                )
            shortfalls[name] = _shortfall(rows, theirs[name], pseudovalues)
        return Evidence({name: over_seeds(rows) for name, rows in theirs.items()}, shortfalls)

    def _decodable(self, result: pk.Result) -> tuple[bool | None, str]:
        rows = self._rows(result, "accuracy", self.own)
        if rows.empty:
            return None, "Decodability was not measured."
        accuracy = over_seeds(rows)
        bar = max([self.gate, *self._rows(result, "majority_accuracy", self.own)["value"]])
        return decodable(accuracy, bar), f"Accuracy is {accuracy}, against a gate of {bar:.2f}."


def _doubt(rows: pd.DataFrame) -> str | None:
    if (groups := int(rows["groups"].min())) < FEWEST_GROUPS:
        return (
            f"Too few prompts: a class has {groups} independent held-out prompts or templates, and "
            f"a verdict needs {FEWEST_GROUPS}."
        )
    if not rows["held_out"].all():
        return "The prompts that were measured share texts or groups with those trained on."
    return None


def _shortfall(own: pd.DataFrame, other: pd.DataFrame, pseudo: list[pd.DataFrame]) -> Estimate:
    """Own minus other. The jackknife of a difference is the difference of the jackknives."""
    value = own["value"] - other["value"]
    half = pd.Series(np.nan, value.index)
    if not any(rows.empty for rows in pseudo):
        ours, theirs = (
            rows[rows["criterion"] == own["metric"].iloc[0]].set_index(["seed", "group"])["value"]
            for rows in pseudo
        )
        if not ours.index.symmetric_difference(theirs.index).empty:
            raise pk.InputError("decision_matrix: the arms were measured on different prompts.")
        half = (ours - theirs).groupby("seed").sem() * stdtrit(own["groups"].min() - 1, 0.975)
    return over_seeds(pd.DataFrame({"value": value, "low": value - half, "high": value + half}))


def _matrix(effect: Effect, column: bool | None, caption: str) -> pk.Chart:
    questions = {
        "content-specific": "own content passes what swaps fail",
        "mechanical": "a swap passes all that it does",
    }
    mark, shade = ("possibly this run", "#fdf1cf") if column is None else ("this run", "#fbd77a")
    squares = pd.DataFrame(
        {
            "row": questions[row],
            "column": "decodable" if side else "not decodable",
            "name": name,
            "mark": mark if row == effect and column in (side, None) else None,
        }
        for (row, side), name in SQUARES.items()
    )
    axis = {"title": None, "ticks": False, "domain": False, "labelFontSize": 12}
    base = alt.Chart(squares, width=500, height=170).encode(
        x=alt.X("column:N", sort=None, axis=alt.Axis(orient="top", labelAngle=0, **axis)),
        y=alt.Y("row:N", sort=None, axis=alt.Axis(labelPadding=8, **axis)),
    )
    color = alt.condition("isValid(datum.mark)", alt.value(shade), alt.value("#e6e9ed"))
    chart = alt.layer(
        base.mark_rect(stroke="white", strokeWidth=4).encode(color=color),
        base.mark_text(fontSize=13).encode(text="name:N"),
        base.transform_filter("isValid(datum.mark)")
        .mark_text(dy=22, fontWeight="bold")
        .encode(text="mark:N"),
    )
    fields = {"row": "criteria", "column": "classes", "name": "reading", "mark": "found in"}
    return pk.Chart("Decision matrix", chart, caption, fields=fields)
