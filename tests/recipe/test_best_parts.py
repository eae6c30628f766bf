import re

import pytest
import torch

import probekit as pk
import tiny
from probekit.runner.building import with_sites

pytestmark = pytest.mark.filterwarnings("ignore:The top", "ignore:Of the 3 rows")
Z, NEURONS = "blocks.{}.attn.hook_z", "blocks.{}.mlp.hook_post"
HEADS = pk.Artifact(
    "scores",
    {Z.format(0): torch.tensor([1.0, -9, 0, 2]), Z.format(2): torch.tensor([-3.0, 0, 8, 0])},
    {"by": ["head"]},
)


def names(artifact, seed=0, **options):
    item = pk.intervention("ablate", site={"from": artifact, **options})
    return with_sites(item, tiny.model(), seed).site


@pytest.mark.parametrize(
    ("rank", "expected"),
    [
        ("absolute", ("a0.h1", "a2.h2")),
        ("helpful", ("a0.h1", "a2.h0")),
        ("highest", ("a0.h3", "a2.h2")),
    ],
)
def test_the_best_heads_are_taken(rank, expected):
    assert names(HEADS, top=2, rank=rank) == expected


@pytest.mark.parametrize(
    ("site", "by", "scores", "expected"),
    [
        (NEURONS.format(1), ["unit"], [0, 5, 1, 7], [NEURONS.format(1) + "[1,3]"]),
        ("added.sae.features[9,4,6]", ["unit"], [3, 2, 1], ["added.sae.features[9,4]"]),
        (Z.format(1), ["unit"], [0, 5, 1, 7], [Z.format(1) + ".h*[1,3]"]),
        (Z.format(1), ["head", "unit"], [[0, 5], [7, 1]], ["a1.h0[1]", "a1.h1[0]"]),
        ("a1.h3", ["head", "unit"], [[4, 0, 5]], ["a1.h3[0,2]"]),
        (Z.format(1), ["position", "head"], [[9, 1, 1], [-9, 1, 2]], ["a1.h1", "a1.h2"]),
    ],
)
def test_units_and_heads_get_their_names(site, by, scores, expected):
    about = {"by": by, "shares": {site: [1, 1]}}
    artifact = pk.Artifact("scores", {site: torch.tensor(scores)}, about)
    assert list(names(artifact, top=2)) == expected


def test_the_control_has_as_many_other_heads_in_each_layer():
    draws = {names(HEADS, top=3, random=draw) for draw in range(40)}
    assert draws == {(f"a0.h{head}", "a2.h1", "a2.h3") for head in (0, 2, 3)}
    assert len({names(HEADS, seed, top=3, random=0) for seed in range(9)}) > 1


def test_the_control_of_a_whole_site_is_its_like_in_another_layer():
    scores = {"m0": 1, "m1": 9, "m2": 0, "blocks.1.hook_attn_out": 2}
    artifact = pk.Artifact("scores", {site: torch.tensor(x) for site, x in scores.items()})
    assert {names(artifact, top=1, random=draw) for draw in range(20)} == {("m0",), ("m2",)}


@pytest.mark.parametrize(
    ("artifact", "options", "message"),
    [
        (HEADS, {"top": 9}, "scores only 8 parts"),
        (HEADS, {"top": 6, "random": 0}, "Lower `top`"),
        (HEADS, {}, 'needs the option "top"'),
        (pk.Artifact("direction", {"vector": torch.ones(3)}), {"top": 1}, "does not hold scores"),
    ],
)
def test_what_cannot_be_picked_is_refused(artifact, options, message):
    with pytest.raises(pk.InputError, match=message):
        names(artifact, **options)


def test_python_takes_an_artifact_or_its_file(tmp_path):
    model, ids = tiny.model(), tiny.ids(tiny.TEXTS[0])
    HEADS.save(path := tmp_path / "scores.safetensors")
    with model.intervene(pk.intervention("ablate", site=Z.format(0), heads=1)):
        expected = model.logits(ids)
    for origin in ({"from": HEADS}, {"path": path}):
        with model.intervene(pk.intervention("ablate", site=origin | {"top": 1})):
            torch.testing.assert_close(model.logits(ids), expected)


class Size(pk.Probe):
    """A stranger's probe, which knows nothing of picking."""

    site: pk.Many[str]

    def check(self, cell):
        cell.model.find_sites(self.site)

    def measure(self, cell):
        for site, x in cell.model.activations(cell.examples, self.site).items():
            yield {"metric": "size", "value": x.norm(), "of": site}


def rows(texts, others):
    pairs = zip(texts, others, strict=True)
    return [{"text": a, "other": b, "answer": " cat", "distractor": " dog"} for a, b in pairs]


BEST = {"from": "score.attribution", "top": 2}
SCORE = {"use": "attribution", "site": Z.format("*"), "source": "other", "by": "head"}


def recipe(test="test", probes=("logit_diff",), score=SCORE, **rest):
    held_out = [f"then {text}" for text in tiny.PAIRED], [f"then {text}" for text in tiny.TEXTS]
    return {
        "model": tiny.model(),
        "data": {"train": rows(tiny.TEXTS, tiny.PAIRED), "test": rows(*held_out)},
        "stages": {
            "score": {"use": "forward", "probes": [score]},
            "test": {"use": "forward", "split": test, "probes": list(probes)},
        },
        "analyses": [],
    } | rest


def best_heads(result, **where):
    means = result.rows("attribution", **where).groupby(["at_layer", "at_head"])["value"].mean()
    return [f"a{layer:.0f}.h{head:.0f}" for layer, head in means.abs().nlargest(2).index]


@pytest.mark.parametrize("split", ["train", "test"])
def test_picked_heads_are_ablated_and_are_not_judged_on_the_examples_that_picked_them(split):
    arms = {"plain": {}, "best": {"interventions": [{"use": "ablate", "site": BEST}]}}
    claim = {"says": "It falls", "metric": "logit_diff", "is": "below", "right": 100}
    given = recipe(split, arms=arms, claims=[claim | {"left": {"arm": "best"}}])
    result = pk.run(given)
    heads, model = best_heads(result, arm="best"), given["model"]
    with torch.no_grad(), model.intervene(pk.intervention("ablate", site=heads)):
        expected = pk.Metric(use="logit_diff")(model, given["data"][split]).tolist()
    found = result.rows("logit_diff", arm="best")["value"].tolist()
    assert found == pytest.approx(expected, abs=1e-4)
    assert any(", ".join(heads) in note for note in result.run["notes"])
    assert ("to fit score.attribution" in str(result.run["claims"])) == (split == "train")


def test_a_strangers_probe_reads_the_best_heads():
    result = pk.run(recipe(probes=[{"use": Size, "site": BEST}]))
    assert set(result.rows("size")["of"]) == set(best_heads(result))
    assert any(", ".join(best_heads(result)) in note for note in result.run["notes"])


@pytest.mark.slow
def test_a_readout_reads_the_best_sites():
    score = SCORE | {"site": "blocks.*.hook_mlp_out", "by": []}
    result = pk.run(recipe(score=score, probes=[{"use": "logit_lens", "sites": BEST}]))
    means = result.rows("attribution").groupby("at_layer")["value"].mean()
    assert set(result.rows("lens_kl")["lens_layer"]) == set(means.abs().nlargest(2).index)


@pytest.mark.slow
def test_induction_heads_can_be_picked():
    ablate = {"use": "ablate", "site": {"from": "score.induction", "top": 1}}
    result = pk.run(recipe(score={"use": "head_scores", "length": 4}, interventions=[ablate]))
    layer, head = result.rows("induction").groupby(["at_layer", "at_head"])["value"].mean().idxmax()
    assert re.search(rf"in order: a{layer:.0f}\.h{head:.0f}\.", str(result.run["notes"]))


@pytest.mark.slow
def test_attribution_scores_single_heads_as_it_does_a_layers():
    def scores(site):
        result = pk.run(recipe(score=SCORE | {"site": site, "by": ["head", "unit"], "verify": 1}))
        assert len(result.rows("patching_effect"))
        columns = ["at_site", "at_layer", "at_head", "at_unit"]
        return result.rows("attribution").set_index(columns)["value"].to_dict()

    whole, single = scores(Z.format("*")), scores(["a0.h3", "a2.h1"])
    assert len(single) == 12
    assert single == pytest.approx({key: whole[key] for key in single}, abs=1e-5)


@pytest.mark.slow
def test_the_best_features_of_an_autoencoder_are_ablated():
    from matrix.cases import autoencoder

    site = "blocks.0.hook_resid_post"
    sae = {"use": "sae", "site": site, "sae": autoencoder(site)}
    score = SCORE | {"site": "added.sae.features", "by": "unit"}
    given = recipe(score=score, interventions=[sae, {"use": "ablate", "site": BEST}])
    result = pk.run(given)
    units = result.artifact("attribution")["added.sae.features"].abs().topk(2).indices.tolist()
    named = {"use": "ablate", "site": f"added.sae.features{units}", "during": "test"}
    by_name = pk.run(recipe(score=score, interventions=[sae, named]))
    plain = pk.run(recipe(score=score, interventions=[sae]))
    found, expected, other = (
        r.rows("logit_diff")["value"].tolist() for r in (result, by_name, plain)
    )
    assert found == pytest.approx(expected, abs=1e-5)
    assert found != pytest.approx(other, abs=1e-3)
