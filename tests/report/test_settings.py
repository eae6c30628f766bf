"""A setting is never drawn or written as another, whatever its name and however close its values."""

import io

import pandas as pd
import pytest

import probekit as pk


def run(out, name, values, analyses=(), **more):
    """The score is 100 times the rank of the value, whatever the dose."""

    def score(cell):
        if (cell.seed, cell.inputs["dose"]) == (2, 1):
            raise ValueError("this cell fails")
        rank = values.index(cell.inputs["knob"])
        for number, noise in enumerate([-1.5, 1.5]):
            yield {"metric": "score", "example": number, "value": 100 * rank + noise + cell.seed}

    inputs = {"dose": {"sweep": [0, 1]}, "knob": {"sweep": values, "as": name}}
    stages = {"s": {"inputs": inputs, "probes": [score]}}
    return pk.run({"stages": stages, "analyses": list(analyses)} | more, out)


def saved(result, use, **options):
    return pd.read_csv(io.StringIO(pk.figure(result, use, metric="score", **options).csv))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, [0, 1]) for name in ("series", "at", "across", "down", "over")),
        ("knob", [1, 1.0000001]),
        ("knob", [1 / 3, 1 / 3 + 1e-9]),
    ],
)
def test_no_chart_pools_two_settings(name, values):
    result = run(None, name, values)
    for x, y in (("dose", name), (name, "dose")):
        assert sorted(saved(result, "heatmap", x=x, y=y)["score"]) == [0, 0, 100, 100]
        assert sorted(saved(result, "response", x=x)["score"]) == [0, 0, 100, 100]
    repeated = saved(result, "response", x="dose", over=name)
    assert repeated[["score", f"values of {name}"]].values.tolist() == [[50, 2], [50, 2]]


def test_the_summary_writes_settings_as_they_were_typed(tmp_path):
    run(tmp_path, "beta", [0.99, 0.999, 0.9991, 0.999999])
    page = (tmp_path / "report.html").read_text()
    assert "the values 0.99, 0.999, 0.9991 and 0.999999." in page
    assert "to 300 (dose 0, beta 0.999999)" in page


def test_the_summary_takes_a_metric_that_the_sweep_moves_and_gives_its_control(tmp_path):
    def score(cell):
        yield {"metric": "still", "value": 7.0}
        yield {"metric": "moved", "value": 10.0 - cell.inputs.get("dose", 0)}

    dosed = {"set": {"stages.s.inputs": {"dose": {"sweep": [1, 2]}}}}
    pk.run({"stages": {"s": {"probes": [score]}}, "arms": {"plain": {}, "dosed": dosed}}, tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "moved ranges over the sweep from 8 (dosed, dose 2) to 9 (dosed, dose 1)." in page
    assert "Outside the sweep it is 10 (plain)." in page


def test_a_mean_over_fewer_seeds_says_so_and_tiles_keep_their_digits(tmp_path):
    tiles = {"use": "heatmap", "metric": "score", "x": "dose", "y": "knob", "title": "Tiles"}
    with pytest.warns(UserWarning, match="2 of 12 cells failed"):
        result = run(tmp_path, "knob", [0, 1], [tiles], seeds=[0, 1, 2])
    assert (
        "from 0.5 (dose 1, knob 0, on only 2 of 3 seeds)"
        in result.folder.joinpath("report.html").read_text()
    )
    figure = result.figures["Tiles"]
    table = pd.read_csv(io.StringIO(figure.csv))
    assert table.groupby("dose")["seeds"].max().tolist() == [3, 2]
    assert ">101</text>" in figure.svg


def test_a_shares_interval_over_seeds_stays_below_one():
    rows = pd.DataFrame({"seed": [0, 1, 2], "value": [0.9, 0.99, 1.0], "metric": "share"})
    rows = rows.assign(example=None, group=None, low=float("nan"), high=float("nan"))
    free, bounded = (pk.mean_interval(rows, scale=scale) for scale in (pk.Scale(), pk.Scale(0, 1)))
    assert free.high > 1.05
    assert bounded == pytest.approx((free.estimate, free.low, 1))
