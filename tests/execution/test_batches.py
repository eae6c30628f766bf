"""A measuring stage is stored, and divided among workers, batch by batch."""

import os
import sys

import pytest
import torch
from pandas.testing import assert_frame_equal

import probekit as pk
import stoppable
import tiny
from probekit.execution.ray_session import connected

pytestmark = pytest.mark.filterwarnings("ignore:Cells ran one at a time")
COUNT, SITE = 24, "blocks.0.hook_mlp_out"
READ = {"use": "forward", "probes": ["loss", stoppable.Top, stoppable.Centred], "batch_tokens": 32}
WRITE = {"use": "generate", "max_new_tokens": 3, "temperature": 1, "batch_tokens": 8}
SWEEP = {"use": "scale", "site": SITE, "factor": {"sweep": [0, 1, 2]}}


@pytest.fixture(autouse=True)
def storing_every_batch(monkeypatch, events):
    monkeypatch.setenv("PROBEKIT_CHECKPOINT_SECONDS", "0")


def recipe(stage, *interventions, count=COUNT, site="blocks.1.hook_resid_post", **model):
    return {
        "model": stoppable.Tiny(**model),
        "data": stoppable.examples(count),
        "stages": {"s": stage},
        "interventions": [*interventions, stoppable.Logged(site=site)],
        "analyses": [],
        "threads": 1,
    }


def seen(events):
    return [event for event in events() if event.startswith("example")]


def stopped_and_resumed(recipe, folder, events, share=0.8):
    """The result, that of a run that went straight through, and the share of the work redone."""
    whole, work = pk.run(recipe), seen(events)
    done = work[: int(share * len(work))]
    (folder / "trap").write_text(f"{done[-1]},{done.count(done[-1])},interrupt")
    with pytest.raises(KeyboardInterrupt):
        pk.run(recipe, folder / "out")
    events()
    return pk.run(recipe, folder / "out"), whole, len(seen(events)) / len(work)


def assert_same(result, whole):
    assert not result.failures
    assert_frame_equal(result.metrics, whole.metrics, check_exact=True)
    assert_frame_equal(result.outputs, whole.outputs, check_exact=True)
    assert [c["fires"] for c in result.run["cells"]] == [c["fires"] for c in whole.run["cells"]]


def test_a_stopped_sweep_goes_on_to_the_numbers_of_hand_written_hooks(tmp_path, events):
    result, whole, redone = stopped_and_resumed(recipe(READ, SWEEP), tmp_path, events)
    assert redone < 0.3
    assert_same(result, whole)
    assert not (tmp_path / "out/work/pieces").exists()
    module = tiny.module("llama")
    module.model.layers[0].mlp.register_forward_hook(lambda _, __, output: 2 * output)
    texts = [example["text"] for example in stoppable.examples(COUNT)]
    top = torch.tensor([module(tiny.ids(text)).logits[0, -1].max().item() for text in texts])
    for metric, expected in {"top": top, "centred": top - top.mean()}.items():
        values = result.rows(metric, factor=2)["value"].tolist()
        assert values == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "edit",
    [
        {"use": "patch", "site": SITE, "source": "other"},
        {"use": "ablate", "site": SITE, "method": "mean"},
        {"use": "noise", "site": SITE, "std": 1},
        stoppable.Shaky(site=SITE),
        stoppable.Paired(site=SITE, count=COUNT),
    ],
    ids=["donors", "built", "seeded", "global generator", "paired"],
)
def test_what_depends_on_other_examples_comes_out_the_same(edit, tmp_path, events):
    result, whole, redone = stopped_and_resumed(recipe(READ, edit), tmp_path, events)
    assert redone < 0.5
    assert_same(result, whole)


def test_batches_do_not_repeat_each_others_global_draws():
    same = recipe(READ, stoppable.Shaky(site=SITE)) | {"data": ["the cat sat"] * COUNT}
    assert pk.run(same).rows("top")["value"].nunique() == COUNT


@pytest.mark.slow
def test_many_cells_on_one_batch_are_stored_as_they_go(tmp_path, events):
    sweep = SWEEP | {"factor": {"sweep": {"range": [0, 40]}}}
    stage = {"use": "forward", "probes": [stoppable.Top], "batch_tokens": 64}
    result, whole, redone = stopped_and_resumed(
        recipe(stage, sweep, count=1), tmp_path, events, 0.9
    )
    assert redone <= 0.5
    assert_same(result, whole)


@pytest.mark.slow
def test_a_cell_that_is_added_after_the_stop_gets_all_its_batches(tmp_path, events):
    (tmp_path / "trap").write_text("example 1,1,interrupt")
    with pytest.raises(KeyboardInterrupt):
        pk.run(recipe(READ, SWEEP), tmp_path / "out")
    events()
    wider = recipe(READ, SWEEP | {"factor": {"sweep": [0, 1, 2, 3]}})
    result, work = pk.run(wider, tmp_path / "out"), len(seen(events))
    assert_frame_equal(result.metrics, pk.run(wider, share=False).metrics, atol=1e-4)
    assert work < 0.6 * len(seen(events))


@pytest.mark.slow
@pytest.mark.parametrize("length", [2, 5])
def test_a_model_with_a_state_goes_on_as_if_it_had_not_stopped(length, tmp_path, events):
    counting = recipe(READ | {"probes": [stoppable.Top]}, site="embed", counts_from=length)
    result, whole, _ = stopped_and_resumed(counting, tmp_path, events)
    assert_same(result, whole)


@pytest.mark.slow
def test_an_edit_that_changes_what_it_built_goes_on_as_if_it_had_not_stopped(tmp_path, events):
    counting = recipe(READ | {"probes": [stoppable.Top]}, stoppable.Counts(site=SITE), count=12)
    result, whole, _ = stopped_and_resumed(counting, tmp_path, events)
    assert_same(result, whole)


@pytest.mark.slow
def test_an_edit_that_changes_what_it_built_is_alone_in_each_cell_and_worker():
    stage, counts = READ | {"probes": [stoppable.Top]}, stoppable.Counts(site=SITE)
    alone = pk.run(recipe(stage, counts, count=96))
    assert_same(pk.run(recipe(stage, counts, count=96), workers=2), alone)
    with pytest.warns(UserWarning, match="changes what its `build` returned"):
        swept = pk.run(recipe(stage, SWEEP, counts, count=96))
    assert swept.rows("top", factor=1)["value"].tolist() == alone.rows("top")["value"].tolist()


@pytest.mark.slow
def test_stopped_generation_goes_on_to_the_same_texts(tmp_path, events):
    result, whole, redone = stopped_and_resumed(recipe(WRITE, SWEEP), tmp_path, events)
    assert redone < 0.5
    assert_same(result, whole)


@pytest.mark.slow
def test_another_probe_generates_nothing_again(tmp_path, events):
    def ran(fresh=False, **options):
        stage = WRITE | {"probes": [stoppable.Length()]} | options
        result = pk.run(recipe(stage, SWEEP, count=4), tmp_path / "out", fresh=fresh)
        return result, bool(seen(events))

    first, _ = ran()
    second, generated = ran(probes=[stoppable.Length(times=2)])
    assert not generated
    assert second.outputs["output"].tolist() == first.outputs["output"].tolist()
    assert second.outputs["length"].tolist() == [2 * len(x) for x in first.outputs["output_ids"]]
    assert [c["fires"] for c in second.run["cells"]] == [c["fires"] for c in first.run["cells"]]
    assert ran(max_new_tokens=2)[1]
    assert ran(fresh=True)[1]


@pytest.mark.slow
def test_a_cell_is_stored_before_the_next_cells_own_probes_run(tmp_path, events):
    probed = recipe(WRITE | {"probes": [stoppable.Length]}, SWEEP, count=2)
    (tmp_path / "trap").write_text("probed,3,interrupt")
    with pytest.raises(KeyboardInterrupt):
        pk.run(probed, tmp_path / "out")
    events()
    pk.run(probed, tmp_path / "out")
    assert events() == ["probed"]


@pytest.mark.slow
def test_an_edit_that_fired_in_no_batch_is_still_an_error(tmp_path, events):
    silent = {"use": "scale", "site": SITE, "factor": 2, "positions": "generated"}
    stage = READ | {"probes": [stoppable.Top]}
    with pytest.warns(UserWarning, match="never fired"):
        result, _, _ = stopped_and_resumed(recipe(stage, silent), tmp_path, events)
    assert "never fired" in result.cells["error"].item()


@pytest.mark.slow
def test_damaged_batches_are_done_again(tmp_path, events):
    (tmp_path / "trap").write_text("example 1,1,interrupt")
    with pytest.raises(KeyboardInterrupt):
        pk.run(recipe(READ), tmp_path / "out")
    lots = sorted(tmp_path.glob("out/work/pieces/*"))
    lots[1].write_text(lots[1].read_text().replace("1", "2"))
    assert_same(pk.run(recipe(READ), tmp_path / "out"), pk.run(recipe(READ)))


@pytest.mark.slow
def test_two_workers_divide_one_cell_and_a_killed_one_loses_one_batch(tmp_path, events):
    large = recipe(READ, stoppable.Shaky(site=SITE), count=96)
    large["stages"]["w"] = WRITE | {"probes": [stoppable.Length]}
    whole, work = pk.run(large), seen(events)
    (tmp_path / "trap").write_text("example 1,1,kill")
    result, log = pk.run(large, tmp_path / "out", workers=2), events()
    assert_same(result, whole)
    assert not (tmp_path / "trap").exists()
    assert len({event for event in log if event.startswith("process")}) > 1
    assert len(seen(lambda: log)) <= len(work) + 16


@pytest.mark.slow
def test_workers_do_not_divide_a_model_with_a_state():
    arms = {"early": {"set": {"model.counts_from": 2}}, "late": {"set": {"model.counts_from": 6}}}
    stage = READ | {"probes": [stoppable.Top]}
    counting = recipe(stage, site="embed", count=96, counts_from=2) | {"arms": arms}
    counting["model"] = {"use": stoppable.Tiny}
    assert_same(pk.run(counting, workers=3), pk.run(counting))


@pytest.mark.slow
def test_ray_divides_one_cell_among_its_cpus(events, monkeypatch):
    ray = pytest.importorskip("ray", reason="the extra `ray` is not installed")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))  # so that nodes find the plugins
    large = recipe(READ, count=96)
    whole, work = pk.run(large), seen(events)
    with connected("local"):
        cpus = int(ray.cluster_resources()["CPU"])
        with pytest.raises(pk.InputError, match=f"needs {cpus + 1} CPU and 0 GPU on one node"):
            pk.run(large | {"threads": cpus + 1}, ray="local")
        result = pk.run(large, ray="local")
    assert_same(result, whole)
    divided = seen(events)
    assert sorted(divided) == sorted(work)
    assert divided != work or cpus == 1
