"""A stage's options take effect or are refused, and a dtype's rounding does not reach its numbers."""

import pytest
import torch
from torch import nn

import probekit as pk
import tiny


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.inner = nn.Embedding.from_pretrained(torch.eye(8)), nn.Identity()

    def forward(self, ids, shift=0.0):
        return self.inner(self.embed(ids) + shift)


def level(cell):
    yield {"metric": "level", "value": cell.model(cell.examples).mean()}


def run(model, data, stage, **rest):
    return pk.run({"model": model, "data": data, "stages": {"s": stage}, "analyses": [], **rest})


def test_a_stages_inputs_reach_a_build_and_a_probe_that_does_not_pass_them_on():
    model = pk.wrap(Shifted())
    stage = {"use": "forward", "inputs": {"shift": "$shift"}, "probes": [level]}
    mean = {"use": "ablate", "method": "mean", "site": "inner"}
    arms = {"plain": {}, "mean": {"interventions": [mean]}}
    rows = run(model, [{"ids": [1, 2]}], stage, arms=arms, axes={"shift": [10, 20]}).rows("level")
    assert rows.value.tolist() == pytest.approx((rows["shift"] + 1 / 8).tolist())
    assert len(rows) == 4 and model([[1, 2]]).mean() == 1 / 8


def test_a_later_stage_is_not_shared_by_cells_whose_means_were_built_with_other_inputs():
    stages = {
        "first": {"use": "forward", "inputs": {"shift": "$shift"}, "probes": [level]},
        "second": {"use": "forward", "probes": [level]},
    }
    recipe = {"model": Shifted(), "data": [{"ids": [1, 2]}], "stages": stages, "analyses": []}
    recipe |= {"interventions": [{"use": "ablate", "method": "mean", "site": "inner"}]}
    rows = pk.run(recipe | {"axes": {"shift": [10, 20]}}).rows("level", stage="second")
    assert rows.value.tolist() == pytest.approx([10.125, 20.125])


@pytest.mark.parametrize("positions", ["all", "generated", "2:"])
def test_a_probe_that_would_miss_the_output_of_its_stage_is_refused(positions):
    stage = {"use": "generate", "probes": [{"use": "kl", "positions": positions}]}
    with pytest.raises(pk.InputError, match="none of the output"):
        run(tiny.model(), tiny.TEXTS, stage)


def test_exact_match_scores_the_outputs_of_its_stage():
    model, ids = tiny.model(), tiny.ids(tiny.TEXTS[0])
    own = model.module.generate(ids, max_new_tokens=2)[0, -2:]
    rows = [{"text": tiny.TEXTS[0], "reference": model.tokenizer.decode(own)}]
    stage = {"use": "generate", "max_new_tokens": 2, "probes": ["exact_match"]}
    assert run(model, rows, stage).rows("exact_match").value.item() == 1
    with pytest.raises(pk.InputError, match="Give `stop` to the stage"):
        run(model, rows, stage | {"probes": [{"use": "exact_match", "stop": "."}]})


@pytest.mark.parametrize("watched", [False, True])
def test_logits_near_minus_100_are_not_rounded_to_bfloat16(watched):
    net = tiny.module(tie_word_embeddings=False)
    with torch.no_grad():
        net.lm_head.weight[:, 0] = 1
        net.transformer.ln_f.weight[0], net.transformer.ln_f.bias[0] = 0, -100
    net.bfloat16()
    hidden = net.transformer(tiny.ids(tiny.TEXTS[0])).last_hidden_state[0, -1]
    logits = net.lm_head.weight.double() @ hidden.double()
    if watched:
        net.lm_head.register_forward_hook(lambda *_: None)
    rows = [{"text": tiny.TEXTS[0], "answer": " cat", "distractor": " dog"}]
    probes = ["logit_diff", "probability", {"use": "logit_lens", "answer": "answer"}]
    for probe, metric, expected in zip(
        probes,
        ("logit_diff", "prob", "lens_log_prob"),
        (logits[7] - logits[8], logits.softmax(0)[7], logits.log_softmax(0)[7]),
        strict=True,
    ):
        result = run(pk.wrap(net, tiny.tokenizer()), rows, {"use": "forward", "probes": [probe]})
        assert result.rows(metric).value.iloc[-1] == pytest.approx(expected.item(), abs=1e-3)


def test_coarse_logits_of_a_head_that_cannot_be_reached_are_refused():
    model, rows = pk.wrap(Shifted().bfloat16()), [{"ids": [1], "answer": 1, "distractor": 2}]
    assert pk.Metric(use="logit_diff")(model, rows).item() == 1
    with pytest.raises(pk.InputError, match="float32"):
        pk.Metric(use="logit_diff")(model, rows, shift=100.0)
