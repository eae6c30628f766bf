"""The fraction of a gap between two arms that each cell recovers, as a metric of its own."""

from collections.abc import Collection
from typing import Any

import pandas as pd
from pydantic import Field

from probekit.claims.claim import Selector
from probekit.claims.independence import in_units
from probekit.claims.selectors import NUMBERS, partners, select
from probekit.ground.errors import InputError
from probekit.ground.options import Many, Options
from probekit.ground.words import listed, number


class Recovered(Options):
    """0 where a metric's mean is that of `from`, and 1 where it is that of `to`."""

    metric: str
    """The metric whose gap is recovered."""
    start: str | Selector = Field(alias="from")
    """Where the fraction is 0: an arm, or values of any columns."""
    to: str | Selector
    """Where it is 1, given as `from` is."""
    name: str = "recovered"
    """The name of the new metric."""
    by: Many[str] = ()
    """Columns that a stage keeps. Each of their values gets a fraction of its own."""

    @property
    def ends(self) -> list[dict[str, Any]]:
        sides = (self.start, self.to)
        return [{"metric": self.metric} | ({"arm": s} if isinstance(s, str) else s) for s in sides]

    @property
    def definition(self) -> str:
        start, to = (_where(side) for side in (self.start, self.to))
        each = f", for each {listed(self.by)}" if self.by else ""
        return (
            f"The mean of {self.metric}, rescaled so that 0 is its mean {start} and 1 its mean "
            f"{to}{each}."
        )

    def rows(self, metrics: pd.DataFrame, kept: Collection[str]) -> pd.DataFrame:
        """One for each example, or each group, that has a partner at both ends. `kept` are columns
        of the data, which describe an example and not a setting.

        The fraction is a ratio of means, since one example's gap may be zero. So an example's value
        is its first-order share of that ratio: the values' mean is the ratio, and their spread
        holds the error of both the effect and the gap.
        """
        if (metrics["metric"] == self.name).any():
            raise InputError(f'There is a metric "{self.name}" already. Give this one a `name`.')
        rows = select(metrics, {"metric": self.metric}, last=False)
        if absent := [name for name in self.by if name not in kept]:
            raise InputError(f'To take fractions by "{absent[0]}", name it in the stage\'s `keep`.')
        columns = [name for name in rows if name not in ("arm", *NUMBERS)]
        ends = {}
        for end, selector in zip((" start", " to"), self.ends, strict=True):
            chosen_by = {name: value for name, value in selector.items() if name != "metric"}
            control = select(metrics, selector, last=False)
            ends[end] = partners(rows, control, chosen_by, ignored=["arm"])["value"]
        rows = rows.assign(**ends).dropna(subset=list(ends))
        if rows.empty:
            raise InputError(f"No row of {self.metric} has a partner at both `from` and `to`.")
        pooled = [name for name in kept if name not in self.by]
        rows = rows.assign(**dict.fromkeys(pooled))  # a part of the examples has another ratio
        if rows["group"].notna().any():
            [rows] = in_units([rows], [{}], by_group=True)
            numbers = ["value", " start", " to"]
            rows = rows.assign(example=rows["group"])
            units = rows.groupby([c for c in rows if c not in numbers], dropna=False, sort=False)
            rows = units[numbers].mean().reset_index()
        settings = [rows[c] for c in columns if c not in ("example", "group", *pooled)]
        effect, gap = rows["value"] - rows[" start"], rows[" to"] - rows[" start"]
        gaps = gap.groupby(settings, dropna=False)
        self._require_gap(gaps, rows["value"].abs().mean())
        ratio = effect.groupby(settings, dropna=False).transform("mean") / gaps.transform("mean")
        value = ratio + (effect - ratio * gap) / gaps.transform("mean")
        shares = rows.assign(metric=self.name, value=value, low=float("nan"), high=float("nan"))
        return shares[[name for name in metrics if name not in pooled]]

    def _require_gap(self, gaps: Any, scale: float) -> None:
        from probekit.claims.statistics import interval  # scipy is slow to import

        for _, gap in gaps:
            mean, low, high = interval(gap)
            if low <= 0 <= high or abs(mean) <= 1e-5 * scale:
                bounds = f" [{low:.3g}, {high:.3g}]" if len(gap) > 1 else ""
                raise InputError(
                    f"The gap in {self.metric} between `from` and `to` is {mean:.3g}{bounds}, which "
                    "is too near zero to take a fraction of."
                )


def _where(side: str | Selector) -> str:
    if isinstance(side, str):
        return f"in the arm {side}"
    stated = [f"{name} {number(value)}" for name, value in side.items() if value is not None]
    return f"at {listed(stated)}"
