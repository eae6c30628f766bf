"""Sequences that are packed into rows get what each gets alone."""

import pytest
import torch

import probekit as pk
import small
import tiny

SEQUENCES = [[5, 6, 7], [8, 9, 10, 11], [12, 13, 14, 15, 16]]
PACKED = {
    "input_ids": torch.tensor([[5, 6, 7, 8, 9, 10, 11], [12, 13, 14, 15, 16, 0, 0]]),
    "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3], [0, 1, 2, 3, 4, 0, 1]]),
    "use_cache": False,
}
SITE, PATTERN = "blocks.1.hook_mlp_out", "blocks.1.attn.hook_pattern"


@pytest.fixture(scope="module")
def model():
    return tiny.model("llama")


@pytest.mark.parametrize(
    "item",
    [
        pk.intervention("ablate", site=SITE, positions=[2, -2]),
        pk.intervention("ablate", site="blocks.0.attn.hook_z", heads=1, positions="1:"),
        pk.intervention(lambda x, _: x.square(), site=PATTERN, positions=-1),
        pk.intervention(lambda x, _: x.cumsum(1), site="model.layers.0.mlp"),
        pk.intervention("patch", site=SITE, source=["the cat sat on a mat"], positions=1),
        small.Jitter(site=SITE),
    ],
    ids=lambda item: item.use,
)
def test_an_edit_and_its_gradient_equal_those_of_each_sequence_alone(model, item):
    weight = model.module.model.embed_tokens.weight
    with model.intervene(item):
        packed = model.module(**PACKED).logits.flatten(0, 1)[:12]
        alone = torch.cat([model.module(torch.tensor([ids])).logits[0] for ids in SEQUENCES])
    torch.testing.assert_close(packed, alone, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(x.square().mean(), weight) for x in (packed, alone)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


def test_a_capture_of_positions_has_a_row_for_each_sequence_and_a_whole_one_stays_packed(model):
    seen, mlp = [], model.module.model.layers[1].mlp
    with (
        mlp.register_forward_hook(lambda _, args, x: seen.append(x)),
        model.capture(SITE) as whole,
        model.capture(SITE, pool="last") as last,
    ):
        model.module(**PACKED)
    assert torch.equal(whole[SITE], seen[-1])
    assert torch.equal(last[SITE], seen[-1][[0, 0, 1], [2, 6, 4]])


def test_padding_after_one_sequence_in_each_row_is_no_sequence(model):
    ids, numbers = PACKED["input_ids"][1:], PACKED["position_ids"][1:]
    with model.capture("hook_embed", positions=-1) as acts:
        model.module(ids, position_ids=numbers, use_cache=False)
    assert torch.equal(acts["hook_embed"][0, 0], model.module.model.embed_tokens.weight[16])


def test_a_prefix_is_refused(model):
    with model.attaching() as hooks:
        hooks.prepend(pk.Prefix(2, lambda: torch.zeros(2, tiny.WIDTH)))
        with pytest.raises(pk.InputError, match="packed into one row"):
            model.module(**PACKED)
