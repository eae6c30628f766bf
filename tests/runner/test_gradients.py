"""Gradients at sites equal those of hand-written hooks, and finite differences."""

from functools import partial
from itertools import product

import pytest
import torch
from torch import nn

import probekit as pk
import tiny

slow = partial(pytest.param, marks=pytest.mark.slow)
EXAMPLES = [
    {"text": text, "source": source, "answer": " cat", "distractor": " dog", "long": " cat sat on"}
    for text, source in zip(tiny.TEXTS, tiny.PAIRED, strict=True)
]
CAT, DOG = (tiny.VOCABULARY.index(word) for word in ("cat", "dog"))


def difference(logits):
    return logits[:, -1, CAT] - logits[:, -1, DOG]


def slope(model, site, direction, value):
    """By central differences, in float64."""

    def at(step):
        with model.intervene(pk.intervention(lambda x, _: x + step * direction, site=site)):
            return value().sum().item()

    with torch.no_grad():
        return (at(1e-3) - at(-1e-3)) / 2e-3


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_gradient_equals_a_hand_written_hook_and_leaves_nothing_behind(frozen, mode):
    model, ids, kept = tiny.model(), tiny.ids(tiny.TEXTS[0]), []
    with model.module.transformer.h[1].mlp.register_forward_hook(
        lambda *args: kept.append(args[2])
    ):
        [expected] = torch.autograd.grad(difference(model.module(ids).logits).sum(), kept)
    model.requires_grad_(not frozen).train()
    with mode():
        found = model.gradients(tiny.TEXTS[0], "blocks.1.hook_mlp_out", difference)
    torch.testing.assert_close(found["blocks.1.hook_mlp_out"], expected)
    assert model.module.training
    assert all(p.grad is None and p.requires_grad != frozen for p in model.parameters())


SITES = ["hook_resid_pre", "hook_resid_mid", "attn.hook_pattern", "attn.hook_z", "attn.hook_k"]
SITES += ["attn.hook_result", "hook_q_input", "hook_v_input", "hook_mlp_in", "mlp.hook_post[3,9]"]


CASES = product(["gpt2", "qwen3", "opt"], [None, "attn.hook_q", "hook_q_input", "hook_resid_mid"])
SAMPLE = [("gpt2", "hook_resid_mid"), ("qwen3", "hook_q_input"), ("opt", "attn.hook_q")]


@pytest.mark.parametrize(("family", "edited"), [c if c in SAMPLE else slow(*c) for c in CASES])
def test_gradients_at_every_kind_of_site_equal_finite_differences_under_an_edit(family, edited):
    smooth = {"activation_function": "gelu"} if family == "opt" else {}
    model, metric = tiny.model(family, **smooth).double(), pk.Metric(use="logit_diff")
    sites = [f"blocks.1.{name}" for name in SITES]
    edit = pk.intervention("scale", site=f"blocks.1.{edited}", factor=0.5, enabled=bool(edited))
    with model.intervene(edit):
        found = model.gradients(EXAMPLES, sites, metric)
        with model.capture(sites) as seen:
            model(EXAMPLES)
        for site in sites:
            assert found[site].shape == seen[site].shape
            direction = torch.randn(found[site].shape, generator=torch.Generator().manual_seed(0))
            expected = slope(model, site, direction, lambda: metric(model, EXAMPLES))
            assert float((found[site] * direction).sum()) == pytest.approx(expected, 5e-3, 2e-3)


def test_a_network_without_tokens_has_gradients_before_a_relu_that_works_in_place():
    model, images = tiny.convnet().double(), tiny.images().double()
    [found] = model.gradients(images, "1", lambda logits: logits[:, 2]).values()
    x = model.module[:2](images).detach().requires_grad_()
    [expected] = torch.autograd.grad(model.module[3:](x.relu())[:, 2].sum(), x)
    torch.testing.assert_close(found, expected)


def test_the_terms_of_long_answers_add_up_to_the_gradient_of_their_metric():
    model, site = tiny.model().double(), "blocks.0.hook_mlp_out"
    metric = pk.Metric(use="probability", answer="long", distractor="distractor", value="prob_diff")
    with pytest.raises(pk.InputError, match="takes 2 passes"):
        model.gradients(EXAMPLES, site, metric)
    found = sum(term.gradients(site)[site].sum((0, 1)) for term in metric.terms(model, EXAMPLES))
    direction = torch.linspace(-1, 1, tiny.WIDTH)
    expected = slope(model, site, direction, lambda: metric(model, EXAMPLES))
    assert float(found @ direction.double()) == pytest.approx(expected, rel=5e-3)


def test_what_has_no_gradient_says_why():
    model, site = tiny.model(), "blocks.0.hook_mlp_out"
    for metric, message in [
        (lambda logits: logits[:, -1].argmax(1).float(), "no gradient at these sites"),
        (lambda logits: logits[:, -1], "one value for each of 1 rows"),
        ("logit_diff", r"pk\.Metric"),
        (pk.Metric(use="probability", distractor="distractor"), "Name one in `value`"),
    ]:
        with pytest.raises(pk.InputError, match=message):
            model.gradients(EXAMPLES[:1], site, metric)
    with pytest.raises(pk.InputError, match="whole numbers"):
        model.gradients("the cat", "transformer.wte:input", difference)


class Margin(pk.Readout):
    def read(self, reading):
        yield {"metric": "margin", "value": difference(reading.logits)}


class Bias(pk.Edit):
    def build(self, model, data, generator):
        return nn.ParameterList([torch.zeros(tiny.WIDTH)])

    def edit(self, x, context):
        return x + context.built[0]


@pytest.mark.parametrize(("use", "sign"), [("maximise", 1), ("minimise", -1)])
def test_a_readout_of_ones_own_serves_as_probe_objective_and_target(use, sign):
    site = "blocks.2.hook_resid_post"
    model = tiny.model(attn_pdrop=0, resid_pdrop=0, embd_pdrop=0)
    gradient = model.gradients(EXAMPLES, site, pk.Metric(use=Margin))[site].sum((0, 1)) / 3
    fit = {"use": "train", "steps": 1, "objective": {"use": use, "metric": Margin}}
    fit["optimizers"] = [{"use": "sgd", "lr": 0.1, "parameters": "added.*"}]
    recipe = {"model": model, "data": EXAMPLES, "stages": {"fit": fit | {"probes": [Margin]}}}
    with pytest.warns(UserWarning, match="No split is held out"):
        rows = pk.run(recipe | {"interventions": [Bias(site=site)]}).rows("margin")
    with model.intervene(pk.intervention("add", site=site, vector=sign * 0.1 * gradient)):
        expected = [difference(model(text).logits).item() for text in tiny.TEXTS]
    assert rows["value"].tolist() == pytest.approx(expected, abs=1e-4)
