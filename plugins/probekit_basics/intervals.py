"""Intervals for metrics of a whole split, whose examples come in groups."""

from collections.abc import Sequence

import numpy as np
from scipy.special import betaincinv

__all__ = ["binomial_interval", "jackknife_variance"]


def binomial_interval(right: float, wrong: float) -> tuple[float, float]:
    """Clopper and Pearson's 95% interval. The counts are effective ones, and need not be whole."""
    low = float(betaincinv(right, wrong + 1, 0.025)) if right else 0.0
    high = float(betaincinv(right + 1, wrong, 0.975)) if wrong else 1.0
    return low, high


def jackknife_variance(without_each_group: Sequence[float] | np.ndarray) -> float:
    """The variance of a statistic, from its values when each group in turn is left out."""
    return float((len(without_each_group) - 1) * np.var(without_each_group))
