"""Names that are found by running a model, against hooks written by hand."""

import copy
import runpy
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import probekit as pk
import tiny
from places import ROOT
from probekit.model import runner_of

slow = partial(pytest.param, marks=pytest.mark.slow)
ARCHITECTURES = runpy.run_path(str(ROOT / "benchmarks/architectures.py"))
IDS = tiny.ids(tiny.TEXTS[2])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(24, 72), nn.Linear(24, 24)

    def forward(self, x):
        q, k, v = (t.unflatten(2, (4, 6)).transpose(1, 2) for t in self.qkv(x).chunk(3, 2))
        return self.out(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )


class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.one, self.two, self.mix, self.gain = (
            nn.LayerNorm(24),
            nn.LayerNorm(24),
            Attention(),
            gain,
        )
        self.think = nn.Sequential(nn.Linear(24, 40), nn.GELU(), nn.Linear(40, 24), nn.Dropout(0.3))

    def forward(self, x):
        x = x + self.gain * self.mix(self.one(x))
        return x + self.think(self.two(x))


class Own(nn.Module):
    """Like nanoGPT, with names of its own, and with a buffer that every call changes."""

    def __init__(self, gain=1, listed=True):
        super().__init__()
        torch.manual_seed(0)
        self.where, self.what = nn.Embedding(32, 24), nn.Embedding(25, 24)
        self.layers = [Block(gain) for _ in range(3)]
        for name, module in (
            {"tower": nn.ModuleList(self.layers)}
            if listed
            else dict(zip("abc", self.layers, strict=True))
        ).items():
            self.add_module(name, module)
        self.last, self.head = nn.LayerNorm(24), nn.Linear(24, 25)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids):
        self.calls += 1 + torch.rand(()) * 0
        x = self.where(torch.arange(ids.shape[1])) + self.what(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.last(x)) / 3


def edited(model, site, **options):
    with (
        torch.no_grad(),
        model.intervene(pk.intervention("scale", site=site, factor=-2, **options)),
    ):
        return model.logits(IDS.tolist())


def after(module):
    return module.register_forward_hook(lambda _, args, out: out * -2)


def before(module):
    return module.register_forward_pre_hook(lambda _, args: (args[0] * -2,))


@pytest.mark.parametrize(
    ("site", "by_hand"),
    [
        ("hook_embed", lambda net: after(net.what)),
        ("blocks.1.hook_resid_pre", lambda net: before(net.layers[1])),
        ("blocks.1.hook_resid_post", lambda net: after(net.layers[1])),
        ("blocks.1.hook_attn_out", lambda net: after(net.layers[1].mix)),
        ("blocks.1.hook_mlp_out", lambda net: after(net.layers[1].think)),
        ("blocks.1.hook_mlp_in", lambda net: before(net.layers[1].two)),
        ("blocks.1.mlp.hook_post", lambda net: before(net.layers[1].think[2])),
        ("blocks.1.attn.hook_z", lambda net: before(net.layers[1].mix.out)),
    ],
)
def test_a_users_own_module_has_the_names(site, by_hand):
    net = Own().eval()
    found = edited(pk.wrap(net), site)
    with by_hand(net):
        torch.testing.assert_close(found, net(IDS))


def test_the_search_changes_nothing_and_ignores_what_is_attached():
    net = Own().train()
    state, random = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    model = pk.wrap(net)
    with (
        model.intervene(pk.intervention("ablate", site="tower.*.mix.qkv")),
        model.capture("head") as seen,
    ):
        assert len(model.find_sites("blocks.*.attn.hook_v")) == 3 and not seen
    assert runner_of(model).adapter.anatomy.shortcuts().blocks == net.layers
    torch.testing.assert_close(net.state_dict(), state, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), random) and all(m.training for m in net.modules())


def test_branches_that_start_at_zero_are_still_told_apart():
    net = Own()
    for layer in net.layers:
        for parameter in (*layer.mix.out.parameters(), *layer.think[2].parameters()):
            parameter.data.zero_()
    found = pk.wrap(net).find_sites(["blocks.2.hook_attn_out", "blocks.2.hook_mlp_out"])
    assert [site.module for site in found] == [net.layers[2].mix, net.layers[2].think]


@pytest.mark.parametrize(
    ("net", "site", "reason"),
    [
        (lambda: Own(gain=0.5), "blocks.0.hook_attn_out", "no outputs of its modules add up"),
        (Own, "blocks.0.attn.hook_pattern", "does not compute that as a tensor"),
        (Own, "blocks.7.hook_mlp_out", 'from "blocks.0.hook_mlp_out" to "blocks.2'),
        (lambda: Own(listed=False), "blocks.0.hook_resid_pre", "declare `anatomy`"),
        (lambda: ARCHITECTURES["build"]("gptj"), "blocks.0.hook_resid_mid", "between its branches"),
        (lambda: ARCHITECTURES["build"]("mixtral"), "blocks.0.hook_q_inptu", "Did you mean"),
    ],
)
def test_a_name_that_would_be_wrong_is_refused_with_the_reason(net, site, reason):
    with pytest.raises(pk.InputError, match=reason):
        pk.wrap(net()).find_sites(site)


def test_a_declared_anatomy_is_verified():
    net, anatomy = Own(listed=False), {"blocks": ["a", "b", "c"], "hook_mlp_out": "think.2"}
    assert (
        pk.wrap(net, anatomy=anatomy).find_sites("blocks.1.hook_mlp_out")[0].module
        is net.b.think[2]
    )
    for wrong in ({"hook_mlp_out": "mix"}, {"hook_mlp_out": "two"}, {"blocks": ["b", "a"]}):
        with pytest.raises(pk.InputError, match="does not hold"):
            pk.wrap(net, anatomy=anatomy | wrong).find_sites("blocks.1.hook_mlp_out")


def test_a_layer_that_is_replaced_later_is_found_anew():
    model = pk.wrap(net := Own())
    model.find_sites("blocks.0.hook_attn_out")
    net.layers[0].mix = Attention()
    assert model.find_sites("blocks.0.hook_attn_out")[0].module is net.layers[0].mix


def test_unembed_follows_the_models_own_scale():
    model = pk.wrap(Own().eval())
    with model.capture("blocks.2.hook_resid_post") as seen:
        logits = model.logits(IDS.tolist())
    torch.testing.assert_close(model.unembed(seen["blocks.2.hook_resid_post"]), logits)


def test_a_block_that_needs_more_than_the_stream_is_never_skipped():
    net, kept = Own().eval(), {}
    first, third = net.layers[0].forward, net.layers[2].forward
    net.layers[0].forward = lambda x: kept.update(early=first(x)) or kept["early"]
    net.layers[2].forward = lambda x: third(x) + kept["early"]
    shortcuts = runner_of(pk.wrap(net)).adapter.anatomy.shortcuts()
    assert shortcuts.tokenwise and not shortcuts.blocks


@pytest.mark.parametrize(
    "kind",
    [
        *("opt", "gptj", "qwen2_moe"),
        *map(slow, ("bloom", "falcon", "phi3", "roberta", "olmo2", "cohere", "granite")),
    ],
)
def test_a_sample_of_architectures_has_its_names_and_its_own_outputs(kind):
    with warnings.catch_warnings(action="ignore"):
        named, faults = ARCHITECTURES["examine"](kind)
    assert {"blocks", "branches", "hook_q, hook_k, hook_v", "skips tokens"} <= set(named)
    assert faults == []


def test_check_learns_the_names_from_a_stand_in(probekit, tmp_path):
    recipe = """
model: {use: hf, name: gptj, pretrained: false}
data: [[1, 2, 3]]
stages: {read: {use: forward, probes: [loss]}}
interventions: [{use: ablate, site: blocks.27.hook_mlp_out}]
"""
    (tmp_path / "r.yaml").write_text(recipe)  # of 6 billion parameters
    assert probekit("check", "r.yaml").exit_code == 0
    wrong = probekit(
        "check", "r.yaml", "--set", "interventions.ablate.site=blocks.0.hook_resid_mid"
    )
    assert wrong.exit_code == 2 and "between its branches" in wrong.output


def test_long_rope_never_pads_a_short_row_into_its_other_frequencies():
    factors = {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_type": "longrope"}
    rope = factors | {"original_max_position_embeddings": 5, "rope_theta": 1e4, "factor": 4.0}
    model = tiny.model("llama", rope_parameters=rope)
    recipe = {
        "model": model,
        "data": tiny.TEXTS,
        "stages": {"s": {"use": "forward", "probes": ["loss"]}},
    }
    own = [model.module(ids, labels=ids).loss.item() for ids in map(tiny.ids, tiny.TEXTS)]
    assert pk.run(recipe).rows("loss")["value"].tolist() == pytest.approx(own, abs=1e-5)


def test_a_bridge_stops_at_its_eos(tmp_path):
    model = tiny.lens(tmp_path)
    [free] = model.generate_ids(["the cat"], 4, stop_at_eos=False)
    model.module.original_model.generation_config.eos_token_id = [1, free.ids[0]]
    [made] = model.generate_ids(["the cat"], 4)
    assert made.eos and made.ids == []


@pytest.mark.filterwarnings("ignore:Cells ran one at a time")
@pytest.mark.parametrize("inputs", [{"rounds": 2}, {}])
def test_blocks_that_loop_on_other_inputs_than_the_trials_are_not_skipped(inputs):
    class Looping(Own):
        def forward(self, ids, rounds=None):
            x = self.what(ids)
            for layer in self.layers * (rounds or 1 + (ids.shape[1] > 7)):
                x = layer(x)
            return self.head(x)

    edit = {"use": "scale", "site": "blocks.2.hook_mlp_out", "factor": {"sweep": [0, 2, 3]}}
    recipe = {"model": Looping(), "data": IDS.tolist(), "interventions": [edit]}
    recipe["stages"] = {"s": {"use": "forward", "probes": ["loss"], "inputs": inputs}}
    shared, alone = (
        pk.run(recipe, share=share).metrics["value"].tolist() for share in (True, False)
    )
    assert len(alone) == 3 and shared == pytest.approx(alone, abs=1e-5)


def by_einsum(self, x):
    q, k, v = (t.unflatten(2, (4, 6)) for t in self.qkv(x).chunk(3, 2))
    pattern = torch.einsum("bqhd,bkhd->bhqk", q, k).softmax(-1)
    return self.out(torch.einsum("bkhd,bhqk->bqhd", v, pattern).flatten(2))


def by_keyword(self, x):
    q, k, v = (t.unflatten(2, (4, 6)).transpose(1, 2) for t in self.qkv(x).chunk(3, 2))
    return self.out(
        F.scaled_dot_product_attention(value=v, key=k, query=q).transpose(1, 2).flatten(2)
    )


@pytest.mark.parametrize("attention", [by_einsum, by_keyword])
def test_blocks_of_attention_alone_have_its_names_however_it_is_written(monkeypatch, attention):
    monkeypatch.setattr(Attention, "forward", attention)
    monkeypatch.setattr(Block, "forward", lambda self, x: x + self.mix(self.one(x)))
    (net := Own()).where = nn.Embedding(3, 24)  # a context of three tokens
    model, sites = pk.wrap(net), [f"blocks.1.attn.hook_{each}" for each in "qkvz"]
    with model.capture(sites, "tower.1.mix.qkv", "blocks.1.hook_attn_out") as seen:
        model(IDS[:, :3])
    assert torch.equal(
        torch.cat([seen[each].flatten(2) for each in sites[:3]], 2), seen["tower.1.mix.qkv"]
    )
    assert torch.equal(
        net.layers[1].mix.out(seen[sites[3]].flatten(2)), seen["blocks.1.hook_attn_out"]
    )


def test_a_name_is_withdrawn_when_a_learned_gate_leaves_one():
    net = Own()
    net.layers[0].gain = nn.Parameter(torch.ones(()))
    (model := pk.wrap(net)).find_sites("blocks.0.hook_attn_out")
    net.layers[0].gain.data.fill_(0.5)
    with pytest.raises(pk.InputError, match="add up"):
        model.find_sites("blocks.0.hook_attn_out")
