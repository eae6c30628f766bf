"""Captures and gradients give each row what it gets alone, on every kind of model."""

import pytest
import torch

from matrix.subjects import KINDS, NEW_TOKENS, marked, subject

DECODERS = [kind for kind in KINDS if kind != "encoder"]


def require_start(padded, own):
    """`own` is the start of `padded`, and zeros follow it."""
    torch.testing.assert_close(padded[: len(own)], own, atol=2e-4, rtol=1e-3)
    assert own.any() and not padded[len(own) :].any()


@pytest.mark.parametrize("pool", [None, "mean", "last"])
@pytest.mark.parametrize("kind", marked(DECODERS))
def test_a_capture_of_generated_tokens(kind, pool):
    made = subject(kind)
    model, site, texts = made.in_python, made.name("<decoder>"), [r["text"] for r in made.rows()]
    lengths = [len(output.split()) for output in model.generate(texts, NEW_TOKENS)]
    texts = [
        *{length: text for text, length in zip(texts, lengths, strict=True) if length}.values()
    ]
    assert len(texts) > 2  # each ends at another step

    def captured(prompts):
        with model.capture(site, positions="generated", pool=pool) as found:
            model.generate(prompts, NEW_TOKENS)
        return found[site]

    for row, text in zip(captured(texts), texts, strict=True):
        require_start(row, captured([text])[0])


@pytest.mark.parametrize("pool", [None, "mean", "last"])
@pytest.mark.parametrize("kind", marked(KINDS))
def test_activations_are_those_of_a_plain_hook(kind, pool):
    made = subject(kind)
    model, site, texts = made.in_python, made.name("<branch>"), [r["text"] for r in made.rows()]
    for row, text in zip(model.activations(texts, site, pool=pool)[site], texts, strict=True):
        with torch.no_grad():
            x = made.hooked(text, "<branch>")[0][0]
        require_start(row, {None: x, "mean": x.mean(0), "last": x[-1]}[pool])


@pytest.mark.parametrize("kind", marked(KINDS))
def test_gradients_of_the_last_logits_are_those_of_autograd(kind):
    made = subject(kind)
    model, site, texts = made.in_python, made.name("<branch>"), [r["text"] for r in made.rows()][:3]

    def metric(logits):
        return logits[:, -1, 7] - logits[:, -1, 8]

    for row, text in zip(model.gradients(texts, site, metric)[site], texts, strict=True):
        x, logits = made.hooked(text, "<branch>")
        require_start(row, torch.autograd.grad(metric(logits).sum(), x)[0][0])
