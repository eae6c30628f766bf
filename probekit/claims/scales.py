"""What a metric says of its own values. No sample can show that a value is impossible."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple


class Scale(NamedTuple):
    """The least and the greatest value that a metric can have."""

    low: float = -math.inf
    high: float = math.inf
    long_tailed: bool = False
    """A few examples may have values hundreds of times the others', as with a KL divergence."""


UNKNOWN, RIGHT_OR_WRONG = Scale(), Scale(0, 1)


def widest(scales: Iterable[Scale]) -> Scale:
    """For a metric that several probes yield."""
    lows, highs, tails = zip(*scales, strict=True)
    return Scale(min(lows), max(highs), any(tails))


def stored_scales(scales: Mapping[str, Scale]) -> dict[str, dict[str, Any]]:
    """As JSON, which has no infinity."""
    return {
        metric: {key: value for key, value in scale._asdict().items() if math.isfinite(value)}
        for metric, scale in scales.items()
        if scale != UNKNOWN
    }
