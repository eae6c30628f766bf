"""What the marks of anyone's chart say, and what its CSV holds."""

import io
import re
from html import unescape

import altair as alt
import pandas as pd
import pytest
import vl_convert

import probekit as pk
from probekit.report import rendering
from probekit.report.figures import figure_of, in_notebook
from probekit.report.findings import as_data
from probekit.report.style import Styles

ROWS = pd.DataFrame(
    {"arm": arm, "kind": kind, "x": x, "y": x * gain + shift, "unshown": "secret"}
    for arm, gain in (("a", 1.5), ("b", -2.25))
    for kind, shift in (("raw", 0), ("centred", 100))
    for x in (1, 2, 4)
)
RAW = ROWS[ROWS["kind"] == "raw"]
LINE = alt.Chart(ROWS).mark_line(point=True).encode(x="x:Q", y="y:Q", color="arm:N")
IN_PANELS = {
    "column": LINE.encode(column="kind:N"),
    "wrapped": LINE.encode(facet=alt.Facet("kind:N", columns=1)),
    "facet": LINE.facet(row="kind:N"),
    "own data": alt.hconcat(*(LINE.properties(data=own) for _, own in ROWS.groupby("kind"))),
    "filtered": alt.vconcat(
        *(LINE.transform_filter(alt.datum.kind == kind) for kind in ("raw", "centred"))
    ),
    "zoomable": LINE.encode(row="kind:N").interactive(),
    "names along x": LINE.encode(alt.X("x:N", sort="-y"), column="kind:N"),
}


def figure(chart, **more):
    return figure_of(as_data(pk.Chart("Title", chart, **more)), Styles())


def tooltips(shown):
    texts = re.findall("(?s)<title>(.*?)</title>", in_notebook(shown))
    return [unescape(text).splitlines() for text in texts]


def records(table):
    return sorted(sorted(row.items()) for row in table.to_dict("records"))


def saved(shown):
    return pd.read_csv(io.StringIO(shown.csv))


@pytest.mark.parametrize("chart", IN_PANELS.values(), ids=IN_PANELS)
def test_a_chart_without_fields_has_those_that_it_encodes(chart):
    shown, expected = figure(chart), ROWS.drop(columns="unshown")
    assert records(saved(shown)) == records(expected)
    said = [[dict(p.split(": ") for p in row.split("; ")) for row in at] for at in tooltips(shown)]
    in_words = expected.assign(x=expected["x"].astype(str), y=expected["y"].map("{:g}".format))
    assert sorted(records(pd.DataFrame(at)) for at in said) == sorted(
        records(at) for _, at in in_words.groupby(["kind", "x"])
    )


@pytest.mark.parametrize("chart", IN_PANELS.values(), ids=IN_PANELS)
def test_making_a_line_pointable_changes_no_pixel(chart, monkeypatch):
    pointable = figure(chart).png
    monkeypatch.setattr(rendering, "tag", lambda spec, meaning: None)
    assert figure(chart).png == pointable


def test_stated_fields_leave_out_guides_and_what_only_places_a_mark():
    zones = pd.DataFrame(
        {"name": ["good", "bad"], "from": [0.25, 2], "start": [0, 1], "end": [1, 2]}
    )
    bars = alt.Chart(zones).mark_rect().encode(x="start:Q", x2="end", y="name:N")
    guide = alt.Chart(pd.DataFrame({"start": [1.5], "why": ["native"]})).encode(x="start:Q")
    chart = bars + guide.mark_rule() + guide.mark_point().encode(tooltip="why:N")
    shown = figure(chart, fields={"name": "zone", "from": "least scale"})
    assert shown.csv.splitlines() == ["zone,least scale", "good,0.25", "bad,2.0"]
    assert tooltips(shown) == [
        ["zone: good; least scale: 0.25"],
        ["zone: bad; least scale: 2"],
        ["why: native"],
    ]


def test_numbers_that_an_axis_relabels_are_not_told_as_if_they_were_its_values():
    axis = alt.Axis(labelExpr="['small', 'medium', '', 'large'][datum.value - 1]")
    dots = alt.Chart(RAW).mark_point().encode(alt.X("x:Q", title="size", axis=axis), y="y:Q")
    assert list(saved(figure(dots))) == ["y"]


def test_a_chart_that_computes_its_marks_says_what_it_computed():
    bars = alt.Chart(RAW[["arm", "y"]]).mark_bar().encode(x="arm:N", y="mean(y):Q")
    assert tooltips(figure(bars)) == [["arm: a; Mean of y: 3.5"], ["arm: b; Mean of y: −5.25"]]
    doubled = alt.Chart(RAW[:1]).transform_calculate(y="2 * datum.y").mark_point().encode(y="y:Q")
    assert tooltips(figure(doubled)) == [["y: 3"]]


def test_equal_rows_are_each_saved_unless_layers_draw_the_same_one():
    marks = pd.DataFrame({"arm": "a", "correct": [1] * 9 + [0]})
    mean = alt.Chart(marks).mark_bar().encode(x="arm:N", y="mean(correct):Q")
    assert saved(figure(mean))["correct"].mean() == 0.9
    stacked = mean.encode(y="correct:Q")
    fewer = stacked.properties(data=marks[:4])
    assert saved(figure(stacked + fewer))["correct"].sum() == 9
    assert saved(figure(stacked | fewer))["correct"].sum() == 13
    assert saved(figure(stacked | mean))["correct"].sum() == 9


def test_rows_that_a_filter_drops_are_not_saved():
    shown = figure(LINE.transform_filter(alt.datum.y > 100))
    assert sorted(saved(shown)["y"]) == [101.5, 103, 106]


COMPUTING = {
    "mean": alt.Chart(RAW).mark_bar().encode(x="arm:N", y="mean(y):Q"),
    "bins": alt.Chart(RAW).mark_bar().encode(alt.X("y:Q", bin=True), y="count()", color="arm:N"),
    "calculated": LINE.transform_calculate(z="2 * datum.y").encode(x="z:Q"),
    "boxes": alt.Chart(RAW).mark_boxplot().encode(x="arm:N", y="y:Q"),
    "errors": alt.Chart(RAW).mark_errorbar().encode(x="arm:N", y="y:Q"),
}


@pytest.mark.parametrize("chart", COMPUTING.values(), ids=COMPUTING)
def test_a_chart_that_computes_saves_only_the_columns_that_it_reads(chart):
    assert list(saved(figure(chart))) == ["arm", "y"]


def test_marks_that_would_be_misdescribed_say_nothing():
    dated = alt.Chart(RAW.assign(day="2024-01-05")).mark_bar()
    by_month = dated.encode(x="month(day):O", y="sum(y):Q")
    for chart in (COMPUTING["boxes"], COMPUTING["errors"], by_month):
        assert tooltips(figure(chart)) == []


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"fields": {"arm": "arm", "knd": "kind"}}, 'no column "knd". Did you mean "kind"'),
        ({"fields": ["arm"]}, "must be a mapping"),
        ({"parts": "arm"}, "must be a list"),
    ],
)
def test_fields_that_fit_no_row_are_refused(more, message):
    with pytest.raises(pk.InputError, match=message):
        figure(LINE, **more)


def test_a_text_that_looks_like_a_tag_or_turns_the_direction_is_only_text():
    names = ["probekit:[true,0,0]", "\u202eab", "</svg><b>"]
    dots = alt.Chart(pd.DataFrame({"name": names})).mark_point().encode(y="name:N")
    spelt = [f"name: {name}".replace("\u202e", "<U+202E>") for name in names]
    assert tooltips(figure(dots)) == [[text] for text in spelt]
    assert "<b>" not in in_notebook(figure(dots))


@pytest.mark.parametrize("names", [["zebra", "constructor", "ant"], list(map(str, range(3000)))])
def test_an_axis_follows_a_list_of_any_names_and_length(names):
    dots = alt.Chart(pd.DataFrame({"name": sorted(names)})).mark_point()
    svg = figure(dots.encode(alt.X("name:N", sort=names, title=None))).svg
    assert re.findall("<text[^>]*>(.*?)</text>", svg) == names


def test_a_label_of_many_lines_keeps_its_ends_and_its_mark_says_all_of_it():
    long = "First " + "and more " * 200 + "last"
    shown = figure(alt.Chart(pd.DataFrame({"name": [long]})).mark_point().encode(y="name:N"))
    lines = re.findall("<tspan[^>]*>(.*?)</tspan>", shown.svg)
    assert len(lines) == 3 and lines[0].startswith("First") and lines[-1].endswith("last")
    assert tooltips(shown) == [[f"name: {long}"]]


def test_a_wide_chart_is_narrowed_unless_its_width_was_stated():
    panels = LINE.properties(width=500, height=80).facet(facet="kind:N", columns=2)

    def width(svg):
        return float(re.search(r'width="([\d.]+)"', svg)[1])

    assert width(vl_convert.vegalite_to_svg(panels.to_dict())) > 1000
    assert width(figure(panels).svg) < 750
    assert width(figure(panels).styled(width=500).svg) > 1000
