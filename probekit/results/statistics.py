"""Intervals for the mean of independent values."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, ndtri, stdtrit

ALPHA = 0.05
_ROUNDING = 1e-5  # by which batches differ, relative to the largest value
_ENOUGH_EXCEPTIONS = 5  # so many show how far the next one may lie

Array = NDArray[Any]
Term = tuple[float, Array]
"""One side of a comparison: its weight, and all its measurements."""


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

    def around(self, estimate: float, alpha: float = ALPHA) -> Interval:
        below, above = self.widths(alpha).tolist()
        return Interval(estimate, estimate - below, estimate + above)

    def times(self, weight: float) -> "Spread":
        order = 1 if weight >= 0 else -1
        return Spread(self.method, lambda alpha: abs(weight) * self.widths(alpha)[::order])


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
    return (independent("", spread, stated(mean, *own)) if own else spread).around(mean)


def student(values: Array, prediction: bool = False, paired: bool = False) -> Spread:
    error = values.std(ddof=1) * math.sqrt(prediction + 1 / len(values))
    method = "prediction interval" if prediction else "paired " * paired + "t interval"
    return Spread(
        method, lambda alpha: np.full(2, stdtrit(len(values) - 1, 1 - alpha / 2) * error), True
    )


def stated(value: float, low: float, high: float) -> Spread:
    """A probe's own 95% interval. At another level it is stretched as a normal one would be."""
    widths = np.array([value - low, high - value])
    return Spread(
        "the metric's own interval", lambda alpha: widths * ndtri(alpha / 2) / ndtri(ALPHA / 2)
    )


def independent(method: str, one: Spread, other: Spread) -> Spread:
    return Spread(method, lambda alpha: np.hypot(one.widths(alpha), other.widths(alpha)))


def correlated(spreads: Sequence[Spread]) -> Spread:
    """Errors that may go together in any way, so their widths are added."""
    return Spread(spreads[0].method, lambda alpha: np.sum([s.widths(alpha) for s in spreads], 0))


def spread_of(values: Array, terms: Sequence[Term]) -> Spread:
    """For the mean of `values`, one for each unit, which are weighted sums of the `terms`.

    A t interval takes the spread that it sees for the whole truth. That fails where a rare outcome
    may not have been seen yet, so there the interval allows for one.
    """
    paired = len(terms) > 1
    ends = np.array([sum(pick(weight, 0) for weight, _ in terms) for pick in (min, max)])
    if all(np.isin(each, (0, 1)).all() for _, each in terms):
        exact = not paired and np.isin(values, ends).all()
        method = "paired " * paired + "interval for right-or-wrong values"
        return _bounded("exact binomial interval" if exact else method, values, ends)
    size = max(abs(weight) * np.abs(each).max() for weight, each in terms)
    common = np.median(values)
    distances = np.abs(values - common)
    exceptions = int((distances > _ROUNDING * size).sum())
    if exceptions and len(values) - exceptions < max(3, exceptions + 1):
        return student(values, paired=paired)
    reach = max(distances.max(), size if exceptions < _ENOUGH_EXCEPTIONS else 0)
    possible = np.array([common - reach, common + reach])
    if all(each.min() >= 0 and each.max() <= 1 for _, each in terms):  # shares
        possible = possible.clip(*ends)
    return _bounded("interval that allows for rare exceptions", values, possible)


def alike(values: Array) -> bool:
    return bool(np.ptp(values) <= _ROUNDING * np.abs(values).max())


def _bounded(method: str, values: Array, ends: Array) -> Spread:
    """Gaffke's bound: a quantile of the mean under Dirichlet weights, with one more unit at an end
    of what is possible. That distribution is taken as the beta with its mean and variance, which
    for zeros and ones is exact, and gives the interval of Clopper and Pearson."""

    def bound(end: float, quantile: float) -> float:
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
