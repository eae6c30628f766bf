import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

import probekit as pk
import small


def sums(result, tensor, **where):
    return result.rows("sum", last=False, tensor=tensor, **where).set_index("step")["value"]


def trained(folder, module, interventions=(), **stage):
    fit = {"use": "train", "batch_size": 4, "order": "file", "save_weights": True} | stage
    recipe = small.recipe(model=module, stages={"fit": fit}, interventions=list(interventions))
    result = pk.run(recipe, folder)
    return result.weights("main seed=0")


def loss_of(module, tokens):
    return F.cross_entropy(module(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def test_training_equals_a_hand_written_loop_with_a_hook_that_comes_and_goes(tmp_path):
    module = small.Net(dropout=0)
    by_hand, before = copy.deepcopy(module), copy.deepcopy(module.state_dict())
    optimizer = torch.optim.AdamW(by_hand.parameters(), 0.01)
    for step, batch in enumerate(small.rows(16).split(4) * 3, 1):
        optimizer.param_groups[0]["lr"] = 0.01 * {1: 0.25, 2: 0.625}.get(step, 1)
        with by_hand.mlp.register_forward_hook(
            lambda _, __, x, s=step: x * (3 if 4 < s <= 9 else 1)
        ):
            loss_of(by_hand, batch).backward()
        torch.nn.utils.clip_grad_norm_(by_hand.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    edit = {"use": "scale", "site": "mlp", "factor": 3, "after_passes": 1, "until_steps": 9}
    adamw = {"use": "adamw", "lr": 0.01, "warmup": 2}
    found = trained(tmp_path, module, [edit], passes=3, clip=0.1, optimizers=[adamw])
    torch.testing.assert_close(found, by_hand.state_dict(), atol=2e-5, rtol=1e-4)
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert all(p.grad is None and p.requires_grad for p in module.parameters())


def test_accumulating_gives_the_step_of_the_whole_batch(tmp_path):
    module, sgd = small.Net(), [{"use": "sgd", "lr": 0.1}]
    stage = {"steps": 3, "mode": "eval", "optimizers": sgd, "batch_size": 8}
    whole, parts = (trained(tmp_path / str(n), module, accumulate=n, **stage) for n in (1, 3))
    torch.testing.assert_close(parts, whole)
    assert not torch.equal(whole["mlp.0.weight"], module.mlp[0].weight)


def test_the_first_matching_optimizer_wins_and_the_unmatched_stay_fixed(tmp_path):
    module = small.Net()
    optimizers = [
        {"use": "sgd", "lr": 0, "parameters": "mlp.0"},
        {"use": "sgd", "lr": 1, "parameters": "mlp"},
    ]
    found = trained(tmp_path, module, steps=2, mode="eval", optimizers=optimizers)
    moved = {
        name for name, value in found.items() if not torch.equal(value, module.state_dict()[name])
    }
    assert moved == {"mlp.3.weight", "mlp.3.bias"}


def test_a_frozen_weight_keeps_its_bits_under_adamw_and_moves_again_afterwards():
    freeze = {"use": "freeze", "parameters": "mlp.0", "after_steps": 3, "until_steps": 23}
    result = pk.run(
        small.recipe(interventions=[freeze]), set={"stages.fit.passes": 7, "stages.fit.every": 1}
    )
    frozen, free = sums(result, "mlp.0.weight"), sums(result, "mlp.3.weight")
    assert frozen.loc[3:23].nunique() == 1
    assert frozen[2] != frozen[3] != frozen[24]
    assert free.is_unique
    assert result.events[["event", "step"]].to_numpy().tolist() == [["start", 3], ["stop", 23]]


def test_an_overwrite_lasts_and_is_made_once():
    later = {"use": "scale", "site": "mlp", "factor": 1, "after_steps": 8}
    recipe = small.recipe(interventions=[{"use": small.Wipe, "after_passes": 1}])
    alone = sums(pk.run(recipe), "mlp.0.weight")
    recipe["interventions"].append(later)  # everything is attached anew when this one starts
    assert sums(pk.run(recipe), "mlp.0.weight").equals(alone)
    assert not alone.equals(sums(pk.run(small.recipe()), "mlp.0.weight"))


def test_probes_in_mid_training_do_not_change_it():
    def noisy(cell):
        assert not cell.model.module.training and not torch.is_grad_enabled()
        yield {"metric": "noise", "value": torch.rand(())}

    often = {"stages.fit.every": 1, "stages.fit.probes": [noisy, small.Watch, "loss"]}
    results = (
        pk.run(small.recipe(), set=often),
        pk.run(small.recipe(), set={"stages.fit.every": "end"}),
    )
    assert results[0].rows("sum")["value"].tolist() == results[1].rows("sum")["value"].tolist()
    assert results[0].rows("loss", last=False)["step"].nunique() == 12


def batches_seen(count=10, **stage):
    seen = []

    def objective(cell, batch):
        seen.append([int(example["id"]) for example in batch])
        return cell.model(torch.tensor(batch.column("ids"))).mean()

    data = [{"ids": [1, 2], "label": "a" if index < 3 else "b"} for index in range(count)]
    fit = {"use": "train", "passes": 3, "batch_size": 4, "objective": objective} | stage
    pk.run(small.recipe(data=data, stages={"fit": fit}))
    return seen


@pytest.mark.parametrize("order", ["replay", "file", "shuffle", "mixed"])
def test_every_order_shows_each_example_once_a_pass(order):
    seen = batches_seen(order=order)
    passes = [[i for batch in seen[n : n + 3] for i in batch] for n in (0, 3, 6)]
    assert Counter(i for each in passes for i in each) == dict.fromkeys(range(10), 3)
    assert [len(batch) for batch in seen] == [3, 3, 4] * 3
    assert (passes[0] == passes[1] == passes[2]) == (order in ("replay", "file"))
    assert (passes[0] == list(range(10))) == (order == "file")
    assert all(sorted(each) == list(range(10)) for each in passes) == (order != "mixed")


def test_balanced_batches_hold_each_class_equally_and_no_example_twice():
    for batch in batches_seen(balance="label", order="shuffle"):
        assert len(set(batch)) == 4
        assert sum(index < 3 for index in batch) == 2


def test_no_steps_measures_the_untrained_model():
    module = small.Net()
    result = pk.run(small.recipe(model=module), set={"stages.fit.passes": 0})
    assert result.rows("held_out")["value"].item() == pytest.approx(
        loss_of(module.eval(), small.rows(6, 100)).item()
    )


def test_a_schedule_that_never_starts_is_refused():
    with pytest.raises(pk.InputError, match="would never act"):
        pk.run(small.recipe(interventions=[{"use": small.Wipe, "after_passes": 3}]))


def test_autocast_computes_in_bfloat16_on_float32_weights():
    def kinds(cell):
        logits = cell.model(small.rows(2))
        yield {"metric": f"{logits.dtype} {cell.model.module.embed.weight.dtype}", "value": 0}

    result = pk.run(
        small.recipe(), set={"stages.fit.autocast": "bfloat16", "stages.fit.probes": [kinds]}
    )
    assert set(result.metrics["metric"]) == {"torch.bfloat16 torch.float32"}


@pytest.mark.slow
def test_a_compiled_module_trains_as_it_does_uncompiled_with_an_edit_at_its_output():
    edit = {"use": "scale", "site": "mlp", "factor": 3, "after_passes": 1}
    recipe = small.recipe(model={"use": small.SmallNet, "dropout": 0}, interventions=[edit])
    plain, compiled = (pk.run(recipe, set={"stages.fit.compile": each}) for each in ([], "mlp"))
    assert compiled.rows("held_out")["value"].item() == pytest.approx(
        plain.rows("held_out")["value"].item(), abs=1e-4
    )
    with pytest.warns(UserWarning, match="lies in a compiled module"):
        pk.run(recipe, set={"stages.fit.compile": "mlp", "interventions.scale.site": "mlp.0"})
