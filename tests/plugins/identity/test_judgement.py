import pandas as pd
import pytest
from scipy import stats

from probekit_basics.decodability.summary import Estimate, over_seeds
from probekit_identity.judgement import Evidence, decodable, judge

STRONG, WEAK = Estimate(0.5, 0.4, 0.6), Estimate(0.1, 0.05, 0.15)
NONE, WIDE = Estimate(0, -0.02, 0.02), Estimate(0.2, -0.1, 0.5)


def evidence(crit1, shortfall=STRONG):
    return Evidence({"crit1": crit1, "crit2": STRONG}, {"crit1": shortfall, "crit2": NONE})


@pytest.mark.parametrize(
    ("swaps", "effect"),
    [
        ({"noise": evidence(NONE)}, "content-specific"),
        ({"noise": evidence(WEAK)}, "mechanical"),
        ({"noise": evidence(NONE), "alien": evidence(STRONG, NONE)}, "mechanical"),
        ({"noise": evidence(WIDE)}, "inconclusive"),
        ({"noise": evidence(NONE, WIDE)}, "inconclusive"),
        ({"noise": evidence(NONE), "alien": evidence(WIDE, WIDE)}, "inconclusive"),
    ],
)
def test_the_content_is_necessary_only_if_every_swap_clearly_fails(swaps, effect):
    assert judge({"crit1": STRONG, "crit2": STRONG}, swaps, 0.1)[0] == effect


def test_a_swap_need_not_pass_what_the_own_content_does_not():
    assert (
        judge({"crit1": WIDE, "crit2": STRONG}, {"noise": evidence(NONE)}, 0.1)[0] == "mechanical"
    )


@pytest.mark.parametrize(("crit1", "effect"), [(NONE, "no effect"), (WIDE, "inconclusive")])
def test_passing_nothing_is_no_effect_only_with_narrow_intervals(crit1, effect):
    assert judge({"crit1": crit1, "crit2": NONE}, {"noise": evidence(NONE)}, 0.1)[0] == effect


def test_a_sure_but_tiny_criterion_is_no_finding():
    tiny = Estimate(0.0004, 0.0002, 0.0006)
    swap = Evidence({"crit3": tiny}, {"crit3": NONE})
    assert judge({"crit3": tiny}, {"noise": swap}, 0.1)[0] == "no effect"


def test_decodability_is_judged_by_its_interval():
    scores = Estimate(0.9, 0.85, 0.95), Estimate(0.9, 0.7, 0.97), Estimate(0.6, 0.5, 0.7)
    assert [decodable(score, 0.8) for score in scores] == [True, None, False]


def test_an_interval_over_seeds_holds_both_kinds_of_doubt():
    values = [0.1, 0.2, 0.6]
    exact = over_seeds(pd.DataFrame({"value": values, "low": values, "high": values}))
    assert exact[1:] == pytest.approx(stats.t.interval(0.95, 2, 0.3, stats.sem(values)))
    assert over_seeds(pd.DataFrame([STRONG] * 3)) == pytest.approx(STRONG)
