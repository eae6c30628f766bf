"""Queries, keys, values, each head's result and the inputs of heads, against TransformerLens."""

from functools import partial

import peft
import pytest
import torch
import transformers

import probekit as pk
import tiny

slow = partial(pytest.param, marks=pytest.mark.slow)
IDS = tiny.ids(tiny.TEXTS[2])
OF_HEADS = [f"attn.hook_{each}" for each in ("q", "k", "v", "result")]
OF_HEADS += [f"hook_{each}_input" for each in "qkv"]


@pytest.fixture(scope="module", params=["gpt2", "llama", "gpt_neox"])
def pair(request, tmp_path_factory):
    """Fused in a row, grouped queries, and fused head by head."""
    bridge = tiny.lens(tmp_path_factory.mktemp("bridge"), request.param).module
    return tiny.model(request.param), bridge


def shift(x, _=None, hook=None):
    return x + torch.linspace(-1, 2, x.shape[-1]).sin()


@pytest.mark.parametrize("part", [*OF_HEADS, "hook_mlp_in"])
@torch.no_grad()
def test_values_and_edits_are_those_of_transformer_lens(pair, part):
    (model, bridge), site = pair, f"blocks.1.{part}"
    bridge.set_use_attn_result(part.endswith("result"))
    bridge.set_use_split_qkv_input(part.endswith("_input"))
    bridge.set_use_hook_mlp_in(part == "hook_mlp_in")
    where, theirs = (0, 2, 1)[: 2 + (part in OF_HEADS)], []

    def by_lens(x, hook):
        theirs.append(x.clone())
        x = x.clone()
        x[where] = shift(x[where])
        return x

    expected = bridge.run_with_hooks(IDS, fwd_hooks=[(site, by_lens)])
    with model.capture(site) as seen:
        plain = model(IDS).logits
    assert torch.equal(plain, model(IDS).logits)
    torch.testing.assert_close(seen[site], theirs[0], atol=1e-4, rtol=1e-4)
    heads = {"heads": 1} if part in OF_HEADS else {}
    with model.intervene(pk.intervention(shift, site=site, positions=2, **heads)):
        torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(plain, expected, atol=1e-3)


@pytest.mark.parametrize("family", [slow("gpt2"), "qwen3", slow("bert"), "t5"])
def test_a_shared_sweep_over_them_equals_its_cells_alone(family):
    stack = "encoder_blocks" if family == "t5" else "blocks"
    sites = [f"{stack}.1.{part}" for part in (*OF_HEADS, "hook_mlp_in", "attn.hook_z")]
    edit = {"use": shift, "site": {"sweep": sites}, "positions": 1}
    data = [
        {"text": f"{text} <mask>", "answer": " cat", "distractor": " dog"} for text in tiny.TEXTS
    ]
    recipe = {"model": tiny.model(family), "data": data, "interventions": [edit]}
    recipe["stages"] = {"read": {"use": "forward", "probes": ["logit_diff"]}}
    shared, alone = (pk.run(recipe, share=share) for share in (True, False))
    assert not shared.run["notes"] and shared.metrics["value"].round(4).nunique() > 20
    assert shared.metrics["value"].tolist() == pytest.approx(
        alone.metrics["value"].tolist(), abs=1e-4
    )


def test_a_query_comes_before_its_norm():
    model = tiny.model("qwen3")
    with model.capture("blocks.0.attn.hook_q", "model.layers.0.self_attn.q_proj") as seen:
        model(IDS)
    ours, projected = seen["blocks.0.attn.hook_q"], seen["model.layers.0.self_attn.q_proj"]
    assert torch.equal(ours, projected.unflatten(2, (tiny.HEADS, -1)))


def test_a_wildcard_in_the_last_part_matches_them_too():
    names = {site.name for site in tiny.model().find_sites("blocks.0.attn.hook_*")}
    assert names == {
        f"blocks.0.attn.hook_{end}" for end in ("q", "k", "v", "z", "pattern", "result")
    }


def patched(model, *parts):
    patch = pk.intervention(
        "patch", source=tiny.PAIRED, site=[f"blocks.1.{each}" for each in parts]
    )
    with torch.no_grad(), model.intervene(patch):
        return model.logits(tiny.TEXTS)[model.feed(tiny.TEXTS).mask]


@pytest.mark.parametrize("family", ["gpt2", "llama", "opt"])
@pytest.mark.parametrize(
    "parts",
    [["hook_q_input", "hook_k_input", "hook_v_input"], ["attn.hook_v", "attn.hook_pattern"]],
)
def test_patching_all_that_attention_reads_patches_what_it_gives(family, parts):
    model = tiny.model(family)
    torch.testing.assert_close(
        patched(model, *parts), patched(model, "attn.hook_z"), atol=1e-4, rtol=0
    )


def test_an_mlp_that_shares_its_norm_has_an_input_of_its_own():
    shape = {"n_embd": 24, "n_head": 4, "n_layer": 3, "rotary_dim": 4, "initializer_range": 0.2}
    net = transformers.GPTJForCausalLM(transformers.GPTJConfig(vocab_size=25, **shape)).eval()
    model = pk.wrap(net, tiny.tokenizer())
    torch.testing.assert_close(
        patched(model, "hook_mlp_in"), patched(model, "hook_mlp_out"), atol=1e-4, rtol=0
    )


def test_an_input_is_not_edited_behind_an_edit_of_its_norm():
    model = tiny.model("llama")
    sites = ["model.layers.1.input_layernorm", "blocks.1.hook_v_input"]
    with (
        pytest.raises(pk.InputError, match="together"),
        model.intervene(pk.intervention("ablate", site=sites)),
    ):
        model(IDS)


def test_an_adapters_dropout_adds_no_noise_to_an_edit_of_an_input():
    config = peft.LoraConfig(target_modules=["q_proj"], lora_dropout=0.5, init_lora_weights=False)
    model, found = pk.wrap(peft.get_peft_model(tiny.module("llama"), config).train()), []
    for site in ("blocks.1.hook_resid_pre", "blocks.1.hook_q_input"):
        with model.intervene(pk.intervention("scale", site=site, factor=1, positions=-1)):
            torch.manual_seed(0)
            found.append(model(IDS).logits)
    torch.testing.assert_close(*found)
