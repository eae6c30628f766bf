"""Intervals for the mean of independent values."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

from probekit.claims import tails
from probekit.claims.scales import UNKNOWN, Scale
from probekit.claims.tails import ROUNDING, Array

ALPHA = 0.05
_SKEWED = (
    "The values are skewed, and {count} units are too few to tell how far their tail goes. "
    f"That takes {tails.FEWEST_UNITS}."
)
_UNBOUNDED = (
    "{share} of the values agree, and the metric states no bounds, so an exception could be of any "
    "size. A probe states them by yielding True and False, or in its `metric_scales`."
)


class Term(NamedTuple):
    """One side of a comparison."""

    weight: float
    units: Array
    """Its mean in each unit."""
    rows: Array
    """All its measurements."""
    scale: Scale = UNKNOWN

    @property
    def ends(self) -> Array:
        """The least and the most that it can add. A bound that a value breaks is no bound."""
        low, high, _ = self.scale
        low = low if self.rows.min() >= low - ROUNDING else -math.inf
        high = high if self.rows.max() <= high + ROUNDING else math.inf
        return np.sort(self.weight * np.array([low, high])) if self.weight else np.zeros(2)


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float


class Spread(NamedTuple):
    """How far the truth may lie from an estimate."""

    method: str
    widths: Callable[[float], Array]
    """From the chance of a miss to the distances below and above."""
    normal: bool = False
    """The widths follow from the values' variance alone."""
    doubt: str = ""
    """Why a width is infinite, if one is."""

    def around(self, estimate: float, alpha: float = ALPHA) -> Interval:
        below, above = self.widths(alpha).tolist()
        return Interval(estimate, estimate - below, estimate + above)

    def times(self, weight: float) -> "Spread":
        if not weight:
            return Spread(self.method, lambda alpha: np.zeros(2))
        order = 1 if weight > 0 else -1
        return self._replace(
            widths=lambda alpha: abs(weight) * self.widths(alpha)[::order], normal=False
        )

    def plus(self, width: float, reason: str) -> "Spread":
        """With an error that no number of units makes smaller."""
        method = f"{self.method}, widened by {reason}"
        return Spread(method, lambda alpha: self.widths(alpha) + width, doubt=self.doubt)

    def best_of(self, count: int) -> "Spread":
        """For an estimate that was picked from `count`, by the very values that it rests on."""
        if count == 1:
            return self
        method = f"{self.method}, corrected for the choice among {count}"
        return Spread(method, lambda alpha: self.widths(alpha / count), doubt=self.doubt)


def interval(
    values: Iterable[float], prediction: bool = False, own: tuple[float, float] | None = None
) -> Interval:
    """The mean of independent values and its 95% Student t interval; NaN bounds for one value.

    With `prediction`, the bounds say where one more such value would fall. `own` is the mean low
    and high of values that bring an interval over examples that they all share. It is added in
    quadrature, since other examples and other values would each move the mean.
    """
    sample = np.fromiter(values, float)
    mean = float(sample.mean())
    if len(sample) < 2:
        return Interval(mean, *(own or (math.nan, math.nan)))
    spread = student(sample, prediction)
    if own:
        spread = combined("", spread, stated(mean, *own))
    return spread.around(mean)


def student(values: Array, prediction: bool = False, paired: bool = False) -> Spread:
    error = values.std(ddof=1) * math.sqrt(prediction + 1 / len(values))
    method = "paired t interval" if paired else "t interval"
    if prediction:
        method = "prediction interval"
    return Spread(
        method, lambda alpha: np.full(2, stdtrit(len(values) - 1, 1 - alpha / 2) * error), True
    )


def stated(value: float, low: float, high: float) -> Spread:
    """A probe's own 95% interval. At another level it is stretched as a normal one would be."""
    widths = np.array([value - low, high - value])
    return Spread(
        "the metric's own interval", lambda alpha: widths * ndtri(alpha / 2) / ndtri(ALPHA / 2)
    )


def combined(method: str, one: Spread, other: Spread, by: np.ufunc = np.hypot) -> Spread:
    """By default as independent errors, which add in quadrature."""
    doubt = one.doubt or other.doubt
    return Spread(method, lambda alpha: by(one.widths(alpha), other.widths(alpha)), doubt=doubt)


def correlated(spreads: Sequence[Spread]) -> Spread:
    """Errors that may go together in any way, so their widths are added."""
    return Spread(
        spreads[0].method,
        lambda alpha: np.sum([spread.widths(alpha) for spread in spreads], 0),
        doubt=max(spread.doubt for spread in spreads),
    )


def over_repeats(values: Array, terms: Sequence[Term], prediction: bool = False) -> Spread:
    """For seeds, or the draws of a control. Each value is a mean over examples, so a t interval
    suits it. A single draw may still be skewed, and so may any mean of a long-tailed metric: those
    also get the interval of their logarithms."""
    spread = student(values, prediction, paired=len(terms) > 1)
    if len(terms) > 1 or not (prediction or terms[0].scale.long_tailed):
        return spread
    sign = 1 if terms[0].units.mean() >= 0 else -1
    sizes = sign * terms[0].units
    logs = tails.logarithms(sizes)
    if logs is None or sizes.min() <= 0 or sizes.max() < 1.5 * sizes.min():
        return spread
    centre = logs.mean() + (0 if prediction else logs.var(ddof=1) / 2)
    limit = terms[0].scale.high if sign > 0 else -terms[0].scale.low

    def widths(alpha: float) -> Array:
        exponent = centre + student(logs, prediction).widths(alpha)[1]
        reach = min(math.exp(min(exponent, 700)), limit) - sizes.mean()
        return np.array([0, reach])[::sign]

    skewed = Spread("", widths).times(terms[0].weight)
    return combined(f"{spread.method} that allows for skew", spread, skewed, np.maximum)


def spread_of(terms: Sequence[Term], repeats: bool = False) -> Spread:
    """For the mean over units of the weighted sum of `terms`. `repeats`: the units are seeds or draws.

    A t interval takes the spread that it sees for the whole truth. That fails where a rare outcome
    may not have been seen yet, so there the interval allows for one.
    """
    sides = [term.weight * term.units for term in terms]
    values, ends = np.sum(sides, 0), np.sum([term.ends for term in terms], 0)
    paired = "paired " if len(terms) > 1 else ""
    if all(np.isin(term.rows, term.scale[:2]).all() for term in terms):
        exact = not paired and np.isin(values, ends).all()
        method = f"{paired}interval for right-or-wrong values"
        return _bounded("exact binomial interval" if exact else method, values, ends)
    usual = np.abs(values - np.median(values)) <= ROUNDING * np.abs(sides).max()
    if usual.all() or usual.sum() >= max(3, (~usual).sum() + 1):
        return _with_exceptions(values, sides, usual, ends)
    if repeats:
        return over_repeats(values, terms)
    spread = student(values, paired=bool(paired))
    long_tailed = any(term.scale.long_tailed for term in terms)
    below = tails.unseen(-values, [-side for side in sides], long_tailed)
    above = tails.unseen(values, sides, long_tailed)
    if below is None and above is None:
        return spread
    possible = np.array([-(below or 0), above or 0]).clip(*ends)
    tail, open_to = _bounded("", values, possible), [below is not None, above is not None]
    skewed = Spread(
        "",
        lambda alpha: np.where(open_to, tail.widths(alpha), 0),
        doubt=_SKEWED.format(count=len(values)),
    )
    return combined(f"{spread.method} that allows for skew", spread, skewed, np.maximum)


def _with_exceptions(values: Array, sides: Sequence[Array], usual: Array, ends: Array) -> Spread:
    """Most values agree. An exception may lie at a bound of the metric, and without one as far off
    as the measurements are large. Measurements that are all the same give no such scale."""
    common, ordinary = np.median(values), np.abs(sides)[:, usual].max()
    if all(alike(side) for side in sides):
        reach = np.array([-math.inf, math.inf])
    else:
        off = values[~usual] - common
        reach = np.array([sign * tails.unseen_exception(sign * off, ordinary) for sign in (-1, 1)])
    possible = np.where(np.isfinite(ends), ends, common + reach)
    spread = _bounded("interval that allows for rare exceptions", values, possible)
    return spread._replace(doubt=_UNBOUNDED.format(share="All" if usual.all() else "Most"))


def alike(values: Array) -> bool:
    return bool(np.ptp(values) <= ROUNDING * np.abs(values).max())


def _bounded(method: str, values: Array, ends: Array) -> Spread:
    """Gaffke's bound: a quantile of the mean under Dirichlet weights, with one more unit at an end
    of what is possible. That distribution is taken as the beta with its mean and variance, which
    for zeros and ones is exact, and gives the interval of Clopper and Pearson."""

    def bound(end: float, quantile: float) -> float:
        if math.isinf(end):
            return end
        extended = np.append(values, end)
        least, width = extended.min(), np.ptp(extended)
        if not width:
            return float(least)
        scaled = (extended - least) / width
        mean, variance = scaled.mean(), scaled.var() / (len(scaled) + 1)
        size = mean * (1 - mean) / variance - 1
        return float(least + width * betaincinv(mean * size, (1 - mean) * size, quantile))

    def widths(alpha: float) -> Array:
        low, high = bound(ends[0], alpha / 2), bound(ends[1], 1 - alpha / 2)
        return np.array([values.mean() - low, high - values.mean()]).clip(min=0)

    return Spread(method, widths)
