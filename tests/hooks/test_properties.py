"""Seeded searches for a batch, or a nesting of scopes, that breaks a rule."""

from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import probekit as pk
import tiny

SITE = "blocks.1.hook_resid_pre"
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=80)


@pytest.fixture(scope="module")
def model():
    return tiny.model()


@st.composite
def batches(draw):
    """Rows of ids, some of them the pad's; positions that all rows have; and padding on both sides."""
    rows = draw(
        st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=7), min_size=1, max_size=4)
    )
    shortest, width = min(map(len, rows)), max(map(len, rows)) + draw(st.integers(0, 2))
    positions = draw(st.lists(st.integers(-shortest, shortest - 1), min_size=1, max_size=3))
    return rows, positions, width, [draw(st.integers(0, width - len(row))) for row in rows]


@seeded
@given(batches())
def test_positions_mean_the_same_tokens_under_any_padding(model, batch):
    rows, positions, width, starts = batch
    ids, mask = torch.zeros(2, len(rows), width, dtype=torch.long)
    for index, (row, start) in enumerate(zip(rows, starts, strict=True)):
        ids[index, start : start + len(row)] = torch.tensor(row)
        mask[index, start : start + len(row)] = 1
    with (
        torch.no_grad(),
        model.intervene(pk.intervention("scale", site=SITE, factor=-2, positions=positions)),
        model.capture(SITE, positions=positions) as chosen,
        model.capture(SITE, pool="mean") as mean,
        model.capture(SITE, pool="last") as last,
    ):
        numbers = (mask.cumsum(1) - 1).clamp(min=0)
        logits = model(ids, attention_mask=mask, position_ids=numbers).logits

    for index, row in enumerate(rows):
        seen = []

        def by_hand(_, args, row=row, seen=seen):
            seen.append(args[0].clone())
            seen[0][0, sorted({p % len(row) for p in positions})] *= -2
            return seen[0], *args[1:]

        with torch.no_grad(), model.module.transformer.h[1].register_forward_pre_hook(by_hand):
            alone = model.module(torch.tensor([row])).logits[0]
        assert torch.allclose(logits[index, mask[index].bool()], alone, atol=1e-4)
        assert torch.allclose(chosen[SITE][index], seen[0][0, positions], atol=1e-4)
        assert torch.allclose(mean[SITE][index], seen[0][0].mean(0), atol=1e-4)
        assert torch.allclose(last[SITE][index], seen[0][0, -1], atol=1e-4)


class Overwrite(pk.Intervention):
    value: float

    def attach(self, hooks):
        hooks.overwrite(hooks.model.module.transformer.ln_f.bias, torch.tensor(self.value))


class Epsilon(pk.Intervention):
    value: float

    def attach(self, hooks):
        hooks.set(hooks.model.module.transformer.ln_f, "eps", self.value)
        hooks.set(hooks.model.module, "not_there_before", self.value)


ITEMS = [
    pk.intervention("scale", site=SITE, factor=2),
    pk.intervention("scale", site="blocks.*.hook_resid_mid", factor=0.5, positions=-1),
    pk.intervention("ablate", site="blocks.1.attn.hook_pattern", heads=0),
    pk.intervention("ablate", site="blocks.1.attn.hook_z", method="mean"),
    pk.intervention("patch", site="blocks.*.attn.hook_pattern", source=tiny.PAIRED),
    pk.intervention("bypass", site="transformer.h.1"),
    pk.intervention("freeze", parameters="transformer.h.1"),
    pk.intervention("freeze", parameters="**.bias"),
    Overwrite(value=1),
    Overwrite(value=2),
    Epsilon(value=0.5),
    Epsilon(value=2),
]
ENDINGS = st.sampled_from([None, RuntimeError, KeyboardInterrupt])
NESTINGS = st.recursive(
    st.just([]),
    lambda inner: st.lists(
        st.tuples(st.lists(st.sampled_from(ITEMS), min_size=1, max_size=2), inner, ENDINGS),
        max_size=2,
    ),
    max_leaves=5,
)


def snapshot(model):
    with torch.no_grad():
        logits = model.logits(tiny.TEXTS).tolist()
    modules = [
        (sorted(vars(m)), list(m._forward_hooks), list(m._forward_pre_hooks), m.training)
        for m in model.module.modules()
    ]
    weights = [(p.requires_grad, p.data_ptr(), p.sum().item()) for p in model.module.parameters()]
    return (
        logits,
        modules,
        weights,
        model.config._attn_implementation,
        torch.get_rng_state().tolist(),
    )


def enter(model, scopes):
    for items, inner, ending in scopes:

        def interrupt(*_, ending=ending):
            raise ending("stop")

        before = snapshot(model)
        with suppress(ending or ()), model.intervene(*items, data=tiny.TEXTS):
            enter(model, inner)
            if ending:
                with model.module.transformer.h[1].attn.c_proj.register_forward_hook(interrupt):
                    model(tiny.TEXTS)
            model(tiny.TEXTS)
        assert snapshot(model) == before


@settings(seeded, max_examples=50)
@given(NESTINGS)
def test_any_nesting_with_any_ending_leaves_the_model_as_it_was(model, scopes):
    enter(model, scopes)
