"""Accumulated gradients, and training in 16 bits."""

import pytest
import torch

import probekit as pk
import tiny

ROWS = [
    {"text": text, "answer": " " + other}
    for text, other in zip(
        [*tiny.TEXTS, "a", "a cat"], [*tiny.PAIRED[::-1], "a dog", "sat"], strict=True
    )
]


def trained(model, folder, arms=None, share=True, **fit):
    stage = {"use": "train", "mode": "eval", "save_weights": True, "every": "end"} | fit
    recipe = {"model": model, "data": ROWS, "stages": {"fit": stage}, "arms": arms, "analyses": []}
    return pk.run(recipe, folder, share=share)


@pytest.mark.parametrize(
    ("family", "target"), [("gpt2", None), ("gpt2", "answer"), ("t5", "answer")]
)
def test_any_cut_of_a_batch_gives_its_loss_and_gradient(tmp_path, family, target):
    fit = {"steps": 1, "objective": {"use": "next_token", "target": target}}
    fit["optimizers"] = [{"use": "sgd", "lr": 1}]
    whole, *cuts = (
        trained(tiny.model(family), tmp_path / str(n), accumulate=n, **fit) for n in (1, 2, 5)
    )
    for cut in cuts:
        assert cut.metrics["value"].item() == pytest.approx(whole.metrics["value"].item(), abs=1e-5)
        weights = (result.weights("main seed=0") for result in (cut, whole))
        torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-4)


def test_small_updates_add_up_in_16_bits_as_in_32():
    def fall(dtype):
        fit = {"steps": 60, "every": 1, "optimizers": [{"use": "adamw", "lr": 3e-5}]}
        losses = trained(tiny.model().to(dtype), None, save_weights=False, **fit).metrics["value"]
        return losses.iloc[0] - losses.iloc[-1]

    narrow = [fall(torch.bfloat16), fall(torch.float16)]
    assert narrow == pytest.approx([fall(torch.float32)] * 2, rel=0.15)


def test_a_fork_carries_what_16_bits_cannot_hold(tmp_path):
    freeze = {"use": "freeze", "parameters": "transformer.h.0", "after_steps": 3}
    fit = {"steps": 6, "optimizers": [{"use": "sgd", "lr": 3e-3}]}
    arms, model = {"plain": {}, "frozen": {"interventions": [freeze]}}, tiny.model().bfloat16()
    forked, alone = (trained(model, tmp_path / str(s), arms, s, **fit) for s in (True, False))
    for cell in forked.cells["cell"]:
        torch.testing.assert_close(forked.weights(cell), alone.weights(cell), atol=0, rtol=0)


def test_a_decay_pattern_that_matches_nothing_is_refused_unless_it_is_optional(tmp_path):
    adamw = {"use": "adamw", "decay": ["transformer.h", "blocks.*"]}
    with pytest.warns(UserWarning, match=r'1 of 1 cells failed.*"blocks.\*" in `decay`'):
        trained(tiny.model(), tmp_path / "a", steps=1, optimizers=[adamw])
    allowed = trained(
        tiny.model(), tmp_path / "b", steps=1, optimizers=[adamw | {"optional": True}]
    )
    assert allowed.run["notes"] == []
