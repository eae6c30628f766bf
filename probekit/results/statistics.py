"""Student t intervals, at 95%."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float


def interval(values: Iterable[float], prediction: bool = False) -> Interval:
    """The mean of independent values, and where their true mean lies; NaN bounds for one value.

    With `prediction`, the bounds say where one more such value would fall.
    """
    sample = np.fromiter(values, float)
    n, mean = len(sample), float(sample.mean())
    if n < 2:
        return Interval(mean, np.nan, np.nan)
    half = float(stdtrit(n - 1, 0.975) * sample.std(ddof=1) * np.sqrt(prediction + 1 / n))
    return Interval(mean, mean - half, mean + half)
