"""`model.intervene(step=)` follows the schedule that a stage follows."""

import pytest
import torch

import probekit as pk
import tiny
from fine_tuning import (
    CLIP,
    MLP,
    ROWS,
    STEPS,
    Halve,
    assert_same,
    batch,
    by_hand,
    optimizer_for,
    scheduled,
    weights,
)


def test_a_loop_with_several_blocks_in_a_step_equals_one_written_by_hand():
    model, (expected, losses) = tiny.model("llama"), by_hand()
    with model.intervene(*scheduled(), step=1):
        optimizer = optimizer_for(list(model.parameters()))
    for step in range(1, STEPS + 1):
        for part in batch(step).chunk(2):
            with model.intervene(*scheduled(), step=step):
                (model(part, labels=part).loss / 2).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        with model.intervene(*scheduled(), step=step):
            loss = model(batch(1), labels=batch(1)).loss.item()
        assert loss == pytest.approx(losses[step - 1], abs=1e-4)
    assert_same(weights(model), expected)


def test_an_edit_is_told_the_step_and_the_count_of_calls_comes_back():
    model, seen = tiny.model("llama").train(), []
    note = pk.intervention(lambda x, context: seen.append(context.step) or x, site=MLP)
    with model.intervene(note, step=7):
        model(ROWS), model(ROWS)
    with model.intervene(note):
        model(ROWS)
    assert seen == [7, 7, 1]


def test_a_mean_is_taken_at_the_first_step_and_again_in_a_new_run():
    model, site = tiny.model("llama"), "model.layers.0.mlp"
    mean = pk.intervention("ablate", method="mean", site=site, after_steps=1)

    def value(step):
        with model.intervene(mean, data=ROWS, step=step), model.capture(site) as acts:
            model(ROWS)
        return acts[site]

    with model.intervene(mean.model_copy(update={"after_steps": None}), data=ROWS):
        first = model.activations(ROWS, site)[site][0]
    value(1)
    model.module.model.layers[0].mlp.down_proj.weight.data *= 2
    torch.testing.assert_close(value(2)[0, 0], first)
    value(1)
    torch.testing.assert_close(value(2)[0, 0], 2 * first)


def test_an_overwrite_is_made_again_after_a_fork_is_restored():
    model = tiny.model("llama")
    weight = model.module.get_submodule(MLP).up_proj.weight
    half, fork = weight.detach() / 2, model.fork()
    for _ in range(2):
        fork.restore()
        with model.intervene(Halve(), step=1):
            pass
        assert torch.equal(weight, half)


@pytest.mark.parametrize(
    ("item", "step", "message"),
    [
        (Halve(after_steps=2), None, "Pass `step=`"),
        (Halve(), 0, "counts from 1"),
        (Halve(), 1.0, "counts from 1"),
        (Halve(after_passes=1), 1, "`after_steps` or `until_steps` instead"),
        (Halve(after_steps=3, until_steps=3), 1, "would never act"),
        (Halve(during="fit"), 1, "names a recipe's stages"),
        (Halve(), 5, "first gave it at step 5"),
        (pk.intervention("freeze", parameters="nothing", after_steps=9), 1, "No parameter matches"),
    ],
)
def test_what_a_loop_cannot_follow_is_refused(item, step, message):
    with (
        pytest.raises(pk.InputError, match=message),
        tiny.model("llama").intervene(item, step=step),
    ):
        pass
