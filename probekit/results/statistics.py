"""Student t intervals, at 95%."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float


def interval(
    values: Iterable[float], prediction: bool = False, own: tuple[float, float] | None = None
) -> Interval:
    """The mean of independent values, and where their true mean lies; NaN bounds for one value.

    With `prediction`, the bounds say where one more such value would fall. `own` is the mean low
    and high of values that bring an interval over examples that they all share. It is added in
    quadrature, since other examples and other values would each move the mean.
    """
    sample = np.fromiter(values, float)
    n, mean = len(sample), float(sample.mean())
    if n < 2:
        return Interval(mean, *(own or (math.nan, math.nan)))
    half = float(stdtrit(n - 1, 0.975) * sample.std(ddof=1) * np.sqrt(prediction + 1 / n))
    low, high = own or (mean, mean)
    return Interval(mean, mean - math.hypot(half, mean - low), mean + math.hypot(half, high - mean))
