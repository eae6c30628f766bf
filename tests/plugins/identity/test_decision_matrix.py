"""The whole instrument, on experiments whose answer was planted."""

import numpy as np
import pytest
import torch

import planted
import probekit as pk
import tiny
from probekit_identity.charts import Clusters
from probekit_identity.decision import DecisionMatrix

PERSONA = {"texts": ["the cat sat on the mat"]}
ARMS = {"own": {}, "noise": {"set": {"interventions.cache.content": "noise"}}}


def probes(site="blocks.0.hook_resid_post", **options):
    decoding = {"use": "decodability", "site": site, "pool": "mean", "shuffles": 0} | options
    return [{"use": "self_clustering", "permutations": 0}, decoding]


def swapping(model, data, content, stage):
    cache = {"use": "cache_swap", "id": "cache", "content": content, "match": content}
    return {
        "version": 1,
        "model": model,
        "data": data,
        "interventions": [cache],
        "stages": {"fit": stage},
        "arms": ARMS,
        "analyses": [],
    }


def decide(result, **options):
    return next(iter(DecisionMatrix(**options).analyse(result)))


@pytest.fixture
def keyed(tmp_path):
    """The recipe in which the content truly carries the effect, for some number of templates."""
    model, key = planted.keyed_model()
    torch.save(key, tmp_path / "key.pt")

    def recipe(templates, **decoding):
        prompts = planted.keyed_prompts(templates)
        prompts = [row | {"parity": row["ids"][0] % 2} for row in prompts]
        stage = {"use": "forward", "probes": probes(**decoding)}
        return swapping(model, prompts, {"path": str(tmp_path / "key.pt")}, stage)

    return recipe


def trained(split="test", **decoding):
    prompts = planted.worded_prompts(30)
    prompts = [row | {"parity": len(row["text"].split()) % 2} for row in prompts]
    stage = {"use": "train", "steps": 30, "batch_size": 18, "balance": "label", "every": "end"}
    stage |= {"objective": "contrastive", "optimizers": [{"use": "adamw", "lr": 0.01}]}
    stage |= {"probes": probes(**decoding), "eval_split": split, "mode": "eval"}
    data = pk.Data.of({"train": prompts[:90], "test": prompts[90:]})
    return swapping(tiny.model(n_layer=1), data, PERSONA, stage)


@pytest.mark.parametrize(
    ("label", "verdict"),
    [
        ("label", "content-specific representation"),
        pytest.param("parity", "specific effect, no linear signal", marks=pytest.mark.slow),
    ],
)
def test_content_that_carries_the_effect_is_content_specific(keyed, label, verdict):
    found = decide(pk.run(keyed(30, label=label) | {"seeds": [0, 1, 2]}, workers=1))
    assert found.verdict == verdict
    assert "noise fails crit1" in found.caption


@pytest.mark.parametrize(
    ("label", "verdict"),
    [
        pytest.param("label", "mechanical clustering, real information", marks=pytest.mark.slow),
        ("parity", "artefact of the loss"),
    ],
)
def test_a_loss_that_ignores_the_content_is_mechanical(label, verdict):
    found = decide(pk.run(trained(label=label), workers=1))
    assert found.verdict == verdict
    assert "The loss optimised crit1, crit2, crit3 and crit4" in found.caption


def test_clusters_charts_the_criteria_both_similarities_and_the_prompts(keyed):
    charts = Clusters().analyse(pk.run(keyed(3), workers=1))
    assert len([chart.chart.to_dict() for chart in charts]) == 4


def test_too_few_prompts_are_inconclusive(keyed):
    found = decide(pk.run(keyed(3), workers=1))
    assert found.verdict == "inconclusive"
    assert "Too few prompts" in found.caption


def test_measuring_on_the_training_prompts_is_inconclusive():
    found = decide(pk.run(trained(split="train"), set={"stages.fit.steps": 1}, workers=1))
    assert found.verdict == "inconclusive"
    assert "trained on" in found.caption


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"stages.fit.steps": 1}, "own was trained for 2 steps and noise for 1"),
        ({"stages.fit.clip": 1e-3}, "differ in stages.fit.clip"),
    ],
)
def test_a_swap_that_was_trained_otherwise_decides_nothing(change, reason):
    recipe = trained()
    recipe["stages"]["fit"] |= {"steps": 2, "probes": probes()[:1]}
    recipe["arms"] = ARMS | {"noise": {"set": ARMS["noise"]["set"] | change}}
    found = decide(pk.run(recipe, workers=1))
    assert found.verdict == "inconclusive" and reason in found.caption


def test_a_swap_whose_loss_is_behind_has_not_failed(keyed):
    recipe = keyed(30)
    read = recipe["stages"]["fit"] | {"probes": probes()[:1]}
    fit = {"use": "train", "steps": 1, "batch_size": 18, "balance": "label"}
    fit |= {"objective": "contrastive", "optimizers": [{"use": "sgd", "lr": 1e-9}]}
    prompts = recipe["data"]
    recipe["data"] = pk.Data.of({"train": prompts[:90], "test": prompts[90:]})
    recipe["interventions"][0]["during"] = ["fit", "read"]
    result = pk.run(recipe | {"stages": {"fit": fit, "read": read}}, workers=1)
    found = decide(result)
    assert found.verdict == "inconclusive" and "may only learn more slowly" in found.caption
    assert decide(result, loss_gap=100).verdict.startswith("content-specific")


def test_noise_with_a_large_shared_offset_is_no_effect():
    model = pk.wrap(planted.Lookup(np.random.default_rng(0).normal(30, 1, (90, 64))))
    stage = {"use": "forward", "probes": [{"use": "self_clustering", "site": "layers.0"}]}
    recipe = {"version": 1, "model": model, "data": planted.lookups(*planted.crossed(15))}
    recipe |= {"stages": {"read": stage}, "arms": {"own": {}, "noise": {}}, "analyses": []}
    result = pk.run(recipe, workers=1)
    assert [decide(result, centred=each).verdict for each in (False, True)] == ["no effect"] * 2


def test_a_swap_that_failed_leaves_the_question_open(keyed, tmp_path):
    torch.save(torch.ones(3), tmp_path / "wrong.pt")
    alien = {"set": {"interventions.cache.content": {"path": str(tmp_path / "wrong.pt")}}}
    with pytest.warns(UserWarning, match="1 of 3 cells failed"):
        result = pk.run(keyed(8) | {"arms": ARMS | {"alien": alien}}, workers=1)
    found = decide(result, swaps=("noise", "alien"))
    assert (found.verdict, found.caption) == ("inconclusive", "Not every cell of alien finished.")


def test_the_contents_may_be_an_axis_and_the_gradient_is_paired(keyed):
    recipe = keyed(30)
    cache = recipe["interventions"][0]
    contents = {"own": cache["content"], "noise": "noise", "copy": cache["content"]}
    cache["content"] = {"sweep": contents, "as": "filling"}
    result = pk.run(recipe | {"arms": {"main": {}}}, workers=1)
    assert decide(result, by="filling").verdict == "content-specific representation"
    verdict, *_, gradient = DecisionMatrix(by="filling", swaps=("noise", "copy")).analyse(result)
    assert verdict.verdict.startswith("mechanical")
    table, values = (
        gradient.frame.set_index("filling"),
        result.rows("crit1").set_index("filling").value,
    )
    assert table.crit1["own − noise"].startswith(f"{values['own'] - values['noise']:.3f} (")
    assert table.crit1["own − copy"] == "0.000 (0.000 to 0.000)"


@pytest.mark.parametrize(("centred", "kind"), [(False, "Raw"), (True, "Centred")])
def test_a_table_says_what_each_arm_passes_and_by_which_cosines(keyed, centred, kind):
    result = pk.run(keyed(30), workers=1)
    verdict, _, passed, _ = DecisionMatrix(centred=centred).analyse(result)
    assert f"{kind} cosines decided" in verdict.caption and kind in passed.caption
    table, answers = passed.frame.set_index("arm"), set()
    for name in ("crit1", "crit2", "crit3"):
        metric = f"{name}_centred" if centred else name
        for row in result.rows(metric).itertuples():
            answer = "yes" if row.low > 0 and row.value >= 0.01 else "no"
            assert table[metric][row.arm].startswith(f"{answer}: ")
            assert (name in table["passes"][row.arm]) == (answer == "yes")
            answers.add(answer)
    assert answers == {"yes", "no"}


def test_arms_that_cannot_be_compared_are_refused(keyed):
    other = [{"use": "self_clustering", "in_group": "foil"}]
    arms = ARMS | {"foil": {"set": {"stages.fit.probes": other}}}
    result = pk.run(keyed(5) | {"arms": arms}, workers=1)
    with pytest.raises(pk.InputError, match="the same in-group"):
        decide(result, swaps="foil")
    with pytest.raises(pk.InputError, match='Did you mean "noise"'):
        decide(result, swaps="nois")


@pytest.mark.parametrize("kind", ["embedding", pytest.param("kv", marks=pytest.mark.slow)])
def test_a_cache_acts_in_all_three_stages_and_a_baseline_is_set_beside_it(kind):
    recipe = trained()
    read = {"use": "forward", "probes": [*recipe["stages"]["fit"].pop("probes"), "kl"]}
    recipe["stages"] |= {"read": read, "say": {"use": "generate", "max_new_tokens": 3}}
    recipe["interventions"][0] |= {"kind": kind, "during": ["fit", "read", "say"]}
    recipe["arms"] = ARMS | {"untrained": {"set": {"stages.fit.steps": 0}}}
    result = pk.run(recipe, workers=1)
    assert (result.rows("kl").value > 0).all()
    assert result.outputs.groupby("arm").output.agg(tuple).nunique() == 3
    assert list(result.rows("crit2").optimised) == [True, True, False]
    assert "untrained already passes" in decide(result, baseline="untrained").caption
