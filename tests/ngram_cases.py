"""Small data and models for the n-gram tests, and the brute-force count that they check against."""

from collections import Counter

import pytest
import torch

import probekit as pk
from probekit import kit
from probekit_ngram.gpt import NgramGPT

VOCABULARY = 12
DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
    ),
]


def corpus(rows=48, length=10):
    """Skewed, so that there are unseen, rare and frequent contexts."""
    chance = (1 / torch.arange(1, VOCABULARY + 1)).expand(2 * rows, -1)
    generator = torch.Generator().manual_seed(0)
    train, validation = chance.multinomial(length + 1, True, generator=generator).chunk(2)
    splits = {"train": kit.TokenRows(train), "validation": kit.TokenRows(validation)}
    return pk.Data(splits, vocab_size=VOCABULARY)


def gpt(data, seed=0, **options):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return NgramGPT(**{"width": 16, "rows": 101} | options).place(data)


def tuples(row, order):
    padded = [-1] * (order - 1) + list(row)
    return [tuple(padded[t : t + order]) for t in range(len(row))]


def brute_count(rows, order):
    """Each row's last token is only a target."""
    return Counter(context for row in rows for context in tuples(row[:-1], order))


def brute_frequencies(data, ids, order):
    count = brute_count(data.split("train").tokens().tolist(), order)
    return torch.tensor([[count[c] for c in tuples(row, order)] for row in ids.tolist()])


def loss(module, tokens, reduction="mean"):
    logits = module(tokens[:, :-1]).transpose(1, 2)
    return torch.nn.functional.cross_entropy(logits, tokens[:, 1:], reduction=reduction)
