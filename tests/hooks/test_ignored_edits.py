"""An edit that the model drops is an error, and a member of an output can be named."""

import pytest
import torch
from torch import nn

import probekit as pk
import tiny

GATE = "model.layers.0.mlp.gate"
IDS = tiny.ids(tiny.TEXTS[0])


def scale(site, factor=0.5):
    return pk.intervention("scale", site=site, factor=factor)


@pytest.fixture
def experts():
    return tiny.model("mixtral")


@pytest.mark.parametrize("grad", [False, True])
def test_scaling_router_logits_that_the_block_drops_is_an_error(experts, grad):
    with (
        pytest.raises(pk.InputError, match=f'ignores that tensor.*"{GATE}:1"'),
        torch.set_grad_enabled(grad),
        experts.intervene(scale(GATE)),
        experts.capture(GATE),
    ):
        experts(IDS)


def test_it_is_an_error_also_while_decoding_with_a_cache(experts):
    for generate in (
        lambda: experts.generate(IDS, 3),
        lambda: experts.module.generate(IDS, max_new_tokens=3),
    ):
        with pytest.raises(pk.InputError, match="ignores"), experts.intervene(scale(GATE)):
            generate()


def test_in_a_recipe_only_the_cell_that_is_ignored_fails(experts):
    edit = {"use": "scale", "factor": 0, "site": {"sweep": [GATE, f"{GATE}:1"]}}
    recipe = {"model": experts, "data": tiny.TEXTS, "interventions": [edit]}
    with pytest.warns(UserWarning) as said:
        result = pk.run(recipe | {"stages": {"read": {"use": "forward", "probes": ["kl"]}}})
    assert result.cells["status"].tolist() == ["failed", "ok"]
    assert "ignores" in str(said[0].message) and result.rows("kl")["value"].min() > 0


def test_a_member_of_an_output_is_edited_and_captured(experts):
    gate, kept = experts.module.get_submodule(GATE), []

    def by_hand(_, args, output):
        kept.append(output[2])
        return output[0], output[1] * 0.5, output[2]

    with gate.register_forward_hook(by_hand):
        expected = experts.logits(IDS)
    with experts.intervene(scale(f"{GATE}:1")), experts.capture("**.gate:2") as seen:
        assert torch.equal(experts.logits(IDS), expected)
    assert torch.equal(seen[f"{GATE}:2"], kept[0]) and not torch.equal(
        experts.logits(IDS), expected
    )
    assert f"{GATE}:1" in [site.name for site in experts.sites()]


def test_router_logits_count_where_the_caller_gets_them(experts):
    plain = experts(IDS, output_router_logits=True).router_logits[0]
    with experts.intervene(scale(GATE)):
        assert torch.equal(experts(IDS, output_router_logits=True).router_logits[0], plain / 2)


@pytest.mark.parametrize(
    ("site", "message"),
    [
        (f"{GATE}:3", "members 0 to 2"),
        ("model.norm:1", "one tensor and no members"),
        (f"{GATE}:2", "whole numbers"),
    ],
)
def test_a_member_that_is_absent_or_holds_indices_is_refused(experts, site, message):
    with pytest.raises(pk.InputError, match=message), experts.intervene(scale(site)):
        experts(IDS)


class Flow(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.part = function, nn.Identity()

    def forward(self, x):
        return self.function(self, x, self.part(x + 0))


class Hidden(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return torch.from_numpy(x.numpy() * 2)


def written(_, x, y):
    out = x.clone()
    out.view(-1)[:2].add_(y[0, :2])
    return out


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x, y: x * y.sum().item(),
        lambda _, x, y: x * (2 if y.sum() > 4 else 1),
        written,
        lambda _, x, y: Hidden.apply(y),
        lambda _, x, y: torch.jit.script(nn.Softplus())(y) + x,
    ],
)
def test_a_use_that_leaves_torch_or_writes_in_place_counts(function):
    model, x = pk.wrap(Flow(function)), torch.ones(2, 3)
    with model.intervene(scale("part")):
        assert not torch.equal(model(x), function(None, x, x))


def test_a_result_that_is_worked_on_and_then_dropped_is_ignored():
    model = pk.wrap(Flow(lambda _, x, y: (y.tanh().view(y.size(0), -1), x)[1] * 2))
    with pytest.raises(pk.InputError, match="ignores"), model.intervene(scale("part")):
        model(torch.ones(2, 3))


def test_a_module_whose_name_has_a_colon_wins():
    model = pk.wrap(nn.Sequential())
    model.module.add_module("a:1", nn.Identity())
    with model.intervene(scale("a:1", 3)):
        assert model(torch.ones(1)).item() == 3
