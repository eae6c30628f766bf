import numpy as np
import pytest
from scipy import stats

import probekit as pk
from probekit.claims.claim import Claim
from probekit.claims.verdicts import Judge
from probekit.claims.wording import basis
from probekit.results.reserved import METRIC_COLUMNS
from probekit.results.tables import frame_of

A, B = {"arm": "a"}, {"arm": "b"}


def rows(arm, values, unit="seed", **columns):
    names = range(len(values)) if unit in ("seed", "draw") else map(str, range(len(values)))
    fixed = {"cell": arm, "arm": arm, "seed": 0, "stage": "s", "metric": "m"}
    return [
        fixed | {unit: name, "value": float(v)} | columns
        for name, v in zip(names, values, strict=True)
    ]


def judge(table, relation="above", **claim):
    stated = Claim(**{"says": "", "metric": "m", "left": A, "right": B, "is": relation} | claim)
    return Judge(frame_of(table, METRIC_COLUMNS), [], ()).evidence(stated).verdict()


def test_the_interval_is_scipys_paired_one():
    left, right = np.array([3.1, 2.7, 3.6]), np.array([1.0, 0.4, 1.9])
    found = judge(rows("a", left) + rows("b", right)[::-1], factor=0.5)
    expected = stats.ttest_rel(left, 0.5 * right).confidence_interval()
    assert (found["low"], found["high"]) == pytest.approx(tuple(expected))
    assert (found["verdict"], found["over"], found["n"]) == ("supported", "seed", 3)


def null_over_seeds(random):
    shared = random.normal(size=3) * 5
    return judge(
        rows("a", shared + random.normal(size=3)) + rows("b", shared + random.normal(size=3))
    )


def null_over_groups(random):
    """The examples of a group move together, so counting them apart would be wrong."""
    effects = np.repeat(random.normal(size=5), 6) + 0.1 * random.normal(size=30)
    table = [
        row | {"group": str(int(row["example"]) // 6)} for row in rows("a", effects, "example")
    ]
    return judge(table, right=0)


def null_against_random_controls(random):
    table = rows("a", random.normal(size=1)) + rows("b", random.normal(size=8), "draw")
    return judge(table, over="draw")


@pytest.mark.parametrize(
    ("null", "trials"),
    [
        (null_over_seeds, 60),
        *(
            pytest.param(null, 500, marks=pytest.mark.slow)
            for null in (null_over_seeds, null_over_groups, null_against_random_controls)
        ),
    ],
)
def test_a_true_null_gets_a_false_verdict_about_one_time_in_twenty(null, trials):
    random = np.random.default_rng(0)
    wrong = sum(null(random)["verdict"] != "inconclusive" for _ in range(trials))
    assert stats.binom.ppf(0.002, trials, 0.05) <= wrong <= stats.binom.ppf(0.998, trials, 0.05)


@pytest.mark.parametrize(
    ("relation", "options", "verdict"),
    [
        ("above", {"right": 0}, "supported"),
        ("below", {"right": 0}, "refuted"),
        ("above", {"right": 1}, "inconclusive"),
        ("within", {"right": 1, "margin": 0.3}, "supported"),
        ("within", {"right": 1, "margin": 0.2}, "inconclusive"),
        ("within", {"right": 2, "margin": 0.5}, "refuted"),
    ],
)
def test_verdicts_follow_the_interval(relation, options, verdict):
    assert judge(rows("a", [0.9, 1.0, 1.1]), relation, **options)["verdict"] == verdict  # 1 ± 0.248


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        (rows("a", [5]) + rows("b", [0]), "only one seed"),
        (rows("a", [5, 5, 5]) + rows("b", [0, 0, 0]), "changed nothing"),
        (rows("a", [5, 6, 7]) + rows("b", [0, 0.1]), "one side only"),
        (rows("a", [1, 1], "example") + rows("b", [0, 0], "example"), "all alike"),
    ],
)
def test_too_little_evidence_is_inconclusive_with_its_reason(table, reason):
    found = judge(table)
    assert found["verdict"] == "inconclusive"
    assert reason in found["reason"]


def test_the_step_is_each_cells_last_unless_named():
    table = rows("a", [1, 2], step=5) + rows("a", [7, 9], step=10) + rows("b", [0, 1], step=5)
    assert judge(table)["estimate"] == 7.5
    assert judge(table, left=A | {"step": 5})["estimate"] == 1


def test_a_whole_set_metric_brings_its_own_interval():
    table = rows("a", [0.9], low=0.82, high=0.95) + rows("b", [0.5], low=0.4, high=0.6)
    assert judge(table, right=0.8)["verdict"] == "supported"
    assert judge(table, right=0.85)["verdict"] == "inconclusive"
    assert [judge(table)[end] for end in ("low", "high")] == pytest.approx([0.22, 0.55])


def test_seeds_that_agree_do_not_hide_the_uncertainty_of_the_examples_that_they_share():
    table = rows("a", [0.83, 0.84, 0.83], low=0.72, high=0.91)
    assert judge(table, right=0.8)["verdict"] == "inconclusive"
    assert judge(table, right=0.7)["verdict"] == "supported"


def test_the_spread_of_seeds_and_the_metrics_own_interval_add_in_quadrature():
    values = [0.7, 0.8, 0.9]
    half = stats.ttest_1samp(values, 0).confidence_interval().high - 0.8
    found = judge(rows("a", values, low=0.5, high=0.9), right=0)
    expected = 0.8 - (half**2 + 0.3**2) ** 0.5, 0.8 + (half**2 + 0.1**2) ** 0.5
    assert (found["low"], found["high"]) == pytest.approx(expected)


def test_an_interval_of_no_width_is_said_to_rest_on_units_that_all_agree():
    alike, mixed = (rows("a", [last] + [1] * 19, "example") for last in (1, 0))
    assert basis(judge(alike, right=0.5)) == "20 examples that all agree"
    assert basis(judge(mixed, right=0.5)) == "20 examples"


def test_several_rows_for_one_unit_is_an_error_that_keeps_the_results(tmp_path):
    def layers(cell):
        yield from ({"metric": "m", "value": cell.seed + n, "layer": n} for n in (0, 1))

    claim = {"says": "x", "metric": "m", "is": "above", "right": 0}
    with pytest.raises(pk.InputError, match=r"Several rows .* differ in layer"):
        pk.run(
            {
                "stages": {"s": {"probes": [layers]}},
                "seeds": [0, 1],
                "claims": [claim],
                "analyses": [],
            },
            tmp_path,
        )
    assert len(pk.load(tmp_path).metrics) == 4


@pytest.mark.parametrize("column", ["stage", "cell"])
def test_rows_of_different_stages_or_cells_are_never_pooled(column):
    table = rows("a", [1, 2, 3, 7, 8, 9], "example")
    table = table[:3] + [row | {column: "other"} for row in table[3:]]
    with pytest.raises(pk.InputError, match="Several rows"):
        judge(table, right=0)
