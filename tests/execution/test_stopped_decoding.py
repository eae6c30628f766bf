"""A `generate` stage stores its outputs as they end, also in the middle of a block of examples."""

import pytest
from pandas.testing import assert_frame_equal

import probekit as pk
import stoppable

SITE = "blocks.0.hook_mlp_out"
SWEEP = {"use": "scale", "site": SITE, "factor": {"sweep": [0, 2]}}
WRITE = {"use": "generate", "max_new_tokens": 12, "temperature": 1, "stop": ["the", "cat", "a"]}
STEPS = stoppable.Steps(site="blocks.1.hook_resid_post", positions="generated")


@pytest.fixture(autouse=True)
def storing_at_every_step(monkeypatch, events):
    monkeypatch.setenv("PROBEKIT_CHECKPOINT_SECONDS", "0")


def recipe_of(*edits, **stage):
    return {
        "model": stoppable.Tiny(),
        "data": stoppable.examples(12),
        "stages": {"s": WRITE | stage},
        "interventions": [*edits, STEPS],
        "analyses": [],
        "threads": 1,
    }


def stopped_and_resumed(folder, events, recipe):
    """The result, that of a straight run, and the share of the tokens that were written again.
    All examples are one block, and the stop comes at its last step."""
    whole, work = pk.run(recipe), events()
    (folder / "trap").write_text(f"{work[-1]},{work.count(work[-1])},interrupt")
    with pytest.raises(KeyboardInterrupt):
        pk.run(recipe, folder / "out")
    events()
    return pk.run(recipe, folder / "out"), whole, len(events()) / len(work)


@pytest.mark.parametrize("cache", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_outputs_that_have_ended_are_not_written_again(cache, tmp_path, events):
    result, whole, redone = stopped_and_resumed(tmp_path, events, recipe_of(SWEEP, cache=cache))
    assert redone < 0.5
    assert not result.failures
    assert_frame_equal(result.outputs, whole.outputs, check_exact=True)


@pytest.mark.slow
def test_an_edit_that_draws_from_the_global_generator_gives_the_same_texts(tmp_path, events):
    result, whole, _ = stopped_and_resumed(tmp_path, events, recipe_of(stoppable.Shaky(site=SITE)))
    assert_frame_equal(result.outputs, whole.outputs, check_exact=True)


@pytest.mark.slow
def test_an_edit_that_fired_for_no_output_is_still_an_error(tmp_path, events):
    silent = {"use": "scale", "site": SITE, "factor": 2, "positions": 40}
    with pytest.warns(UserWarning, match="never fired"):
        result, _, redone = stopped_and_resumed(tmp_path, events, recipe_of(silent))
    assert redone < 0.5
    assert "never fired" in result.cells["error"].item()


@pytest.mark.slow
def test_an_edit_that_fired_only_for_stored_outputs_is_no_error(tmp_path, events):
    rare = {"use": "scale", "site": SITE, "factor": 2, "positions": ":-6"}
    result, _, redone = stopped_and_resumed(tmp_path, events, recipe_of(rare))
    assert redone < 0.5
    assert not result.failures
    lengths = result.outputs[["input_ids", "output_ids"]].map(len)
    assert lengths.query("input_ids > 6")["output_ids"].max() < lengths["output_ids"].max()
