"""A probe's tensors on their way to a later stage, the result folder and another recipe."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

import probekit as pk
import tiny

WORDS = tiny.WORDS.split()
ROWS = [
    {"text": f"{a} {b} sat", "label": n % 2, "answer": " cat", "distractor": " dog"}
    for n, (a, b) in enumerate(zip(WORDS, reversed(WORDS), strict=True))
]
SITE = "blocks.1.hook_resid_pre"
FIND = {"use": "direction", "site": SITE, "toward": {"label": 1}, "away": {"label": 0}}
ADD = {"use": "add", "site": SITE, "vector": {"from": "find.direction"}}


@pytest.fixture
def recipe(tmp_path):
    tiny.module().save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    return {
        "model": {"use": "hf", "name": str(tmp_path / "model")},
        "data": {"train": ROWS[:14], "test": ROWS[14:]},
        "stages": {
            "find": {"use": "forward", "split": "train", "probes": [FIND]},
            "test": {"use": "forward", "probes": ["logit_diff"]},
        },
        "arms": {"plain": {}, "steered": {"interventions": [ADD]}},
        "analyses": [],
    }


@torch.no_grad()
def by_hand(layer=1, rows=ROWS[:14]):
    net = tiny.module()
    states = torch.stack(
        [
            net(tiny.ids(r["text"]), output_hidden_states=True).hidden_states[layer][0, -1]
            for r in rows
        ]
    )
    vector = states[1::2].mean(0) - states[::2].mean(0)
    net.transformer.h[layer].register_forward_pre_hook(lambda _, a: (a[0] + vector, *a[1:]))
    logits = torch.cat([net(tiny.ids(row["text"])).logits[:, -1] for row in ROWS[14:]])
    return vector, pytest.approx((logits[:, 7] - logits[:, 8]).tolist(), abs=1e-4)


def steered(result, **where):
    return result.rows("logit_diff", arm="steered", **where)["value"].tolist()


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"share": False},
        pytest.param({"workers": 2}, marks=pytest.mark.slow),
        pytest.param({"ray": "local"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_later_stage_uses_what_an_earlier_one_found(recipe, tmp_path, how):
    result, (vector, expected) = pk.run(recipe, tmp_path / "out", **how), by_hand()
    assert steered(result) == expected and not result.run["notes"]
    for each in (result, pk.load(tmp_path / "out")):
        torch.testing.assert_close(each.artifact("direction", arm="steered")["vector"], vector)


def test_each_edit_takes_its_own_sites_tensor_and_each_cell_its_own_artifact(recipe):
    swept = {
        "axes": {"layer": [0, 2]},
        "arms.steered.interventions.add.site": "blocks.$layer.hook_resid_pre",
    }
    for site in ("blocks.*.hook_resid_pre", "blocks.$layer.hook_resid_pre"):
        result = pk.run(recipe, set=swept | {"stages.find.probes.direction.site": site})
        assert [steered(result, layer=n) for n in (0, 2)] == [by_hand(n)[1] for n in (0, 2)]
    with pytest.raises(pk.InputError, match=r"Several artifacts .* layer"):
        result.artifact("direction")
    torch.testing.assert_close(result.artifact("find.direction", layer=2)["vector"], by_hand(2)[0])


def test_a_change_upstream_runs_its_users_again_and_a_lost_file_comes_back(recipe, tmp_path):
    pk.run(recipe, tmp_path / "out")
    shutil.rmtree(tmp_path / "out/artifacts")
    wider = {"arms.steered.interventions.add.strength": {"sweep": [1, 2]}}
    again = pk.run(recipe, tmp_path / "out", set=wider)
    assert again.run["cells"][0]["reused"] and steered(again, strength=1) == by_hand()[1]
    assert "vector" in pk.load(tmp_path / "out").artifact("direction")
    fewer = pk.run(recipe, tmp_path / "out", set={"stages.find.data": {"train": ROWS[:6]}})
    assert steered(fewer) == by_hand(rows=ROWS[:6])[1]


def test_a_saved_one_works_in_another_recipe_and_in_python_but_not_on_another_model(
    recipe, tmp_path
):
    artifact = pk.run(recipe, tmp_path / "out").artifact("direction")
    saved = {"path": str(tmp_path / "out/artifacts/find.direction.safetensors")}
    assert (
        pk.Artifact.load(saved["path"]).about.items() >= {"site": SITE, "method": "means"}.items()
    )
    alone = recipe | {"stages": {"test": recipe["stages"]["test"]}}
    assert (
        steered(pk.run(alone, set={"arms.steered.interventions.add.vector": saved})) == by_hand()[1]
    )
    for vector in (saved, artifact):
        add = pk.intervention("add", site=SITE, vector=vector)
        with (model := tiny.model()).intervene(add):
            logits = model.logits([row["text"] for row in ROWS[14:]])[:, -1]
        assert (logits[:, 7] - logits[:, 8]).tolist() == by_hand()[1]
        with (
            pytest.raises(pk.InputError, match="other weights"),
            tiny.model("llama").intervene(add),
        ):
            pass
    for use, option in (("add", "vector"), ("project", "direction")):
        wide = pk.intervention(use, site=SITE, **{option: saved | {"any_model": True}})
        with (
            pytest.raises(pk.InputError, match=r"\[24\].*\[32\]"),
            (model := tiny.model("gpt_neox")).intervene(wide),
        ):
            model("a cat")


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("v.npy", lambda vector, path: np.save(path, vector.numpy())),
        ("v.pt", torch.save),
        ("v.pth", lambda vector, path: torch.save({"v": vector}, path)),
        ("v.safetensors", lambda vector, path: safetensors.torch.save_file({"v": vector}, path)),
    ],
)
def test_a_path_may_name_anyones_file_of_tensors(tmp_path, name, write):
    vector, expected = by_hand()
    write(vector, tmp_path / name)
    assert torch.equal(pk.Artifact.load(tmp_path / name)["v"], vector)
    add = pk.intervention("add", site=SITE, vector={"path": tmp_path / name})
    with (model := tiny.model()).intervene(add):
        logits = model.logits([row["text"] for row in ROWS[14:]])[:, -1]
    assert (logits[:, 7] - logits[:, 8]).tolist() == expected
    (tmp_path / name).write_text("no tensor")
    with pytest.raises(pk.InputError, match=name):
        pk.Artifact.load(tmp_path / name)


def test_training_can_use_an_artifact_and_make_one(recipe):
    fit = {
        "use": "train",
        "steps": 2,
        "mode": "eval",
        "eval_split": "train",
        "probes": [FIND | {"name": "late"}],
    }
    stages = {"find": recipe["stages"]["find"], "fit": fit, "test": recipe["stages"]["test"]}
    late = ADD | {"vector": {"from": "fit.late"}}
    changes = {"stages": stages, "arms.steered.interventions": [ADD | {"during": "fit"}, late]}
    with pytest.warns(UserWarning, match="also used to fit"):
        shared, alone = (pk.run(recipe, set=changes, share=share) for share in (True, False))
    assert steered(shared) == pytest.approx(steered(alone), abs=1e-5)
    one, other = (shared.artifact("late", arm=arm)["vector"] for arm in ("plain", "steered"))
    assert not torch.allclose(one, other)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("arms.steered.interventions.add.vector", {"from": "fnid.direction"}, 'no stage "fnid"'),
        ("arms.steered.interventions.add.vector", {"from": "find.vector"}, 'makes no "vector"'),
        ("arms.steered.interventions.add.vector", {"form": "find.direction"}, "form"),
        ("arms.steered.interventions.add.during", "find", "only after"),
        ("stages.find.probes.direction.toward", {"label": 2}, 'No example .* has "2"'),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(recipe, key, value, message):
    with pytest.raises(pk.InputError, match=message):
        pk.run(recipe, set={key: value})


def test_a_maker_that_fails_fails_its_users_with_its_reason(recipe):
    def broken(cell):
        yield pk.Artifact("direction", {"vector": torch.full((24,), torch.nan)})

    with pytest.warns(UserWarning, match="2 of 2 cells failed.*NaN"):
        pk.run(recipe, set={"stages.find.probes": [broken]})
