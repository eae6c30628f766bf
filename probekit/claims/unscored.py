"""Examples that a probe could not score.

Such an example has no row of the metric. The probe says so in a second metric, `NAME_unscored`, which
is true or false for every example. A verdict must hold whatever the missing scores would have been.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from probekit.claims.selectors import select
from probekit.ground.errors import InputError

SUFFIX = "_unscored"


def gaps(metrics: pd.DataFrame, selector: Mapping[str, Any]) -> pd.DataFrame:
    """The rows that the selector would also name if every example had a score."""
    metric = selector["metric"]
    try:
        flags = select(metrics, {**selector, "metric": f"{metric}{SUFFIX}"}, last=True)
    except InputError:
        return metrics.iloc[:0]
    return flags[flags["value"] == 1].assign(metric=metric)


def notes(metrics: pd.DataFrame) -> Iterator[str]:
    """How many scores each stage lacks, and which cell lacks most."""
    names = [name for name in metrics["metric"].unique() if name.endswith(SUFFIX)]
    for name in names:
        for stage, flags in metrics[metrics["metric"] == name].groupby("stage", sort=False):
            by_cell = flags.groupby("cell", sort=False)["value"].agg(["sum", "size"]).astype(int)
            if not by_cell["sum"].any():
                continue
            # Cells that share their texts would count each of them again.
            alike = len(by_cell) > 1 and len(by_cell.drop_duplicates()) == 1
            lacking, size = by_cell.iloc[0] if alike else by_cell.sum()
            place = "each cell of the stage" if alike else "the stage"
            said = (
                f'In {place} "{stage}", {lacking:,} of {size:,} outputs have no '
                f"score for {name.removesuffix(SUFFIX)}, and its means leave them out."
            )
            if len(by_cell) > 1 and not alike:
                worst = by_cell["sum"].idxmax()
                lacking, size = by_cell.loc[worst]
                said += f" The cell {worst} has the most: {lacking:,} of {size:,}."
            yield said
