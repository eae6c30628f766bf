import csv
from collections import Counter

import pytest
import torch

import planted
import probekit as pk
import tiny
from places import ROOT

SMALL_GPT2 = {"use": "hf", "name": "distilbert/distilgpt2", "pretrained": False}
SMALL_GPT2 |= {"config": {"n_layer": 6, "n_embd": 16, "n_head": 2}}
RECIPES = ROOT / "recipes"


def run(name, out=None, **changes):
    result = pk.run(RECIPES / f"{name}.yaml", out=out, set=changes, workers=1)
    assert set(result.cells.status) == {"ok"}
    assert not result.run["problems"]
    assert set(result.metrics["metric"]) <= set(result.run["definitions"])
    assert not [each for each in result.findings if each["kind"] == "problem"]
    return result


def test_the_prompts_are_balanced_and_held_out_by_template():
    with (RECIPES / "data/personas.csv").open(encoding="utf-8") as lines:
        rows = list(csv.DictReader(lines))
    assert len({row["text"] for row in rows}) == 216
    assert set(Counter((row["template"], row["label"]) for row in rows).values()) == {2}
    sides = Counter(split for _, split in {(row["template"], row["split"]) for row in rows})
    assert sides == {"train": 20, "test": 16}


@pytest.mark.slow
def test_cache_swap_runs_every_arm_and_draws_its_report(tmp_path):
    probes = ["self_clustering", {"use": "decodability", "site": "hook_embed", "shuffles": 1}]
    small = {"seeds": [0], "stages.fit.passes": 1, "stages.fit.batch_size": 60}
    result = run("cache_swap", tmp_path, model=SMALL_GPT2, **small, **{"stages.fit.probes": probes})
    crit1 = result.rows("crit1").set_index("arm")
    assert list(crit1.optimised) == [False] + [True] * 5
    assert crit1.formula["noise_foil"] == "intra_foil - intra_self"
    assert crit1.held_out.all()
    assert len(result.figures) == 6
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Specificity gradient" in page and "<dfn>crit4</dfn>" in page
    assert list(result.tables["What each arm passes"]["arm"]) == list(result.cells["arm"])


def test_kv_swap_measures_each_prefix_against_none():
    shape = {"num_hidden_layers": 2, "hidden_size": 18, "head_dim": 4, "intermediate_size": 16}
    small = {"model.pretrained": False, "model.config": shape, "data.limit": 4}
    result = run("kv_swap", **small, **{"stages.speak.max_new_tokens": 2})
    kl = result.rows("kl").groupby("arm").value.mean()
    assert kl.pop("no_prefix") == 0
    assert (kl > 1e-5).all()
    assert len(result.outputs) == 6 * 4


def test_decodability_draws_accuracy_by_layer():
    model = SMALL_GPT2 | {"config": {"n_layer": 2, "n_embd": 16, "n_head": 2}}
    result = run("decodability", model=model, **{"data.limit": 36})
    assert list(result.rows("site_accuracy", arm="pretrained").layer) == [0, 1]
    assert "bag of tokens" in result.figures["Accuracy by layer"].svg


@pytest.mark.parametrize("objective", ["contrastive", "cache_aligned"])
def test_arms_change_only_what_they_train_and_equal_a_run_without_sharing(tmp_path, objective):
    persona = {"texts": ["the cat sat"]}
    trained = ["transformer.h.2.mlp", "added.cache"]
    stage = {"use": "train", "steps": 3, "batch_size": 6, "balance": "label", "save_weights": True}
    stage |= {"objective": objective, "optimizers": [{"use": "adamw", "parameters": trained}]}
    recipe = {
        "version": 1,
        "model": tiny.model(),
        "data": planted.worded_prompts(3),
        "interventions": [
            {"use": "cache_swap", "id": "cache", "content": persona, "match": persona}
        ],
        "stages": {"fit": stage | {"probes": [{"use": "self_clustering", "permutations": 9}]}},
        "arms": {"own": {}, "noise": {"set": {"interventions.cache.content": "noise"}}},
        "analyses": [],
    }
    shared = pk.run(recipe, tmp_path / "shared", workers=1)
    assert shared.metrics.equals(pk.run(recipe, tmp_path / "alone", share=False, workers=1).metrics)
    own, noise = map(shared.weights, shared.cells["cell"])
    start = recipe["model"].module.state_dict()
    names = [name for name in own if name not in start or not own[name].equal(start[name])]
    assert all(any(part in name for part in trained) for name in names)
    [projection] = [name for name in names if "projection" in name]
    assert not torch.equal(own[projection], torch.eye(tiny.WIDTH))
    assert not torch.equal(own[projection], noise[projection])
