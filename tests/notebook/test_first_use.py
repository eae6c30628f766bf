"""What a new user is likely to write gets the right number, or an error that names the fix."""

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import probekit as pk
import tiny
from probekit.runner.building import with_sites
from probekit_circuits import draw_attention, score_edges

pytestmark = pytest.mark.filterwarnings("ignore:The top", "ignore:Of the 3 rows")
TEXT, Z, NEURONS = tiny.TEXTS[0], "blocks.1.attn.hook_z", "blocks.1.mlp.hook_post"
ANSWERS = {"answer": " home", "distractor": " tree"}


def pairs(texts, sources):
    return [{"text": a, "corrupt": b} | ANSWERS for a, b in zip(texts, sources, strict=True)]


PAIRS, MIRRORED = pairs(tiny.TEXTS, tiny.PAIRED), pairs(tiny.PAIRED, tiny.TEXTS)
OTHERS = pairs(["a cat ran", "a cat sat", "a dog sat"], ["the cat ran"] * 3)


@pytest.fixture(scope="module")
def model():
    return tiny.model()


def scored(model, site, by):
    probe = {"use": "attribution", "site": site, "by": by, "source": "corrupt"}
    return pk.measure(model, PAIRS, probe).artifact("attribution")


def picked(model, artifact, top):
    item = pk.intervention("ablate", site={"from": artifact, "top": top})
    return with_sites(item, model, 0).site


def is_held_out(model, data, *interventions, **stages):
    claim = {"says": "x", "metric": "logit_diff", "left": {"arm": "main"}, "is": "above"}
    stages |= {"test": {"use": "forward", "probes": ["logit_diff"]}}
    recipe = {"model": model, "data": data, "stages": stages, "claims": [claim | {"right": -99}]}
    [judged] = pk.run(recipe | {"interventions": list(interventions)}).run["claims"]
    return "also used" not in (judged["reason"] or "")


def test_a_position_that_few_prompts_have_weighs_little_in_picking(model):
    about = {"by": ["position", "head"], "shares": {Z: [1, 0.25]}}
    artifact = pk.Artifact("scores", {Z: torch.tensor([[2.0, 0], [0, 4]])}, about)
    assert picked(model, artifact, 1) == ("a1.h0",)
    artifact = scored(model, Z, ["position", "head"])
    assert artifact.about["shares"][Z] == pytest.approx([1] * 3 + [2 / 3] * 3 + [1 / 3] * 2)
    with pytest.raises(pk.InputError, match="shares"):
        picked(model, pk.Artifact("scores", artifact.tensors, {"by": about["by"]}), 1)


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_a_mask_is_not_read_as_the_indices_0_and_1(model, kind):
    mask = kind([False, False, True, True])
    for option in ("heads", "positions"):
        with pytest.raises(pk.InputError, match="In place of a mask"):
            pk.intervention("ablate", site=Z, **{option: mask})
        with pytest.raises(pk.InputError, match="a mask"), model.capture(Z, **{option: mask}):
            pass
    with pytest.raises(pk.InputError, match="In place of a mask"):
        pk.measure(model, TEXT, {"use": "token_values", "site": NEURONS, "features": mask})
    places = torch.as_tensor(mask).nonzero().flatten()
    assert pk.intervention("ablate", site=Z, heads=places).heads == (2, 3)


def test_edge_scores_remember_both_prompts_of_their_pairs(model):
    scores = score_edges(model, PAIRS, source="corrupt")
    circuit = {"use": "circuit", "source": "corrupt", "scores": scores, "top": 9}
    verdicts = [is_held_out(model, data, circuit) for data in (PAIRS, MIRRORED, OTHERS)]
    assert verdicts == [False, False, True]


def test_mirrored_pairs_are_not_held_out_of_scoring_or_training(model):
    probe = {"use": "attribution", "site": Z, "by": "head", "source": "corrupt"}
    ablate = {"use": "ablate", "site": {"from": "score.attribution", "top": 2}}
    score = {"use": "forward", "probes": [probe]}
    swap = {"use": "interchange", "site": "m1", "rank": 2, "source": "corrupt"}
    swap["during"] = ["fit", "test"]
    fit = {"use": "train", "steps": 1, "objective": {"use": "next_token", "target": "answer"}}
    for test, expected in ((MIRRORED, False), (OTHERS, True)):
        data = {"train": PAIRS, "test": test}
        assert is_held_out(model, data, ablate, score=score) == expected
        assert is_held_out(model, data, swap, fit=fit | {"batch_size": 3}) == expected


def test_what_an_open_block_has_fitted_counts_for_a_claim(model):
    best = pk.intervention("ablate", site={"from": scored(model, Z, "head"), "top": 2})
    steer = pk.intervention("add", site="m1", toward=tiny.TEXTS, away=tiny.PAIRED)
    for item in (best, steer):
        with model.intervene(item):
            assert not is_held_out(model, PAIRS)
            assert is_held_out(model, OTHERS)
    assert is_held_out(model, PAIRS)


@pytest.mark.parametrize(
    ("sites", "weight", "rows"),
    [
        ([Z, "a1.h2"], "attn", slice(None)),
        (["a1.h2[1]", "a1.h2"], "attn", slice(12, 18)),
        ([f"{NEURONS}[3]", f"{NEURONS}[3,9]", f"{NEURONS}[1]"], "mlp", [1, 3, 9]),
    ],
)
def test_a_site_within_another_is_edited_once(model, sites, weight, rows):
    net = tiny.module()
    getattr(net.transformer.h[1], weight).c_proj.weight.data[rows] *= 0.5
    with model.intervene(pk.intervention("scale", site=sites, factor=0.5)):
        torch.testing.assert_close(model.logits(TEXT), net(tiny.ids(TEXT)).logits)


@pytest.mark.parametrize("sites", [["a1.h2", "a1.h*[3]"], ["m1[1,2]", "m1[2,3]"]])
def test_sites_that_overlap_in_part_are_refused(model, sites):
    halve = pk.intervention("scale", site=sites, factor=0.5)
    with pytest.raises(pk.InputError, match="edited twice"), model.intervene(halve):
        pass


def test_a_part_that_is_scored_twice_is_picked_once(model):
    assert list(scored(model, [Z, "a1.h2"], "head")) == [Z]
    scores = {NEURONS: torch.tensor([0.0, 5, 9, 1]), f"{NEURONS}[2]": torch.tensor([9.0])}
    assert picked(model, pk.Artifact("scores", scores, {"by": ["unit"]}), 2) == (f"{NEURONS}[1,2]",)


def test_the_lens_follows_the_order_of_computation(model):
    result = pk.measure(model, TEXT, {"use": "logit_lens", "sites": "blocks.*.hook_resid_*"})
    order = [f"blocks.{n}.hook_resid_{at}" for n in range(3) for at in ("pre", "mid", "post")]
    for metric in ("lens_kl", "lens_top_prob"):
        assert list(result.rows(metric)["lens_site"].unique()) == order


def test_a_window_does_not_count_from_the_end_and_a_sum_is_clipped(model):
    for window in ("[-2:]", "[1:-1]"):
        with pytest.raises(pk.InputError, match="does not count from the end"):
            model.find_sites(f"blocks.{window}.hook_mlp_out")
    edit = {"use": "scale", "factor": 0, "site": "blocks.[${layer-2}:].hook_mlp_out"}
    result = pk.measure(model, TEXT, "loss", axes={"layer": [0]}, interventions=[edit])
    net, ids = tiny.module(), tiny.ids(TEXT)
    for block in net.transformer.h:
        block.mlp.register_forward_hook(lambda _, a, out: out * 0)
    assert result.rows("loss")["value"].item() == pytest.approx(net(ids, labels=ids).loss.item())


def test_tensors_of_ids_are_taken_in_any_usual_form():
    model, ids = tiny.model("llama"), tiny.ids(TEXT)
    expected = model.module(ids).logits
    for given in (ids[0], [ids], [ids[0]], ids.numpy(), TensorDataset(ids)):
        torch.testing.assert_close(model.logits(given), expected)
        top = pk.measure(model, given, "top_tokens").rows("token_prob", rank=1)["value"].item()
        assert top == pytest.approx(expected[0, -1].softmax(0).max().item())
    assert model.sites(ids[0])[0].shape[:2] == ids.shape


def test_bad_input_gets_an_error_that_names_it(model):
    ids = tiny.ids(TEXT)
    calls = {
        "token -100": lambda: pk.measure(model, [5, -100], "top_tokens"),
        "has 2 tensors": lambda: pk.measure(model, TensorDataset(ids, ids), "top_tokens"),
        "one axis": lambda: model([ids.repeat(2, 1)]),
        "not None": lambda: model.logits(None),
        "has heads": lambda: pk.measure(model, TEXT, {"use": "logit_lens", "sites": "a1.h2"}),
        "width 96": lambda: pk.measure(model, TEXT, {"use": "logit_lens", "sites": NEURONS}),
        'no option "step"': lambda: score_edges(model, PAIRS, source="corrupt", step=2),
        "as a9.h5": lambda: draw_attention(model, TEXT, ["m1"]),
    }
    for message, call in calls.items():
        with pytest.raises(pk.InputError, match=message):
            call()


def test_an_encoder_and_a_decoder_each_have_their_own_tokens():
    model, seen = tiny.model("t5"), []
    net = tiny.module("t5", attn_implementation="eager")
    net.decoder.block[0].register_forward_hook(lambda _, a, out: seen.append(out[0]))
    output = net(tiny.ids(TEXT), decoder_input_ids=tiny.ids("<pad>"), output_attentions=True)
    heads = ["encoder_blocks.1.attn.hook_pattern.h2", "decoder_blocks.1.cross_attn.hook_pattern.h2"]
    values = {"use": "token_values", "site": "decoder_blocks.0.hook_resid_post", "features": 1}
    result = pk.measure(model, TEXT, values, {"use": "attention", "heads": heads})
    [row] = result.rows("token_value").itertuples()
    assert (row.token, row.value) == ("<pad>", pytest.approx(seen[0].flatten()[1].item(), abs=1e-5))
    patterns = output.encoder_attentions, output.cross_attentions
    for head, pattern in zip(heads, patterns, strict=True):
        rows = result.rows("attention", attention_head=head)
        expected = pattern[1][0, 2].flatten().tolist()
        assert rows["value"].tolist() == pytest.approx(expected, abs=1e-5)
        assert rows["key_token"].tolist()[:6] == TEXT.split()
    assert "Attention on example 0" in result.figures
    with pytest.raises(pk.InputError, match=heads[0]):
        pk.measure(model, TEXT, {"use": "attention", "heads": "a1.h2"})
