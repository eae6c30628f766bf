"""What a metric says of its own values. No sample can show that a value is impossible."""

import math
from typing import NamedTuple


class Scale(NamedTuple):
    """The least and the greatest value that a metric can have."""

    low: float = -math.inf
    high: float = math.inf
    long_tailed: bool = False
    """A few examples may have values hundreds of times the others', as with a KL divergence."""


UNKNOWN, RIGHT_OR_WRONG = Scale(), Scale(0, 1)
