"""A claim counts each input once, and is never judged on examples that shaped what it measures."""

import pytest
import torch
from scipy import stats
from torch import nn

import probekit as pk
import tiny
from probekit import kit


def net():
    return nn.Sequential(nn.Identity())


def rows(count, seed=0):
    points = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return [{"input": x + 3 * (n % 2), "label": "ab"[n % 2]} for n, x in enumerate(points)]


def total(cell):
    for example in cell.examples:
        value = cell.model(example["input"][None]).sum()
        yield {"metric": "m", "value": value, "example": example["id"]}


class Centre(pk.Edit):
    def build(self, model, data, generator):
        return torch.stack(data.split("train").column("input")).mean(0)

    def edit(self, x, context):
        return x + context.built


class HarmlessCentre(Centre):
    def fitted_on(self, data):
        return []


SIDES = {"site": "0", "toward": {"label": "b"}, "away": {"label": "a"}}
FIND = {"find": {"probes": [{"use": "direction", **SIDES}]}}
FITS = {
    "an artifact": (FIND, {"use": "add", "site": "0", "vector": {"from": "find.direction"}}),
    "add's own sides": ({}, {"use": "add", **SIDES, "pool": "mean"}),
    "erase": ({}, {"use": "erase", "site": "0"}),
    "a stranger's build": ({}, {"use": Centre, "site": "0"}),
}
TRUE = {"says": "x", "metric": "m", "is": "above", "right": -100.0}


def judged(data, before, edit, **more):
    recipe = {"model": net, "data": data, "interventions": [edit], "analyses": []}
    stages = before | {"test": {"probes": [total]}}
    [claim] = pk.run(recipe | {"stages": stages, "claims": [TRUE]} | more).run["claims"]
    return claim


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", FITS)
def test_only_held_out_examples_support_a_claim(kind):
    train, test = rows(30), rows(30, seed=1)
    assert judged({"train": train, "test": test}, *FITS[kind])["verdict"] == "supported"
    for data, count in (
        (train, "30 of the 30"),
        ({"train": train, "test": test + train[:1]}, "1 of the 31"),
    ):
        found = judged(data, *FITS[kind])
        assert found["verdict"] == "inconclusive" and count in found["reason"]


def test_a_build_may_say_that_it_fits_nothing():
    assert judged(rows(30), {}, {"use": HarmlessCentre, "site": "0"})["verdict"] == "supported"


def test_in_one_stage_what_fits_reads_train_and_what_measures_does_not():
    train, test = rows(10), rows(6, seed=1)
    stage = {"probes": [*FIND["find"]["probes"], total]}
    result = pk.run({"model": net, "data": {"train": train, "test": test}, "stages": {"s": stage}})
    points = torch.stack([row["input"] for row in train])
    expected = points[1::2].mean(0) - points[::2].mean(0)
    torch.testing.assert_close(result.artifact("direction")["vector"], expected)
    assert result.rows("m")["value"].tolist() == pytest.approx(
        [r["input"].sum().item() for r in test]
    )


def test_a_saved_artifact_remembers_its_examples(tmp_path):
    found = pk.run({"model": net, "data": rows(30), "stages": FIND, "analyses": []})
    found.artifact("direction").save(file := tmp_path / "direction.safetensors")
    add = {"use": "add", "site": "0", "vector": {"path": file}}
    assert "to fit the artifact of add" in judged(rows(30), {}, add)["reason"]
    assert judged(rows(30, seed=1), {}, add)["verdict"] == "supported"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("as_rows", [torch.tensor, lambda ids: [{"ids": row} for row in ids]])
def test_examples_that_were_trained_on_support_no_claim(as_rows):
    ids = torch.randint(9, (60, 9), generator=torch.Generator().manual_seed(0)).tolist()

    def reason(test):
        recipe = {"model": lambda: nn.Sequential(nn.Embedding(9, 9)), "seeds": [0, 1, 2]}
        recipe["data"] = {"train": as_rows(ids[:30]), "test": as_rows(test)}
        recipe["stages"] = {"fit": {"use": "train", "steps": 1, "probes": ["loss"]}}
        claim = TRUE | {"metric": "loss"}
        return pk.run(recipe | {"claims": [claim], "analyses": []}).claims["reason"][0]

    assert reason(ids[30:]) == ""
    assert '2 of the 32 examples were also used for training in "fit"' in reason(ids[28:])


def test_one_example_shared_with_the_choice_leaves_a_claim_open():
    scale = {"use": "scale", "site": "0", "factor": {"sweep": [1, 2]}}
    choose = {"over": "factor", "stage": "tune", "best": "highest"}
    claims = [TRUE | {"left": {"stage": "test"}, "choose": choose}]
    tune = {"tune": {"split": "validation", "probes": [total]}}
    data = {"validation": rows(30), "test": rows(30, seed=1) + rows(30)[:1]}
    assert 'to choose the setting in "tune"' in judged(data, tune, scale, claims=claims)["reason"]


def stored(cell):
    for example in cell.examples:
        yield {"metric": "m", "value": example["effect"], "example": example["id"]}


EFFECTS = [-1.0, -0.4, 0.1, 0.3, 0.9, 1.3]


def of_stored(data, **claim):
    claims = [TRUE | {"right": 0.0} | claim]
    return pk.run({"data": data, "stages": {"s": {"probes": [stored]}}, "claims": claims})


@pytest.mark.parametrize("over", [None, "example"])
@pytest.mark.parametrize("groups", [False, True])
def test_equal_inputs_are_one_unit_in_the_verdict(over, groups):
    data = [{"text": f"prompt {n}", "effect": effect} for n, effect in enumerate(EFFECTS)] * 5
    data = [row | {"group": n} for n, row in enumerate(data)] if groups else data
    [claim] = of_stored(data, over=over).run["claims"]
    expected = stats.ttest_1samp(EFFECTS, 0).confidence_interval()
    assert (claim["n"], claim["low"], claim["high"]) == pytest.approx((6, *expected))


def test_equal_inputs_are_one_unit_in_the_reports_table():
    data = [{"text": f"prompt {n}", "effect": effect} for n, effect in enumerate(EFFECTS)] * 5
    [row] = of_stored(data).tables["Last values"].to_dict("records")
    assert row["high"] == pytest.approx(stats.ttest_1samp(EFFECTS, 0).confidence_interval().high)


@pytest.mark.parametrize("none", [{}, {"group": None}, {"group": ""}, {"group": float("nan")}])
def test_an_example_without_a_group_is_a_unit_of_its_own(none):
    data = [{"text": "alone", "effect": EFFECTS[0], **none}]
    data += [
        {"text": f"{e} {n}", "effect": e, "group": str(e)} for e in EFFECTS[1:] for n in range(4)
    ]
    [claim] = of_stored(data).run["claims"]
    expected = stats.ttest_1samp(EFFECTS, 0).confidence_interval()
    assert (claim["n"], claim["low"], claim["high"]) == pytest.approx((6, *expected))


def test_a_control_with_one_prompt_for_all_ties_no_examples_together():
    data = [{"text": f"prompt {n}", "same": "x", "effect": e} for n, e in enumerate(EFFECTS)]
    recipe = {"data": {"use": "table", "rows": data}, "stages": {"s": {"probes": [stored]}}}
    recipe["arms"] = {"own": {}, "blank": {"set": {"data.text": "same"}}}
    claim = TRUE | {"left": {"arm": "own"}, "right": {"arm": "blank"}, "factor": 0.5}
    assert pk.run(recipe | {"claims": [claim]}).claims["n"][0] == 6


def test_true_and_false_are_right_or_wrong_and_ones_are_not():
    def verdict(effect):
        data = [{"text": str(n), "effect": effect} for n in range(20)]
        return of_stored(data, right=0.8).run["claims"][0]

    assert verdict(True)["low"] + 0.8 == pytest.approx(stats.binomtest(20, 20).proportion_ci().low)
    assert verdict(1.0)["verdict"] == "inconclusive"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "stored_as", [torch.Tensor.double, torch.Tensor.numpy, torch.Tensor.tolist]
)
def test_equal_numbers_are_one_input_whatever_holds_them(stored_as):
    again = [row | {"input": stored_as(row["input"])} for row in rows(6)]
    assert len(set(kit.units(pk.Examples(rows(6) + again)))) == 6


SENTENCES = [f"the {a} sat on the {b}" for a in ("cat", "dog", "bird") for b in ("mat", "tree")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("test", "shared"),
    [
        ([{"ids": tiny.ids(text)[0]} for text in SENTENCES], True),
        ([text.rpartition(" ")[0] for text in SENTENCES[::2]], True),
        ([f"{text} and slept" for text in SENTENCES], True),
        ([{"text": f"a {word} ran", "group": "g"} for word in ("cat", "dog")], True),
        ([text.replace("mat", "park").replace("tree", "home") for text in SENTENCES], False),
        (["the cat", "the dog"], False),
    ],
)
def test_trained_texts_are_known_as_ids_in_part_and_by_their_groups(test, shared):
    train = [{"text": text, "group": "g"} for text in SENTENCES]
    stages = {"fit": {"use": "train", "steps": 1}, "read": {"data": test, "probes": ["loss"]}}
    recipe = {"model": tiny.model(), "data": train, "stages": stages, "analyses": []}
    result = pk.run(recipe | {"claims": [TRUE | {"metric": "loss"}]})
    assert ("used for training" in result.claims["reason"][0]) == shared
