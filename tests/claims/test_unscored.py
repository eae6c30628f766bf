import warnings

import pytest
from scipy import stats

import probekit as pk

N = 40


class Graded(pk.Probe):
    metrics = ("grade", "grade_unscored")
    metric_scales = {"grade": pk.Scale(-10, 10)}
    level: float = 0
    missing: int = 0

    def measure(self, cell):
        for n in range(N):
            yield {"metric": "grade_unscored", "value": n < self.missing, "example": n}
            if n >= self.missing:
                yield {"metric": "grade", "value": self.level * (1 + n % 7 / 10), "example": n}


def verdict(missing, of_control=0, recovered=(), **claim):
    def arm(**options):
        return {"set": {"stages.read.probes": [Graded(**options)]}}

    claim = {"says": "Higher", "metric": "grade", "left": {"arm": "high"}, "is": "above"} | claim
    recipe = {
        "stages": {"read": {"probes": [Graded()]}},
        "arms": {"high": arm(level=3, missing=missing), "low": arm(level=0.1, missing=of_control)},
        "claims": [{"right": {"arm": "low"}} | claim],
        "recovered": list(recovered),
        "analyses": [],
    }
    with warnings.catch_warnings(action="ignore"):
        return pk.run(recipe).run["claims"][0]


@pytest.mark.slow
def test_a_verdict_stands_if_it_holds_whatever_the_missing_scores_are():
    found = verdict(1, of_control=2)
    assert found["verdict"] == "supported"
    assert "3 outputs without a score" in found["method"]
    high, low = ([level * (1 + n % 7 / 10) for n in range(N)] for level in (3, 0.1))
    worst = stats.ttest_rel([-10, *high[1:]], [10, 10, *low[2:]]).confidence_interval().low
    assert 0 < found["low"] <= worst + 1e-9
    assert found["estimate"] == pytest.approx(sum(high[1:]) / 39 - sum(low[2:]) / 38)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("missing", "claim"),
    [
        ((12, 0), {}),
        ((0, 15), {}),
        ((12, 12), {}),
        ((12, 0), {"is": "below"}),
        ((12, 0), {"right": 1}),
    ],
)
def test_it_is_inconclusive_where_they_could_change_it(missing, claim):
    assert verdict(0, **claim)["verdict"] != "inconclusive"
    found = verdict(*missing, **claim)
    assert found["verdict"] == "inconclusive"
    assert "without a score could change" in found["reason"]


def test_a_side_without_any_score_is_inconclusive_and_no_fault_of_the_recipe():
    assert "No output of one side" in verdict(N)["reason"]


@pytest.mark.slow
def test_a_fraction_of_incomplete_scores_is_not_judged():
    fraction = {"metric": "grade", "from": "low", "to": "high"}
    found = verdict(5, recovered=[fraction], metric="recovered", right=0.5)
    assert "no score for grade" in found["reason"]


def test_cells_that_share_a_stage_do_not_count_its_missing_scores_again():
    stages = {"read": {"probes": [Graded(missing=3)]}}
    with warnings.catch_warnings(action="ignore"):
        result = pk.run({"stages": stages, "arms": {"a": {}, "b": {}}, "analyses": []})
    said = f'In each cell of the stage "read", 3 of {N} outputs have no score'
    assert any(note.startswith(said) for note in result.run["notes"])
