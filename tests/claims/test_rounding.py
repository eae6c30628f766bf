"""Rounding is neither an effect nor a feature, and a random control is as strong as the real thing."""

import pytest
import torch
from torch import nn

import probekit as pk
import tiny

IDS = torch.randint(5, 25, (40, 8), generator=torch.Generator().manual_seed(0)).tolist()


def kl_above(dtype, factor, threshold, **stage):
    edit = {"use": "scale", "site": "blocks.0.hook_mlp_out", "factor": factor}
    recipe = {"model": tiny.module("llama").to(dtype), "data": IDS, "interventions": [edit]}
    recipe["stages"] = {"read": {"use": "forward", "probes": ["kl"]} | stage}
    claim = {"says": "x", "metric": "kl", "is": "above", "right": threshold}
    return pk.run(recipe | {"claims": [claim], "analyses": []})


def test_16_bits_support_no_claim_that_32_refute_and_still_find_a_real_effect():
    exact, rounded = (kl_above(dtype, 0.997, 1.0) for dtype in (torch.float32, torch.bfloat16))
    true, seen = (result.metrics["value"].mean() for result in (exact, rounded))
    assert seen > 10 * true
    assert kl_above(torch.bfloat16, 0.997, seen / 5).claims["verdict"][0] == "inconclusive"
    large = kl_above(torch.bfloat16, 0, 0.01)
    assert large.claims["verdict"][0] == "supported"
    assert "rounding" in large.run["claims"][0]["method"]
    assert len(large.cells) == 1 and len(large.metrics) == len(IDS)


def test_measuring_the_rounding_leaves_training_and_its_weights_alone(tmp_path):
    fit = {"use": "train", "steps": 3, "autocast": "bfloat16", "probes": ["loss"]}
    recipe = {"model": lambda: tiny.module("llama"), "data": {"train": IDS[:20], "test": IDS[20:]}}
    recipe |= {"seeds": [0, 1], "stages": {"fit": fit | {"save_weights": True}}, "analyses": []}
    claim = {"says": "x", "metric": "loss", "is": "above", "right": 0.0}
    plain, claimed = (
        pk.run(recipe, tmp_path / "a"),
        pk.run(recipe | {"claims": [claim]}, tmp_path / "b"),
    )
    assert plain.metrics.equals(claimed.metrics)
    assert list(claimed.run["checkpoints"]) == ["main seed=0", "main seed=1"]
    assert "rounding" in claimed.run["claims"][0]["method"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decodability_reads_nothing_from_tokens_that_all_prompts_share(dtype):
    draw = torch.Generator().manual_seed(0)
    rows = [
        {
            "ids": [5, 6, 7, 8, *torch.randint(5, 25, (length,), generator=draw).tolist()],
            "label": length,
        }
        for length in (5, 50)
        for _ in range(100)
    ]

    def accuracy(position):
        probe = {"use": "decodability", "site": "blocks.2.hook_resid_post", "positions": position}
        stages = {"read": {"probes": [probe | {"shuffles": 0, "duplicates": "drop"}]}}
        recipe = {"model": tiny.module("gpt2").to(dtype), "data": rows, "stages": stages}
        return pk.run(recipe | {"analyses": []}).rows("accuracy")["value"].item()

    assert accuracy(3) <= 0.55 and accuracy(-1) > 0.8  # the last token knows its position


@pytest.mark.parametrize("likeness", [0, 0.6, 1])
def test_the_random_control_of_add_moves_the_stream_as_far_as_its_vectors_do(likeness):
    model, x = pk.wrap(nn.Sequential(*(nn.Identity() for _ in range(4)))), torch.zeros(1, 3, 64)
    draw = torch.randn(5, 64, generator=torch.Generator().manual_seed(0))
    vectors = {str(n): likeness * draw[4] + (1 - likeness) * draw[n] for n in range(4)}
    add = {"site": list(vectors), "vector": pk.Artifact("vectors", vectors)}
    real = sum(vectors.values())
    with model.intervene(pk.intervention("add", **add, random=0)):
        moved = model(x)[0, -1]
    assert moved.norm().item() == pytest.approx(real.norm().item(), rel=1e-5)
    assert torch.cosine_similarity(moved, real, 0).abs() < 0.5
