"""How large a value may be that the sample has not seen.

Most samples of skewed values miss the rare large ones. Their mean is then too low and their
variance too small at once, which defeats a t interval and a bootstrap alike. So an interval allows
for one more unit, as far beyond the largest value as that is beyond the median.

Each function here looks upward. For the lower tail, negate the values.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

FEWEST_UNITS = 20
"""With fewer, a long tail is not bounded at all."""
FEWEST_EXCEPTIONS = 5
"""So many show how far the next one may lie."""
ROUNDING = 1e-5
"""By which batches differ, relative to the largest value."""

# These were set by simulation: see tests/claims/test_calibration.py.
_SKEWNESS = 2  # in standard errors of a normal sample's
_UNEVEN, _VERY_UNEVEN = 2, 4  # the largest value over the median
_WIDE = 0.5  # the standard deviation of the logarithms


def unseen(values: Array, sides: Sequence[Array], long_tailed: bool) -> float | None:
    """The largest value to allow for; None where nothing points to a tail.

    `values` are the sum of `sides`, unit by unit. `long_tailed` is what the metric says of itself.
    """
    varying = [side for side in sides if np.ptp(side)]
    ends = [_beyond_lopsided(values)]
    if len(varying) == 1:
        [side] = varying
        end = _beyond_positive(side, long_tailed)
        ends.append(None if end is None else end + values[0] - side[0])
    else:
        ends += [_beyond_one_side(values, side) for side in varying]
    return max((end for end in ends if end is not None), default=None)


def unseen_exception(distances: Array, ordinary: float) -> float:
    """Where most values agree, how far above them an exception may lie.

    `distances` are those of the exceptions, with their signs. `ordinary` is the size of the
    measurements that agree.
    """
    seen = np.abs(distances).max(initial=0)
    few = len(distances) < FEWEST_EXCEPTIONS
    if distances.max(initial=0) > ordinary * (1 + ROUNDING):  # exceptions have a scale of their own
        return math.inf if few else seen * _growth(math.inf, FEWEST_UNITS * len(distances))
    return max(seen, ordinary) if few else seen


def logarithms(values: Array) -> Array | None:
    """Of values that are positive but for rounding. Those far below the median are raised first,
    since they say nothing of the upper tail."""
    median, largest = np.median(values), values.max()
    if median <= 0 or values.min() < -10 * ROUNDING * largest:
        return None
    return np.log(np.maximum(values, median**2 / largest))


def _growth(unevenness: float, count: int) -> float:
    """A large sample has seen more of the tail, so less is added to it."""
    return min(unevenness, max(3, min(20, 400 / count)))


def _beyond(values: Array, growth: float) -> float:
    median = np.median(values)
    return float(median + (values.max() - median) * growth)


def _beyond_lopsided(values: Array) -> float | None:
    """For values of any sign."""
    count, centred = len(values), values - values.mean()
    error = math.sqrt(6 * (count - 2) / (count + 1) / (count + 3))
    if count < 5 or (centred**3).mean() <= _SKEWNESS * error * centred.std() ** 3:
        return None
    median = np.median(values)
    below, above = median - values.min(), values.max() - median
    if above <= below:
        return None
    unevenness = above / below if below else math.inf
    if count < FEWEST_UNITS and unevenness > _VERY_UNEVEN:
        return math.inf
    return _beyond(values, _growth(unevenness, count))


def _beyond_positive(values: Array, long_tailed: bool) -> float | None:
    """Positive values that differ by large factors have a tail, even if they look symmetric."""
    count, logs = len(values), logarithms(values)
    if long_tailed and values.mean() > 0:
        if count < FEWEST_UNITS:
            return math.inf
        median = np.median(values)
        unevenness = min(values.max() / median, 100) if median > 0 else math.inf
        return _beyond(values, min(unevenness**3, max(30, 2000 / count)))
    if logs is None:
        return None
    if count < FEWEST_UNITS and logs.std(ddof=1) > _WIDE:
        return math.inf
    unevenness = values.max() / np.median(values)
    return _beyond(values, _growth(unevenness, count)) if unevenness > _UNEVEN else None


def _beyond_one_side(values: Array, side: Array) -> float | None:
    """A difference hides the tail of a side. Of a value from that tail, the other side may cancel
    as small a part as it does in any of the larger units."""
    median = np.median(side)
    if logarithms(side) is None or side.max() <= _VERY_UNEVEN * median:
        return None
    left_over = (values[side >= median] / side[side >= median]).max()
    if left_over <= 0:
        return None
    return min(left_over, 1) * _beyond(side, _growth(side.max() / median, len(side)))
