import json
import math

import pytest

import probekit as pk
import tiny

NATIVE = math.sqrt(0.5)
SMALL = {
    "model.width": 16,
    "model.hidden": 24,
    "stages.fit.steps": 30,
    "stages.fit.optimizers": [{"use": "adamw", "lr": 0.02}],
    "stages.held_out.split": "specimens",
    "stages.decode.max_new_tokens": 4,
}


def finished(result):
    assert result.cells["error"].dropna().tolist() == []
    assert result.run["problems"] == []
    assert [each for each in result.findings if each["kind"] == "problem"] == []
    return result


@pytest.fixture(scope="module")
def microscope(tmp_path_factory):
    out = tmp_path_factory.mktemp("fold")
    return finished(pk.run("fold_microscope", out=out, set=SMALL | {"data.pairs": 200})), out


def test_the_microscope_writes_all_1080_outputs(microscope):
    lines = (microscope[1] / "outputs.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [json.loads(line) for line in lines]
    assert (
        len({(r["example"], r["scale"], r["kup"], r["depth"]) for r in rows}) == len(rows) == 1080
    )
    assert {"formed", "char_f2", "loop", "category", "steps"} <= set(rows[0])


def test_the_native_cells_equal_the_model_without_hooks(microscope):
    bare = {"data.pairs": 200, "interventions": [], "analyses": [], "claims": []}
    plain = finished(pk.run("fold_microscope", set=SMALL | bare)).outputs
    outputs = microscope[0].outputs

    def written(frame):
        return frame.set_index(["depth", "example"])[["output_ids", "steps"]].to_dict("index")

    assert len(plain) == 60
    assert written(outputs.query("scale == @NATIVE and kup == 'native'")) == written(plain)
    assert written(outputs.query("scale == 0.8 and kup == 'native'")) != written(plain)
    assert written(outputs.query("scale == @NATIVE and kup == 'bypass'")) != written(plain)


@pytest.mark.slow
def test_the_microscopes_report_shows_its_outputs_in_a_browser(microscope, browse):
    with browse(microscope[1] / "report.html") as page:
        assert page.locator(".ov-count").text_content() == "20 of 20 examples, 360 of 1,080 outputs"
        page.get_by_label("category", exact=True).select_option("long-distance")
        assert page.locator(".ov-specimen").count() == 4
        assert page.get_by_text("The focal plane of scale").count() > 0


def test_a_learned_scale_is_refused_where_a_fixed_one_is_called_native():
    with pytest.raises(pk.InputError, match=r"fold_microscope.yaml:\d+: This model learns its"):
        pk.run("fold_microscope", set=SMALL | {"data.pairs": 200, "model.learned_scale": True})


def test_a_learned_scale_moves_and_an_unedited_arm_serves_as_native():
    knob = {"use": "fold_scale", "during": "decode", "scale": {"sweep": [0, 0.5, 1]}}
    changes = {
        "data.pairs": 200,
        "model.learned_scale": True,
        "model.read": "stop",
        "stages.fit.steps": 6,
        "stages.held_out.probes": ["native_scale"],
        "interventions": [],
        "arms": {"unedited": {}, "turned": {"interventions": [knob]}},
        "analyses": [{"use": "zones", "knob": "scale", "native": {"arm": "unedited"}}],
        "claims": [],
    }
    result = finished(pk.run("fold_microscope", set=SMALL | changes))
    scales = result.rows("native_scale", arm="unedited")["value"]
    assert scales.nunique() == 3
    assert len(result.outputs) == 20 * 3 * 4


@pytest.mark.slow
def test_the_tatoeba_file_goes_from_file_to_report(outside_data, tmp_path):
    data = {
        "use": "parallel",
        "path": str(outside_data / "tatoeba_en_zh.tsv"),
        "columns": ["English", "Chinese", "credit"],
        "languages": ["English", "Chinese"],
    }
    changes = SMALL | {"data": data, "model.cut": True}
    result = finished(pk.run("fold_microscope", out=tmp_path, set=changes))
    assert len(result.outputs) == 1080
    assert result.outputs["category"].nunique() == 5
    chinese = result.outputs.query("direction == 'Chinese to English'")["input"].iloc[0]
    assert chinese in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_t5_recipe_runs_on_a_tiny_t5_and_its_native_cell_is_the_models_own():
    model = tiny.model("t5")
    changes = {"model": model, "stages.decode.max_new_tokens": 3}
    outputs = finished(pk.run("t5_microscope", set=changes)).outputs
    native = outputs.query("scale == 1 and kup == 'native'")
    assert len(outputs) == 360
    own = model.generate_ids(native["input"].tolist(), 3)
    assert native["output_ids"].map(list).tolist() == [each.ids for each in own]


@pytest.mark.slow
def test_the_read_kernel_recipe_learns_its_routes_and_beats_the_root():
    changes = {"model.width": 32, "model.hidden": 64, "data.windows": 1000, "stages.fit.passes": 25}
    changes |= {
        "arms.root_32.set": {"stages.fit.passes": 1},
        "arms.kernel_32.set": {"stages.fit.passes": 1},
    }
    result = finished(pk.run("read_kernel", set=changes))

    def mean(metric, arm):
        return result.rows(metric, arm=arm)["value"].mean()

    assert mean("route_accuracy", "kernel_128") > 0.99
    assert mean("leaf_accuracy", "kernel_128") > mean("leaf_accuracy", "root_128") + 0.3


def test_every_arm_of_the_controls_runs():
    changes = {"model.width": 16, "model.hidden": 32, "data.windows": 200, "stages.fit.passes": 1}
    result = finished(pk.run("read_kernel_controls", set=changes))
    assert result.rows("inner_accuracy")["arm"].nunique() == 10
    assert result.rows("route_accuracy")["arm"].nunique() == 7


@pytest.mark.slow
def test_at_full_size_the_kernel_reads_leaves_and_routes_and_far_outdoes_the_root():
    arms = {"root": {"set": {"model.reader": "root"}}, "kernel": {}}
    result = finished(pk.run("read_kernel", set={"arms": arms, "claims": []}))
    table = result.tables["Held-out accuracy of the reads"].set_index("arm")
    assert table.loc["kernel", "leaf"] >= 0.99
    assert table.loc["kernel", "route"] >= 0.99
    assert table.loc["kernel", "all"] >= table.loc["root", "all"] + 0.3


@pytest.mark.slow
def test_the_translator_learns_the_grammar_in_a_third_of_the_recipes_steps():
    bare = {"interventions": [], "analyses": [], "claims": []}
    result = finished(pk.run("fold_microscope", set=bare | {"stages.fit.steps": 800}))
    assert result.rows("exact_match", depth=[6, 7])["value"].min() >= 0.9
