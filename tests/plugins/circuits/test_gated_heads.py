"""Attention whose heads are multiplied by gates before the output projection."""

import pytest
import torch
import transformers

import probekit as pk
import tiny
from probekit_circuits import score_edges
from probekit_circuits.edges import ranked

IDS, TWIN = tiny.ids(tiny.TEXTS[0]), tiny.ids(tiny.PAIRED[0])
PAIRS = [{"text": tiny.TEXTS[0], "twin": tiny.PAIRED[0], "answer": " cat", "distractor": " dog"}]
OWN = {"qwen3_5_text": {}, "afmoe": {"num_dense_layers": 2}}


def gated(kind):
    sizes = tiny.CONFIGS["llama"] | {"num_hidden_layers": 2, "vocab_size": len(tiny.VOCABULARY)}
    layers = {"layer_types": ["full_attention"] * 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **layers, **OWN[kind])
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("kind", OWN)
@torch.no_grad()
def test_ablating_a_head_zeroes_its_slice_before_the_projection(kind):
    net, kept = gated(kind), torch.arange(32) // 8 != 1
    with net.model.layers[1].self_attn.o_proj.register_forward_pre_hook(lambda _, x: x[0] * kept):
        expected = net(IDS).logits
    model = pk.wrap(net, tiny.tokenizer())
    with model.intervene(pk.intervention("ablate", site="blocks.1.attn.hook_z", heads=1)):
        torch.testing.assert_close(model.logits(IDS), expected)


@pytest.mark.parametrize("kind", OWN)
@pytest.mark.filterwarnings("ignore:In 2 layers the heads")
def test_the_edges_from_the_input_add_up_to_its_attribution(kind):
    net = gated(kind)
    own, other = (net.model.embed_tokens(ids).detach() for ids in (IDS, TWIN))
    logits = net(inputs_embeds=own.requires_grad_()).logits[0, -1]
    difference = logits[tiny.ids("cat")] - logits[tiny.ids("dog")]
    expected = ((other - own) * torch.autograd.grad(difference, own)[0]).sum()
    scores = score_edges(pk.wrap(net, tiny.tokenizer()), PAIRS, source="twin")
    assert scores["scores"][0].sum().item() == pytest.approx(expected.item(), rel=1e-3)
    assert ("a1.h2<q>" in scores.about["receivers"]) == (kind == "qwen3_5_text")


@torch.no_grad()
def test_an_edge_into_a_query_also_carries_that_heads_gate():
    net, outputs = gated("qwen3_5_text"), []
    first, second = net.model.layers
    with (
        first.mlp.register_forward_hook(lambda _, args, y: outputs.append(y)),
        first.register_forward_hook(lambda _, args, y: outputs.append(y)),
    ):
        net(IDS), net(TWIN)
    projection = second.self_attn.q_proj
    moved = projection(second.input_layernorm(outputs[1] + outputs[2] - outputs[0]))
    head = torch.arange(64) // 16 == 2
    with projection.register_forward_hook(lambda _, args, y: moved.where(head, y)):
        expected = net(IDS).logits
    model = pk.wrap(net, tiny.tokenizer())
    edges = [edge[:2] for edge in ranked(score_edges(model, PAIRS, source="twin"))]
    edges.remove(("m0", "a1.h2<q>"))
    for item in (
        pk.intervention("circuit", source="twin", edges=edges),
        pk.intervention("path_patch", source="twin", sender="m0", receiver="a1.h2<q>"),
    ):
        with model.intervene(item):
            torch.testing.assert_close(model.logits(PAIRS), expected, atol=1e-4, rtol=0)
