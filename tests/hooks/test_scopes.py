"""`edit_inputs`, `structural`, captures on the gradient's path, and copies of a hooked module."""

import copy
import pickle

import pytest
import torch
from torch import nn

import probekit as pk
import tiny

SITE = "blocks.1.hook_resid_post"
IDS = tiny.ids(tiny.TEXTS[0])


class Inputs(pk.Intervention):
    function: object

    def attach(self, hooks):
        hooks.edit_inputs(self.function)


def cat_to_dog(named, context):
    cat, dog = tiny.ids("cat dog")[0]
    return named | {"input_ids": named["input_ids"].where(named["input_ids"] != cat, dog)}


def test_edit_inputs_gets_positional_arguments_by_name_and_later_edits_see_its_tokens():
    model, seen = tiny.model(), []
    watch = pk.intervention(lambda x, context: seen.append(context.ids) or x, site=SITE)
    with model.intervene(Inputs(function=cat_to_dog), watch):
        found = model.module(IDS).logits
        with model.unedited():
            plain = model.module(IDS).logits
    swapped = tiny.ids("the dog sat on the mat")
    assert torch.equal(found, model.module(swapped).logits) and torch.equal(seen[0], swapped)
    assert torch.equal(plain, model.module(IDS).logits)


def test_after_edit_inputs_changes_the_length_positions_count_the_new_tokens():
    model = tiny.model()
    shorter = Inputs(function=lambda named, context: {"input_ids": named["input_ids"][:, :3]})
    last = pk.intervention("scale", site=SITE, factor=0, positions=-1)
    with model.intervene(shorter, last):
        found = model.logits(tiny.TEXTS[0])
    with model.intervene(last):
        assert torch.equal(found, model.logits(IDS[:, :3]))


def test_edit_inputs_holds_at_each_step_of_decoding_and_in_a_sweep():
    model = tiny.model()
    stages = {"say": {"use": "generate", "max_new_tokens": 1, "probes": ["loss"]}}
    arms = {"swapped": {"interventions": [Inputs(function=cat_to_dog)]}, "control": {}}
    with pytest.warns(UserWarning, match="inputs changes the model for every row"):
        result = pk.run({"model": model, "data": ["the big cat"], "stages": stages, "arms": arms})
    expected = [model.generate(text, 1)[0] for text in ("the big dog", "the big cat")]
    assert result.outputs["output"].tolist() == expected


def test_edit_inputs_must_return_the_arguments():
    model = tiny.model()
    with pytest.raises(pk.InputError, match="as a dict, not NoneType"):  # noqa: SIM117
        with model.intervene(Inputs(function=lambda named, context: None)):
            model(IDS)


class Part(pk.Intervention):
    owns: bool = False
    declares: bool | None = None

    def build(self, model, data, generator):
        return nn.Identity() if self.owns else None

    def attach(self, hooks):
        if self.declares is not None:
            hooks.structural = self.declares
        hooks.edit("blocks.0.hook_mlp_out", lambda x, context: x * 3)
        hooks.set(hooks.model.module.transformer.h[0].ln_1, "eps", 0.5)


@pytest.mark.parametrize(
    ("owns", "declares", "in_unedited", "in_baseline"),
    [
        (False, None, False, False),
        (False, True, True, True),
        (True, None, True, False),
        (True, True, True, True),
        (True, False, False, False),
    ],
)
def test_structural_decides_what_stays_on(owns, declares, in_unedited, in_baseline):
    model, part = tiny.model(), Part(owns=owns, declares=declares)
    changed = tiny.module()
    changed.transformer.h[0].ln_1.eps = 0.5
    changed.transformer.h[0].mlp.register_forward_hook(lambda _, args, out: out * 3)
    logits = {True: changed(IDS).logits, False: model.module(IDS).logits}
    itself = pk.intervention("patch", site=SITE, source=[tiny.TEXTS[0]])
    with model.intervene(part):
        with model.unedited():
            assert torch.equal(model.logits(IDS), logits[in_unedited])
        with model.intervene(itself):  # a donor comes from the unedited model
            assert torch.allclose(model.logits(IDS), logits[in_unedited], atol=1e-5)
        assert torch.equal(model.logits(IDS), logits[True])

    p, q = (logits[key][0, -1].log_softmax(0) for key in (in_baseline, True))
    stages = {
        "fit": {"use": "train", "steps": 0, "probes": ["kl"]},
        "read": {"use": "forward", "probes": ["kl"]},
    }
    both = part.model_copy(update={"during": ("fit", "read")})
    result = pk.run(
        {"model": model, "data": tiny.TEXTS[:1], "stages": stages, "interventions": [both]}
    )
    expected = (p.exp() * (p - q)).sum().item()
    assert result.rows("kl")["value"].tolist() == pytest.approx([expected] * 2, abs=1e-5)


def test_two_edits_that_own_modules_are_each_off_in_their_own_donor_pass():
    class Mix(pk.Edit):
        def build(self, model, data, generator):
            return nn.Identity()

        def edit(self, x, context):
            return (x + context.donor(tiny.PAIRED[:1])[0]) / 2

    model, sites = tiny.model(), ["blocks.0.hook_resid_post", SITE]
    paired = model.activations(tiny.PAIRED[:1], sites, pool=None)
    blocks = model.module.transformer.h
    with (
        blocks[0].register_forward_hook(lambda _, a, x: (x + paired[sites[0]]) / 2),
        blocks[1].register_forward_hook(lambda _, a, x: (x + paired[sites[1]]) / 2),
    ):
        expected = model.logits(IDS)
    with model.intervene(Mix(site=sites[0]), Mix(site=sites[1])):
        assert torch.allclose(model.logits(IDS), expected, atol=1e-5)


@pytest.mark.parametrize("setting", ["plain", "frozen", "checkpointed"])
@pytest.mark.parametrize("chosen", [{}, {"positions": [-1, 1, 1]}, {"heads": [2]}])
def test_a_capture_with_grad_lies_on_the_path_and_leaves_other_gradients_alone(setting, chosen):
    model, site, kept = tiny.model("llama").train(), "blocks.1.attn.hook_z", []
    layers = model.module.model.layers
    weight = layers[0].mlp.up_proj.weight
    with layers[1].self_attn.o_proj.register_forward_pre_hook(lambda _, a: kept.append(a[0])):
        at_site, at_weight = torch.autograd.grad(model.logits(IDS).sin().sum(), [*kept, weight])
    expected = at_site.unflatten(2, (tiny.HEADS, -1))[:, chosen.get("positions", slice(None))]
    if setting == "frozen":
        model.requires_grad_(False)
    if setting == "checkpointed":
        model.module.gradient_checkpointing_enable()
    with model.capture(site, grad=True, **chosen) as seen:
        value = model.logits(IDS).sin().sum()
    seen[site].retain_grad()
    value.backward()
    assert torch.allclose(
        seen[site].grad, expected[:, :, chosen.get("heads", slice(None))], atol=1e-5
    )
    assert setting == "frozen" or torch.allclose(weight.grad, at_weight, atol=1e-4)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_made_inside_a_block_has_no_edits_and_its_own_weights(duplicate):
    model = tiny.model()
    plain, text = model.logits(IDS), model.module.generate(IDS, max_new_tokens=3)
    sites = ["blocks.0.attn.hook_pattern", "blocks.1.hook_resid_mid", SITE]
    with model.intervene(pk.intervention("scale", site=sites, factor=0)):
        copied = duplicate(model.module)
        assert not torch.allclose(model.logits(IDS), plain, atol=0.1)
        assert torch.allclose(copied(IDS).logits, plain, atol=1e-5)
    model.module.transformer.h[0].attn.c_attn.weight.data.zero_()
    assert torch.allclose(copied(IDS).logits, plain, atol=1e-5)
    assert torch.equal(copied.generate(IDS, max_new_tokens=3), text)


def test_hidden_states_show_an_edit_though_they_were_asked_for_before():
    model = tiny.model("llama")
    before = model(IDS, output_hidden_states=True).hidden_states[2]
    with model.intervene(pk.intervention("scale", site=SITE, factor=2)):
        assert torch.equal(model(IDS, output_hidden_states=True).hidden_states[2], before * 2)


def test_torchs_own_encoder_is_edited_at_each_rows_last_token_on_its_nested_path():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    model, x = pk.wrap(nn.TransformerEncoder(layer, 2).eval()), torch.randn(2, 5, 8)
    lengths = torch.tensor([4, 2])
    edit = pk.intervention("scale", site="layers.0.linear2", factor=-3, positions=-1)
    with torch.no_grad(), model.intervene(edit):
        found = model(x, src_key_padding_mask=torch.arange(5) >= lengths[:, None])
    for row, length in enumerate(lengths):
        factors = torch.tensor([1] * (length - 1) + [-3])[:, None]
        with model.module.layers[0].linear2.register_forward_hook(lambda *a, f=factors: a[2] * f):
            assert torch.allclose(found[row, :length], model(x[row, None, :length])[0], atol=1e-4)


def test_unpooled_activations_hold_each_rows_tokens_and_then_zeros():
    model, names = tiny.model(), ["blocks.1.hook_mlp_out", "transformer.h.1.mlp"]
    for tokens in (4, 100):
        found = model.activations(tiny.TEXTS, names, pool=None, batch_tokens=tokens)
        assert torch.equal(found[names[0]], found[names[1]])
        for row, text in zip(found[names[0]], tiny.TEXTS, strict=True):
            kept = []
            with model.module.get_submodule(names[1]).register_forward_hook(
                lambda *a, k=kept: k.append(a[2][0])
            ):
                model.module(tiny.ids(text))
            assert torch.allclose(row[: len(kept[0])], kept[0], atol=1e-5)
            assert not row[len(kept[0]) :].any()
