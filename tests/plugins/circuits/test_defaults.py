"""Scores of a metric that has no slope at the text, and faithfulness on models of two sizes."""

import pytest
import torch

import probekit as pk
import tiny
from probekit_circuits import score_edges

PAIRS = [
    {"text": text, "twin": other, "answer": " cat", "distractor": " dog"}
    for text, other in zip(tiny.TEXTS, tiny.PAIRED, strict=True)
]


def test_kl_gets_integrated_gradients_by_default():
    net = tiny.module()
    own, other = (net.transformer.wte(tiny.ids(PAIRS[0][key])).detach() for key in ("text", "twin"))
    before = net(inputs_embeds=own).logits[0, -1].log_softmax(0).detach()
    path = (other + torch.arange(5)[:, None, None] / 5 * (own - other)).requires_grad_()
    kl = (before.exp() * (before - net(inputs_embeds=path).logits[:, -1].log_softmax(1))).sum()
    expected = ((other - own) * torch.autograd.grad(kl, path)[0].mean(0)).sum()
    scores = score_edges(pk.wrap(net, tiny.tokenizer()), PAIRS[:1], source="twin", metric="kl")
    assert scores["scores"][0].sum().item() == pytest.approx(expected.item(), rel=1e-3)


def test_a_gradient_of_kl_at_the_text_is_refused_unless_the_model_is_edited():
    model, options = tiny.model(), {"source": "twin", "metric": "kl"}
    with pytest.raises(pk.InputError, match="only rounding"):
        score_edges(model, PAIRS, steps=1, **options)
    probe = {"use": "attribution", "site": "blocks.0.hook_mlp_out"} | options
    edit = {"use": "ablate", "site": "blocks.1.hook_mlp_out"}
    arms = {"plain": {}, "edited": {"interventions": [edit]}}
    with pytest.warns(UserWarning, match="only rounding"):
        result = pk.run(
            {"model": model, "data": PAIRS, "stages": {"s": {"probes": [probe]}}, "arms": arms}
        )
    rows = result.rows("attribution")
    assert set(rows["arm"]) == {"edited"} and rows["value"].abs().max() > 1e-3


def test_faithfulness_divides_by_the_edges_of_each_series_own_model():
    kept = {"use": "circuit", "source": "twin", "scores": {"from": "score.edges"}}
    scoring = {"use": "edge_attribution", "source": "twin", "rows": 0}
    models = {"one": tiny.model(n_layer=1), "two": tiny.model(n_layer=2)}
    result = pk.run(
        {
            "model": {"sweep": models, "as": "size"},
            "data": {"train": PAIRS[1:], "test": PAIRS[:1]},
            "stages": {
                "score": {"use": "forward", "split": "train", "probes": [scoring]},
                "test": {"use": "forward", "probes": ["logit_diff"]},
            },
            "interventions": [kept | {"top": {"sweep": [1, 10]}}],
            "analyses": [{"use": "faithfulness", "metric": "logit_diff", "x": "top"}],
        }
    )
    areas = result.tables["Areas of the faithfulness curves"]
    # Into each block's 12 head inputs and its MLP, and into the logits.
    edges = [12 + 5 + 6, (12 + 5) + (12 * 6 + 10) + 11]
    assert areas["to share"].tolist() == pytest.approx([10 / count for count in edges])
