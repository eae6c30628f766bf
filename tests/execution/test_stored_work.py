import importlib
import subprocess
import sys
import time

import pytest
from filelock import FileLock
from pandas.testing import assert_frame_equal
from safetensors.torch import load_file

import probekit as pk
import small


@pytest.fixture
def run(tmp_path, events):
    recipe = small.write_recipe(tmp_path)

    def ran(changes=(), out="out", **options):
        changes = {"seeds": [0], "stages.fit.every": "end"} | dict(changes)
        result = pk.run(recipe, tmp_path / out, set=changes, workers=1, trust_code=True, **options)
        return result, sorted(event.split()[0] for event in events() if event != "report")

    return ran


ALL = ["fit"] * 4 + ["read"] * 4


def test_the_same_command_runs_nothing_again(run):
    (first, work), (second, again) = run(), run()
    assert (work, again) == (ALL, [])
    assert_frame_equal(first.metrics, second.metrics)
    assert all(cell["reused"] for cell in second.run["cells"])


def test_a_new_value_or_seed_runs_only_the_new_cells(run):
    run()
    more = {"arms.jitter.interventions.jitter.size.sweep": [0.5, 1, 2]}
    result, work = run(more)
    assert work == ["fit", "read"]
    assert_frame_equal(
        result.metrics, run(more, out="alone", share=False)[0].metrics, check_exact=True
    )
    assert run({"seeds": [0, 1]})[1] == ALL


def test_a_changed_option_reruns_only_what_it_touches(run):
    run()
    assert run({"arms.wipe.interventions.wipe.after_steps": 7})[1] == ["fit", "read"]
    assert run({"stages.read.split": "train"})[1] == ["read"] * 4
    assert run({"question": "Another title?"})[1] == []


def test_another_number_of_threads_reruns_everything(run):
    control = {"arms": {"control": {}}}
    run(control)
    assert run(control | {"threads": 2})[1] == ["fit", "read"]


def test_changed_data_or_plugin_source_never_shows_the_old_rows(run, tmp_path):
    salt, code = tmp_path / "salt", tmp_path / "small.py"
    salt.write_text("1")
    first, _ = run({"data.path": "salt"})
    salt.write_text("2")
    second, work = run({"data.path": "salt"})
    assert work == ALL
    code.write_text(code.read_text().replace("/ 8", "/ 4"))
    third, work = run({"data.path": "salt"})
    assert work == ALL
    values = [set(each.rows("held_out")["value"]) for each in (first, second, third)]
    assert len(set.union(*values)) == sum(map(len, values))
    assert_frame_equal(pk.load(tmp_path / "out").metrics, third.metrics)


def test_another_folder_reuses_cached_training_unless_fresh_or_alone(run):
    run()
    assert run(out="second")[1] == ["read"] * 4
    assert run(out="second", fresh=True)[1] == ALL
    assert run(out="second", share=False)[1] == ALL


def test_a_cleared_or_damaged_cache_is_made_again(run, probekit, tmp_path):
    expected, _ = run()
    assert probekit("cache", "list").output.count("checkpoints/") == 4
    next((tmp_path / "cache" / "checkpoints").iterdir()).write_bytes(b"damaged")
    result, work = run(out="second")
    assert work == ["fit"] + ["read"] * 4
    assert_frame_equal(result.metrics, expected.metrics, check_exact=True)
    (tmp_path / "cache" / "mine.txt").write_text("not probekit's")
    probekit("cache", "clear")
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["mine.txt"]
    assert run({"stages.read.split": "train"})[1] == ALL


@pytest.mark.parametrize("name", ["notes.txt", "run.json"])
def test_a_folder_that_holds_other_things_is_refused_and_left_alone(run, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("{}")
    with pytest.raises(pk.InputError, match=r"other things|not probekit's"):
        run(fresh=True)
    assert [(path.name, path.read_text()) for path in (tmp_path / "out").iterdir()] == [
        (name, "{}")
    ]


def test_a_folder_in_use_is_refused_and_bad_input_leaves_old_results_whole(run, tmp_path):
    expected, _ = run()
    with FileLock(tmp_path / "out" / ".lock"), pytest.raises(pk.InputError, match="Another run"):
        run()
    with pytest.raises(pk.InputError, match="no site"):
        run({"arms.jitter.interventions.jitter.site": "mpl"})
    assert_frame_equal(pk.load(tmp_path / "out").metrics, expected.metrics)


PROBE = """
import probekit as pk

class Fixed(pk.Probe):
    def measure(self, cell):
        yield {"metric": "m", "value": %s}
"""


def test_a_plugin_edited_in_a_running_python_is_never_stored_under_its_new_source(
    tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited_probe.py").write_text(PROBE % 1)
    module = importlib.import_module("edited_probe")

    def ran():
        result = pk.run(
            {"stages": {"s": {"probes": [module.Fixed]}}, "analyses": []}, tmp_path / "out"
        )
        return result.metrics["value"].item(), result.run["cells"][0]["reused"]

    assert [ran(), ran()] == [(1, False), (1, True)]
    (tmp_path / "edited_probe.py").write_text(PROBE % 222)
    with pytest.warns(UserWarning, match='older version of "edited_probe"'):
        assert ran() == (1, False)  # the old code still runs
    importlib.reload(module)
    assert [ran(), ran()] == [(222, False), (222, True)]


@pytest.mark.slow
def test_a_module_that_was_saved_just_before_python_started_does_not_stop_reuse(tmp_path):
    (tmp_path / "fixed_probe.py").write_text("import helper" + PROBE % "helper.VALUE")
    (tmp_path / "helper.py").write_text("VALUE = 1")
    script = """
import os, sys
just_before = float(sys.argv[1]) - 0.2
os.utime("helper.py", (just_before, just_before))
import probekit as pk, fixed_probe
recipe = {"stages": {"s": {"probes": [fixed_probe.Fixed]}}, "analyses": []}
assert [pk.run(recipe, "out").run["cells"][0]["reused"] for _ in range(2)] == [False, True]
"""
    subprocess.run([sys.executable, "-c", script, str(time.time())], cwd=tmp_path, check=True)


def test_an_interrupted_fresh_run_goes_on_without_the_old_checkpoints(run, tmp_path, events):
    run()
    (tmp_path / "trap").write_text("fit 12,2,interrupt")
    with pytest.raises(KeyboardInterrupt):
        run(fresh=True)
    events()
    assert run()[1] == ["fit"] * 3 + ["read"] * 4


def test_two_recipes_of_one_name_do_not_get_the_same_folder(probekit, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        small.write_recipe(tmp_path / name)
    brief = "--set", "seeds=[0]", "--set", "arms={control: {}}"
    ends = [probekit("run", f"{name}/recipe.yaml", "--trust-code", *brief) for name in "aab"]
    assert [each.exit_code for each in ends] == [0, 0, 2]
    assert "Give --out" in ends[2].output


def test_a_cached_stage_holds_no_copy_of_the_weights_that_it_did_not_train(run, tmp_path):
    only = {"stages.fit.optimizers": [{"use": "adamw", "parameters": "mlp.3"}], "arms": {"one": {}}}
    run(only | {"stages.fit.mode": "eval"})
    [file] = (tmp_path / "cache" / "checkpoints").iterdir()
    assert sorted(load_file(file)) == ["mlp.3.bias", "mlp.3.weight"]
