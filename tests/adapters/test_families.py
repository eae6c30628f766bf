"""Each row of each site table names the tensor that TransformerLens means by it."""

import pytest
import torch
from torch import nn
from transformer_lens import HookedRootModule
from transformer_lens.hook_points import HookPoint

import probekit as pk
import tiny
from probekit.adapters.families import FAMILIES

IDS = tiny.ids(tiny.TEXTS[0])
TARGET = {"decoder_input_ids": tiny.ids("<pad> a dog")}
pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def close(one, other):
    return torch.allclose(one, other, atol=1e-4)


def everything(model, **inputs):
    with model.capture(list(model.traits.site_names())) as seen:
        return seen, model(IDS, **inputs)


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"bert", "t5"}))
def test_a_decoders_sites_add_up_to_its_residual_stream(family):
    model = tiny.model(family)
    seen, output = everything(model, output_hidden_states=True, output_attentions=True)
    for layer in range(tiny.LAYERS):
        at = {name.split(".", 2)[2]: x for name, x in seen.items() if f"blocks.{layer}." in name}
        assert close(at["hook_resid_pre"], output.hidden_states[layer])
        assert close(at["hook_resid_mid"], at["hook_resid_pre"] + at["hook_attn_out"])
        assert close(at["hook_resid_post"], at["hook_resid_mid"] + at["hook_mlp_out"])
        assert close(at["attn.hook_pattern"], output.attentions[layer])
        assert at["attn.hook_z"].shape[:3] == (1, 6, tiny.HEADS)
        assert at["mlp.hook_post"].shape[2] == (96 if family == "gpt2" else 40)
    assert close(seen["hook_embed"], model.module.get_input_embeddings()(IDS))
    assert close(model.unembed(seen["blocks.2.hook_resid_post"]), output.logits)


def test_berts_sites_add_up_through_its_norms():
    model = tiny.model("bert")
    seen, output = everything(model, output_hidden_states=True, output_attentions=True)
    at, block = (
        {k[9:]: x for k, x in seen.items() if ".1." in k},
        model.module.bert.encoder.layer[1],
    )
    mid = block.attention.output.LayerNorm(output.hidden_states[1] + at["hook_attn_out"])
    assert close(at["hook_resid_pre"], output.hidden_states[1]) and close(at["hook_resid_mid"], mid)
    assert close(block.output.LayerNorm(mid + at["hook_mlp_out"]), output.hidden_states[2])
    assert close(at["hook_resid_post"], output.hidden_states[2])
    assert close(block.output.dense(at["mlp.hook_post"]), at["hook_mlp_out"])
    assert close(at["attn.hook_pattern"], output.attentions[1])
    assert close(seen["hook_embed"], model.module.get_input_embeddings()(IDS))


def test_t5s_sites_add_up_in_both_stacks():
    model = tiny.model("t5")
    seen, output = everything(model, output_hidden_states=True, output_attentions=True, **TARGET)
    encoder, decoder = (
        {
            name.split(".", 2)[2]: x
            for name, x in seen.items()
            if name.startswith(f"{side}_blocks.1")
        }
        for side in ("encoder", "decoder")
    )
    for at, states in (
        (encoder, output.encoder_hidden_states),
        (decoder, output.decoder_hidden_states),
    ):
        assert close(at["hook_resid_pre"], states[1]) and close(at["hook_resid_post"], states[2])
        assert close(at["hook_resid_mid"], states[1] + at["hook_attn_out"])
        assert close(
            states[2] - at["hook_mlp_out"], at.get("hook_resid_mid2", at["hook_resid_mid"])
        )
        assert at["attn.hook_z"].shape[2:] == (tiny.HEADS, 8) and at["mlp.hook_post"].shape[2] == 40
    crossed = decoder["hook_resid_mid"] + decoder["hook_cross_attn_out"]
    assert close(decoder["hook_resid_mid2"], crossed)
    assert close(encoder["attn.hook_pattern"], output.encoder_attentions[1])
    assert close(decoder["attn.hook_pattern"], output.decoder_attentions[1])
    assert close(decoder["cross_attn.hook_pattern"], output.cross_attentions[1])
    assert close(seen["hook_embed"], model.module.shared(IDS))
    assert close(seen["hook_decoder_embed"], model.module.shared(TARGET["decoder_input_ids"]))


@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_silencing_a_heads_pattern_equals_silencing_its_output(family):
    model, found = tiny.model(family), []
    block = "decoder_blocks.1.cross_attn" if family == "t5" else "blocks.1.attn"
    for site in ("hook_pattern", "hook_z"):
        with model.intervene(pk.intervention("ablate", site=f"{block}.{site}", heads=[1, -1])):
            found.append(model.logits(tiny.TEXTS)[:, :3])
    assert torch.allclose(*found, atol=1e-3)
    assert not torch.allclose(found[0], model.logits(tiny.TEXTS)[:, :3], atol=1e-2)


@pytest.mark.parametrize("family", [*sorted(FAMILIES), "lens", "bridge"])
def test_a_whole_patch_of_resid_mid_gives_the_sources_output(family, tmp_path):
    lenses = {"lens": None, "bridge": tmp_path}
    model = tiny.lens(lenses[family]) if family in lenses else tiny.model(family)
    site = f"{'encoder_' * (family == 't5')}blocks.1.hook_resid_mid"
    with model.intervene(pk.intervention("patch", site=site, source=tiny.PAIRED[:1])):
        patched = model.logits(tiny.TEXTS[:1])
    assert close(patched, model.logits(tiny.PAIRED[:1]))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_edits_equal_transformer_lens_own_on_the_model_and_on_its_bridge(family, tmp_path):
    plain, bridge = tiny.model(family), tiny.lens(tmp_path, family)

    def change(x, context=None, hook=None):
        return x * 0.5 + x.flip(1) * 0.2

    names = [name for name in plain.traits.site_names() if name.startswith("blocks.1.")]
    for name in set(names) - {"blocks.1.hook_resid_mid"}:
        expected = bridge.module.run_with_hooks(IDS, fwd_hooks=[(name, change)])
        for model in (plain, bridge):
            with model.intervene(pk.intervention(change, site=name)):
                assert close(model.logits(IDS), expected), name


def test_a_bridge_over_t5_decodes_like_t5_and_refuses_an_edit_that_it_would_lose(tmp_path):
    plain, bridge = tiny.model("t5"), tiny.lens(tmp_path, "t5")
    last = pk.intervention("scale", site="encoder_blocks.1.hook_mlp_out", factor=9, positions=-1)
    with plain.intervene(last), bridge.intervene(last):
        assert close(bridge.logits(tiny.TEXTS), plain.logits(tiny.TEXTS))
        assert bridge.generate(tiny.TEXTS, 4, temperature=2) == plain.generate(
            tiny.TEXTS, 4, temperature=2
        )
    lost = pk.intervention("ablate", site="encoder_blocks.1.attn.hook_pattern")
    with pytest.raises(UserWarning, match="modified tensor"), bridge.intervene(lost):
        bridge(tiny.TEXTS)


def test_a_hooked_root_module_is_edited_at_its_hook_points():
    class Toy(HookedRootModule):
        def __init__(self):
            super().__init__()
            self.embed, self.hook_middle, self.out = (
                nn.Embedding(30, 4),
                HookPoint(),
                nn.Linear(4, 30),
            )
            self.setup()

        def forward(self, tokens):
            return self.out(self.hook_middle(self.embed(tokens)))

    toy = Toy()
    model = pk.wrap(toy)
    with model.intervene(pk.intervention("scale", site="hook_middle", factor=3, positions=0)):
        found = model(IDS)
    assert close(found[:, 0], toy.out(toy.embed(IDS[:, 0]) * 3))
    assert close(found[:, 1:], toy(IDS)[:, 1:])


def test_a_parallel_block_has_no_resid_mid():
    model = tiny.model("gpt_neox", use_parallel_residual=True)
    with pytest.raises(pk.InputError, match="no site"):
        model.find_sites("blocks.1.hook_resid_mid")


def test_a_family_without_a_table_works_by_module_path():
    model, path = tiny.model("opt"), "model.decoder.layers.1.self_attn"
    with model.capture(f"{path}:softmax", positions=-1) as seen:
        expected = model(tiny.TEXTS, output_attentions=True).attentions[1][1, :, 2]
    assert close(seen[f"{path}:softmax"][1, :, 0], expected)
    item = pk.intervention("scale", site=path, factor=-4, positions=-1)
    pk.testing.check_liveness(model, tiny.TEXTS, item)
    pk.testing.check_invariance(model, tiny.TEXTS, item)


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "t5"])
def test_capturing_a_pattern_moves_no_logit_and_puts_sdpa_back(family):
    model = tiny.model(family)
    before, kind = model.logits(tiny.TEXTS), model.config._attn_implementation
    with model.capture("*.1.attn.hook_pattern") as seen:
        assert close(model.logits(tiny.TEXTS)[:, :3], before[:, :3])
    assert all(close(pattern.sum(-1), torch.tensor(1.0)) for pattern in seen.values())
    assert model.config._attn_implementation == kind and torch.equal(
        model.logits(tiny.TEXTS), before
    )


def test_the_listing_gives_named_sites_first_with_the_shapes_that_a_capture_has():
    model = tiny.model()
    listed = model.sites(tiny.TEXTS)
    names = [site.name for site in listed]
    assert names[:2] == ["hook_embed", "blocks.0.hook_resid_pre"]
    assert names.index("blocks.0.attn.hook_q") < names.index("blocks.0.attn.hook_pattern")
    assert "transformer.h.2.mlp" in names and "transformer.h" not in names
    for site in listed:
        with model.capture(site.name) as seen:
            model(tiny.TEXTS)
        assert seen[site.name].shape == site.shape, site.name


def test_the_listing_asks_for_an_example_where_the_model_reads_no_tokens():
    with pytest.raises(pk.InputError, match="example"):
        tiny.convnet().sites()
    assert tiny.convnet().sites(tiny.images())[0].shape == (3, 4, 5, 5)
