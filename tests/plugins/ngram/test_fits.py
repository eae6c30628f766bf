import numpy as np
import pandas as pd
import pytest

import probekit as pk
from probekit import kit
from probekit_ngram import fits
from probekit_ngram.counts import ContextCounts


@pytest.fixture
def published(outside_data):
    return lambda name: pd.read_csv(outside_data / "published" / f"{name}.csv")


@pytest.mark.parametrize(
    ("branch", "window", "slope"),
    [("bigram", (2e3, 2e5), 0.575981), ("trigram", (1e5, 9.3e5), 0.664807)],
)
def test_table_size_exponents_are_the_published_ones(published, branch, window, slope):
    rows = published("table_size").query("branch == @branch")
    fit = fits.power_law(rows.R, rows.final_gap, window=window, floor=0.02)
    assert round(fit.slope, 6) == slope


def test_the_recurrence_is_the_published_one_and_its_plateau_drifts(published):
    gaps = published("passes").query("run == '20ep'").pivot(index="epoch", columns="arm").gap
    net = (gaps["trigram-only"] - gaps["nogram"]).to_numpy()
    whole, half = fits.recurrence(net), fits.recurrence(net[:10])
    assert round(whole.q, 6) == 0.952703
    assert (round(whole.plateau, 4), round(half.plateau, 4)) == (23.6925, 12.6620)
    assert fits.plateau_drift([whole, half]) == pytest.approx(1 - 12.6620 / 23.6925, abs=1e-4)


def test_the_kernel_test_is_the_published_one(published):
    bins = published("missing_mass_bigram").query("fbar <= 721.2")
    fit = fits.kernel_test(bins.fbar, bins.gap_meas, bins.M, bins.val_tokens)
    assert (round(fit.beta_gap, 5), round(fit.beta_mass, 5)) == (0.25482, 0.25790)
    assert (round(fit.c, 4), round(fit.r2, 5), round(100 * fit.rmse, 3)) == (8.3097, 0.96380, 5.737)
    assert (round(fit.holdout_c, 4), round(fit.holdout_r2, 5)) == (8.2230, 0.88373)


def test_the_trigram_missing_mass_exponent_is_the_published_one(published):
    rows = published("missing_mass_trigram")
    fit = fits.power_law(rows.f, rows.M, rows.n_contexts, window=(1, 100))
    assert round(-fit.slope, 5) == 0.31942


def test_zipf_continuations_with_exponent_two_give_beta_one_half():
    chance = np.arange(1, 8193) ** -2.0
    context = np.repeat(np.arange(2500), np.repeat([16, 32, 64, 128, 256], 500))
    following = np.random.default_rng(0).choice(8192, len(context), p=chance / chance.sum())
    spectrum = ContextCounts(kit.TokenRows(np.stack([context, following], 1)), 1).spectrum
    assert spectrum.contexts.tolist() == [500] * 5
    beta = -fits.power_law(spectrum.frequency, spectrum.missing_mass).slope
    assert beta == pytest.approx(0.5, abs=0.03)
    assert fits.zipf_exponent(beta) == pytest.approx(2, abs=0.13)


def test_a_true_plateau_does_not_drift_and_faster_growth_has_none():
    gaps = 0.1 + 5 * (1 - 0.7 ** np.arange(12))
    windows = [fits.recurrence(gaps[:n]) for n in (4, 8, 12)]
    assert [fit.plateau for fit in windows] == pytest.approx([5.1] * 3, abs=1e-5)
    assert fits.plateau_drift(windows) < 1e-5
    assert fits.recurrence(1.2 ** np.arange(8)).plateau == np.inf


def test_gap_exponent_pools_by_tokens_and_ignores_thin_counts():
    # Two bins, [1, 2) and [2, 4): the second holds (2 * 60 * 3 + 3 * 40 * 1) / 240 = 2.
    beta = fits.gap_exponent([1, 2, 3, 50], [4, 3, 1, 99], [100, 60, 40, 31], bins=2)
    assert beta == pytest.approx(np.log(4 / 2) / np.log(np.sqrt(2 * 3)))


def test_kernel_bins_weigh_by_validation_tokens():
    bins = fits.kernel_bins(
        [1, 4, 5, 7], [8, 6, 2, 9], [1, 0.5, 0.1, 1], [200, 600, 200, 900], [900, 900, 900, 199]
    )
    expected = [[1, 4**0.75 * 5**0.25], [8, 5], [1, 0.4], [200, 800]]
    np.testing.assert_allclose(bins, expected)


def test_collapse_tells_vertical_from_horizontal_scaling():
    e, f = np.array([1, 2, 4]), 2.0 ** np.arange(9)
    taller = fits.collapse(e, f, e[:, None] / (1 + f / 16))
    shifted = fits.collapse(e, f, 1 / (1 + e[:, None] * f / 16))
    assert taller.vertical < 1e-9 < 0.5 < taller.horizontal
    assert shifted.horizontal < 0.01 < 0.1 < shifted.vertical
    np.testing.assert_allclose(taller.amplitudes / taller.amplitudes[0], e)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fits.power_law([1, 2], [1, -1]), "at least 2"),
        (lambda: fits.power_law([1, 2], [1, 2, 3]), "one length"),
        (lambda: fits.recurrence([0, 1, np.nan, 3]), "finite"),
        (lambda: fits.recurrence([0, 1, 2]), "at least 4 passes"),
    ],
)
def test_a_fit_refuses_what_cannot_decide_it(call, message):
    with pytest.raises(pk.InputError, match=message):
        call()
