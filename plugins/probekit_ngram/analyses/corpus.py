"""The findings of `corpus_audit`."""

from collections.abc import Iterator

import pandas as pd
from pydantic import PositiveInt

import probekit as pk
from probekit_ngram import fits
from probekit_ngram.analyses.drawing import BIN, BIN_ENDS, ORDERS, SHARE, Axis, Lines, binned
from probekit_ngram.analyses.seeds import groups, wide, with_series
from probekit_ngram.audit import COLLISION_METRICS
from probekit_ngram.frequency import octaves


class CorpusSummary(pk.Analysis):
    """The count spectrum, the missing mass, the unseen share and the collisions of `corpus_audit`."""

    up_to: PositiveInt = 100
    """The largest count in the fit of M(f) ~ f^-beta, which is weighted by n(f)."""

    def analyse(self, result: pk.Result) -> Iterator[pk.Finding]:
        keys = ["series", "order"]
        rows = wide(result, "contexts", "missing_mass").drop_duplicates([*keys, "frequency"]).copy()
        totals = {
            "distinct_contexts": "distinct contexts",
            "unseen_share": "unseen share of validation",
            "missing_share": "Q",
        }
        table = pd.DataFrame([names | self._exponents(part) for names, part in groups(rows, *keys)])
        for place, (metric, title) in enumerate(totals.items()):
            values = with_series(result, result.rows(metric)).groupby(keys)["value"].first()
            table.insert(2 + place, title, table.join(values, on=keys)["value"])
        caption = (
            "Q is the expected share of validation tokens that follow a known context in a new way. "
            f"M(f) ~ f^-beta up to f = {self.up_to}, and alpha = 1 / (1 - beta) is the Zipf exponent "
            "of the continuations."
        )
        yield pk.Table("The corpus", table.astype({"distinct contexts": int}), caption)

        rows["tokens"] = rows["contexts"] * rows["frequency"]
        rows["new"] = rows["tokens"] * rows["missing_mass"]
        rows["frequency"] = octaves(rows["frequency"].to_numpy())
        sums = rows.groupby([*keys, "frequency"], sort=False)[["contexts", "tokens", "new"]].sum()
        bins = binned(sums.reset_index())
        bins["n"], bins["mass"] = bins["contexts"] / bins["frequency"], bins["new"] / bins["tokens"]
        panel = "series" if rows["series"].nunique() > 1 else None
        contexts = Axis("n", "n(f), contexts seen f times", log=True)
        lines = Lines(BIN, contexts, ORDERS | BIN_ENDS, "order", panel)
        yield lines.chart("The count spectrum", bins, "Averaged over bins that double in width.")
        lines = Lines(BIN, Axis("mass", "M(f)", log=True), ORDERS | BIN_ENDS, "order", panel)
        meaning = (
            "Good-Turing's chance that the token after a context is one that never followed it."
        )
        yield lines.chart("Missing mass", bins, meaning)

        if "rows" in result.metrics:
            sizes = pd.concat(result.rows(metric) for metric in COLLISION_METRICS)
            sizes = with_series(result, sizes.dropna(subset="rows")).astype({"order": int})
            axes = Axis("rows", "table rows", log=True), Axis("value", "share")
            named = ORDERS | {"metric": "metric"}
            lines = Lines(*axes, named, "order", panel="metric", dash=panel, bands=SHARE)
            meaning = (
                "The rate is the share of contexts beyond the first of their row. Solo mass is the "
                "share of tokens alone in their row, and owner mass of each row's commonest context."
            )
            yield lines.chart("Collisions by table size", sizes, meaning)

    def _exponents(self, rows: pd.DataFrame) -> dict[str, object]:
        usable = rows[(rows["frequency"] <= self.up_to) & (rows["missing_mass"] > 0)]
        if len(usable) < 2:
            return {"beta": None, "alpha": None}
        law = fits.power_law(usable["frequency"], usable["missing_mass"], usable["contexts"])
        beta = -law.slope
        return {"beta": beta, "alpha": fits.zipf_exponent(beta) if beta < 1 else None}
