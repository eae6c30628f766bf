"""Every recipe at a small size, and what only a whole run can show."""

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import probekit as pk
from ngram_cases import DEVICES, corpus
from places import ROOT

RECIPES = ROOT / "recipes"
SOURCE = torch.nn.functional.__file__
TINY = {"use": "text", "path": SOURCE, "length": 8, "vocabulary": 257, "train_tokens": 256}
SMALL = {"seeds": [0], "data": TINY, "model.width": 8, "model.rows": 4096}
SMALL |= {"stages.fit.batch_size": 16}
POOLS = {"data.train_tokens": {"sweep": [256, 512]}, "claims": []}
CHANGES = {
    "mask_low": {},
    "injection": {},
    "freeze": {},
    "hash_reseed": {},
    "mask_high": {},
    "frequency": {"data.train_tokens": 8192, "claims": [], "stages.fit.batch_size": 128},
    "table_size": {},
    "epoch_length": POOLS,
    "replay": {},
    "replay_mixed": {},
    "replay_dose": POOLS | {"stages.fit.steps": 6},
    "optimizer": {},
    "optimizer_backbone": {},
    "optimizer_budget": {},
    "full_size": {"model.heads": 2, "model.layers": 1, "model.device": "cpu"},
}


def findings_of(result):
    assert set(result.cells.status) == {"ok"}, result.cells.error.dropna().tolist()
    assert not result.run["problems"]
    assert [each for each in result.findings if each["kind"] == "problem"] == []
    return result.findings


SAMPLE = "mask_low", "frequency", "table_size", "epoch_length"


@pytest.mark.parametrize(
    "name", [n if n in SAMPLE else pytest.param(n, marks=pytest.mark.slow) for n in CHANGES]
)
def test_a_recipe_runs_and_judges_its_claims(name):
    result = pk.run(RECIPES / f"{name}.yaml", set=SMALL | CHANGES[name], workers=1)
    assert any(each["kind"] == "chart" for each in findings_of(result))
    assert result.claims.estimate.notna().all()


def test_the_audit_needs_no_model_and_draws_its_charts():
    data = TINY | {"train_tokens": None}
    result = pk.run(RECIPES / "corpus_audit.yaml", set={"data": data}, workers=1)
    findings_of(result)
    assert result.tables["The corpus"]["unseen share of validation"].is_monotonic_increasing
    assert "table rows" in result.figures["Collisions by table size"].svg


def test_each_intervention_acts_on_tables_added_to_a_hugging_face_model():
    small = {"seeds": [0], "data": TINY, "interventions.ngram_memory.rows": 512}
    result = pk.run(RECIPES / "ngram_memory.yaml", set=small, workers=1)
    findings_of(result)
    assert result.rows("val_loss").value.nunique() == 7
    assert result.rows("val_loss", epoch=1).value.nunique() == 2


def study(arms, **stage):
    return {
        "version": 1,
        "model": {"use": "ngram_gpt", "width": 16, "rows": 101, "inject": "v"},
        "data": TINY,
        "stages": {"fit": {"use": "train", "passes": 3, "batch_size": 8, "probes": "gap"} | stage},
        "arms": {name: {"interventions": items} for name, items in arms.items()},
    }


def test_forked_arms_equal_unshared_ones_bit_for_bit(tmp_path):
    def after(use, passes=1, **options):
        return {"use": use, "after_passes": passes, **options}

    arms = {
        "control": [],
        "mask": [after("mask_low", threshold=2)],
        "thaw": [after("table_freeze", until_passes=2)],
        "once": [after("hash_reseed")],
        "twice": [after("hash_reseed"), after("hash_reseed", 2)],
        "reset": [after("table_reset"), after("backbone_freeze", 2)],
    }
    recipe = study(arms, save_weights=True) | {"analyses": []}
    shared = pk.run(recipe, tmp_path / "shared", workers=1)
    alone = pk.run(recipe, tmp_path / "alone", workers=1, share=False)
    pd.testing.assert_frame_equal(shared.metrics, alone.metrics, check_exact=True)
    assert shared.rows("val_loss").value.nunique() == len(arms)
    files = [sorted((r.folder / "checkpoints").rglob("*.safetensors")) for r in (shared, alone)]
    assert len(files[0]) == len(arms)
    for one, other in zip(*files, strict=True):
        torch.testing.assert_close(load_file(one), load_file(other), rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_in_a_run_the_sparse_optimizer_follows_dense_adam_across_forks(device):
    arms = {
        "control": [],
        "mask": [{"use": "mask_low", "threshold": 2, "after_passes": 1}],
        "thaw": [{"use": "table_freeze", "after_passes": 1, "until_passes": 2}],
    }
    adam = {"use": "adamw", "betas": [0, 0.99], "eps": 1e-10, "weight_decay": 0}
    found = []
    for tables in ({"use": "table_rmsprop"}, adam):
        optimizers = [tables | {"parameters": "memory", "lr": 0.05}, {"use": "sgd", "lr": 0.1}]
        recipe = study(arms, optimizers=optimizers, accumulate=2)
        changes = {"model.dtype": "float64", "model.inject": "input"}
        found.append(pk.run(recipe, set=changes, workers=1, device=device).metrics)
    pd.testing.assert_frame_equal(*found, atol=1e-5)


@pytest.mark.parametrize("parameters", ["memory", "blocks.0.mlp"])
def test_a_reset_after_a_fork_brings_back_the_untrained_values(parameters):
    optimizers = [{"use": "table_rmsprop", "parameters": parameters}]
    reset = [
        {"use": use, "parameters": parameters, "after_passes": 2}
        for use in ("table_reset", "table_freeze")
    ]
    recipe = study({"control": [], "reset": reset}, optimizers=optimizers)
    recipe["arms"]["untrained"] = {"set": {"stages.fit.passes": 0}}
    loss = pk.run(recipe, workers=1).rows("val_loss").set_index("arm").value
    assert loss["reset"] == loss["untrained"] != loss["control"]


def test_a_run_that_cannot_fit_is_refused_before_it_allocates():
    with pytest.raises(pk.InputError, match=r"needs about 4096\.0 GiB"):
        pk.run(study({"main": []}), set={"model.rows": 1 << 34}, workers=1)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_compiled_blocks_train_like_eager_ones_under_a_mask(device):
    arms = {"mask": [{"use": "mask_low", "threshold": 2, "after_passes": 1}]}
    recipe = study(arms, optimizers=[{"use": "sgd", "lr": 0.1}]) | {"data": corpus()}
    recipe["model"] |= {"layers": 1, "block": 0}
    eager, compiled = (
        pk.run(recipe, set={"stages.fit.compile": blocks}, workers=1, device=device).rows("gap")
        for blocks in ([], ["blocks.*"])
    )
    assert compiled.value.item() == pytest.approx(eager.value.item(), abs=1e-3)
