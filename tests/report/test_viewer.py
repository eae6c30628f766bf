import re

import pytest

import probekit as pk
import sweeps
import tiny
from probekit.report.page import framed
from probekit.report.viewer.outputs import link_to_changed, render_outputs

pytestmark = pytest.mark.slow

MARKUP = '</script><img src=x onerror="throw 1"> <!-- <b>&amp;</b>'
VIEW = pk.OutputView("Outputs", "scale", {"scale": 1, "kup": "native"})


def page_of(tmp_path, *viewers):
    file = tmp_path / "page.html"
    body = "".join(render_outputs(view, result) for view, result in viewers)
    file.write_text(f'<!doctype html><meta charset="utf-8">{body}', encoding="utf-8")
    return file


def microscope():
    steps = {
        "entropy": [0.5, 2.0],
        "eos_probability": [0.0, 0.75],
        "top": [[["<s>", 0.9]], [["</s>", 0.75]]],
    }
    first = {1: "the cat sat down", 0.5: "the dog sat", 0: "so it goes so it goes so it goes"}
    second = {1: "老师买了书。", 0.5: "医生买了书。", 0: ""}
    cells = [
        (
            {"scale": scale, "kup": kup, "depth": depth},
            [
                {
                    "output": first[scale] + " deep" * (depth == 7),
                    "category": "plain",
                    "eos": scale > 0,
                },
                {"output": second[scale], "category": "中文", "char_f2": scale},
                {
                    "output": "<s>" if kup == "native" else MARKUP,
                    "input": MARKUP,
                    "category": MARKUP,
                }
                | {"steps": steps if kup == "native" else None},
            ],
        )
        for depth in (6, 7)
        for scale in (1, 0, 0.5)
        for kup in ("native", "bypass")
    ]
    return sweeps.result(["depth", "scale", "kup"], cells, ["char_f2"])


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def choose(page, menu, label):
    page.locator(f'select[aria-label="{menu}"]').select_option(label=label)


def test_outputs_run_down_the_knob_with_changes_marked_and_failures_flagged(tmp_path, browse):
    with browse(page_of(tmp_path, (VIEW, microscope()))) as page:
        page.locator(".ov-specimen").first.click()
        assert texts(page, ".ov-label") == ["0", "0.5", "1"]
        assert texts(page, ".ov-head span") == ["scale", "kup native", "kup bypass"]
        low, middle, native = page.locator(".ov-row:not(.ov-head)").all()
        assert texts(low, ".ov-flag") == ["loop", "unfinished"] * 2
        assert texts(middle, "ins") == [" dog"] * 2
        assert middle.locator("del").first.get_attribute("title") == "native:  down"
        assert (texts(native, "ins"), texts(native, ".ov-flag")) == ([], ["native"])

        choose(page, "depth", "7")  # which has a native output of its own
        assert texts(page, ".ov-text")[-1] == "the cat sat down deep"
        assert texts(middle, "ins") == [" dog"] * 2

        choose(page, "category", "中文")
        assert texts(page, ".ov-count") == ["1 of 3 examples, 6 of 36 outputs"]
        assert (texts(low, ".ov-flag"), texts(middle, "ins")) == (["empty"] * 2, ["医生"] * 2)
        assert "char_f2 0.5" in middle.text_content()


def test_filters_narrow_the_outputs_and_any_axis_can_be_the_knob(tmp_path, browse):
    with browse(page_of(tmp_path, (VIEW, microscope()))) as page:
        choose(page, "Show", "loop")
        assert texts(page, ".ov-count") == ["1 of 3 examples, 2 of 36 outputs"]
        choose(page, "Show", "changed")
        assert texts(page, ".ov-count") == ["3 of 3 examples, 11 of 36 outputs"]
        choose(page, "Show", "all")
        page.get_by_label("Find").fill("医生")
        assert texts(page, ".ov-output .ov-text") == ["医生买了书。"] * 2
        assert texts(page, ".ov-compared .ov-text") == ["老师买了书。"] * 2
        page.get_by_label("Find").fill("nowhere")
        assert texts(page, ".ov-none") == ["No output matches these filters."]
        page.get_by_label("Find").fill("")
        page.locator(".ov-specimen").first.click()
        choose(page, "Read down", "depth")
        choose(page, "scale", "1")
        choose(page, "kup", "native")
        assert texts(page, ".ov-text") == ["the cat sat down", "the cat sat down deep"]


def test_markup_stays_text_and_each_step_shows_its_uncertainty(tmp_path, browse):
    with browse(page_of(tmp_path, (VIEW, microscope()))) as page:
        page.locator(".ov-specimen").last.click()
        assert texts(page, ".ov-text") == ["<s>", MARKUP] * 3
        assert texts(page, ".ov-about dd")[0] == MARKUP
        assert page.locator("img, b, s").count() == 0
        page.locator(".ov-output").first.click()
        assert texts(page, ".ov-step") == ["<s>", "EOS"]
        assert texts(page, ".ov-candidates") == [
            "Step 2: entropy 2 nats, EOS probability 0.75. Likeliest: “</s>” 0.75"
        ]
        page.locator(".ov-step").first.hover()
        assert texts(page, ".ov-candidates")[0].startswith("Step 1: entropy 0.5 nats")


def test_arms_stages_and_failed_cells_need_no_knob_and_viewers_share_a_page(tmp_path, browse):
    def said(text):
        return [
            {"output": f"{text} {stage}", "stage": stage, "example": "0"}
            for stage in ("early", "late")
        ]

    cells = [
        ({"arm": "plain"}, said("calm")),
        ({"arm": "steered", "strength": 2}, said("angry")),
        ({"arm": "steered", "strength": 4}, None),
    ]
    result = sweeps.result(["strength"], cells)
    views = pk.OutputView("A"), pk.OutputView("B", "strength", {"arm": "plain"})
    with browse(page_of(tmp_path, *((view, result) for view in views))) as page:
        default, steering = page.locator(".outputs").all()
        assert texts(default, ".ov-label") == ["plain", "steeredstrength 2", "steeredstrength 4"]
        assert texts(default, ".ov-gap") == ["This cell failed."]
        choose(steering, "stage", "late")
        assert texts(steering, ".ov-about dd")[1] == "calm late"
        assert texts(steering, ".ov-text ins") == ["angry"]
        assert texts(default, ".ov-text") == ["calm early", "angry early"]


def test_the_viewer_opens_on_the_first_stage_in_which_cells_differ(tmp_path, browse):
    shared = {"output": "shared", "stage": "early", "example": "0"}
    cells = [({"arm": arm}, [shared, shared | {"output": arm, "stage": "late"}]) for arm in "ab"]
    with browse(page_of(tmp_path, (pk.OutputView("A"), sweeps.result([], cells)))) as page:
        assert texts(page, ".ov-text") == ["a", "b"]


def test_ten_thousand_outputs_are_all_reachable_and_few_are_drawn(tmp_path, browse):
    cells = [
        ({"scale": scale}, [{"output": f"text {n} at {scale}"} for n in range(1000)])
        for scale in range(10)
    ]
    view = pk.OutputView("Many", "scale", {"scale": 1})
    with browse(page_of(tmp_path, (view, sweeps.result(["scale"], cells)))) as page:
        assert texts(page, ".ov-count") == ["1,000 of 1,000 examples, 10,000 of 10,000 outputs"]
        assert page.locator("*").count() < 3000
        page.get_by_text("Show more").click()
        assert page.locator(".ov-specimen").count() == 200
        page.get_by_label("Find").fill("text 999 at 7")
        assert texts(page, ".ov-text") == ["text 999 at 7", "text 999 at 1"]


def menus(page):
    return page.evaluate(
        "Object.fromEntries([...document.querySelectorAll('select')].map((s) => [s.ariaLabel, s.value]))"
    )


def test_a_view_survives_back_reloading_and_being_sent(tmp_path, browse):
    (other := tmp_path / "other.html").write_text("<p>elsewhere")
    with browse(page_of(tmp_path, (VIEW, microscope()))) as page:
        first = texts(page, ".ov-text")
        choose(page, "depth", "7")
        choose(page, "Baseline", "kup native")
        choose(page, "category", "plain")
        page.get_by_label("Find").fill("sat")
        page.locator(".ov-output").last.click()

        def view():
            parts = (texts(page, each) for each in (".ov-text", "ins", "mark", ".ov-detail"))
            return menus(page), page.get_by_label("Find").input_value(), *parts

        chosen, address = view(), page.url
        assert chosen[2] == ["the dog sat deep"] * 2 + ["the cat sat down deep"] * 2 != first
        page.goto(other.as_uri())
        page.go_back()
        assert view() == chosen
        page.reload()
        assert view() == chosen
        page.goto(other.as_uri())
        page.goto(address)
        assert view() == chosen
        page.goto(
            address.partition("#")[0]
            + "#v1.down=gone&v1.at.depth=9&v1.baseline=x&v1.show=constructor"
        )
        page.wait_for_function("!document.querySelector('.ov-detail')")
        assert texts(page, ".ov-text") == first


def test_other_choices_stay_when_the_knob_or_the_example_changes(tmp_path, browse):
    with browse(page_of(tmp_path, (VIEW, microscope()))) as page:
        choose(page, "kup", "native")
        choose(page, "depth", "7")
        page.locator(".ov-output").nth(1).click()
        before, opened = menus(page), texts(page, ".ov-detail p")[-1]
        page.locator(".ov-specimen").first.focus()
        page.keyboard.press("ArrowDown")
        assert texts(page, ".ov-text") == ["", "医生买了书。", "老师买了书。"]
        assert (menus(page), texts(page, ".ov-detail p")[-1]) == (before, opened)
        choose(page, "Read down", "kup")
        assert menus(page) == before | {"Read down": "kup", "Side by side": "nothing", "kup": "all"}
        assert texts(page, ".ov-text") == [""] * 2 + ["医生买了书。"] * 2 + ["老师买了书。"] * 2


def test_search_finds_and_marks_outputs_ids_and_references(tmp_path, browse):
    def said(text):
        rows = zip(("row-a", "row-b"), ("gold (1)", "silver"), strict=True)
        return [
            {"output": text, "example": name, "reference": ref, "distractor": "terrible"}
            for name, ref in rows
        ]

    result = sweeps.result(["k"], [({"k": 0}, said("a cat sat")), ({"k": 1}, said("a dog sat"))])
    with browse(page_of(tmp_path, (pk.OutputView("V", "k"), result))) as page:
        for typed, examples, marked in [
            ("Dog  sat ", 2, "dog sat"),
            ("ROW-B", 1, "row-b"),
            (" gold (", 1, "gold ("),
            ("terrible", 0, ""),
        ]:
            page.get_by_label("Find").fill(typed)
            assert page.locator(".ov-specimen").count() == examples
            assert "".join(texts(page, ".ov-sheet mark")) == marked


def test_it_opens_on_an_example_that_changes_and_does_not_degenerate(tmp_path, browse):
    edited = [{"output": text} for text in ("no no no no no no", "", "fine", "quite good")]
    result = sweeps.result(["k"], [({"k": 0}, [{"output": "fine"}] * 4), ({"k": 1}, edited)])
    with browse(page_of(tmp_path, (pk.OutputView("V", "k"), result))) as page:
        assert texts(page, ".ov-text") == ["fine", "quite good"]


def test_the_count_of_changed_outputs_is_the_viewers_with_seeds_and_failed_cells(tmp_path, browse):
    def raises(x, context):
        raise ValueError("broken")

    scale = {"use": "scale", "site": "blocks.0.hook_mlp_out", "factor": {"sweep": [1, 0.9, -3]}}
    recipe = {"model": tiny.model(), "data": tiny.TEXTS, "seeds": [0, 1]}
    recipe["stages"] = {"write": {"use": "generate", "max_new_tokens": 5, "temperature": 1}}
    recipe["arms"] = {"scaled": {"interventions": [scale]}}
    recipe["arms"]["broken"] = {"interventions": [{"use": raises, "site": "lm_head"}]}
    recipe["analyses"] = [
        {"use": "outputs", "knob": "factor", "native": {"factor": -3}},
        {"use": "changed_outputs", "native": {"factor": 1}},
    ]
    with pytest.warns(UserWarning, match="2 of 8 cells failed"):
        outputs = pk.run(recipe, tmp_path / "out").outputs
    ids = outputs.set_index(["factor", "seed", "example"])["output_ids"].map(tuple).sort_index()
    changed = sum((ids[factor] != ids[1]).sum() for factor in (0.9, -3))
    assert 0 < changed < 12
    with browse(tmp_path / "out" / "report.html") as page:
        assert texts(page, "#verdicts strong") == [f"{changed} of 12"]
        assert "another baseline, factor 1" in page.inner_text(".ov-changed")
        page.get_by_text("Read them").click()
        page.wait_for_function("document.querySelector('[aria-label=Show]').value === 'changed'")
        assert menus(page)["Baseline"] == "factor 1"
        assert page.inner_text(".ov-changed").endswith(f"{changed} of 12 outputs differ from it.")
        assert page.inner_text(".ov-count").endswith(f" {changed} of 18 outputs")
        choose(page, "Show", "all")
        assert texts(page, ".ov-gap") == ["This cell failed."] * 2


def test_examples_are_sorted_and_filtered_by_their_score(tmp_path, browse):
    scores = [0.4, None, 0.89999, 0]
    outputs = [{"output": "so", "cheer_unscored": int(s is None), "cheer": s} for s in scores]
    result = sweeps.result([], [({}, outputs)], ["cheer", "cheer_unscored"])
    with browse(page_of(tmp_path, (pk.OutputView("Outputs"), result))) as page:
        assert texts(page, ".ov-score") == ["0.4", "no score", "0.9", "0"]
        page.get_by_label("At least").fill("0.9")
        assert texts(page, ".ov-input") == []  # 0.89999 is shown as 0.9
        page.get_by_label("At least").fill("")
        choose(page, "Sort", "highest first")
        page.locator(".ov-specimen").first.click()
        assert texts(page, ".ov-score") == ["0.9", "0.4", "0", "no score"]
        assert "cheer 0.9" in texts(page, ".ov-notes")[0]
        choose(page, "Sort", "lowest first")
        page.get_by_label("At most").fill("0.5")
        page.reload()
        assert texts(page, ".ov-score") == ["0", "0.4"]
        page.get_by_label("At most").fill("")
        choose(page, "Show", "no score")
        assert texts(page, ".ov-input") == ["input 1"]
        assert "cheer: no score" in texts(page, ".ov-flag")


def pick(tab, menu, label):
    tab.select(f'select[aria-label="{menu}"]', label)


def in_sight(tab, selector):
    """Whether its first and last lines can be pointed at."""
    return tab.evaluate(
        """(selector) => {
          const found = document.querySelector(selector);
          const { left, top, bottom } = found.getBoundingClientRect();
          const isOnTop = (y) => found.contains(document.elementFromPoint(left + 20, y));
          return isOnTop(top + 3) && isOnTop(bottom - 3);
        }""",
        selector,
    )


def with_link():
    """A page whose viewer is far below a link to its changed outputs."""
    link = f'<a href="{link_to_changed({"kup": "native"})}">Read them.</a>'
    viewer = render_outputs(VIEW, microscope(), [{"kup": "native"}])
    return f'<!doctype html><meta charset="utf-8">{link}<div style="height: 3000px"></div>{viewer}'


@pytest.mark.parametrize("in_a_notebook", [False, True])
def test_a_link_shows_changed_outputs_beside_their_baselines_each_time(
    tmp_path, visit, in_a_notebook
):
    html = with_link()
    (file := tmp_path / "page.html").write_text(framed(html) if in_a_notebook else html, "utf-8")
    with visit(file) as tab:
        if in_a_notebook:
            tab.enter_frame()
        for _ in range(2):
            tab.click("a")
            assert in_sight(tab, ".ov-layout")
            assert tab.texts(".ov-count") == ["1 of 3 examples, 6 of 36 outputs"]
            assert tab.texts(".ov-text") == ["<s>", MARKUP] * 6
        pick(tab, "Show", "loop")
        assert tab.texts(".ov-count") == ["1 of 3 examples, 4 of 36 outputs"]


def test_the_tokens_of_a_far_output_come_into_sight_by_a_click_or_a_link(tmp_path, visit):
    cells = [({"k": k}, [{"output": f"text {k}"}]) for k in range(130)]
    file = page_of(tmp_path, (pk.OutputView("V", "k"), sweeps.result(["k"], cells)))
    with visit(file) as tab:
        tab.click(".ov-sheet .ov-more")
        tab.click(".ov-row:last-child .ov-output")
        assert in_sight(tab, ".ov-detail")
        tab.open(tab.address())
        assert in_sight(tab, ".ov-detail")
        assert tab.texts(".ov-step") == ["text", "129", "EOS"]
        assert tab.texts(".ov-compared .ov-text") == ["text 0"] * 30  # which is on an earlier page
        tab.click(".ov-sheet .ov-more")
        assert tab.texts(".ov-label") == list(map(str, range(130)))


def test_any_two_values_of_the_only_knob_stand_side_by_side(tmp_path, visit):
    cells = [({"k": k}, [{"output": f"text {k}"}]) for k in range(9)]
    view = pk.OutputView("V", "k", {"k": 4})
    with visit(page_of(tmp_path, (view, sweeps.result(["k"], cells)))) as tab:
        pick(tab, "Side by side", "k")
        pick(tab, "k", "7")
        pick(tab, "Second value of k", "2")
        assert tab.texts(".ov-head > span") == ["", "k 7", "k 2"]
        assert tab.texts(".ov-row:last-child .ov-text") == ["text 7", "text 4", "text 2", "text 4"]


def test_the_keyboard_reaches_examples_outputs_and_steps(tmp_path, visit):
    with visit(page_of(tmp_path, (VIEW, microscope()))) as tab:
        tab.evaluate("() => document.querySelector('[aria-label=Sort]').focus()")
        for key in ("Tab", "End", "Tab", "Tab", "Enter"):
            tab.press(key)
        assert tab.texts(".ov-step") == ["<s>", "EOS"]
        for key in ("Tab", "Tab", "ArrowLeft"):
            tab.press(key)
        assert tab.texts(".ov-candidates")[0].startswith("Step 1: entropy 0.5 nats")
        tab.press("Escape")
        assert (tab.texts(".ov-detail"), tab.texts(":focus .ov-text")) == ([], ["<s>"])


def test_a_direction_mark_is_spelt_out_and_every_part_is_named_and_legible(tmp_path, browse):
    mark = "\u202eשלום"
    steps = {"entropy": [1.0], "eos_probability": [0.5], "top": [[[mark, 0.5]]]}
    texts_of = {"input": mark, "reference": mark, "steps": steps, "eos": False}
    said = [texts_of | {"output": mark, "example": mark + n, "category": mark + n} for n in "12"]
    cells = [({"arm": mark}, said), ({"arm": "b"}, [row | {"output": "b"} for row in said])]
    with browse(page_of(tmp_path, (pk.OutputView("Texts"), sweeps.result([], cells)))) as page:
        page.set_viewport_size({"width": 800, "height": 700})
        page.locator(".ov-output").first.click()
        drawn = page.evaluate(
            "[...document.querySelectorAll('.outputs > :not(script)')].map((e) => e.outerHTML).join()"
        )
        assert "\u202e" not in drawn
        assert texts(page, ".ov-label")[0] == "\\u202eשלום"
        least = """Math.min(...[...document.querySelectorAll('.outputs *')]
          .map((e) => parseFloat(getComputedStyle(e).fontSize)))"""
        assert page.evaluate(least) >= 10
        assert page.evaluate("document.documentElement.scrollWidth") <= 800
        for role in ("group", "table", "combobox", "searchbox", "button", "img"):
            named = page.get_by_role(role, name=re.compile(r"\S"))
            assert page.get_by_role(role).count() == named.count() > 0


def test_a_column_named_like_the_metric_of_another_stage_stays_out_of_the_page():
    stages = {"read": {"use": "forward", "probes": ["loss"]}}
    stages["write"] = {"use": "generate", "max_new_tokens": 2}
    data = [{"text": "the cat", "loss": 987654.25}]
    result = pk.run({"model": tiny.model(), "data": data, "stages": stages})
    assert result.outputs["loss"][0] == 987654.25
    assert "987654" not in render_outputs(pk.OutputView("V"), result)
