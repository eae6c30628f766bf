"""Cells in one batch give what each gives alone, for less work."""

from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import probekit as pk
import tiny
from probekit.stages import measuring

slow = partial(pytest.param, marks=pytest.mark.slow)
DATA = [
    {"text": text, "clean": clean, "answer": "cat", "distractor": "dog", "rest": rest}
    for text, clean, rest in zip(
        tiny.TEXTS, tiny.PAIRED, ["then slept", "home", "and sat on"], strict=True
    )
]


def noise(x, context):
    return x.add_(torch.randn(x.shape, generator=context.generator))


def mixed_arms(blocks):
    def at(name):
        return {"site": f"{blocks}.$layer.{name}"}

    items = {
        "patch": {"use": "patch", "source": "clean", "positions": {"sweep": [1, -1]}}
        | at("hook_resid_pre"),
        "mid": {"use": "scale", "factor": 2, "positions": 1} | at("hook_resid_mid"),
        "head": {"use": "ablate", "method": "resample", "heads": 1} | at("attn.hook_z"),
        "pattern": {"use": "patch", "source": "clean", "heads": 0} | at("attn.hook_pattern"),
        "neuron": {"use": "ablate", "method": "mean"} | at("mlp.hook_post"),
        "steer": {"use": "add", "toward": "a cat", "away": "the dog", "random": 1}
        | at("hook_resid_post"),
        "skip": {"use": "bypass"} | at("hook_resid_post"),
        "noise": {"use": noise} | at("hook_attn_out"),
        "embed": {"use": "scale", "factor": -1, "positions": 0, "site": "hook_embed"},
    }
    return {"control": {}} | {name: {"interventions": [item]} for name, item in items.items()}


def run(model, stage, arms, data=DATA, **options):
    recipe = {"version": 1, "model": model, "data": data, "stages": {"only": stage}, "arms": arms}
    if "$layer" in repr(arms):
        recipe["axes"] = {"layer": [0, 1, 2]}
    return pk.run(recipe, **options)


@pytest.fixture
def companies(monkeypatch):
    """The number of cells in each attempt. A batch that fails is tried again in parts, which
    would hide a fault of sharing behind right answers."""
    sizes, together = [], measuring._together

    def counted(stage, cell, members, *others):
        sizes.append(len(members))
        return together(stage, cell, members, *others)

    monkeypatch.setattr(measuring, "_together", counted)
    return sizes


@pytest.mark.parametrize(
    ("family", "probes", "tokens"),
    [
        slow("gpt2", ["logit_diff"], 4096),
        ("gpt2", ["logit_diff", "kl", {"use": "logit_lens", "answer": "answer"}], 150),
        ("llama", [{"use": "loss", "target": "rest"}, "logit_diff"], 4096),
        slow("gemma2", ["logit_diff"], 60),
        slow("gpt_neox", ["loss"], 4096),
        slow("bert", [{"use": "kl", "positions": -1}], 4096),
        ("t5", [{"use": "loss", "target": "rest"}], 4096),
    ],
)
def test_a_shared_forward_pass_equals_each_cell_alone(family, probes, tokens, companies):
    stage = {"use": "forward", "probes": probes, "batch_tokens": tokens}
    setup = tiny.model(family), stage, mixed_arms("encoder_blocks" if family == "t5" else "blocks")
    if family == "gemma2":  # SDPA has no cap, and a pattern's cell switches its batch to eager
        setup[0].module.set_attn_implementation("eager")
    shared = run(*setup).metrics
    assert companies == [29]
    alone = run(*setup, share=False).metrics
    assert shared.drop(columns="value").equals(alone.drop(columns="value"))
    assert shared["value"].tolist() == pytest.approx(alone["value"].tolist(), abs=2e-4)
    assert shared["value"].round(3).nunique() > 40


@pytest.mark.parametrize("family", [slow("gpt2"), "llama", slow("t5")])
def test_shared_sampling_equals_each_cell_alone(family, companies):
    stage = {"use": "generate", "max_new_tokens": 4, "temperature": 1}
    setup = tiny.model(family), stage, mixed_arms("encoder_blocks" if family == "t5" else "blocks")
    shared = run(*setup).outputs
    assert companies == [29]
    assert shared["output"].tolist() == run(*setup, share=False).outputs["output"].tolist()
    assert shared["output"].nunique() > 10


def test_a_transformer_lens_model_and_an_unknown_family_share_batches_too(companies):
    for model, site in (
        (tiny.lens(), "blocks.$layer.hook_resid_mid"),
        (tiny.model("opt"), "model.decoder.layers.$layer"),
    ):
        arms = {
            "main": {
                "interventions": [{"use": "patch", "source": "clean", "site": site, "positions": 1}]
            }
        }
        setup = model, {"use": "forward", "probes": ["logit_diff"]}, arms
        companies.clear()
        shared = run(*setup).metrics["value"].tolist()
        assert companies == [3]
        assert shared == pytest.approx(run(*setup, share=False).metrics["value"].tolist(), abs=1e-4)


def test_a_site_without_positions_runs_each_cell_the_plain_way():
    model, site = tiny.model("opt"), "model.decoder.layers.1.fc1"  # [batch * position, width]
    arms = {
        "main": {"interventions": [{"use": "scale", "site": site, "factor": {"sweep": [0, 3]}}]}
    }
    found = run(model, {"use": "forward", "probes": ["logit_diff"]}, arms, DATA[:1]).metrics
    for factor, value in zip(found["factor"], found["value"], strict=True):
        layer = model.module.get_submodule(site)
        with layer.register_forward_hook(lambda _, args, out, factor=factor: out * factor):
            logits = model.module(tiny.ids(tiny.TEXTS[0])).logits[0, -1, tiny.ids("cat dog")[0]]
        assert value == pytest.approx((logits[0] - logits[1]).item(), abs=1e-5)


def test_sharing_skips_the_layers_below_the_tokens_before_and_the_other_logits():
    model, data = tiny.model(vocab_size=5000), DATA[2:]
    item = {"use": "scale", "site": "blocks.2.hook_resid_pre", "positions": -1}
    arms = {"main": {"interventions": [item | {"factor": {"sweep": list(range(2, 42))}}]}}
    with torch.no_grad(), FlopCounterMode(display=False) as one_pass:
        model.module.transformer(tiny.ids(data[0]["text"]))
    with FlopCounterMode(display=False) as sweep:
        run(model, {"use": "forward", "probes": ["logit_diff"]}, arms, data)
    # One unedited pass; then each of 40 cells needs 1 of 8 tokens in 1 of 3 layers.
    assert sweep.get_total_flops() / one_pass.get_total_flops() == pytest.approx(
        1 + 40 / 24, rel=0.05
    )


def test_no_pass_holds_more_tokens_than_the_bound(monkeypatch):
    sizes, embedding = [], torch.nn.functional.embedding

    def counted(ids, *args):
        sizes.append(ids.numel())
        return embedding(ids, *args)

    monkeypatch.setattr(torch.nn.functional, "embedding", counted)
    stage = {"use": "forward", "probes": ["logit_diff"], "batch_tokens": 200}
    assert len(run(tiny.model(), stage, mixed_arms("blocks"), DATA * 4).metrics) == 29 * 12
    assert 100 < max(sizes) <= 200


def test_listed_sources_stay_with_their_examples_in_a_shared_batch():
    def values(source):
        item = {"use": "patch", "source": source, "site": "blocks.$layer.hook_mlp_out"}
        stage = {"use": "forward", "probes": ["logit_diff"]}
        return (
            run(tiny.model(), stage, {"main": {"interventions": [item]}}).metrics["value"].tolist()
        )

    assert values(tiny.PAIRED) == values("clean")


def test_a_cell_whose_edit_fails_does_not_take_its_batch_mates_with_it():
    item = {"use": "scale", "site": "hook_embed", "factor": 2, "positions": {"sweep": [0, 1, 5]}}
    with pytest.warns(UserWarning, match="Position 5 lies outside an input of 3 tokens"):
        result = run(
            tiny.model(), {"use": "forward", "probes": ["kl"]}, {"main": {"interventions": [item]}}
        )
    assert (result.cells["status"] == "failed").tolist() == [False, False, True]


@pytest.mark.parametrize(
    "neutral",
    [
        {"use": "scale", "factor": 1},
        {"use": "add", "toward": "a cat", "away": "a dog", "strength": 0},
    ],
)
def test_a_fork_with_a_neutral_edit_trains_like_the_control(neutral):
    edit = neutral | {"site": "blocks.1.hook_resid_mid", "after_steps": 2}
    arms = {"control": {}, "neutral": {"interventions": [edit]}}
    arms["strong"] = {
        "interventions": [edit | {key: 5 for key in ("factor", "strength") if key in edit}]
    }
    stage = {"use": "train", "steps": 4, "batch_size": 3, "every": "end", "probes": ["loss"]}
    rows = run(tiny.model(), stage, arms).rows("loss")
    losses = {arm: part["value"].tolist() for arm, part in rows.groupby("arm")}
    assert losses["neutral"] == pytest.approx(losses["control"], abs=1e-5)
    assert losses["strong"] != pytest.approx(losses["control"], abs=1e-3)
