"""The gap against the size of the tables."""

from collections.abc import Iterator

import pandas as pd

import probekit as pk
from probekit import kit
from probekit_basics.charts.series import colours
from probekit_ngram import fits
from probekit_ngram.analyses.drawing import BIN, BIN_ENDS, ORDERS, SERIES, Axis, Lines, binned
from probekit_ngram.analyses.seeds import INTERVALS, fit_each_seed, groups, with_series


class OverSizes(pk.Analysis):
    x: str = "rows"
    """The axis of table sizes. Arms without it are left out."""

    def rows(self, result: pk.Result, metric: str) -> pd.DataFrame:
        if self.x not in result.axes:
            raise pk.InputError(f'There is no axis "{self.x}". {kit.suggest(self.x, result.axes)}')
        return with_series(result, result.rows(metric).dropna(subset=self.x), [self.x])


class TableSizeFit(OverSizes):
    """An unweighted fit of ln(gap - floor) on ln(rows), inside a window."""

    window: tuple[float, float]
    """The least and the most rows that are fitted. The gap is a power law only in the middle."""
    floor: float = 0
    """A gap that is subtracted before the fit, such as that of the model without tables."""
    metric: str = "gap_fixed"
    """The metric that holds the gap."""

    def analyse(self, result: pk.Result) -> Iterator[pk.Finding]:
        def fit(part: pd.DataFrame) -> dict[str, float]:
            law = fits.power_law(part[self.x], part["value"], window=self.window, floor=self.floor)
            return {"exponent": law.slope, "scale": law.scale, "points": law.points}

        rows = self.rows(result, self.metric)
        table = fit_each_seed(rows, ["series"], fit)
        laws = [pd.Series(dtype=float)]
        for names, group in groups(rows[rows[self.x].between(*self.window)], "series"):
            if table["estimate"][table["series"] == names["series"]].notna().any():
                law = fit(group)
                fitted = self.floor + law["scale"] * group[self.x] ** law["exponent"]
                laws.append(fitted)
        axes = Axis(self.x, self.x, log=True), Axis("value", self.metric, log=True)
        hues, scale = colours(rows, result), result.scale(self.metric)
        lines = Lines(*axes, SERIES, hues, fits={"law": "power law"}, bands=scale)
        yield lines.chart("Gap against table size", rows.assign(law=pd.concat(laws)))
        window = f"From {self.window[0]:,.0f} to {self.window[1]:,.0f}, with floor {self.floor:g}."
        yield pk.Table("Table-size fit", table, f"{window} {INTERVALS}")


class Dilution(OverSizes):
    """gap(f) at each table size over gap(f) at the largest. It reads `gap_by_frequency`."""

    below: int = 256
    """Only counts below this. Higher bins hold few contexts."""

    def analyse(self, result: pk.Result) -> Iterator[pk.Finding]:
        rows = self.rows(result, "bin_gap").query("frequency < @self.below")
        largest = rows[self.x] == rows.groupby("series")[self.x].transform("max")
        keys = ["series", "seed", "order", "frequency"]
        whole = rows[largest & (rows["value"] > 0)].rename(columns={"value": "whole"})
        rows = rows[~largest].merge(whole[[*keys, "whole"]], on=keys)
        if rows.empty:
            raise pk.InputError("Dilution needs two sizes, and a positive gap at the larger.")
        rows = binned(rows.astype({"order": int, "frequency": int, self.x: int}))
        rows["ratio"] = rows["value"] / rows["whole"]
        rows["panel"] = rows["series"] + ", order " + rows["order"].astype(str)
        ratio, named = Axis("ratio", "share of the largest's gap"), ORDERS | {self.x: self.x}
        lines = Lines(BIN, ratio, named | BIN_ENDS, self.x, panel="panel", bands=pk.Scale())
        yield lines.chart("Dilution", rows, "A flat line means that all counts lose alike.")

        def fit(part: pd.DataFrame) -> dict[str, float]:
            return {"slope in f": fits.power_law(part["f"], part["ratio"]).slope}

        table = fit_each_seed(rows, ["series", "order", self.x], fit)
        yield pk.Table("Is dilution flat?", table, f"The log-log slope; 0 is flat. {INTERVALS}")
