"""What the pictures of tokens share: which examples they show, and texts shaded by a value."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import pandas as pd

import probekit as pk
from probekit import kit
from probekit_basics.charts import series

__all__ = ["label", "one_at_a_time"]

BY_TOKEN = ("token_position", "token")
"""The columns of a metric that has a value for each token."""
_MOST_CHARTS, _MOST_LINES, _MOST_SHADINGS = 12, 24, 12


def label(number: int, token: str) -> str:
    """A token on an axis. Its number keeps it apart from its repeats."""
    return f"{number} {kit.visible(token)}"


def one_at_a_time(
    title: str,
    caption: str,
    rows: pd.DataFrame,
    chart: Callable[[pd.DataFrame], Any],
    fields: Mapping[str, str],
) -> pk.Finding:
    """A chart of each example in each cell, for the first few."""
    groups = rows.groupby(["cell", "example"], sort=False)
    cells, examples = (rows[name].nunique() > 1 for name in ("cell", "example"))
    if "probe" in rows and rows["probe"].notna().all():
        title += f" ({rows['probe'].iloc[0]})"
    if len(groups) == 1:
        return pk.Chart(title, chart(rows), caption, list(rows["cell"].unique()), fields=fields)
    charts = {}
    for (cell, example), part in islice(groups, _MOST_CHARTS):
        name = f"{cell}, {example}" if cells and examples else cell if cells else example
        charts[str(name)] = chart(part)
    if len(groups) > _MOST_CHARTS:
        caption += f" The first {_MOST_CHARTS} of {len(groups):,} are drawn."
    return pk.Charts(title, "Cell" if cells else "Example", charts, caption, fields=fields)


def has_token_values(rows: pd.DataFrame) -> bool:
    return all(name in rows and rows[name].notna().all() for name in (*BY_TOKEN, "example"))


def shaded_texts(rows: pd.DataFrame, metric: str, axes: Sequence[str]) -> Iterator[pk.Shaded]:
    """Cells share a picture, and so its scale. A probe's own columns, such as a feature, part them."""
    of_cells = [name for name in ("arm", *axes, "seed") if rows[name].nunique(dropna=False) > 1]
    own = series.coordinates(rows, but=["example", *BY_TOKEN])
    own = [name for name in own if name not in of_cells]
    named = series.labelled(rows, own) if own else rows.assign(series="")
    for name, part in islice(named.groupby("series", sort=False), _MOST_SHADINGS):
        texts = part.groupby(["example", "cell"], sort=False)
        lines = []
        for (example, cell), text in islice(texts, _MOST_LINES):
            ordered = text.sort_values("token_position")
            heading = f"{example}, {cell}" if of_cells else str(example)
            lines.append((heading, ordered["token"].tolist(), ordered["value"].tolist()))
        most = max(abs(value) for *_, values in lines for value in values)
        caption = f"Orange is above zero and blue below. The strongest shade is {most:.3g} in size."
        if len(texts) > _MOST_LINES:
            caption += f" The first {_MOST_LINES} of {len(texts):,} texts are shown."
        yield pk.Shaded(f"{metric} by token" + (f", {name}" if name else ""), lines, caption)
