"""The analyses, on rows that were made from known laws."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

import probekit as pk
from probekit_ngram.analyses.frequencies import GapExponent, KernelTest, Rescaling
from probekit_ngram.analyses.passes import NetGap, Recurrence
from probekit_ngram.analyses.sizes import Dilution, TableSizeFit


def analyse(analysis, rows, *axes):
    frame = pd.DataFrame([{"arm": "main", "stage": "fit", "epoch": 1.0} | row for row in rows])
    frame["step"] = 10 * frame["epoch"]
    frame["cell"] = frame[["arm", "seed", *axes]].map(str).agg(" ".join, axis=1)
    ran = {"status": "ok", "error": None, "seconds": 0, "axes": {}}
    cells = frame.drop_duplicates("cell").itertuples()
    cells = [{"id": row.cell, "arm": row.arm, "seed": row.seed} | ran for row in cells]
    result = pk.Result({"axes": axes, "cells": cells}, frame, [])
    return {finding.title: finding for finding in analysis.analyse(result)}


def estimates(table):
    return table.frame.groupby("quantity")["estimate"].agg(list).to_dict()


def gaps(net, passes=8):
    """The baseline differs by seed, rate and pass, so a wrong pairing shows."""
    for seed, rate, e, arm in product([0, 1], [0.1, 0.2], range(1, passes + 1), ["a", "no_table"]):
        value = seed + rate * e + (arm == "a") * net(rate, e)
        yield {
            "metric": "gap_fixed",
            "value": value,
            "arm": arm,
            "seed": seed,
            "rate": rate,
            "epoch": e,
        }


def test_the_net_gap_pairs_by_seed_step_and_axis():
    table = analyse(NetGap(x="rate"), gaps(lambda rate, e: e / rate), "rate")["Net gap"].frame
    np.testing.assert_allclose(table[["low", "net", "high"]], [[80] * 3, [40] * 3])


def test_the_recurrence_finds_a_true_plateau_and_warns_of_a_false_one():
    settling = gaps(lambda rate, e: 5 * (1 - np.exp(-3 * rate * (e - 1))))
    found = analyse(Recurrence(rate="rate"), settling, "rate")
    assert found["The plateau of rate 0.1"].verdict.startswith("holds")
    fitted = estimates(found["Fits of the recurrence"])
    assert fitted["plateau"] == pytest.approx([5] * 6, abs=1e-4)
    assert fitted["-ln q / rate"] == pytest.approx([3] * 6, abs=1e-4)
    growing = analyse(Recurrence(), gaps(lambda rate, e: e**0.5), "rate")
    assert growing["The plateau of rate 0.1"].verdict.startswith("drifts")


def by_count(counts, **laws):
    for seed, f, (metric, law) in product([0, 1], counts, laws.items()):
        yield {"metric": metric, "value": law(f), "seed": seed, "order": 2, "frequency": f}


def test_the_kernel_test_and_the_exponent_recover_their_laws():
    rows = list(
        by_count(
            range(1, 400),
            exact_gap=lambda f: 7 * f**-0.3,
            matched_gap=lambda f: 7 * f**-0.4,
            missing_mass=lambda f: f**-0.3,
            **dict.fromkeys(("exact_val_tokens", "exact_train_tokens"), lambda f: 500),
            matched_contexts=lambda f: 40_000 // f,
        )
    )
    found = estimates(analyse(KernelTest(), rows)["Kernel test"])
    assert found["C"] + found["hold-out R^2"] + found["beta of M"] == pytest.approx(
        [7, 1, 0.3], rel=0.01
    )
    exponent = estimates(analyse(GapExponent(), rows)["Exponent of the gap against f"])
    assert exponent["beta"] == pytest.approx([0.4], abs=0.01)
    (why,) = estimates(analyse(KernelTest(least=501), rows)["Kernel test"])
    assert why.startswith("No fit.")


def test_curves_that_only_grow_taller_collapse_vertically():
    rows = [
        row | {"epoch": e, "value": e * row["value"]}
        for e in (1, 2, 3, 4)
        for row in by_count([1, 2, 4, 8, 16], bin_gap=lambda f: 1 / f)
    ]
    found = estimates(analyse(Rescaling(), rows)["Collapse across passes"])
    assert found["vertical"][0] < 1e-9 and found["horizontal"][0] > 0.3


def test_the_size_fit_keeps_to_its_window_and_dilution_finds_its_slope():
    rows = []
    for size in (10, 100, 1000, 10_000):
        gap = 0.5 + 2 * min(size, 1000) ** 0.6
        rows += [
            {"metric": "gap_fixed", "value": gap, "seed": seed, "rows": size} for seed in (0, 1)
        ]
        rows += [r | {"rows": size} for r in by_count([1, 2, 4], bin_gap=lambda f, n=size: n / f)]
    fit = analyse(TableSizeFit(window=(10, 1000), floor=0.5), rows, "rows")["Table-size fit"]
    assert estimates(fit)["exponent"] + estimates(fit)["scale"] == pytest.approx([0.6, 2])
    slopes = estimates(analyse(Dilution(), rows, "rows")["Is dilution flat?"])["slope in f"]
    assert slopes == pytest.approx([0] * 3, abs=1e-9)
