import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.testing import assert_close

import probekit as pk
import tiny

IDS = torch.randint(5, 25, (4, 7), generator=torch.Generator().manual_seed(0))
STILL = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)


def lora(**options):
    return pk.intervention("lora", **options)


def same_start(model, plain, **config):
    """PEFT's own model, with the matrices that ours has now."""
    theirs, ours = get_peft_model(plain, LoraConfig(**config)), model.added["lora"].state_dict()
    trained = {name: p for name, p in theirs.named_parameters() if p.requires_grad}
    names = {n: n.removeprefix("base_model.model.").replace(".default", "") for n in trained}
    assert set(names.values()) == set(ours)
    for name, parameter in trained.items():
        parameter.data.copy_(ours[names[name]])
    return theirs


def train(net, parameters, steps=3):
    optimizer = torch.optim.AdamW(parameters, 0.02)
    torch.manual_seed(1)
    for _ in range(steps):
        F.cross_entropy(net(IDS).logits[:, :-1].float().mT, IDS[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "modules", "dtype"),
    [
        ("gpt2", "all-linear", torch.float32),
        ("llama", ["q_proj", "mlp.down_proj"], torch.float32),
        ("llama", "all-linear", torch.bfloat16),
    ],
)
def test_its_training_equals_pefts_own_and_leaves_the_model_as_it_was(family, modules, dtype):
    net = tiny.module(family).to(dtype)
    model, plain, before = pk.wrap(net), copy.deepcopy(net), net(IDS).logits
    with model.intervene(lora(rank=2, alpha=6, dropout=0.2, modules=modules)):
        theirs = same_start(
            model, plain, r=2, lora_alpha=6, lora_dropout=0.2, target_modules=modules
        )
        train(model.train(), model.parameters())
        found = model.eval()(IDS).logits
    train(theirs.train(), theirs.parameters())
    assert_close(found, theirs.eval()(IDS).logits, atol=1e-5, rtol=0)
    assert (found - before).abs().max() > 0.1
    assert torch.equal(net(IDS).logits, before) and all(p.requires_grad for p in net.parameters())


def test_a_stage_trains_it_as_peft_does_and_saves_it_for_another_recipe(tmp_path):
    net, rows = tiny.module(n_layer=1, **STILL), [{"ids": ids} for ids in IDS.tolist()]
    fit = {"use": "train", "steps": 3, "optimizers": [{"use": "adamw", "lr": 0.02}]}
    read = {"use": "forward", "probes": ["loss"]}
    recipe = {"model": net, "data": {"train": rows, "test": rows}, "analyses": []}
    item = {"use": "lora", "rank": 2}
    recipe["interventions"] = [item | {"during": ["fit", "read"]}]
    stages = {"fit": fit | {"save_weights": "added"}, "read": read}
    first = pk.run(recipe | {"stages": stages}, tmp_path / "out")
    recipe["interventions"] = [item]
    again = pk.run(recipe | {"stages": {"read": read}, "added": {"lora": first.artifact("lora")}})

    model = pk.wrap(copy.deepcopy(net))
    with model.intervene(lora(rank=2)), pytest.warns(match="fan_in_fan_out"):
        theirs = same_start(model, net, r=2, lora_alpha=8, target_modules="all-linear")
    train(theirs, theirs.parameters())
    losses = F.cross_entropy(theirs(IDS).logits[:, :-1].mT, IDS[:, 1:], reduction="none").mean(1)
    for result in (first, again):
        assert result.rows("loss", stage="read")["value"].tolist() == pytest.approx(
            losses.tolist(), abs=1e-4
        )


def test_it_follows_a_schedule_and_forks_with_the_other_arms():
    fit = {"use": "train", "steps": 4, "every": 1, "probes": ["loss"]}
    late = {"use": "lora", "after_steps": 2}
    arms = {"control": {}, "late": {"interventions": [late]}}
    arms["frozen"] = {"interventions": [{"use": "freeze", "parameters": "*", "after_steps": 2}]}
    data = {"train": tiny.TEXTS, "test": tiny.PAIRED}
    recipe = {"model": tiny.model(n_layer=1), "data": data, "stages": {"fit": fit}, "arms": arms}
    shared, alone = (
        pk.run(recipe | {"analyses": []}, share=share)
        .rows("loss", last=False)
        .pivot_table("value", "step", "arm")
        for share in (True, False)
    )
    assert shared.equals(alone)
    assert shared.loc[2].nunique() == 1 and shared.loc[4].nunique() == 3


def test_sites_in_an_adapted_layer_see_its_update_in_whichever_order_they_are_written():
    model, out = tiny.model("llama"), "model.layers.0.self_attn.o_proj"
    with model.intervene(lora()):
        train(model, model.parameters(), 1)
    with model.intervene(lora()), model.capture("blocks.0.attn.hook_result", out) as seen:
        model(IDS)
    assert_close(seen["blocks.0.attn.hook_result"].sum(2), seen[out])
    with model.intervene(pk.intervention("ablate", site=out), lora()), model.capture(out) as seen:
        model(IDS)
    assert not seen[out].any()


def test_it_passes_the_checks():
    model = tiny.model("llama", num_hidden_layers=1)
    with model.intervene(lora()):
        train(model, model.parameters(), 1)
    pk.testing.check_identity(model, tiny.TEXTS, lora(strength=0))
    pk.testing.check_liveness(model, tiny.TEXTS, lora())
    pk.testing.check_invariance(model, tiny.TEXTS, lora())
    pk.testing.check_restoration(model, tiny.TEXTS, lora())


@pytest.mark.parametrize(
    ("modules", "words"),
    [("q_prj", 'Did you mean "q_proj"'), ("embed_tokens", "no linear"), ("lm_head", "unembedding")],
)
def test_a_layer_that_it_cannot_adapt_is_refused(modules, words):
    with (
        pytest.raises(pk.InputError, match=words),
        tiny.model("llama").intervene(lora(modules=modules)),
    ):
        pass


def test_in_torchs_encoder_it_adapts_the_layers_that_are_called_also_in_inference():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True)
    net = nn.Sequential(nn.Embedding(25, 8), layer).eval()
    model, merged = pk.wrap(net), copy.deepcopy(net)
    with (
        pytest.raises(pk.InputError, match="does not call it"),
        model.intervene(lora(modules=["linear1", "out_proj"])),
    ):
        pass
    with torch.no_grad(), model.intervene(lora()):
        updates = model.added["lora"].by_path()
        assert list(updates) == ["1.linear1", "1.linear2"]
        for path, update in updates.items():
            update.lora_B.weight.normal_()
            merged.get_submodule(path).weight += update.lora_B.weight @ update.lora_A.weight
        assert_close(net(IDS), merged(IDS), atol=1e-4, rtol=0)


def test_a_named_layer_of_which_only_the_weight_is_read_is_refused():
    class Reads(nn.Sequential):
        def forward(self, x):
            return self[0](x) @ self[1].weight

    model = pk.wrap(Reads(nn.Linear(2, 2), nn.Linear(2, 2)))
    with (
        pytest.raises(pk.InputError, match='cannot adapt "1"'),
        model.intervene(lora(modules=["0", "1"])),
    ):
        model(torch.ones(1, 2))


def test_it_says_how_to_get_peft(monkeypatch):
    model = tiny.model()
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(pk.InputError, match="pip install peft"), model.intervene(lora()):
        pass
