"""What a report shows of scores that are too many for a chart."""

from collections.abc import Mapping, Sequence
from typing import Any

import probekit as pk

SHOWN = 20


def largest(metric: str, rows: Sequence[Mapping[str, Any]], count: int) -> pk.Table:
    import pandas as pd

    caption = f'The largest in size of {count:,}. `result.rows("{metric}")` has them all.'
    return pk.Table(f"The largest of {metric}", pd.DataFrame(rows), caption)
