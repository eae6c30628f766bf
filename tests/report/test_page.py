import csv
import json

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from scipy import stats

import probekit as pk
import small

HOSTILE = "</script><img src=x onerror=alert(1)> <s>[bold]\x1b[2J 中文"
FORMULA = "=HYPERLINK(1)"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def words(result):
        yield pk.Table(HOSTILE, pd.DataFrame({HOSTILE: [HOSTILE]}), HOSTILE)
        yield pk.Verdict(HOSTILE, HOSTILE)

    def raises(x, context):
        raise ValueError(HOSTILE)

    jitter = {"use": small.Jitter, "site": "mlp", "size": {"sweep": [1, 2, 8]}, "after_passes": 1}
    recipe = small.recipe(
        question=HOSTILE,
        seeds=[0, 1, 2],
        arms={
            FORMULA: {},
            "<b>中文</b>": {"interventions": [jitter]},
            "broken": {"interventions": [{"use": raises, "site": "mlp"}]},
        },
        claims=[
            {
                "says": HOSTILE,
                "metric": "held_out",
                "left": {"arm": FORMULA},
                "is": "above",
                "right": 0,
            }
        ],
        analyses=[{"use": "overview", "metrics": "held_out"}, words],
    )
    out = tmp_path_factory.mktemp("out")
    with pytest.warns(UserWarning, match="3 of 15 cells failed"):
        pk.run(recipe, out)
    return out


def test_the_folder_holds_what_the_format_promises(folder):
    run = json.loads((folder / "run.json").read_text())
    assert run["format"] == 1 and run["versions"]["torch"] and run["data"][0]["digest"]
    assert {"id", "arm", "seed", "status", "seconds", "fires"} <= set(run["cells"][0])
    assert {"says", "verdict", "estimate", "low", "high", "over", "n"} <= set(run["claims"][0])
    assert run["cells"][3]["fires"] == {"fit": {"jitter": {"mlp": 8 + 2}}}  # steps, and probes
    columns = "cell arm seed stage step example group metric value low high size tensor"
    assert set(columns.split()) <= set(pd.read_parquet(folder / "metrics.parquet"))
    assert sorted(file.suffix for file in (folder / "figures").iterdir()) == [
        ".png",
        ".png",
        ".svg",
        ".svg",
    ]
    assert not (folder / "work" / "forks").exists()


def test_the_spreadsheet_has_the_same_numbers_and_no_formula(folder):
    with (folder / "metrics.csv").open(encoding="utf-8-sig", newline="") as stream:
        rows = list(csv.DictReader(stream))
    assert {row["arm"] for row in rows} == {f"'{FORMULA}", "<b>中文</b>"}
    assert [float(row["value"]) for row in rows] == pk.load(folder).metrics["value"].tolist()


def test_the_charts_draw_the_mean_and_the_t_interval_of_the_rows(folder):
    result = pk.load(folder)
    values = result.metrics.query("metric == 'held_out' and size == 8 and step == 12")["value"]
    drawn = {
        title: [row for rows in figure.spec["datasets"].values() for row in rows]
        for title, figure in result.figures.items()
    }
    point = next(row for row in drawn["held_out against size"] if row["at"] == 8)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert [point[key] for key in ("value", "low", "high")] == pytest.approx(
        [values.mean(), *expected]
    )
    curves = drawn["held_out during training"]
    end = next(
        row for row in curves if row.get("series", "").endswith("size 8") and row["step"] == 12
    )
    assert [end["min"], end["mean"], end["max"]] == pytest.approx(
        [values.min(), values.mean(), values.max()]
    )
    assert {"step": 4, "text": "jitter"} in curves


def test_the_report_is_rebuilt_from_the_folder_and_the_terminal_gets_only_text(folder, probekit):
    page, metrics = (folder / "report.html").read_text(), pk.load(folder).metrics
    (folder / "report.html").unlink()
    shown = probekit("report", folder)
    assert shown.exit_code == 0
    assert "\x1b[2J" not in shown.output and "[bold]" in shown.output
    assert (folder / "report.html").read_text() == page
    assert_frame_equal(pk.load(folder).metrics, metrics)


@pytest.mark.slow
def test_the_page_shows_verdicts_failures_and_figures_with_users_text_as_text(folder, browse):
    with browse(folder / "report.html") as page:
        assert page.inner_text("h1").startswith("</script><img src=x")
        assert page.locator("img, s, b, main script").count() == 0
        assert page.inner_text(".claim .badge") == "supported"
        assert "3 of 15 cells failed" in page.inner_text("#failed")
        assert "ValueError: </script>" in page.inner_text("#failed")
        assert page.locator("figure > svg").count() == 2
        assert "<b>中文</b>, size 8" in page.locator("figure").first.text_content()


def test_a_failed_analysis_is_shown_and_the_others_go_on(tmp_path):
    analyses = [{"use": "curves", "metrics": "held_otu"}, {"use": "curves", "metrics": "held_out"}]
    with pytest.warns(UserWarning, match='Did you mean "held_out"'):
        result = pk.run(small.recipe(analyses=analyses), tmp_path)
    assert [finding["kind"] for finding in result.findings] == ["problem", "chart"]
    assert "The analysis curves failed" in (tmp_path / "report.html").read_text()


def test_a_heat_map_has_each_mean_in_its_own_square():
    def product(cell):
        yield {"metric": "m", "value": cell.inputs["a"] * 10 + cell.inputs["b"] + cell.seed}

    stage = {"probes": [product], "inputs": {"a": {"sweep": [10, 2]}, "b": {"sweep": [1, 2, 3]}}}
    analysis = {"use": "heatmap", "metric": "m", "x": "a", "y": "b"}
    [figure] = pk.run(
        {"stages": {"s": stage}, "seeds": [0, 1], "analyses": [analysis]}
    ).figures.values()
    [tiles] = figure.spec["datasets"].values()
    expected = {(str(a), str(b)): a * 10 + b + 0.5 for a in (2, 10) for b in (1, 2, 3)}
    assert {(tile["across"], tile["down"]): tile["value"] for tile in tiles} == expected
    assert figure.svg.index(">2</text>") < figure.svg.index(">10</text>")
