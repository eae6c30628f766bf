"""Sampling draws from the model's distribution, and changes no more than that does."""

import pytest
import torch
from scipy.stats import chisquare
from torch import nn

import probekit as pk

DRAWS = 6000


class Fixed(nn.Module):
    def __init__(self, logits):
        super().__init__()
        self.logits = logits

    def forward(self, ids):
        return self.logits.expand(*ids.shape, -1)


def drawn(logits, count, steps=1, **settings):
    made = pk.wrap(Fixed(logits)).generate_ids([[0]] * count, steps, seed=range(count), **settings)
    return torch.tensor([each.ids for each in made])


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, [0.1, 0.4, 0, 0.3, 0.2]),
        ({"temperature": 0.5}, [0.01, 0.16, 0, 0.09, 0.04]),
        ({"temperature": 1, "top_k": 2}, [0, 0.4, 0, 0.3, 0]),
        ({"temperature": 1, "top_p": 0.75}, [0, 0.4, 0, 0.3, 0.2]),
    ],
)
def test_pairs_of_tokens_come_as_often_as_independent_draws_would(settings, weights):
    tokens = drawn(torch.tensor([0.1, 0.4, 0, 0.3, 0.2]).log(), DRAWS, 2, **settings)
    p = torch.tensor(weights, dtype=torch.float64) / sum(weights)
    expected = DRAWS * torch.outer(p, p).flatten()
    counts = torch.bincount(tokens[:, 0] * 5 + tokens[:, 1], minlength=25)
    assert not counts[expected == 0].any()
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.001


def test_a_small_change_of_a_wide_distribution_changes_few_samples():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(5000, generator=generator)
    nudged = logits + 0.02 * torch.randn(5000, generator=generator)
    distance = (logits.softmax(0) - nudged.softmax(0)).abs().sum() / 2
    changed = drawn(logits, 2000, temperature=1) != drawn(nudged, 2000, temperature=1)
    assert 0 < changed.float().mean() < 3 * distance  # in expectation, at most twice it
