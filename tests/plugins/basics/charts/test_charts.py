import pytest
from scipy import stats

import probekit as pk
import small


def drawn(recipe):
    [figure] = pk.run(recipe).figures.values()
    return [row for rows in figure.spec["datasets"].values() for row in rows], figure


def test_seeds_that_changed_nothing_do_not_narrow_an_interval():
    def fixed(cell):
        yield from ({"metric": "m", "value": v, "example": v} for v in (-1, 2, 6))

    recipe = {
        "stages": {"s": {"probes": [fixed]}},
        "analyses": [{"use": "response", "metric": "m"}],
    }
    [point], _ = drawn(recipe | {"seeds": [0, 1, 2]})
    assert [point["low"], point["high"]] == pytest.approx(
        stats.ttest_1samp([-1, 2, 6], 0).confidence_interval()
    )


@pytest.mark.parametrize(
    ("options", "steps"), [({"where": {"step": [4, 12]}}, [4, 12]), ({"by": "step"}, [4, 8, 12])]
)
def test_steps_are_never_averaged(options, steps):
    def step(cell):
        yield {"metric": "m", "value": cell.step}

    recipe = small.recipe(analyses=[{"use": "response", "metric": "m", **options}])
    recipe["stages"]["fit"]["probes"] = [step]
    assert [point["value"] for point in drawn(recipe)[0]] == steps


def test_a_heat_maps_centre_comes_from_the_stage_that_it_shows():
    def level(cell):
        yield {"metric": "m", "value": {"before": 10, "after": 2}[cell.stage] + cell.inputs["n"]}

    stages = {name: {"probes": [level], "inputs": {"n": "$n"}} for name in ("before", "after")}
    heatmap = {"use": "heatmap", "metric": "m", "x": "n", "y": "arm", "where": {"stage": "after"}}
    recipe = {"stages": stages, "axes": {"n": [0, 1]}, "arms": {"a": {}, "b": {}}}
    result = pk.run(recipe | {"analyses": [heatmap | {"center": {"arm": "a", "n": 0}}]})
    assert "The colours part at 2." in result.findings[0]["caption"]
    assert "facet" not in result.findings[0]["spec"]


def test_a_tick_gives_its_setting_unrounded():
    def level(cell):
        yield {"metric": "m", "value": 20 + cell.inputs["beta"] * 100}

    stage = {"probes": [level], "inputs": {"beta": {"sweep": [0.95, 0.999]}}}
    analysis = {"use": "response", "metric": "m", "x": "beta"}
    assert ">0.999</text>" in drawn({"stages": {"s": stage}, "analyses": [analysis]})[1].svg


@pytest.mark.slow
def test_a_crowded_line_has_every_mean_and_some_intervals():
    def scattered(cell):
        for x in range(600):
            for example, group in enumerate("aabcd"):
                value = x + (example + x % 3) ** 2
                yield {"metric": "m", "value": value, "x": x, "example": example, "group": group}

    recipe = {"stages": {"s": {"probes": [scattered]}}}
    rows, _ = drawn(recipe | {"analyses": [{"use": "response", "metric": "m", "x": "x"}]})
    points = {row["at"]: row for row in rows}
    assert len(points) == 600
    for x, point in points.items():
        first, second, *others = (x + (example + x % 3) ** 2 for example in range(5))
        assert point["value"] == pytest.approx(((first + second) / 2 + sum(others)) / 4)
        assert point["n"] == 4
    assert 90 < sum(point["low"] is not None for point in points.values()) < 110
