"""The gap over passes: net of the model without tables, and the recurrence."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

import probekit as pk
from probekit import kit
from probekit_basics.charts.series import colours
from probekit_ngram import fits
from probekit_ngram.analyses.drawing import SERIES, Axis, Lines
from probekit_ngram.analyses.seeds import INTERVALS, bounds, fit_each_seed, groups, with_series

DRIFT_LIMIT = 0.1
_PASSES = Axis("epoch", "passes")
_LAWS = {"law": "fit to all passes", "early_law": "fit to the shortest window"}


class AgainstBaseline(pk.Analysis):
    metric: str = "gap_fixed"
    """The gap to take the baseline's from."""
    baseline: dict[str, Any] = {"arm": "no_table"}
    """Chooses the cells without tables, by arm or axis. They are paired by seed, step and their
    other axes."""

    @property
    def net_axis(self) -> Axis:
        return Axis("net", f"net {self.metric}")

    def net(self, result: pk.Result) -> pd.DataFrame:
        """The other cells' rows, with `net`."""
        rows = result.rows(self.metric, last=False)
        base = result.rows(self.metric, last=False, **self.baseline)
        rows = rows[~rows["cell"].isin(base["cell"])]
        paired = kit.partners(rows, base, self.baseline, ignored=["epoch"])
        rows = rows.assign(base=paired["value"]).dropna(subset="base", ignore_index=True)
        if rows.empty:
            raise pk.InputError("No cell has a `baseline` cell with the same seed, step and axes.")
        return rows.assign(net=rows["value"] - rows["base"])


class NetGap(AgainstBaseline):
    """The gap minus that of the model without tables, at the same step and seed."""

    x: str | None = None
    """An axis: draw the last step against it, in place of the curves over passes."""

    def analyse(self, result: pk.Result) -> Iterator[pk.Finding]:
        if self.x is not None and self.x not in result.axes:
            raise pk.InputError(f'There is no axis "{self.x}". {kit.suggest(self.x, result.axes)}')
        rows = self.net(result)
        steps = rows["step"].fillna(0)
        last = rows[steps == steps.groupby([rows["cell"], rows["stage"]]).transform("max")]
        if self.x:
            shown = with_series(result, last.dropna(subset=self.x), [self.x])
            x = Axis(self.x, self.x, log=bool((shown[self.x] > 0).all()))
        else:
            shown, x = with_series(result, rows), _PASSES
        lines = Lines(x, self.net_axis, SERIES, colours(shown, result), bands=pk.Scale())
        yield lines.chart("What the tables add to the gap", shown)
        table = [
            {**names, "passes": group["epoch"].max(), self.metric: group["value"].mean()}
            | {"without tables": group["base"].mean(), **bounds(group["net"])}
            for names, group in groups(with_series(result, last), "series")
        ]
        frame = pd.DataFrame(table).rename(columns={"estimate": "net"})
        yield pk.Table("Net gap", frame, "Paired by seed, with the 95% t interval of the net gap.")


class Recurrence(AgainstBaseline):
    """Fit G_e = G_1 + A (1 - q^(e-1)) to the net gap at pass ends, and say if its plateau holds."""

    windows: pk.Many[Annotated[int, Field(ge=4)]] = ()
    """Also fit only the first so many passes. Default: half and three quarters of them."""
    rate: str | None = None
    """An axis of learning rates, to report -ln q over it."""

    def analyse(self, result: pk.Result) -> Iterator[pk.Finding]:
        rows = self.net(result)
        rows = with_series(result, rows[rows["epoch"] % 1 == 0]).sort_values("epoch", kind="stable")
        curves, plateaus = [], []
        for names, group in groups(rows, "series"):
            mean = group.groupby("epoch")["net"].mean()
            if mean.index.tolist() != list(range(1, len(mean) + 1)):
                raise pk.InputError("The recurrence needs the gap after each pass: `every: pass`.")
            shorter = self.windows or (len(mean) // 2, 3 * len(mean) // 4)
            windows = sorted({n for n in shorter if 4 <= n < len(mean)} | {len(mean)})
            by_window = [fits.recurrence(mean.iloc[:n]) for n in windows]
            yield _drift(str(names["series"]), by_window)
            laws = {"law": by_window[-1]}
            if len(by_window) > 1:
                laws["early_law"] = by_window[0]
            passes = group["epoch"].astype(int).to_numpy()
            fitted = {name: fit.curve(len(mean))[passes - 1] for name, fit in laws.items()}
            curves.append(group.assign(**fitted))
            plateaus += [group[group["epoch"] <= n].assign(window=n) for n in windows]
        hues = colours(rows, result)
        lines = Lines(_PASSES, self.net_axis, SERIES, hues, fits=_LAWS, bands=pk.Scale())
        yield lines.chart("The recurrence", pd.concat(curves))
        table = fit_each_seed(pd.concat(plateaus), ["series", "window"], partial(_fit, self.rate))
        caption = f"{INTERVALS} With q >= 1 there is no plateau."
        yield pk.Table("Fits of the recurrence", table, caption)


def _fit(rate: str | None, rows: pd.DataFrame) -> dict[str, float]:
    fit = fits.recurrence(rows["net"])
    if rate is not None and rate not in rows:
        raise pk.InputError(f'There is no axis "{rate}".')
    decay = {f"-ln q / {rate}": -np.log(fit.q) / rows[rate].iloc[0]} if rate else {}
    return {"q": fit.q, "plateau": fit.plateau} | decay


def _drift(series: str, by_window: list[fits.Recurrence]) -> pk.Verdict:
    said = []
    for fit in by_window:
        plateau = f"{fit.plateau:.3g}" if np.isfinite(fit.plateau) else "none"
        said.append(f"{plateau} from {fit.passes} passes")
    if len(by_window) < 2:
        verdict = "too few passes to test it"
    elif fits.plateau_drift(by_window) > DRIFT_LIMIT:
        verdict = "drifts with the window: do not read it as a limit"
    else:
        verdict = f"holds within {DRIFT_LIMIT:.0%} over the windows"
    reason = f"Fitted to the mean over seeds: {', '.join(said)}."
    return pk.Verdict(f"The plateau of {series}", verdict, reason)
