"""Charts: what their marks say, how they are saved, and how they are dressed for a paper."""

import csv
import io
import re
from html import unescape

import pytest
from PIL import Image
from scipy import stats

import probekit as pk
from probekit.report.figures import in_notebook

LONG = "a control whose name goes on for much longer than any legend would like it to go on"
NOISE = [0.3, -1.2, 0.9, 2.4, -0.7, 0.1]


def score(cell):
    for number, noise in enumerate(NOISE):
        gain = cell.inputs["gain"] * cell.inputs.get("dose", 0) * (1 + number / 10)
        yield {"metric": "score", "example": number, "value": 1000.121 + noise + gain}


def recipe(**more):
    arms = {
        LONG: {"gain": 0},
        "weak": {"gain": 0.1, "dose": "$dose"},
        "=strong": {"gain": 0.2, "dose": "$dose"},
    }
    return {
        "stages": {"s": {"probes": [score]}},
        "axes": {"dose": [1, 2]},
        "arms": {name: {"set": {"stages.s.inputs": each}} for name, each in arms.items()},
        "analyses": [{"use": "response", "metric": "score", "x": "dose", "title": "Doses"}],
    } | more


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    claim = {"says": "It works", "metric": "score", "left": {"arm": "weak", "dose": 2}}
    claims = [claim | {"is": "above", "right": right} for right in ({"arm": LONG}, 2000)]
    return pk.run(recipe(claims=claims), tmp_path_factory.mktemp("out"))


def tooltips(figure):
    return [unescape(each) for each in re.findall("(?s)<title>(.*?)</title>", in_notebook(figure))]


def test_in_a_notebook_each_x_of_a_line_says_every_series(result):
    values = [1000.121 + noise + 0.2 * (1 + number / 10) for number, noise in enumerate(NOISE)]
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    _, second = (text.splitlines() for text in tooltips(result.figures["Doses"]))
    assert [line.partition(";")[0] for line in second] == [
        f"series: {name}" for name in ("weak", "=strong", LONG)
    ]
    assert second[0] == (
        f"series: weak; dose: 2; score: {sum(values) / 6:.7g}; "
        f"95% low: {low:.6g}; 95% high: {high:.6g}; examples: 6"
    )


def test_bars_that_would_overlap_are_moved_apart_and_no_label_is_cut(result):
    svg = result.figures["Doses"].svg
    bars = re.findall(r'<line [^>]*rule mark" transform="translate\(([\d.]+)', svg)
    bars = [x for x in bars if 0 < float(x) < 100]  # those at the first dose
    assert len(bars) == 2 and abs(float(bars[0]) - float(bars[1])) >= 4
    assert "…" not in svg and " ".join(re.findall("<tspan[^>]*>(.*?)</tspan>", svg)) == LONG


@pytest.mark.parametrize(("minus", "steps"), [(LONG, 2), ({"dose": 1}, 1)])
def test_the_difference_from_a_control_has_the_paired_interval(result, minus, steps):
    figure = pk.figure(result, "response", metric="score", x="dose", minus=minus)
    rows = csv.DictReader(io.StringIO(figure.csv.lstrip("\ufeff")))
    [row] = [each for each in rows if (each["series"], each["dose"]) == ("'=strong", "2")]
    gains = [0.2 * steps * (1 + number / 10) for number in range(6)]
    [value] = [float(v) for k, v in row.items() if k.startswith("score − ")]
    expected = [sum(gains) / 6, *stats.ttest_1samp(gains, 0).confidence_interval()]
    assert [value, float(row["95% low"]), float(row["95% high"])] == pytest.approx(expected)
    tiles = pk.figure(result, "heatmap", metric="score", x="dose", y="arm", minus=minus)
    assert any(each.endswith(f": {sum(gains) / 6:.6g}") for each in tooltips(tiles))


def test_an_arm_keeps_its_colour_and_the_grid_stays_when_the_control_is_taken_off(result):
    plain, less = (
        pk.figure(result, "response", metric="score", x="dose", minus=each).svg
        for each in (None, LONG)
    )
    line = r'line mark"[^>]*stroke="(#\w+)"'
    assert re.findall(line, plain) == re.findall(line, less) != []
    assert plain.count("role-axis-grid") == less.count("role-axis-grid") == 2


def test_a_recipe_sets_labels_size_and_formats_and_python_may_change_them(tmp_path):
    figures = {"formats": ["pdf", "csv"], "labels": {"score": "Score (nats)", LONG: 'None "x"'}}
    figures["charts"] = {"Doses": {"width": "3.25in", "height": "5cm", "legend": "top"}}
    figure = pk.run(recipe(figures=figures), tmp_path).figures["Doses"]
    assert ">Score (nats)</text>" in figure.svg and 'None "x"</text>' in unescape(figure.svg)
    pdf = (tmp_path / "figures" / "01-doses.pdf").read_bytes()
    box = [float(each) for each in re.search(rb"/MediaBox \[(.*?)\]", pdf)[1].split()]
    assert box[2:] == pytest.approx([3.25 * 72, 5 / 2.54 * 72], abs=1)
    assert (tmp_path / "figures" / "01-doses.csv").read_text().startswith("series,dose,score,")
    figure.styled(width=300, labels={"dose": "Dose"}).save(tmp_path / "mine.svg")
    saved = (tmp_path / "mine.svg").read_text()
    assert 'width="300"' in saved and ">Dose</text>" in saved and "Score (nats)" in saved
    with pytest.raises(pk.InputError, match='Did you mean "width"'):
        figure.styled(widht=3)
    with pytest.warns(UserWarning, match='no chart "Dosis"'):
        pk.run(recipe(figures={"charts": {"Dosis": {}}}), tmp_path)
    assert not list(tmp_path.glob("figures/*.pdf"))


@pytest.mark.slow
def test_the_page_tells_what_was_found_and_saves_its_chart_by_keyboard(result, browse):
    with browse(result.folder / "report.html") as page:
        summary = page.inner_text("#summary")
        assert "The axis dose takes the values 1 and 2." in summary
        assert "The results support 1 of 2 claims: “It works”. They refute 1 of 2" in summary
        assert page.locator(".sides").all_inner_texts() == [
            "1000.67 against 1000.42",
            "1,001 against 2,000",
        ]
        saved = {}
        for kind in ("svg", "png", "csv"):
            page.keyboard.press("Tab")
            with page.expect_download() as download:
                page.keyboard.press("Enter")
            assert download.value.suggested_filename == f"figure-1-doses.{kind}"
            saved[kind] = download.value.path().read_bytes()
        width = float(re.search(rb'<svg[^>]* width="([\d.]+)"', saved["svg"])[1])
        picture = Image.open(io.BytesIO(saved["png"]))
        assert picture.width == 2 * width and (37, 99, 176) in {
            c[:3] for _, c in picture.getcolors(10**6)
        }
        assert saved["csv"].decode().splitlines() == result.figures["Doses"].csv.splitlines()
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.emulate_media(color_scheme="dark")
        page.locator("figure").scroll_into_view_if_needed()
        assert (
            Image.open(io.BytesIO(page.screenshot())).convert("L").resize((1, 1)).getpixel((0, 0))
            < 60
        )


@pytest.mark.slow
def test_one_of_several_charts_is_shown_and_the_address_keeps_which(tmp_path, browse):
    import altair as alt

    def several(result):
        charts = {
            n: alt.Chart(alt.Data(values=[{"n": f"<b>{n}"}])).mark_text().encode(text="n:N")
            for n in "abc"
        }
        yield pk.Charts("Letters", "Letter", charts, start="b")

    pk.run(recipe(analyses=[several]), tmp_path)
    with browse(tmp_path / "report.html") as page:
        assert page.locator("figure:visible").text_content() == "<b>b"
        page.get_by_label("b", exact=True).press("ArrowRight")
        page.reload()
        assert page.locator("figure:visible").text_content() == "<b>c"
        with page.expect_download() as download:
            page.get_by_text("CSV").click()
        assert download.value.path().read_text().split() == ["n", "<b>c"]


def by_kind(cell):
    for example in cell.examples:
        value = cell.inputs["dose"] * example["size"] + len(cell.inputs["word"])
        yield {"metric": "score", "example": example["id"], "value": value}


def test_zipped_axes_make_one_line_and_one_unit_and_a_kept_column_can_be_pooled():
    stage = {"probes": [by_kind], "keep": "kind", "inputs": {"dose": "$dose", "word": "${word}_"}}
    claim = {"says": "Positive", "metric": "score", "is": "above", "right": 0, "over": "dose"}
    data = [{"text": "x", "kind": kind, "size": n} for n, kind in enumerate("abab")]
    axes = {"axes": {"dose": [1, 2], "word": ["a", "bb"]}, "zip": [["dose", "word"]]}
    result = pk.run({"data": data, "stages": {"s": stage}, "claims": [claim], **axes})
    assert result.claims[["estimate", "n"]].to_numpy().tolist() == [[4.75, 2]]

    def drawn(**options):
        table = pk.figure(result, "response", metric="score", x="dose", **options).csv
        return [(r["series"], float(r["score"])) for r in csv.DictReader(io.StringIO(table))]

    assert sorted(drawn()) == [("kind a", 3), ("kind a", 5), ("kind b", 4), ("kind b", 7)]
    assert drawn(pool="kind") == [("main", 3.5), ("main", 6)]
    with pytest.raises(pk.InputError, match="takes columns of the data"):
        drawn(pool="word")


def test_a_legend_under_a_narrow_figure_has_one_column(result):
    def rows(width):
        labels = {LONG: "The unedited control", "weak": "The weaker treatment"}
        svg = result.figures["Doses"].styled(width=width, legend="bottom", labels=labels).svg
        entry = r',([\d.]+)\)"><path class="background"[^>]*/><g><g class="mark-symbol'
        return len(set(re.findall(entry, svg)))

    assert (rows("3in"), rows("7in")) == (3, 1)
