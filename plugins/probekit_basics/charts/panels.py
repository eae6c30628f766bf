"""Laying a chart out so that it fits the page."""

from collections.abc import Iterable

import altair as alt
import pandas as pd

__all__ = ["beside_labels", "in_order", "ranked"]

_PAGE, _LETTER = 715, 6
"""In points: the room for a chart and its axes, and for one letter of a label."""


def beside_labels(labels: Iterable[str]) -> int:
    """The width that is left for marks beside an axis with these labels."""
    return max(_PAGE // 2, _PAGE - _LETTER * max(map(len, labels), default=0))


def ranked(rows: pd.DataFrame, column: str) -> pd.DataFrame:
    """With `panel`, the order in which the column's values first occur."""
    return rows.assign(panel=rows[column].factorize()[0])


def in_order(column: str) -> alt.Facet:
    """A panel for each value, in the order of `panel`. Vega-Lite cannot sort by a list of any words."""
    return alt.Facet(f"{column}:N", title=None, sort=alt.EncodingSortField("panel", op="min"))
