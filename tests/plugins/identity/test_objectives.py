from itertools import permutations

import pytest
import torch
from torch.testing import assert_close

import planted
import probekit as pk
import tiny
from probekit_identity.objectives import CacheAligned, Contrastive

PROMPTS = planted.worded_prompts(2)
CACHE = {"content": {"texts": ["the small bird"]}}


def by_hand(module, projection, aligned, inside, opposed, weights, temperature, margin):
    """The loss as it is written down, one prompt and one pair at a time."""
    table, states, attention = module.transformer.wte, {}, {}
    token = projection(table(tiny.ids("the small bird")).mean(1, keepdim=True).detach())
    for row in PROMPTS:
        embedded = torch.cat([token, table(tiny.ids(row["text"]))], 1)
        output = module(inputs_embeds=embedded, output_hidden_states=True, output_attentions=True)
        own, pooled = (
            output.hidden_states[-1][0, 0].detach(),
            output.hidden_states[-1][0, 1:].mean(0),
        )
        states.setdefault(row["label"], []).append(pooled / pooled.norm())
        attention.setdefault(row["label"], []).append(output.attentions[-1][0, :, 1:, 0].mean())
    ours = states.pop(inside)
    others = [state for each in states.values() for state in each]
    infonce = []
    for a, b in permutations(ours, 2):
        scores = torch.stack([a @ each for each in [b, *others]]) / temperature
        infonce.append(-scores.log_softmax(0)[0])
    pull = (
        [h @ own / own.norm() for h in ours]
        if aligned
        else [a @ b for a, b in permutations(ours, 2)]
    )
    lead = torch.stack(attention[inside]).mean() - torch.stack(attention[opposed]).mean()
    terms = -torch.stack(pull).mean(), torch.stack(infonce).mean(), (margin - lead).clamp(min=0)
    return sum(weight * term for weight, term in zip(weights, terms, strict=True))


CHANGED = {"pull_weight": 2, "infonce_weight": 0.5, "attention_weight": 3}
CHANGED |= {"temperature": 0.3, "margin": 0.4}


@pytest.mark.parametrize("kind", [Contrastive, CacheAligned])
@pytest.mark.parametrize(
    ("options", "meant"),
    [
        ({}, ("self", "alien", (1, 1, 10), 0.1, 0.05)),
        ({"in_group": "alien", **CHANGED}, ("alien", "self", (2, 0.5, 3), 0.3, 0.4)),
        ({"in_group": "foil", **CHANGED}, ("foil", "self", (2, 0.5, 3), 0.3, 0.4)),
    ],
)
def test_the_loss_and_its_gradients_equal_the_formula(kind, options, meant):
    model, data = tiny.model(), pk.Data.of(PROMPTS)
    with model.intervene(pk.intervention("cache_swap", **CACHE)):
        loss = kind(**options).loss(pk.Cell(model, data), data.split())
    projection = model.added["cache_swap"].projection
    model.module.set_attn_implementation("eager")
    expected = by_hand(model.module, projection, kind is CacheAligned, *meant)
    assert_close(loss, expected, atol=1e-5, rtol=1e-4)
    weights = projection.weight, model.module.transformer.h[2].attn.c_attn.weight
    found, wanted = (torch.autograd.grad(each, weights) for each in (loss, expected))
    assert_close(found, wanted, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("objective", "cache", "prompts", "message"),
    [
        (Contrastive(), {}, PROMPTS[1:6], "balance: label"),
        (Contrastive(), {"enabled": False}, PROMPTS, "needs a cache_swap"),
        (CacheAligned(), {"kind": "kv"}, PROMPTS, "kind: embedding"),
    ],
)
def test_a_loss_that_cannot_be_computed_says_why(objective, cache, prompts, message):
    model, data = tiny.model(), pk.Data.of(prompts)
    item = pk.intervention("cache_swap", **CACHE, **cache)
    with model.intervene(item), pytest.raises(pk.InputError, match=message):
        objective.loss(pk.Cell(model, data), data.split())
