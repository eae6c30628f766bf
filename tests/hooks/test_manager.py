"""Attaching to any module, and leaving it as it was."""

import copy
from collections import namedtuple

import pytest
import torch
from torch import nn
from transformers.modeling_outputs import BaseModelOutput

import probekit as pk
import tiny

MLP = "transformer.h.1.mlp"
X = torch.arange(6.0).view(2, 3) - 2
IDS = tiny.ids(tiny.TEXTS[0])


def scale(site, factor, **options):
    return pk.intervention("scale", site=site, factor=factor, **options)


def shift(site, amount):
    return pk.intervention(lambda x, context: x + amount, site=site)


class Call(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        return self.function(self, x)


def line(length=2):
    return pk.wrap(nn.Sequential(*(nn.Identity() for _ in range(length))))


def test_wrapping_changes_nothing_in_the_module(tmp_path):
    module = tiny.module()
    keys, attributes = list(module.state_dict()), set(vars(module))
    model = pk.wrap(module, tiny.tokenizer())
    with model.intervene(scale(MLP, 0)):
        assert model.module is module and list(module.state_dict()) == keys
        module.save_pretrained(tmp_path)
    assert set(vars(module)) == attributes
    assert torch.equal(pk.wrap(tmp_path)(IDS).logits, module(IDS).logits)


def test_edits_apply_in_the_order_written_and_captures_see_the_result():
    model = line()
    with model.capture("0") as seen, model.intervene(shift("0", 1), scale("0", 2)):
        assert torch.equal(model(X), (X + 1) * 2)
    assert torch.equal(seen["0"], (X + 1) * 2)


def test_leaving_an_inner_scope_keeps_the_outer_one_and_the_users_own_hook():
    model = line()
    with model.intervene(scale("0", 2)):
        with model.intervene(scale("0", 3)):
            model.module[1].register_forward_hook(lambda _, args, out: out + 1)
            assert torch.equal(model(X), X * 6 + 1)
        assert torch.equal(model(X), X * 2 + 1)
    assert torch.equal(model(X), X + 1)


def test_scopes_may_close_in_any_order():
    class Set(pk.Intervention):
        value: float

        def attach(self, hooks):
            hooks.set(hooks.model.module, "gain", self.value)

    model = pk.wrap(Call(lambda self, x: x * self.gain))
    model.module.gain = 1
    first, second = model.intervene(Set(value=2)), model.intervene(Set(value=3))
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert torch.equal(model(X), X * 3)
    second.__exit__(None, None, None)
    assert torch.equal(model(X), X)


def test_firings_are_counted_for_each_site():
    class Counted(pk.Intervention):
        def attach(self, hooks):
            scopes.append(hooks)
            hooks.edit(["once", "twice"], lambda x, context: x)

    scopes, parts = [], {"once": nn.Identity(), "twice": nn.Identity()}
    model = pk.wrap(Call(lambda self, x: self.twice(self.twice(self.once(x))), **parts))
    with model.intervene(Counted()):
        model(X), model(X), model(X)
        with model.unedited():
            model(X)
    assert scopes[0]._scope.counts() == {"once": 3, "twice": 6}


@pytest.mark.parametrize(
    ("site", "message"),
    [
        ("transformer.h", "never called"),
        ("transformer.h.*.mpl", "no site"),
        ("blocks.1.hook_resid_pst", 'Did you mean "blocks.1.hook_resid_post"'),
    ],
)
def test_a_site_that_cannot_fire_is_refused_and_leaves_no_hook(site, message):
    model = tiny.model()
    with (
        pytest.raises(pk.InputError, match=message),
        model.intervene(scale(MLP, 0), scale(site, 0)),
    ):
        pass
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.module.modules())


def test_a_module_that_its_parent_never_calls_is_an_error():
    attention = nn.MultiheadAttention(3, 1)
    model = pk.wrap(Call(lambda self, x: self.attention(x, x, x)[0], attention=attention))
    for scope in (model.intervene(scale("attention.out_proj", 0)), model.capture("*.out_proj")):
        with pytest.raises(pk.InputError, match="never fired"), scope:
            model(X)
    assert [site.name for site in model.sites(X)] == ["attention", "attention:1"]


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_equals_the_eager_one_with_and_after_an_edit(in_place):
    module = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    plain, halved = module(X), (module[0](X) / 2).tanh()
    if in_place:
        module.compile(backend="eager")
    model = pk.wrap(module if in_place else torch.compile(module, backend="eager"))
    assert torch.allclose(model(X), plain)
    with model.intervene(scale("0", 0.5)):
        assert torch.allclose(model(X), halved)
    assert torch.allclose(model(X), plain)


Pair = namedtuple("Pair", "first second")


@pytest.mark.parametrize(
    ("pack", "first"),
    [
        (lambda x: x, lambda out: out),
        (lambda x: (x, x + 1), lambda out: out[0]),
        (lambda x: [None, x], lambda out: out[1]),
        (lambda x: Pair(x, "kept"), lambda out: out.first),
        (lambda x: {"hidden": x}, lambda out: out["hidden"]),
        (lambda x: BaseModelOutput(x), lambda out: out.last_hidden_state),
    ],
)
def test_the_whole_first_tensor_is_edited_and_its_container_kept(pack, first):
    model = pk.wrap(Call(lambda self, x: self.inner(x), inner=Call(lambda _, x: pack(x))))
    with model.intervene(scale("inner", 2)):
        output = model(X)
    assert type(output) is type(pack(X)) and len(output) == len(pack(X))
    assert torch.equal(first(output), X * 2)


def test_an_input_given_by_keyword_is_found_in_the_order_declared():
    class Subtract(nn.Module):
        def forward(self, left, right):
            return left - right

    model = pk.wrap(Call(lambda self, x: self.inner(right=x, left=x), inner=Subtract()))
    with model.intervene(scale("inner:input", 3)):
        assert torch.equal(model(X), X * 2)


def test_a_module_called_twice_is_edited_each_time_and_captured_as_a_list():
    model = pk.wrap(Call(lambda self, x: self.act(self.act(x) - 1), act=nn.ReLU()))
    with model.intervene(scale("act", 2)), model.capture("act") as seen:
        model(X * 9)
        model(X)
    first = X.relu() * 2
    assert torch.equal(torch.stack(seen["act"]), torch.stack([first, (first - 1).relu() * 2]))


def test_a_capture_survives_later_work_in_place():
    model = pk.wrap(nn.Sequential(nn.Identity(), nn.ReLU(inplace=True)))
    with model.capture("0") as seen:
        model(X.clone())
    assert torch.equal(seen["0"], X)


def test_an_edit_in_place_spoils_neither_the_input_nor_a_donor():
    def greedy(x, context):
        return x.add_(context.donor(tiny.PAIRED[:1])[0].mul_(2))

    def careful(x, context):
        return x + context.donor(tiny.PAIRED[:1])[0] * 2

    model, found = tiny.model(), []
    for function in (greedy, careful):
        twice = [pk.intervention(function, site=f"{MLP}:input", positions=[2])] * 2
        with model.intervene(*twice):
            found.append(model.logits(IDS))
    assert torch.equal(*found)


@pytest.mark.parametrize("site", ["transformer.wpe", "flat"])
def test_positions_are_refused_where_the_layout_is_not_batch_by_position(site):
    model = tiny.model()
    model.module.flat = nn.Flatten(0, 1)
    model.module.lm_head.register_forward_pre_hook(
        lambda _, a: model.module.flat(a[0]).view_as(a[0])
    )
    with pytest.raises(pk.InputError, match="No positions can be chosen"):  # noqa: SIM117
        with model.intervene(scale(site, 2, positions=0)):
            model(IDS.repeat(2, 1))


def test_the_last_block_is_captured_before_the_final_norm():
    model = tiny.model()
    with model.capture("blocks.2.hook_resid_post") as seen:
        last = model(IDS, output_hidden_states=True).hidden_states[-1]
    stream = seen["blocks.2.hook_resid_post"]
    assert torch.allclose(model.module.transformer.ln_f(stream), last)
    assert not torch.allclose(stream, last, atol=0.1)


def noise(x, context):
    return x + torch.randn(x.shape, generator=context.generator)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "item",
    [
        pk.intervention(noise, site="blocks.1.hook_mlp_out", positions=[-1, 1]),
        scale("blocks.1.hook_resid_mid", 2, positions=-1),
        scale("blocks.1.attn.hook_pattern", 0, heads=1),
        pk.intervention("bypass", site="model.layers.1.mlp"),
        pk.intervention("patch", site="blocks.1.attn.hook_z", source=tiny.PAIRED, heads=0),
    ],
)
def test_gradient_checkpointing_recomputes_with_the_same_edits(item, reentrant):
    gradients = []
    for checkpointed in (False, True):
        model = tiny.model("llama").train()
        if checkpointed:
            model.module.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with model.intervene(item):
            # Two passes before one backward: each must be recomputed with its own tokens.
            first = model.logits(tiny.TEXTS).square().mean()
            (first + model.logits(tiny.PAIRED).sin().mean()).backward()
        gradients.append(model.module.model.layers[0].mlp.up_proj.weight.grad)
    assert torch.allclose(*gradients, atol=1e-6)


def test_a_backward_pass_that_would_recompute_without_the_edit_is_refused():
    model = tiny.model("llama").train()
    model.module.gradient_checkpointing_enable()
    with model.intervene(scale("blocks.1.hook_mlp_out", 2)):
        loss = model.logits(tiny.TEXTS).sum()
    with pytest.raises(pk.InputError, match="inside the `with"):
        loss.backward()


def test_frozen_weights_are_bit_identical_after_20_adamw_steps_with_momentum_built_up():
    model = tiny.model().train()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)

    def moved_in(steps):
        before = copy.deepcopy(model.module.state_dict())
        for _ in range(steps):
            optimizer.zero_grad(set_to_none=False)
            model.module(IDS, labels=IDS).loss.backward()
            optimizer.step()
        return {k for k, v in model.module.state_dict().items() if not torch.equal(v, before[k])}

    everything = moved_in(3)
    frozen = {name for name in everything if name.startswith(MLP)}
    frozen |= {"lm_head.weight", "transformer.wte.weight"}  # tied
    with model.intervene(pk.intervention("freeze", parameters=[MLP, "lm_head"])):
        assert moved_in(20) == everything - frozen
    assert moved_in(1) == everything and len(frozen) == 6


def test_a_given_vector_can_be_trained_through_add():
    model, vector = line(), torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.SGD([vector], 0.1)
    with model.intervene(pk.intervention("add", site="0", vector=vector, strength=2)):
        for _ in range(2):
            optimizer.zero_grad()
            model(X).sum().backward()
            optimizer.step()
        assert torch.allclose(model(X), X + 2 * -0.8)


def test_an_edit_of_the_wrong_shape_names_both_shapes():
    model = line()
    with pytest.raises(pk.InputError, match=r"shape \[2, 3\].*returned \[3\]"):  # noqa: SIM117
        with model.intervene(pk.intervention(lambda x, context: x[0], site="0")):
            model(X)
