import warnings

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score

import probekit as pk
import tiny
from probekit_features.auroc import auroc

SITE = "blocks.1.hook_resid_post"
FIND = {"use": "direction", "site": SITE, "toward": {"pet": "cat"}, "away": {"pet": "dog"}}
ALONG = {"use": "projection", "site": SITE, "direction": {"from": "find.direction"}, "label": "pet"}
CLAIM = {
    "says": "It tells",
    "metric": "auroc",
    "left": {"stage": "read"},
    "is": "above",
    "right": 0.1,
}


def rows(words):
    return [
        {"text": f"{word} {pet} sat", "pet": pet, "group": word}
        for word in words.split()
        for pet in ("cat", "dog")
    ]


DATA = {"train": rows("the a big"), "test": rows("small then and on to park tree home mat ran")}


def run(along=None, data=DATA, read=None, options=None, **more):
    stages = {
        "find": {"use": "forward", "probes": [FIND]},
        "read": {"use": "forward", "probes": [ALONG | (along or {})]} | (read or {}),
    }
    recipe = {"model": tiny.model(), "data": data, "stages": stages, "analyses": []} | more
    with warnings.catch_warnings(action="ignore"):
        return pk.run(recipe, **options or {})


@torch.no_grad()
def by_hand(factor=1):
    module = tiny.module()
    module.transformer.h[0].mlp.register_forward_hook(lambda _, __, x: x * factor)

    def states(examples):
        outputs = (module(tiny.ids(row["text"]), output_hidden_states=True) for row in examples)
        return torch.stack([output.hidden_states[2][0, -1] for output in outputs])

    fitted = states(DATA["train"])
    direction = fitted[::2].mean(0) - fitted[1::2].mean(0)
    return (states(DATA["test"]) @ direction / direction.norm()).tolist()


@pytest.mark.parametrize("share", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_each_cell_is_scored_along_the_direction_that_it_found(share):
    edit = {"use": "scale", "site": "blocks.0.hook_mlp_out", "factor": {"sweep": [1, -2]}}
    result = run(interventions=[edit], options={"share": share})
    for factor in (1, -2):
        expected = by_hand(factor)
        found = result.rows("projection", factor=factor).value.tolist()
        assert found == pytest.approx(expected, abs=1e-4)
        area = result.rows("auroc", factor=factor).value.item()
        assert area == pytest.approx(roc_auc_score([1, 0] * 10, expected))


@pytest.mark.slow
def test_a_probe_of_a_train_stage_takes_the_artifact_too():
    result = run(read={"use": "train", "steps": 0})
    assert result.rows("projection").value.tolist() == pytest.approx(by_hand(), abs=1e-4)


@pytest.mark.slow
def test_a_label_may_pick_the_positive_examples():
    area = run({"label": {"pet": "dog"}}).rows("auroc").value.item()
    assert area == pytest.approx(roc_auc_score([0, 1] * 10, by_hand()))
    with pytest.raises(pk.InputError, match="say which examples are positive"):
        run({"direction": [1.0] * tiny.WIDTH})


@pytest.mark.slow
def test_no_claim_is_judged_on_what_the_direction_was_fitted_on(tmp_path):
    result = run(claims=[CLAIM])
    assert result.run["claims"][0]["verdict"] == "supported"
    result.artifact("direction").save(tmp_path / "found.safetensors")
    same_group = DATA | {"test": [*DATA["test"], {"text": "dog", "pet": "dog", "group": "big"}]}
    saved = {"direction": {"path": tmp_path / "found.safetensors"}}
    on_train = run(read={"split": "train"}, claims=[CLAIM])
    assert any("also used to fit find.direction" in note for note in on_train.run["notes"])
    for flattered in (
        on_train,
        run(data=same_group, claims=[CLAIM]),
        run(saved, read={"split": "train"}, claims=[CLAIM]),
    ):
        [claim] = flattered.run["claims"]
        assert claim["verdict"] == "inconclusive"
        assert "also used to fit" in claim["reason"]


@pytest.mark.parametrize(
    ("maker", "words"),
    [("fnd.direction", "no stage"), ("find.vector", "makes no"), ("last.direction", "stage after")],
)
def test_an_artifact_that_will_not_be_there_is_refused_before_the_run(maker, words):
    read = {"probes": [ALONG | {"direction": {"from": maker}}]}
    with pytest.raises(pk.InputError, match=words):
        run(stages={"find": {"probes": [FIND]}, "read": read, "last": {"probes": [FIND]}})


def test_ties_count_half_and_copies_within_a_group_do_not_narrow_the_interval():
    scores, labels = np.random.default_rng(0).integers(0, 4, 30) * 1.0, np.arange(30) % 3 == 0
    units = list(map(str, range(30)))
    once = auroc(scores, labels, units)
    assert once[0] == pytest.approx(roc_auc_score(labels, scores))
    assert auroc(np.tile(scores, 8), np.tile(labels, 8), units * 8) == pytest.approx(once)


@pytest.mark.slow
@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize(("groups", "shift"), [(8, 0), (8, 3), (40, 0), (40, 1.5), (40, 4)])
def test_the_interval_covers_the_true_area(groups, shift, paired):
    random, codes, misses = np.random.default_rng(0), np.repeat(np.arange(groups), 4), 0
    labels = (np.arange(len(codes)) if paired else codes) % 2 == 0
    for _ in range(300):
        scores = random.normal(size=groups)[codes] + random.normal(size=len(codes)) + shift * labels
        _, low, high = auroc(scores, labels, codes)
        misses += not low <= stats.norm.cdf(shift / 2) <= high
    assert misses <= 0.06 * 300
