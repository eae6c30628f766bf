import pytest

import probekit as pk
import sweeps
from probekit_basics.decoding.reading import ChangedOutputs, Outputs
from probekit_basics.decoding.zones import CategoryFocus, Zones

GRID = [0, 0.125, 0.25, 0.375, 0.5, 0.625, 0.707, 0.8, 1]
PUBLISHED = {  # the TreeHeap study's formed %, and the zones that it reports
    ("native", 5): ([80, 75, 85, 95, 100, 100, 95, 85, 75], "0.375 to 0.707"),
    ("native", 6): ([80, 70, 90, 100, 100, 95, 95, 75, 55], "0.25 to 0.707"),
    ("native", 7): ([85, 95, 95, 100, 100, 100, 90, 85, 30], "0.125 to 0.707"),
    ("bypass", 5): ([95, 95, 100, 100, 85, 85, 80, 80, 55], "0 to 0.375 (touches the low edge)"),
    ("bypass", 6): ([95, 100, 95, 95, 95, 80, 75, 50, 45], "0 to 0.5 (touches the low edge)"),
    ("bypass", 7): ([100, 100, 95, 100, 95, 90, 90, 60, 40], "0 to 0.707 (touches the low edge)"),
}


def twenty(formed=20, empty=0, exact=20):
    return [
        {"output": "a", "formed": n < formed, "eos": n < formed, "empty": n < empty, "loop": 0}
        | {"exact": n < exact}
        for n in range(20)
    ]


def along(*outputs, **others):
    return [({"scale": scale} | others, each) for scale, each in enumerate(outputs)]


def table(analysis, result):
    return next(each for each in analysis.analyse(result) if isinstance(each, pk.Table)).frame


def test_the_published_table_gives_the_six_published_zones():
    cells = [
        ({"kup": kup, "depth": depth, "scale": scale}, twenty(share // 5))
        for (kup, depth), (shares, _) in PUBLISHED.items()
        for scale, share in zip(GRID, shares, strict=True)
    ]
    found = table(Zones(knob="scale"), sweeps.result(["kup", "depth", "scale"], cells))
    expected = {f"kup {kup}, depth {depth}": zone for (kup, depth), (_, zone) in PUBLISHED.items()}
    assert dict(zip(found["cells"], found["focal zone"], strict=True)) == expected


@pytest.mark.parametrize(
    ("outputs", "zone"),
    [
        ([twenty(empty=1)] * 3, "0 to 2 (the whole grid)"),
        ([twenty(empty=2)] * 3, "none"),
        ([twenty(), twenty(), twenty(17), twenty()], "none"),
        ([twenty(), twenty(), None, twenty(), twenty()], "none"),  # a failed cell is no bridge
        (
            [*[twenty()] * 3, twenty(0), *[twenty(18)] * 3],
            "0 to 2 (touches the low edge); 4 to 6 (touches the high edge)",
        ),
    ],
)
def test_a_zone_is_three_neighbouring_stable_settings(outputs, zone):
    found = table(Zones(knob="scale"), sweeps.result(["scale"], along(*outputs)))
    assert found["focal zone"].item() == zone


def test_the_quality_zone_is_measured_against_the_unedited_cell():
    native = along(*(twenty(exact=n) for n in (18, 19, 20, 19, 3)), kup="native")
    bypass = along(*[twenty(exact=10)] * 5, kup="bypass")
    analysis = Zones(knob="scale", native={"scale": 2, "kup": "native"})
    found = table(analysis, sweeps.result(["scale", "kup"], native + bypass))
    assert found["quality zone"].tolist() == ["1 to 3", "none"]


@pytest.mark.parametrize(
    ("exact", "said"),
    [
        ([20, 20, 20, 20, 3], "quality holds from 1 to 3; form holds from 0 to 4"),
        ([3, 3, 3, 20, 3], "quality holds from 1 to 4 (but has no zone with kup bypass); form"),
    ],
)
def test_the_verdict_gives_the_range_that_is_good_in_every_line(exact, said):
    native = along(*(twenty(exact=n) for n in (3, 20, 20, 20, 20)), kup="native")
    bypass = along(*(twenty(exact=n) for n in exact), kup="bypass")
    analysis = Zones(knob="scale", native={"scale": 2, "kup": "native"})
    verdict = next(iter(analysis.analyse(sweeps.result(["scale", "kup"], native + bypass))))
    assert verdict.title == "The good range of scale" and verdict.verdict.startswith(said)


def test_zones_that_do_not_meet_give_no_good_range():
    low = along(*(twenty(n) for n in (20, 20, 20, 0, 0, 0)), kup="native")
    high = along(*(twenty(n) for n in (0, 0, 0, 20, 20, 20)), kup="bypass")
    verdict = next(iter(Zones(knob="scale").analyse(sweeps.result(["scale", "kup"], low + high))))
    assert verdict.verdict == "form holds in zones that share no setting"


def test_the_native_cell_may_be_an_arm_without_the_knob():
    cells = [
        ({"arm": "plain"}, twenty(exact=10)),
        *along(*(twenty(exact=n) for n in (9, 10, 12, 10))),
    ]
    found = table(Zones(knob="scale", native={"arm": "plain"}), sweeps.result(["scale"], cells))
    assert found["quality zone"].item() == "1 to 3 (touches the high edge)"


def test_a_native_score_of_zero_gives_no_quality_zone():
    result = sweeps.result(["scale"], along(*[twenty(exact=0)] * 3))
    assert (
        "undefined"
        in table(Zones(knob="scale", native={"scale": 1}), result)["quality zone"].item()
    )


def peaked(best_of_each, width=0.0):
    def outputs(scale):
        return [
            {"output": "a", "category": f"k{n}", "char_f2": -max(abs(scale - best), width)}
            for n, best in enumerate(best_of_each)
        ]

    return sweeps.result(["scale"], [({"scale": scale}, outputs(scale)) for scale in GRID])


@pytest.mark.parametrize(
    ("best", "spread", "focus"),
    [
        ([0.625, 0.625, 0.8, 1, 1], 0.375, "not shared"),
        ([0.707, 0.707, 0.8, 0.8, 1], 0.093, "shared"),
    ],
)
def test_the_interquartile_ranges_are_the_published_ones(best, spread, focus):
    found = table(CategoryFocus(knob="scale"), peaked(best)).iloc[0]
    assert (found["IQR"], found["focus"]) == (pytest.approx(spread), focus)


def test_a_tie_goes_to_the_setting_nearest_native_and_is_shown():
    found = table(CategoryFocus(knob="scale", native={"scale": 0.707}), peaked([0.25, 1], 0.13))
    assert found.loc[0, ["k0", "k1"]].tolist() == ["0.375 (tie: 0.125 to 0.375)", "1"]


def test_changed_outputs_are_counted_against_the_twin_of_the_same_seed_and_setting():
    def cell(kup, scale, seed, *texts):
        return {"kup": kup, "scale": scale, "seed": seed}, [{"output": text} for text in texts]

    cells = [
        *(cell("native", 0, 0, "a", "b"), cell("bypass", 0, 0, "a", "x")),
        *(cell("native", 0, 1, "c", "d"), cell("bypass", 0, 1, "c", "d")),
        *(cell("native", 1, 0, "e", "f"), cell("bypass", 1, 0, "a", "b")),
        ({"kup": "native", "scale": 1, "seed": 1}, None),
        cell("bypass", 1, 1, "y", "z"),
    ]
    analysis = ChangedOutputs(native={"kup": "native"}, knob="scale")
    verdict, counts = analysis.analyse(sweeps.result(["kup", "scale"], cells))
    assert verdict.verdict == "3 of 6"
    assert counts.frame.iloc[0].tolist() == ["kup bypass", "1 of 4", "2 of 2"]


@pytest.mark.parametrize(
    ("analysis", "message"),
    [
        (Zones(knob="scal"), 'no axis "scal". Did you mean "scale"'),
        (Zones(knob="kup"), "axis of numbers"),
        (Zones(knob="scale", native={"scale": 0.7}), "No cell has scale 0.7"),
        (Zones(knob="scale", native={"scale": 1}, score="bleu"), 'no "bleu"'),
        (Zones(knob="scale", stage="other"), "must name a generate stage"),
        (Outputs(native={"kup": "nativ"}), 'Did you mean "native"'),
    ],
)
def test_a_wrong_option_is_named(analysis, message):
    result = sweeps.result(["scale", "kup"], along(twenty(), twenty(), kup="native"))
    with pytest.raises(pk.InputError, match=message):
        list(analysis.analyse(result))
