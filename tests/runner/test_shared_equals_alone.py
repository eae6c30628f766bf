"""A seeded search for a sweep whose shared run differs from its cells run alone."""

import functools
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import probekit as pk
import tiny

SITES = "hook_resid_pre hook_resid_mid hook_resid_post hook_attn_out hook_mlp_out mlp.hook_post"
WITH_HEADS = ["attn.hook_z", "attn.hook_pattern"]


def noise(x, context):
    return x + torch.randn(x.shape, generator=context.generator)


def first_row_only(x):
    return torch.cat([x[:1] * 1.5, x[1:]])


def wrap_forward(module):
    forward = module.forward
    module.forward = functools.wraps(forward)(lambda *a, **k: forward(*a, **k).cumsum(1))


def subclass(module):
    forward = type(module).forward
    mixing = {"forward": lambda self, x: forward(self, x).cumsum(1)}
    module.__class__ = type("Mixing", (type(module),), mixing)


USER_CODE = {
    "none": lambda net, block: None,
    "block input": lambda net, block: block.register_forward_pre_hook(
        lambda _, args: (args[0] + 0.5, *args[1:])
    ),
    "block output": lambda net, block: block.register_forward_hook(
        lambda _, args, out: first_row_only(out)
    ),
    "head": lambda net, block: net.lm_head.register_forward_hook(
        lambda _, args, out: out.cumsum(1).flip(2)
    ),
    "mlp forward": lambda net, block: wrap_forward(block.mlp),
    "head forward": lambda net, block: wrap_forward(net.lm_head),
    "mlp class": lambda net, block: subclass(block.mlp),
    "head class": lambda net, block: subclass(net.lm_head),
}


@st.composite
def edits(draw):
    kinds = [
        {"use": "scale", "factor": draw(st.sampled_from([0, 1, -2]))},
        {"use": "ablate", "method": draw(st.sampled_from(["zero", "mean"]))},
        {"use": "patch", "source": "paired"},
        {"use": noise},
        {"use": "noise", "deviations": 1},
    ]
    edit, name = draw(st.sampled_from(kinds)), draw(st.sampled_from(SITES.split() + WITH_HEADS))
    if name in WITH_HEADS:
        edit["heads"] = draw(st.integers(0, tiny.HEADS - 1))
    if name.endswith("pattern") and edit["use"] != "patch":
        edit = {"use": "scale", "factor": 0.5, "heads": edit["heads"]}
    layer = draw(st.sampled_from([0, 1, 2, "*", "[1:3]"]))
    named = ["1:", {"column": "at"}, {"column": "at", "shift": 1}]
    positions = draw(st.sampled_from([0, 1, -1, [-2, -1], "prompt", "all", *named]))
    units = draw(st.sampled_from(["", "", "[3,9]"])) if name not in WITH_HEADS else ""
    return edit | {"site": f"blocks.{layer}.{name}{units}", "positions": positions}


@st.composite
def examples(draw):
    size = draw(st.integers(2, 6))
    ids, paired = (draw(st.lists(st.integers(5, 24), min_size=size, max_size=size)) for _ in "ab")
    at = draw(st.integers(0, size - 2))
    return {"ids": ids, "paired": paired, "answer": 7, "distractor": 8, "at": at}


STAGES = [
    {"use": "forward", "probes": ["logit_diff"]},
    {"use": "forward", "probes": ["loss", "kl"]},
    {"use": "generate", "max_new_tokens": 3, "temperature": 1, "candidates": 1},
]


def numbers(result):
    steps = result.outputs["steps"] if len(result.outputs) else []
    return [*result.metrics["value"], *(each for step in steps for each in step["entropy"])]


SWEEPS = given(
    family=st.sampled_from(["gpt2", "llama"]),
    cells=st.lists(st.lists(edits(), max_size=2), min_size=3, max_size=5),
    data=st.lists(examples(), min_size=1, max_size=4),
    stage=st.sampled_from(STAGES),
    user_code=st.sampled_from(["none", "none", *USER_CODE]),
    layer=st.integers(0, 2),
)


@pytest.mark.parametrize("count", [10, pytest.param(60, marks=pytest.mark.slow)])
def test_a_shared_sweep_equals_its_cells_run_alone(count):
    settings(derandomize=True, database=None, deadline=None, max_examples=count)(SWEEPS(compare))()


def compare(family, cells, data, stage, user_code, layer):
    model = tiny.model(family)
    USER_CODE[user_code](
        model.module, model.find_sites(f"blocks.{layer}.hook_resid_post")[0].module
    )
    arms = {f"arm{index}": {"interventions": items} for index, items in enumerate(cells)}
    recipe = {"model": model, "data": data, "stages": {"only": stage}, "arms": arms, "analyses": []}
    with warnings.catch_warnings(action="ignore"):
        shared, alone = pk.run(recipe), pk.run(recipe, share=False)
    assert set(shared.cells["status"]) == {"ok"}
    assert numbers(shared) == pytest.approx(numbers(alone), abs=5e-4, rel=1e-4)
    assert user_code != "none" or not shared.run["notes"]  # else nothing would have been shared


@pytest.mark.parametrize("user_code", USER_CODE)
def test_the_users_code_acts_as_in_a_plain_call_and_the_run_says_so_once(user_code):
    model, ids = tiny.model(), tiny.ids(tiny.TEXTS[0])
    USER_CODE[user_code](model.module, model.module.transformer.h[1])
    edit = {"use": "scale", "site": "blocks.1.hook_mlp_out", "factor": {"sweep": [0, 0.5, 1]}}
    data = [{"text": tiny.TEXTS[0], "answer": " cat", "distractor": " dog"}]
    stages = {"one": STAGES[0], "two": STAGES[0]}
    with warnings.catch_warnings(record=True, action="always") as said:
        result = pk.run({"model": model, "data": data, "stages": stages, "interventions": [edit]})
    cat, dog = model.module(ids).logits[0, -1, tiny.ids("cat dog")[0]].tolist()
    assert result.rows("logit_diff", factor=1)["value"].tolist() == pytest.approx(
        [cat - dog] * 2, abs=1e-4
    )
    assert [str(each.message) for each in said] == result.run["notes"]
    assert len(said) == (user_code != "none")


def test_replaced_code_that_reads_padding_is_given_none():
    model = tiny.model()
    subclass(model.module.transformer.h[0].mlp)
    for output in model.generate_ids(tiny.TEXTS, 3, stop_at_eos=False, candidates=1):
        ids = torch.tensor([output.input_ids + output.ids[:-1]])
        probabilities = model.module(ids).logits[0, -3:].softmax(1)
        expected = torch.special.entr(probabilities).sum(1).tolist()
        assert output.steps["entropy"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("probe", ["logit_lens", "kl", "loss", "logit_diff"])
def test_nan_logits_fail_their_cell_and_no_other(probe):
    edit = {"use": "scale", "site": "blocks.0.hook_mlp_out", "factor": {"sweep": [1, 2, 1e6]}}
    data = [{"text": tiny.TEXTS[0], "answer": "cat", "distractor": "dog"}]
    recipe = {"model": tiny.model("llama").half(), "data": data, "interventions": [edit]}
    with pytest.warns(UserWarning, match="NaN"):
        result = pk.run(recipe | {"stages": {"read": {"use": "forward", "probes": [probe]}}})
    assert result.cells["status"].tolist() == ["ok", "ok", "failed"]
