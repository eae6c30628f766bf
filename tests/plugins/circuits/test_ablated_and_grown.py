"""Zeros and means in place of a source, and grown circuits, against a Llama written edge by edge."""

from collections import defaultdict

import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import probekit as pk
import tiny
from probekit_circuits import draw_circuit, score_edges
from probekit_circuits.edges import ranked

EXAMPLES = [
    {"text": text, "twin": other, "answer": " cat", "distractor": " dog"}
    for text, other in zip(tiny.TEXTS, tiny.PAIRED, strict=True)
]
REFERENCES = [
    EXAMPLES[0] | {"text": "a big bird slept", "twin": "the park"},
    EXAMPLES[0] | {"text": "then home", "twin": "a cat ran under the tree"},
]
DATA = {"train": REFERENCES, "test": EXAMPLES}
METRIC = pk.Metric(use="logit_diff")
CAT, DOG = map(tiny.VOCABULARY.index, ("cat", "dog"))


def by_hand(net, text, kept=lambda sender, receiver: 1, fill=None):
    """The logit difference, and each sender's output. A receiver reads `kept` of each sender's
    output, and for the rest that sender's `fill`."""
    ids, body = tiny.ids(text), net.model
    outputs = {"input": body.embed_tokens(ids)[0]}
    turns = body.rotary_emb(outputs["input"], torch.arange(ids.shape[1])[None])

    def read(receiver):
        shares = {sender: kept(sender, receiver) for sender in outputs}
        return sum(k * outputs[s] + (1 - k) * (fill[s] if fill else 0) for s, k in shares.items())

    def project(block, role, head):
        stream = block.input_layernorm(read(f"a{block.self_attn.layer_idx}.h{head}<{role}>"))
        return getattr(block.self_attn, f"{role}_proj")(stream).split(8, -1)[head][None, None]

    for layer, block in enumerate(body.layers):
        written = {}
        for head, weight in enumerate(block.self_attn.o_proj.weight.split(8, 1)):
            q, k, v = project(block, "q", head), *(project(block, r, head // 2) for r in "kv")
            q, k = apply_rotary_pos_emb(q, k, *turns)
            z = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            written[f"a{layer}.h{head}"] = z[0, 0] @ weight.T
        outputs |= written
        outputs[f"m{layer}"] = block.mlp(block.post_attention_layernorm(read(f"m{layer}")))
    logits = net.lm_head(body.norm(read("logits")))[-1]
    return logits[CAT] - logits[DOG], outputs


@torch.no_grad()
def fill_of(net, options):
    if options["method"] == "zero":
        return None
    runs = [by_hand(net, row[options.get("source", "text")])[1] for row in REFERENCES]
    return {name: sum(run[name].mean(0) for run in runs) / len(runs) for name in runs[0]}


def scored(model, probe, data=DATA, **more):
    stages = {"score": {"use": "forward", "split": "test", "probes": [probe]}}
    return pk.run({"model": model, "data": data, "stages": stages} | more)


METHODS = [{"method": "zero"}, {"method": "mean"}]
OF_TWINS = {"method": "mean", "source": "twin"}


@pytest.mark.parametrize("options", [*METHODS, pytest.param(OF_TWINS, marks=pytest.mark.slow)])
def test_edge_scores_are_the_slopes_toward_zeros_or_means(options):
    model = tiny.model("llama")
    fill = fill_of(model.module, options)
    cuts = defaultdict(lambda: torch.zeros((), requires_grad=True))
    for text in tiny.TEXTS:
        by_hand(model.module, text, lambda *edge: 1 - cuts[edge], fill)[0].backward()
    scores = scored(model, {"use": "edge_attribution"} | options).artifact("edges")
    found = {(sender, receiver): value for sender, receiver, value in ranked(scores)}
    expected = {edge: cut.grad.item() / len(EXAMPLES) for edge, cut in cuts.items()}
    assert found == pytest.approx(expected, abs=1e-4)
    assert options["method"] in draw_circuit(scores, [3]).caption


@pytest.mark.parametrize("options", METHODS)
@pytest.mark.parametrize(
    "top", [12, *(pytest.param(n, marks=pytest.mark.slow) for n in (0, 60, 1000))]
)
def test_a_circuits_other_edges_carry_zeros_or_means(options, top):
    model = tiny.model("llama")
    scores = score_edges(model, EXAMPLES, method="zero")
    edges, fill = {edge[:2] for edge in ranked(scores, top)}, fill_of(model.module, options)
    expected = [by_hand(model.module, text, lambda *e: e in edges, fill)[0] for text in tiny.TEXTS]
    circuit = pk.intervention("circuit", scores=scores, top=top, **options)
    for gradients in (False, True):
        with torch.set_grad_enabled(gradients), model.intervene(circuit, data=DATA):
            found = METRIC(model, EXAMPLES)
        torch.testing.assert_close(found, torch.stack(expected), atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_head_with_no_kept_input_reads_zeros_and_not_the_rounding_of_a_large_stream():
    model = tiny.model("llama")
    for layer in model.module.model.layers:
        layer.mlp.down_proj.weight *= 1000
    edges = ["input->a0.h0<v>", "input->a1.h1<v>", "input->m0", "input->m1", "a2.h0->logits"]
    with model.intervene(pk.intervention("circuit", method="zero", edges=edges)):
        assert model.logits(EXAMPLES[2:]).abs().max() == 0


@pytest.mark.slow
@pytest.mark.parametrize("method", ["zero", "mean"])
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
@torch.no_grad()
def test_an_empty_circuit_is_every_part_ablated_and_keeps_biases_and_edits(family, method):
    model = tiny.model(family)
    for name, parameter in model.named_parameters():
        if name.endswith("attn.c_proj.bias"):
            parameter += torch.linspace(-1, 1, tiny.WIDTH)
    sites = ["blocks.0.hook_resid_pre", "blocks.*.attn.hook_z", "blocks.*.hook_mlp_out"]
    pushed = pk.intervention(
        lambda x, _: x + torch.arange(24) / 99, site="blocks.1.hook_resid_post"
    )
    ablated = [pk.intervention("ablate", site=sites, method=method, positions="prompt")]
    with model.intervene(pushed, *ablated, data=DATA):
        expected = METRIC(model, EXAMPLES)
    with model.intervene(pushed, pk.intervention("circuit", top=0, method=method), data=DATA):
        torch.testing.assert_close(METRIC(model, EXAMPLES), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["zero", "mean"])
def test_attribution_estimates_an_ablation_and_verifies_it_by_one(method):
    model = tiny.model("llama")
    projection, seen = model.module.model.layers[1].self_attn.o_proj, []

    def run(text, change=lambda z: z):
        def hook(_, inputs):
            seen.append(inputs[0])
            return change(inputs[0])

        with projection.register_forward_pre_hook(hook):
            logits = model.module(tiny.ids(text)).logits[0, -1]
        return logits[CAT] - logits[DOG], seen.pop()

    fill = sum(run(row["text"])[1][0, -2:].mean(0) for row in REFERENCES).detach() / 2
    fill, expected = fill * (method == "mean"), 0
    for text in tiny.TEXTS:
        value, z = run(text)
        expected += ((fill - z) * torch.autograd.grad(value, z)[0])[0, -2:].detach() / 3
    probe = {"use": "attribution", "site": "blocks.1.attn.hook_z", "method": method, "verify": 1}
    result = scored(model, probe | {"by": ["position", "head", "unit"], "positions": [-2, -1]})
    [found] = result.artifact("attribution").values()
    torch.testing.assert_close(found.flatten(1), expected, atol=1e-5, rtol=0)
    position, unit = divmod(int(expected.abs().argmax()), 32)

    def ablate(z):
        z = z.clone()
        z[0, position - 2, unit] = fill[unit]
        return z

    effects = [(run(text, ablate)[0] - run(text)[0]).item() for text in tiny.TEXTS]
    rows = result.rows("patching_effect").sort_values("example")
    assert rows["value"].tolist() == pytest.approx(effects, abs=1e-5)


def test_a_probes_means_are_those_of_the_unedited_model():
    model, site = tiny.model("llama"), "blocks.2.hook_mlp_out"
    probe = {"use": "attribution", "site": site, "method": "mean"}
    edits = [{"use": "scale", "site": site, "factor": 0}]
    found = scored(model, probe, interventions=edits).rows("attribution").sort_values("example")
    mean, expected = fill_of(model.module, {"method": "mean"})["m2"], []
    for text in tiny.TEXTS:
        share = torch.zeros((), requires_grad=True)
        mlp = model.module.model.layers[2].mlp
        with mlp.register_forward_hook(lambda _, __, y, share=share: 0 * y + share * mean):
            by_hand(model.module, text)[0].backward()
        expected.append(share.grad.item())
    assert found["value"].tolist() == pytest.approx(expected, abs=1e-5)


def reads(part, receiver):
    """Two heads share each key and value."""
    if ".h" not in part:
        return part == receiver
    layer, head = part.split(".h")
    return receiver in (f"{part}<q>", *(f"{layer}.h{int(head) // 2}<{role}>" for role in "kv"))


@pytest.mark.parametrize("rank", ["absolute", pytest.param("helpful", marks=pytest.mark.slow)])
@torch.no_grad()
def test_a_grown_circuit_takes_the_best_edge_into_a_reached_part_each_time(rank):
    model = tiny.model("llama")
    scores = score_edges(model, EXAMPLES, source="twin")
    left = {(s, r): v if rank == "helpful" else -abs(v) for s, r, v in ranked(scores)}
    best, kept, compared = sorted(left, key=left.get), [], 0
    while compared < 3:
        parts = {"logits"} | {sender for sender, _ in kept}
        kept.append(min((e for e in left if any(reads(p, e[1]) for p in parts)), key=left.get))
        del left[kept[-1]]
        top = len(kept)
        if set(kept) == set(best[:top]):
            continue
        compared += 1
        expected = [
            by_hand(model.module, text, lambda *e: e in kept, by_hand(model.module, twin)[1])[0]
            for text, twin in zip(tiny.TEXTS, tiny.PAIRED, strict=True)
        ]
        options = {"source": "twin", "scores": scores, "rank": rank, "top": top, "grow": True}
        with model.intervene(pk.intervention("circuit", **options)):
            found = METRIC(model, EXAMPLES)
        torch.testing.assert_close(found, torch.stack(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("size", "count"), [({"top": 9}, 9), ({"share": 1}, 190), ({"top": 0}, 0)])
def test_the_control_of_a_grown_circuit_is_grown_too(size, count):
    model = tiny.model("llama")
    names = score_edges(model, EXAMPLES[:1], source="twin")
    control = pk.intervention("circuit", source="twin", random=0, grow=True, **size)
    cut = control.build(model, pk.Data({}), torch.Generator().manual_seed(0)).cut
    pairs = (names["exists"] & (cut.T == 0)).nonzero().tolist()
    kept = [(names.about["senders"][s], names.about["receivers"][r]) for s, r in pairs]
    parts = {"logits"} | {sender for sender, _ in kept}
    assert len(kept) == count
    assert all(any(reads(part, receiver) for part in parts) for _, receiver in kept)


@pytest.mark.slow
@pytest.mark.parametrize("options", METHODS)
def test_an_ablated_circuit_does_not_depend_on_batch_mates_padding_or_the_cache(options):
    circuit = pk.intervention("circuit", share=0.5, random=0, grow=True, **options)
    pk.testing.check_invariance(tiny.model("llama"), tiny.TEXTS, circuit, data=DATA)


def test_what_would_give_no_meaningful_number_is_refused():
    model = tiny.model("llama")
    for options, message in [
        ({}, "give `source`, or in its place"),
        ({"method": "zero", "source": "twin"}, "not both"),
        ({"method": "mean", "steps": 5}, "no such source"),
        ({"method": "mean", "split": "other"}, 'no split "other"'),
    ]:
        with pytest.raises(pk.InputError, match=message):
            scored(model, {"use": "edge_attribution"} | options)
    with pytest.raises(pk.InputError, match="Use another metric, or `source`"):
        score_edges(model, EXAMPLES, method="zero", metric="kl")
    with pytest.raises(pk.InputError, match="`grow` chooses the edges"):
        pk.intervention("circuit", source="twin", edges="m0->logits", grow=True)
    empty = pk.intervention("circuit", method="zero", top=0)
    with pytest.raises(pk.InputError, match="half precision"), model.bfloat16().intervene(empty):
        model(EXAMPLES)
