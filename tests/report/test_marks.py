"""Pointing at each mark of the general charts in real browsers, and saving their numbers."""

import math

import pandas as pd
import pytest
from scipy import stats

import probekit as pk
import small
from report import pointing

pytestmark = pytest.mark.slow
NOISE = [20.3, 18.8, 20.9, 22.4, 19.3, 20.1]


def score(cell):
    dose, layer = cell.inputs.get("dose", 0), cell.inputs.get("layer", 0)
    if (dose, layer) == (4, 1):
        raise ValueError("this cell fails")
    for number, noise in enumerate(NOISE):  # the layers' lines lie on each other at the first dose
        yield {"metric": "score", "example": number, "value": noise + dose + layer * (dose - 1) / 7}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    inputs = {"dose": {"sweep": [1, 2, 4]}, "layer": {"sweep": [0, 1]}}
    dosed = {"metric": "score", "where": {"arm": "dosed"}}
    recipe = {
        "stages": {"s": {"probes": [score]}},
        "arms": {"control": {}, "dosed": {"set": {"stages.s.inputs": inputs}}},
        "analyses": [
            {"use": "response", "metric": "score", "x": "dose", "title": "Lines", "units": True},
            {"use": "response", "metric": "score", "title": "Dots"},
            {"use": "heatmap", "x": "dose", "y": "layer", "title": "Tiles", **dosed},
            {"use": "overview", "metrics": ["score"]},
        ],
    }
    with pytest.warns(UserWarning, match="1 of 7 cells failed"):
        return pk.run(recipe, tmp_path_factory.mktemp("swept"))


def points(result):
    """Each cell's mean and t interval, from the stored rows."""
    stored = pd.read_csv(result.folder / "metrics.csv")
    for _, rows in stored.groupby("cell", sort=False):
        low, high = stats.ttest_1samp(rows["value"], 0).confidence_interval()
        numbers = {"score": rows["value"].mean(), "95% low": low, "95% high": high, "examples": 6}
        yield rows.iloc[0], numbers


def same(found, expected):
    """Rows as dicts, in any order, to the six digits that are shown."""

    def rounded(rows):
        kept = ({k: v for k, v in row.items() if not pd.isna(v)} for row in rows)
        return sorted(
            sorted((k, v if isinstance(v, str) else f"{v + 0.0:.6g}") for k, v in row.items())
            for row in kept
        )

    assert rounded(found) == rounded(expected)


def check(tab, title, steps):
    """`steps`: the rows that belong together, in the chart's order."""
    figure = pointing.figure_titled(tab, title)
    rows = pointing.distinct(steps)
    same(pointing.distinct(pointing.at_each_mark(tab, figure)), rows)
    by_key = pointing.at_each_key(tab, figure)
    assert len(by_key) == len(steps)
    for found, expected in zip(by_key, steps, strict=True):
        same(found, expected)
    same(pointing.saved(tab, title).to_dict("records"), rows)


def test_lines_dots_tiles_and_tables_give_the_stored_numbers(swept, visit):
    (_, level), *dosed = points(swept)
    level = {"series": "control"} | level
    lines = [
        {"series": f"dosed, layer {row['layer']:g}", "dose": row["dose"]} | numbers
        for row, numbers in dosed
    ]
    at_doses = [[level, *(row for row in lines if row["dose"] == dose)] for dose in (1, 2, 4)]
    dots = [
        {"series": f"dose {row['dose']:g}, layer {row['layer']:g}", "arm": "dosed"} | numbers
        for row, numbers in dosed
    ]
    tiles = [{"layer": r["layer"], "dose": r["dose"], "score": n["score"]} for r, n in dosed]
    with visit(swept.folder / "report.html") as tab:
        check(tab, "Lines", at_doses)
        check(tab, "Dots", [[row] for row in (level | {"arm": "control"}, *dots)])
        check(tab, "Tiles", [[row] for row in tiles])
        means = pointing.saved(tab, "Last values")["mean"].tolist()
        assert means == pytest.approx([row["score"] for row in (level, *lines)])


def test_anywhere_over_a_line_chart_gives_the_nearest_x(swept, visit):
    ticks = """(figure) => {
      document.querySelector(figure).scrollIntoView({ block: "center" });
      const labels = document.querySelector(`${figure} .role-axis-label`).children;
      return [...labels].map((label) => label.getBoundingClientRect()).map((b) => [b.x + b.width / 2, b.y]);
    }"""
    with visit(swept.folder / "report.html") as tab:
        places = tab.evaluate(ticks, pointing.figure_titled(tab, "Lines"))
        (first, bottom), _, (last, _) = places
        for dose in (0.95, 1.4, 1.6, 2.9, 3.1, 4.05):
            for height in (20, 270):
                tab.move(first + (last - first) * (dose - 1) / 3, bottom - height)
                nearest = min((1, 2, 4), key=lambda known: abs(known - dose))
                assert {row.get("dose") for row in pointing.shown(tab)} == {nearest, None}


def trained(folder, seeds):
    freeze = {"use": "freeze", "parameters": "*", "after_steps": 8}
    arms = {"control": {}, "frozen": {"interventions": [freeze]}}
    curves = {"use": "curves", "metrics": ["held_out"], "title": "Curves"}
    return pk.run(small.recipe(arms=arms, seeds=seeds, analyses=[curves]), folder)


def curve_rows(result, suffix=""):
    stored = pd.read_csv(result.folder / "metrics.csv").query("metric == 'held_out'")
    seeds = stored.dropna(subset="step").groupby(["arm", "step", "seed"])["value"].mean()
    for (arm, step), values in seeds.groupby(["arm", "step"]):
        names = {"metric": "held_out", "step": step, "series": arm + suffix}
        ends = {"lowest seed": values.min(), "highest seed": values.max()}
        yield names | {"mean": values.mean(), **ends, "seeds": len(values)}


def test_curves_of_runs_with_other_seeds_are_told_apart_and_give_their_own_values(tmp_path, visit):
    runs = trained(tmp_path / "a", [0, 1, 2]), trained(tmp_path / "b", [3, 4])
    pk.compare(*runs).save(tmp_path / "both.html")
    rows = [*curve_rows(runs[0], ", run a"), *curve_rows(runs[1], ", run b")]
    with visit(tmp_path / "both.html") as tab:
        assert "means over 2 to 3 seeds" in tab.texts(".is-chart .caption")[0]
        figure = pointing.figure_titled(tab, "Curves")
        found = pointing.distinct(pointing.at_each_mark(tab, figure))
        same([row for row in found if "series" in row], rows)
        same([r for r in found if "series" not in r], [{"intervention": "freeze", "after step": 8}])
        same(pointing.saved(tab, "Curves").to_dict("records"), rows)
        strokes = tab.evaluate(
            """() => [...document.querySelectorAll('[aria-roledescription="line mark"]')]
              .map((line) => line.getAttribute("stroke"))"""
        )
        colours = [[int(stroke[at : at + 2], 16) for at in (1, 3, 5)] for stroke in strokes]
        assert len(colours) == 4
        assert min(math.dist(a, b) for n, a in enumerate(colours) for b in colours[:n]) > 80


def test_in_a_narrow_window_no_text_is_small_or_cut_and_everything_has_a_name(swept, visit):
    texts = """() => [...document.querySelectorAll("figure text:not(:empty)")].map((text) => [
      parseFloat(text.getAttribute("font-size")) * text.ownerSVGElement.getScreenCTM().a,
      text.closest("figure").getBoundingClientRect().right - text.getBoundingClientRect().right,
    ])"""
    with visit(swept.folder / "report.html") as tab:
        tab.resize(800, 900)
        sizes, room = zip(*tab.evaluate(texts), strict=True)
        assert min(sizes) > 9.99 and min(room) > -1
        names = tab.evaluate(
            """() => [...document.querySelectorAll("figure, table")].map((one) => one.ariaLabel)"""
        )
        assert all(names) and {"Lines", "Last values"} <= set(names)
