"""The area under the ROC curve, for examples that come in groups."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from probekit_basics.intervals import binomial_interval, jackknife_variance


def auroc(
    scores: np.ndarray, positives: np.ndarray, units: Sequence[str]
) -> tuple[float, float, float]:
    """The area and its 95% interval, whose bounds are NaN unless each class is in several units.

    The interval is Clopper and Pearson's, on the sample size that a jackknife over units implies.
    A jackknife sees too little spread near a perfect score, so that size is at most what the units
    would give at chance, and at a perfect score it is the smaller class's number of units.
    """
    wins = _wins(scores, positives)
    total = wins[positives].sum()
    area = float(total / positives.sum() / (~positives).sum())
    codes = np.unique(units, return_inverse=True)[1]
    above, below = np.bincount(codes, positives), np.bincount(codes, ~positives)
    m, n = np.count_nonzero(above), np.count_nonzero(below)
    if min(m, n) < 2:
        return area, math.nan, math.nan
    if area in (0, 1):
        return area, *binomial_interval(min(m, n) * area, min(m, n) * (1 - area))
    members = np.split(codes.argsort(kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    inside = np.array([_wins(scores[own], positives[own])[positives[own]].sum() for own in members])
    pairs = (above.sum() - above) * (below.sum() - below)
    variance = jackknife_variance((total - np.bincount(codes, wins) + inside) / pairs)
    effective = min(3 * m * n / (m + n), area * (1 - area) / max(variance, 1e-12))
    effective *= (stdtrit(math.inf, 0.975) / stdtrit(min(m, n) - 1, 0.975)) ** 2
    return area, *binomial_interval(effective * area, effective * (1 - area))


def _wins(scores: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """For each example, in how many of its pairs the positive one is higher. A tie is a half."""

    def lower(among: np.ndarray) -> np.ndarray:
        ordered = np.sort(among)
        return (ordered.searchsorted(scores, "left") + ordered.searchsorted(scores, "right")) / 2

    return np.where(
        positives, lower(scores[~positives]), positives.sum() - lower(scores[positives])
    )
