"""Edge scores and circuits, against finite differences and outside tables."""

import json

import pandas as pd
import pytest
import torch
import transformers

import probekit as pk
import tiny
from probekit.adapters.huggingface.stand_in import shrunken
from probekit_circuits import score_edges
from probekit_circuits.edges import ranked

EXAMPLES = [
    {"text": text, "twin": other, "answer": " cat", "distractor": " dog", "long": " cat sat on"}
    for text, other in zip(tiny.TEXTS, tiny.PAIRED, strict=True)
]
METRIC = pk.Metric(use="logit_diff")
MODELS = {
    "gpt2": lambda: tiny.model(),
    "llama": lambda: tiny.model("llama"),
    "gemma2": lambda: tiny.model("gemma2"),
    "parallel": lambda: tiny.model("gpt_neox", use_parallel_residual=True),
    "opt": lambda: tiny.model("opt", activation_function="gelu"),
}


def shaken(name):
    """Norms start with no gain and layers with no bias, which would hide mistakes."""
    model, generator = MODELS[name]().double(), torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.data += (
            0.2 * torch.randn(parameter.shape, generator=generator) * (parameter.ndim == 1)
        )
    return model


def circuit(**options):
    return pk.intervention("circuit", source="twin", **options)


def output_of(model, sender, texts):
    layer, _, head = sender[1:].partition(".h")
    site = "blocks.0.hook_resid_pre" if sender == "input" else f"blocks.{layer}.hook_mlp_out"
    site = f"blocks.{layer}.attn.hook_result" if head else site
    with model.capture(site) as seen:
        model(texts)
    if not head:
        return seen[site]
    if model.config.model_type != "gemma2":
        return seen[site][:, :, int(head)]
    gain = 1 + model.module.model.layers[int(layer)].post_attention_layernorm.weight
    scale = (seen[site].sum(2).square().mean(-1, keepdim=True) + 1e-6).sqrt()
    return gain * seen[site][:, :, int(head)] / scale


def along(model, sender, receiver, steps):
    """The metric when that one edge has gone each of `steps` of the way to the source."""
    moved = output_of(model, sender, tiny.PAIRED) - output_of(model, sender, tiny.TEXTS)
    moved = moved * model.feed(tiny.TEXTS).mask[..., None]
    layer, _, head = receiver[1:].partition(".h")
    where = {
        "site": "blocks.2.hook_resid_post"
        if receiver == "logits"
        else f"blocks.{layer}.hook_mlp_in"
    }
    if head:
        where = {"site": f"blocks.{layer}.hook_{head[2]}_input", "heads": int(head[0])}

    def metric_at(step):
        def edit(x, context):
            x[:, : moved.shape[1]] += step * (moved[:, :, None] if head else moved)
            return x

        with model.intervene(pk.intervention(edit, **where)):
            return METRIC(model, EXAMPLES).mean().item()

    return [metric_at(step) for step in steps]


EDGES = [("input", "a0.h1<k>"), ("a0.h3", "a2.h2<q>"), ("a0.h1", "a1.h1<v>"), ("m0", "a2.h0<k>")]
EDGES += [("a0.h2", "m1"), ("m0", "m2"), ("a2.h1", "logits")]


@pytest.mark.parametrize(
    "name",
    ["gemma2", "parallel"]
    + [pytest.param(name, marks=pytest.mark.slow) for name in ("gpt2", "llama", "opt")],
)
@torch.no_grad()
def test_scores_equal_finite_differences_and_a_circuit_equals_edits_by_hand(name):
    model = shaken(name)
    scores = score_edges(model, EXAMPLES, source="twin", batch_tokens=14)
    found = {(sender, receiver): value for sender, receiver, value in ranked(scores)}
    assert (("a1.h0", "m1") in found) == (name != "parallel")
    assert (("input", "a1.h3<k>") in found) == (name not in ("llama", "gemma2"))
    for edge in EDGES:
        ahead, behind, whole = along(model, *edge, [0.01, -0.01, 1])
        assert found[edge] == pytest.approx((ahead - behind) / 0.02, rel=5e-3, abs=1e-4)
        with model.intervene(circuit(edges=[each for each in found if each != edge])):
            cut = METRIC(model, EXAMPLES).mean().item()
        assert cut == pytest.approx(whole, abs=1e-4)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_no_edges_give_the_source_and_all_edges_the_text_also_in_decoding(name):
    model = shaken(name).float()
    real = model.feed(tiny.TEXTS).mask
    for share, texts in ((0, tiny.PAIRED), (1, tiny.TEXTS)):
        expected, written = model(texts).logits[real], model.generate(texts, 4)
        with model.intervene(circuit(share=share, random=0)):
            torch.testing.assert_close(model(EXAMPLES).logits[real], expected, atol=1e-4, rtol=0)
            assert model.generate(pk.Examples(EXAMPLES), 4) == written


def test_a_small_circuit_gives_one_result_alone_in_a_sweep_and_with_gradients():
    model, sizes = shaken("llama"), [5, 20, 100]
    scores = score_edges(model, EXAMPLES, source="twin")
    swept = {"use": "circuit", "source": "twin", "scores": scores, "top": {"sweep": sizes}}
    stages = {"read": {"use": "forward", "probes": ["logit_diff"]}}
    result = pk.run({"model": model, "data": EXAMPLES, "stages": stages, "interventions": [swept]})
    assert not result.run["notes"]
    for top in sizes:
        edges = [f"{sender}->{receiver}" for sender, receiver, _ in ranked(scores, top)]
        with model.intervene(circuit(edges=edges)):
            values = METRIC(model, EXAMPLES)
            values.sum().backward()
        assert result.rows("logit_diff", top=top)["value"].tolist() == pytest.approx(
            values.tolist(), abs=1e-4
        )


@torch.inference_mode()
def test_with_many_steps_the_edges_from_the_input_add_up_to_the_whole_change():
    with torch.inference_mode(False):
        model, metric = shaken("gpt2"), pk.Metric(use="logit_diff", answer="long")
    scores = score_edges(model, EXAMPLES, source="twin", steps=20, metric=metric)
    sources = [each | {"text": each["twin"]} for each in EXAMPLES]
    change = (metric(model, sources) - metric(model, EXAMPLES)).mean()
    assert scores["scores"][0].sum().item() == pytest.approx(change.item(), abs=0.03)


def test_models_and_pairs_without_edges_are_refused_with_the_reason():
    with pytest.raises(pk.InputError, match=r"no edges.*post-norm"):
        score_edges(tiny.model("opt", do_layer_norm_before=False), EXAMPLES, source="twin")
    with pytest.raises(pk.InputError, match="an encoder and a decoder"):
        score_edges(tiny.model("t5"), EXAMPLES, source="twin")
    model = tiny.model()
    with pytest.raises(pk.InputError, match="6 tokens and its source 3"):
        score_edges(model, EXAMPLES, source="long")
    for edits, message in [
        ([circuit(edges="m2->m1")], "m2 does not come before"),
        ([circuit(edges="a7.h0->logits")], 'no part "a7.h0"'),
        (
            [circuit(top=0), pk.intervention("ablate", site="blocks.0.hook_attn_out")],
            "single heads",
        ),
    ]:
        with pytest.raises(pk.InputError, match=message), model.intervene(*edits):
            model(EXAMPLES)


def test_the_areas_are_trapezoids_under_the_mean_faithfulness():
    scoring = {"use": "edge_attribution", "source": "twin"}
    kept = {"use": "circuit", "source": "twin", "scores": {"from": "score.edges"}}
    model, shares = shaken("gpt2"), [0.1, 0.5, 1]
    result = pk.run(
        {
            "model": model,
            "data": {"train": EXAMPLES[1:], "test": EXAMPLES[:1]},
            "stages": {
                "score": {"use": "forward", "split": "train", "probes": [scoring]},
                "test": {"use": "forward", "probes": ["logit_diff"]},
            },
            "arms": {
                "full": {},
                "empty": {"interventions": [kept | {"top": 0}]},
                "best": {"interventions": [kept | {"share": {"sweep": shares}}]},
            },
            "recovered": {
                "metric": "logit_diff",
                "from": "empty",
                "to": "full",
                "name": "faithfulness",
            },
            "analyses": [
                "faithfulness",
                {"use": "circuit_graph", "known": {"any": "a0.h0"}},
                "overview",
            ],
        }
    )
    empty, full, *values = (
        result.rows("logit_diff", **at)["value"].item()
        for at in ({"arm": "empty"}, {"arm": "full"}, *({"share": each} for each in shares))
    )
    a, b, c = ((value - empty) / (full - empty) for value in values)
    [areas] = result.tables["Areas of the faithfulness curves"].to_dict("records")
    assert areas["CPR"] == pytest.approx(0.2 * (a + b) + 0.25 * (b + c))
    assert areas["CMD"] == pytest.approx(0.2 * abs(1 - a) + 0.45 * abs(1 - b), abs=1e-5)
    assert not [each for each in result.findings if each["kind"] == "problem"]
    assert result.figures["The circuit"].figures["10"].svg.count('"line mark"') == 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "column", "faithfulness"),
    [(1, "eap", [-0.222, -0.241, 0.245]), (5, "eap_ig_5", [-0.182, 0.182, 0.738])],
)
@torch.no_grad()
def test_gpt2s_edges_are_those_of_the_eap_ig_library(outside_data, steps, column, faithfulness):
    lines = (outside_data / "edges_gpt2.jsonl").read_text().splitlines()
    pairs = [each | {"text": each["clean"]} for each in map(json.loads, lines)]
    model = pk.wrap("openai-community/gpt2", bos=True)
    scores = score_edges(model, pairs, source="corrupt", steps=steps)
    found = pd.DataFrame(ranked(scores), columns=["sender", "receiver", "score"])
    both = found.merge(pd.read_csv(outside_data / "edges_gpt2.csv"))
    assert len(both) == len(found) == 32_491
    assert (both["score"] - both[column]).abs().max() < 1e-4
    for top, expected in zip((324, 1000, 3249), faithfulness, strict=True):
        with model.intervene(pk.intervention("circuit", source="corrupt", scores=scores, top=top)):
            mean = METRIC(model, pairs).mean().item()
        assert (mean - 0.5072) / (3.5245 - 0.5072) == pytest.approx(expected, abs=1e-3)


@torch.no_grad()
def test_latent_attention_is_one_part_a_layer():
    config = transformers.AutoConfig.for_model("deepseek_v3")
    torch.manual_seed(0)
    model = pk.wrap(
        shrunken(transformers.DeepseekV3ForCausalLM, config, layers=2), tiny.tokenizer()
    )
    with pytest.warns(UserWarning, match="whole attention is one part, such as a0"):
        scores = score_edges(model, EXAMPLES[:1], source="twin")
    assert scores.about["receivers"] == ["a0", "m0", "a1", "m1", "logits"]
    moved = output_of(model, "m0", tiny.PAIRED[:1]) - output_of(model, "m0", tiny.TEXTS[:1])
    edges = [(s, r) for s, r, _ in ranked(scores) if (s, r) != ("m0", "a1")]
    with model.intervene(circuit(edges=edges)):
        found = model.logits(EXAMPLES[:1])
    with model.module.model.layers[1].input_layernorm.register_forward_pre_hook(
        lambda _, args: args[0] + moved
    ):
        torch.testing.assert_close(found, model.logits(EXAMPLES[:1]))
    assert not torch.allclose(found, model.logits(EXAMPLES[:1]))
