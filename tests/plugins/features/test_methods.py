"""Each method beside its oracle."""

import gguf
import numpy as np
import pytest
import torch
from concept_erasure import LeaceEraser
from sklearn.decomposition import TruncatedSVD
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import probekit as pk
import tiny
from probekit_features import save_control_vector

WORDS, SITE = tiny.WORDS.split(), "blocks.1.hook_resid_pre"
_DRAWS = np.random.default_rng(0).choice(WORDS, (90, 3))
ROWS = [
    {"text": f"{a} {WORDS[2 + n % 3]} {b}", "other": f"{a} mat {c}", "label": n % 3}
    for n, (a, b, c) in enumerate(_DRAWS)
]


@torch.no_grad()
def states(column="text", layer=1):
    ids = torch.cat([tiny.ids(row[column]) for row in ROWS])
    return tiny.module()(ids, output_hidden_states=True).hidden_states[layer][:, -1].double()


def found(**options):
    probe = {"use": "direction", "site": SITE, "toward": "text", "away": "other"} | options
    recipe = {"model": tiny.model(), "data": ROWS, "stages": {"find": {"probes": [probe]}}}
    return pk.run(recipe | {"analyses": []}).artifact("direction")


def test_means_is_the_mean_paired_difference_and_shuffling_takes_it_away():
    expected = (states() - states("other")).mean(0)
    torch.testing.assert_close(found()["vector"].double(), expected, atol=1e-5, rtol=0)
    assert found(shuffled=0)["vector"].norm() < expected.norm() / 2


def test_pca_is_scikit_learns_first_uncentred_component_signed_toward_the_mean():
    differences = (states() - states("other")).numpy()
    first = TruncatedSVD(1, algorithm="arpack").fit(differences).components_[0]
    expected = first * np.sign(first @ differences.mean(0))
    np.testing.assert_allclose(found(method="pca")["vector"], expected, atol=1e-4)


def test_probe_gives_the_classifiers_weights_in_the_sites_own_units():
    x, labels = torch.cat([states(), states("other")]).numpy(), [1] * 90 + [0] * 90
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(x, labels)
    expected = classifier.decision_function(x) - classifier.decision_function(x[:1] * 0)
    np.testing.assert_allclose(x @ found(method="probe")["vector"].numpy(), expected, atol=2e-2)


@pytest.mark.parametrize("rows", [1, 3])
def test_project_passes_the_five_checks(rows):
    spanning = torch.randn(rows, tiny.WIDTH, generator=torch.Generator().manual_seed(0)) * 5
    away = torch.eye(tiny.WIDTH) - torch.linalg.pinv(spanning) @ spanning

    def by_hand(module):
        return module.transformer.h[1].mlp.register_forward_hook(lambda _, a, out: out @ away)

    project = pk.intervention(
        "project", site="blocks.1.hook_mlp_out", direction=spanning.squeeze(0)
    )
    model = tiny.model()
    pk.testing.check_oracle(model, tiny.TEXTS, project, by_hand)
    pk.testing.check_invariance(model, tiny.TEXTS, project)
    pk.testing.check_restoration(model, tiny.TEXTS, project)


def test_a_random_control_removes_one_and_the_same_direction_at_every_site():
    model, sites = tiny.model(), ["blocks.0.hook_resid_post", "blocks.2.hook_resid_post"]
    with model.intervene(pk.intervention("project", site=sites, direction=[1.0] * 24, random=3)):
        x = torch.cat([*model.activations(ROWS, sites).values()])
    assert torch.linalg.matrix_rank(x, rtol=1e-5) == 23 and x.sum(1).abs().max() > 0.1


def test_erase_is_leace_and_makes_the_class_means_equal_at_each_site():
    model, sites = tiny.model(), [SITE, "blocks.2.hook_resid_pre"]
    with model.intervene(pk.intervention("erase", site=sites), data=ROWS):
        erased = model.activations(ROWS, sites)
    labels = torch.eye(3).double()[torch.arange(90) % 3]
    expected = LeaceEraser.fit(states(), labels)(states())
    torch.testing.assert_close(erased[SITE].double(), expected, atol=1e-3, rtol=0)
    for x in erased.values():
        assert x.unflatten(0, (30, 3)).mean(0).std(0).max() < 1e-3
    assert states(layer=2).unflatten(0, (30, 3)).mean(0).std(0).max() > 0.1


def test_erase_says_when_it_has_one_class_or_is_measured_on_its_own_rows():
    recipe = {"model": tiny.model(), "interventions": [{"use": "erase", "site": SITE}]}
    recipe["stages"] = {"read": {"use": "forward", "probes": ["loss"]}}
    with pytest.raises(pk.InputError, match="two classes"):
        pk.run(recipe | {"data": ROWS[::3]})
    with pytest.warns(UserWarning, match="90 were also used to fit erase"):
        pk.run(recipe | {"data": ROWS})


def test_interchange_swaps_its_subspace_and_trains_nothing_else(tmp_path):
    swap = {"use": "interchange", "site": SITE, "rank": 3, "source": "other", "positions": 1}
    model, data = tiny.model(), [row | {"answer": " sat"} for row in ROWS]
    fit = {
        "use": "train",
        "steps": 3,
        "save_weights": "trained",
        "probes": ["interchange_accuracy"],
    }
    fit |= {
        "objective": {"use": "next_token", "target": "answer"},
        "optimizers": [{"use": "adamw", "lr": 0.1}],
    }
    with pytest.warns(UserWarning, match="No split is held out"):
        result = pk.run(
            {"model": model, "data": data, "stages": {"fit": fit}, "interventions": [swap]},
            tmp_path,
        )
    weights = result.weights("main seed=0")
    assert list(weights) == ["added.interchange.span"]
    assert sum(file.stat().st_size for file in tmp_path.glob("checkpoints/*")) < 20_000

    span, net = weights["added.interchange.span"], tiny.module()
    ids, other = (torch.cat([tiny.ids(row[key]) for row in ROWS]) for key in ("text", "other"))
    source = net(other, output_hidden_states=True).hidden_states[1][:, 1]

    def by_hand(_, args):
        h = args[0].clone()
        h[:, 1] += (source - h[:, 1]) @ span @ torch.linalg.pinv(span)
        return (h, *args[1:])

    net.transformer.h[1].register_forward_pre_hook(by_hand)
    expected = net(ids).logits
    with model.intervene(pk.intervention(swap.pop("use"), **swap), data=data):
        assert not torch.allclose(model.logits(data), expected, atol=1e-3)
        model.load_state_dict(weights, strict=False)
        torch.testing.assert_close(model.logits(data), expected, atol=1e-4, rtol=0)
    hits = expected[:, -1].argmax(1) == tiny.ids("sat").item()
    assert result.rows("interchange_accuracy")["value"].tolist() == hits.tolist()


def test_a_control_vector_has_each_direction_under_the_block_whose_output_it_is(tmp_path):
    direction = found(site="blocks.*.hook_resid_pre")
    with pytest.warns(UserWarning, match="left out"):
        save_control_vector(direction, tmp_path / "a.gguf")
    file = gguf.GGUFReader(tmp_path / "a.gguf")
    keys = "general.architecture", "controlvector.model_hint", "controlvector.layer_count"
    assert [file.fields[key].contents() for key in keys] == ["controlvector", "gpt2", 1]
    [tensor] = file.tensors
    assert (tensor.name, tensor.tensor_type) == ("direction.1", gguf.GGMLQuantizationType.F32)
    np.testing.assert_allclose(
        tensor.data, (states(layer=2) - states("other", 2)).mean(0), atol=1e-5
    )


def test_the_alignment_search_recipe_runs_with_its_controls():
    small = {
        "seeds": [0],
        "data": {"use": "hierarchical_equality", "train": 128, "validation": 9, "test": 9},
    }
    with pytest.warns(UserWarning, match="one at a time"):
        result = pk.run("alignment_search", set=small | {"axes.first": [0, 8]}, workers=1)
    assert result.rows("interchange_accuracy", stage="test")["arm"].nunique() == 5
    assert result.claims["estimate"].notna().all() and len(result.figures) == 2
