"""What the rows of `gap_by_frequency` say."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from pydantic import PositiveInt

import probekit as pk
from probekit_basics.charts.series import colours
from probekit_ngram import fits
from probekit_ngram.analyses.drawing import BIN, BIN_ENDS, ORDERS, SHARE, Axis, Lines, binned
from probekit_ngram.analyses.seeds import INTERVALS, fit_each_seed, groups, wide, with_series


class OverCounts(pk.Analysis):
    where: dict[str, Any] = {}
    """Only the rows with these values of columns: `{arm: control}`."""


class FrequencyProfile(OverCounts):
    """Which contexts carry the gap at the last step: by count, with their token mass, and by name."""

    def analyse(self, result: pk.Result) -> Iterator[pk.Finding]:
        rows = wide(result, "bin_val_mass", "bin_train_mass", "bin_gap", **self.where)
        seen, hues = binned(rows[rows["frequency"] > 0]), colours(rows, result)
        gap, scale = Axis("bin_gap", "gap"), result.scale("bin_gap")
        lines = Lines(BIN, gap, ORDERS | BIN_ENDS, hues, panel="order", bands=scale)
        yield lines.chart("Gap by frequency", seen, "Bins double in width.")
        share, keys = Axis("share", "share of tokens"), ORDERS | {"side": "sample"} | BIN_ENDS
        lines = Lines(BIN, share, keys, hues, panel="order", dash="side", bands=SHARE)
        unseen = "Unseen contexts (f = 0) have no gap, and their share is in the table below."
        yield lines.chart("Token mass by frequency", _masses(rows), unseen)
        caption = (
            "Means over seeds. Each class is compared with training tokens of the same count. "
            "Unseen contexts have none, so the last column does not add up to the whole gap."
        )
        yield pk.Table("Where the tokens and the gap are", _classes(rows), caption)
        if (result.metrics["metric"] == "context_excess").any():
            caption = (
                "A context's own gap times its share of validation tokens, as the mean over the "
                "seeds that listed it. Rare contexts weigh little singly, however much together. "
                "A dot is a space."
            )
            rows = with_series(result, result.rows("context_excess", **self.where))
            yield pk.Table("The single contexts that add most", _worst(rows), caption)


def _masses(rows: pd.DataFrame) -> pd.DataFrame:
    """Each `side`'s `share` of tokens in each bin. A seed whose samples missed a bin has none there."""
    keys = ["series", "order"]
    bins = rows.loc[rows["frequency"] > 0, [*keys, "frequency"]].drop_duplicates()
    every = binned(bins.merge(rows[[*keys, "seed"]].drop_duplicates()).merge(rows, how="left"))
    sides = {"training": "bin_train_mass", "validation": "bin_val_mass"}
    return pd.concat(
        every.assign(side=side, share=every[metric].fillna(0)) for side, metric in sides.items()
    )


def _classes(rows: pd.DataFrame) -> pd.DataFrame:
    """The gap of a class is its bins', weighted by validation tokens."""
    labels = ["0", "1", "2 to 7", "8 to 63", "64 and more"]
    measured = rows["bin_val_mass"].where(rows["bin_gap"].notna())
    rows = rows.assign(
        f=pd.cut(rows["frequency"], [0, 1, 2, 8, 64, float("inf")], right=False, labels=labels),
        measured=measured,
        excess=measured * rows["bin_gap"],
    )
    tables = []
    for names, group in groups(rows, "series", "order"):
        columns = ["bin_train_mass", "bin_val_mass", "measured", "excess"]
        sums = group.groupby("f")[columns].sum(min_count=1) / group["seed"].nunique()
        train, validation = sums["bin_train_mass"], sums["bin_val_mass"]
        shares = {"training tokens": train, "validation tokens": validation}
        gaps = {"gap": sums["excess"] / sums["measured"], "gap x validation tokens": sums["excess"]}
        tables.append(pd.DataFrame(names | {"f": sums.index.astype(str)} | shares | gaps))
    return pd.concat(tables, ignore_index=True)


def _worst(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.astype({"order": int, "frequency": int})
    means = rows.groupby(["series", "order", "context", "frequency"], sort=False)["value"]
    table = means.agg(excess="mean", seeds="size").reset_index()
    keys = ["series", "order", "seeds", "excess"]
    table = table.sort_values(keys, ascending=[True, True, False, False])
    return table.groupby(["series", "order"]).head(5).reset_index(drop=True)


class GapExponent(OverCounts):
    """beta in gap ~ f^-beta, from each context's own gap."""

    least: PositiveInt = 32
    """Counts with fewer contexts in both samples are left out."""

    def analyse(self, result: pk.Result) -> Iterator[pk.Finding]:
        def fit(rows: pd.DataFrame) -> dict[str, float]:
            gaps, contexts = rows["matched_gap"], rows["matched_contexts"]
            beta = fits.gap_exponent(rows["frequency"], gaps, contexts, self.least)
            return {"beta": beta, "largest f": rows["frequency"][contexts >= self.least].max()}

        rows = wide(result, "matched_gap", "matched_contexts", **self.where)
        table = fit_each_seed(rows, ["series", "order"], fit)
        yield pk.Table("Exponent of the gap against f", table, INTERVALS)


class KernelTest(OverCounts):
    """Is the gap proportional to Good-Turing's missing mass, gap(f) = C M(f)?"""

    least: PositiveInt = 200
    """Counts with fewer tokens in either sample are left out."""
    split: PositiveInt = 100
    """The hold-out fits C on counts up to this, and scores the others."""

    def analyse(self, result: pk.Result) -> Iterator[pk.Finding]:
        metrics = "exact_gap", "missing_mass", "exact_val_tokens", "exact_train_tokens"
        rows, curves = wide(result, *metrics, **self.where), []

        def bins(part: pd.DataFrame) -> fits.KernelBins:
            columns = (part[name] for name in ("frequency", *metrics))
            return fits.kernel_bins(*columns, least=self.least)  # type: ignore[misc]

        def fit(part: pd.DataFrame) -> dict[str, float]:
            kernel = fits.kernel_test(*bins(part), split=self.split)
            return {
                "C": kernel.c,
                "R^2": kernel.r2,
                "multiplicative RMSE": kernel.rmse,
                "beta of the gap": kernel.beta_gap,
                "beta of M": kernel.beta_mass,
                "hold-out C": kernel.holdout_c,
                "hold-out R^2": kernel.holdout_r2,
            }

        table = fit_each_seed(rows, ["series", "order"], fit)
        constants = table[table["quantity"] == "C"].set_index(["series", "order"])["estimate"]
        for names, group in groups(rows, "series", "order"):
            if (c := constants.get(tuple(names.values()))) is not None:
                pooled = bins(group.groupby("frequency", as_index=False)[list(metrics)].mean())
                curve = {"f": pooled.frequency, "gap": pooled.gap, "law": c * pooled.missing_mass}
                curves.append(pd.DataFrame(names | curve))
        if curves:
            axes, hues = (BIN, Axis("gap", "gap", log=True)), colours(rows, result)
            lines = Lines(*axes, ORDERS, hues, panel="order", fits={"law": "C M(f)"})
            caption = (
                "Means over seeds. A bin's centre is the geometric mean of its tokens' counts."
            )
            yield lines.chart("The gap beside the missing mass", pd.concat(curves), caption)
        yield pk.Table("Kernel test", table, INTERVALS)


class Rescaling(OverCounts):
    """Do the curves gap(f) of several passes collapse when divided by A_e, or when f becomes e f?"""

    first: PositiveInt = 2
    """The first pass that is compared. Within pass 1 nothing has been replayed."""
    below: PositiveInt = 256
    """Only counts below this. Higher bins hold few contexts."""

    def analyse(self, result: pk.Result) -> Iterator[pk.Finding]:
        rows = with_series(result, result.rows("bin_gap", last=False, **self.where))
        rows = rows.query("epoch % 1 == 0 and epoch >= @self.first and frequency < @self.below")
        if rows["epoch"].nunique() < 2:
            raise pk.InputError(
                f"Rescaling needs the ends of two passes from pass {self.first} on."
            )
        rows = binned(rows.astype({"order": int, "frequency": int}))

        def fit(part: pd.DataFrame) -> dict[str, float]:
            table = part.pivot(index="epoch", columns="f", values="value")
            collapse = fits.collapse(table.index, table.columns, table.fillna(0))
            return {"vertical": collapse.vertical, "horizontal": collapse.horizontal}

        for names, group in groups(rows, "series", "order"):
            mean = group.pivot_table("value", "epoch", "frequency").dropna(axis=1)
            mean = mean.loc[:, (mean > 0).all()]
            if mean.shape[1] > 1:
                title = "Rescaling across passes: {series}, order {order}".format(**names)
                yield _three_views(title, mean)
        caption = (
            "RMS distance of the curves from their mean, in ln(gap): less is a better collapse. The "
            f"vertical rule fits a number for each pass, and the horizontal rule none. {INTERVALS}"
        )
        table = fit_each_seed(rows, ["series", "order"], fit)
        yield pk.Table("Collapse across passes", table, caption)


def _three_views(title: str, mean: pd.DataFrame) -> pk.Chart:
    """`mean` is passes by frequency."""
    amplitudes = mean.prod(axis=1) ** (1 / mean.shape[1])
    raw = binned(mean.stack().rename("gap").reset_index())
    raw["pass"] = raw["epoch"].astype(int)
    views = [
        raw.assign(view="gap against f"),
        raw.assign(view="gap / A_e against f", gap=raw["gap"] / raw["epoch"].map(amplitudes)),
        raw.assign(view="gap against e f", f=raw["f"] * raw["epoch"]),
    ]
    axes = Axis("f", "f, or e f", log=True), Axis("gap", "gap, or gap / A_e", log=True)
    keys = {"view": "view", "pass": "pass"} | BIN_ENDS
    lines = Lines(*axes, keys, "pass", panel="view", free=True)
    caption = "Means over seeds. e is the pass, and A_e the geometric mean of its gaps."
    return lines.chart(title, pd.concat(views), caption)
