"""How much of a behaviour circuits of each size keep."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

import probekit as pk
from probekit_basics.charts.response import Response
from probekit_basics.charts.series import coordinates, labelled, require_columns
from probekit_circuits.circuit import edges_in


class Faithfulness(pk.Analysis):
    """Faithfulness against the size of the circuit, and the areas CPR and CMD of each curve.

    CPR is the area under the curve, and CMD that of its distance from 1, both by trapezoids over
    the share of the edges.
    """

    metric: str = "faithfulness"
    """The name of the recipe's `recovered`, from the empty circuit to the whole model."""
    x: str = "share"
    """The axis that gives the circuit's `share`, or its `top`."""
    over: str | None = None
    """The axis of random draws."""
    where: dict[str, Any] = {}
    """Keep only the rows with these values; a list means any of its values."""

    def analyse(self, result: pk.Result) -> Iterator[pk.Finding]:
        if not (result.metrics["metric"] == self.metric).any():
            raise pk.InputError(
                f'There is no metric "{self.metric}". It comes from an entry in the recipe such as '
                f"recovered: {{metric: logit_diff, from: empty, to: full, name: {self.metric}}}"
            )
        rows = result.rows(self.metric, **self.where)
        require_columns(rows, self.x, self.over)
        rows = rows.dropna(subset=self.x)
        where = self.where | {"arm": list(rows["arm"].unique())}
        title = "Faithfulness against the size of the circuit"
        curve = _Curve(
            metric=self.metric, x=self.x, over=self.over, log=True, where=where, title=title
        )
        rows = labelled(rows, coordinates(rows, but=[self.x, self.over]))
        sizes = _sizes(rows, self.x, result)
        totals = " or ".join(f"{total:,.0f}" for total in sizes["all edges"].dropna().unique())
        said = f" The whole model has {totals} edges." if totals else ""
        for chart in curve.analyse(result):
            assert isinstance(chart, pk.Chart)
            yield replace(chart, caption=chart.caption + said)
        rows = rows.join(sizes.add_prefix("_"))
        if totals:
            yield _by_size(rows, self.metric, said.strip())
        areas = []
        for series, part in rows.groupby("series", sort=False):
            means = part.groupby("_share")["value"].mean()
            shares, values = means.index.to_numpy(), means.to_numpy()
            cpr, cmd = (np.diff(shares) @ (y[1:] + y[:-1]) / 2 for y in (values, abs(1 - values)))
            areas.append([series, cpr, cmd, shares[0], shares[-1]])
        table = pd.DataFrame(areas, columns=["circuits", "CPR", "CMD", "from share", "to share"])
        caption = (
            "CPR is the area under a curve, so higher is better. CMD is the area of its distance "
            "from 1, so lower is better. Only curves over the same shares can be compared."
        )
        yield pk.Table("Areas of the faithfulness curves", table, caption)


class _Curve(Response):
    def beside_x(self, rows: pd.DataFrame, result: pk.Result) -> dict[str, pd.Series]:
        sizes = _sizes(rows, self.x, result).dropna(axis="columns", how="all")
        return {name: sizes[name] for name in sizes if name != self.x}


def _by_size(rows: pd.DataFrame, metric: str, caption: str) -> pk.Table:
    means = rows.groupby(["_edges", "_share", "series"])["value"].mean().unstack()
    order = [name for name in rows["series"].unique() if name in means]
    table = means[order].rename_axis(["edges", "share"])
    return pk.Table("Faithfulness at each number of edges", table, f"Means of {metric}. {caption}")


def _sizes(rows: pd.DataFrame, x: str, result: pk.Result) -> pd.DataFrame:
    """For each row, its circuit's `edges`, its own model's `all edges`, and the `share` of them."""
    by_cell: dict[str, int] = {}
    for entry in result.run.get("artifacts", ()):
        artifact = result.read_artifact(entry)
        if "senders" in artifact.about:
            by_cell |= dict.fromkeys(entry["cells"], int(artifact["exists"].sum()))
    sizes, totals = rows[x].astype(float), rows["cell"].map(by_cell).astype(float)
    largest = sizes.groupby(rows["series"]).transform("max")
    counts = ((largest > 1) | (x == "top")) & (x != "share")
    unknown = counts & totals.isna()
    if unknown.any():
        raise pk.InputError(
            f'No stage scored the edges in the cell "{rows["cell"][unknown].iloc[0]}", so their '
            "number is unknown. Sweep `share`."
        )
    edges = sizes.clip(upper=totals).where(counts, edges_in(sizes, totals))
    shares = (edges / totals).where(counts, sizes)
    return pd.DataFrame({"edges": edges, "all edges": totals, "share": shares})
