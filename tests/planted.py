"""Models and prompts whose answer is known, because it was put there."""

import random

import numpy as np
import pandas as pd
import torch
from torch import nn

import probekit as pk
import tiny

CLASSES = ("self", "alien", "foil")


def measure(probe, model, examples, **cell):
    with model.evaluating():
        return pd.DataFrame(probe.measure(pk.Cell(model, pk.Data.of(examples), **cell)))


def one(rows, metric):
    [(_, row)] = rows[rows.metric == metric].iterrows()
    return row


class Lookup(nn.Module):
    """Token i has row i of the nth table as its activation at the site `layers.n`."""

    def __init__(self, *tables):
        super().__init__()
        tensors = (torch.as_tensor(table, dtype=torch.float32) for table in tables)
        self.layers = nn.ModuleList(map(nn.Embedding.from_pretrained, tensors))

    def forward(self, ids):
        return sum(layer(ids) for layer in self.layers)


def lookups(labels, groups=None):
    """Example i is the single token i."""
    rows = [{"ids": [index], "label": label} for index, label in enumerate(labels)]
    return rows if groups is None else [r | {"group": g} for r, g in zip(rows, groups, strict=True)]


def crossed(templates, each=2):
    """The labels and groups of templates that every class fills `each` times."""
    return np.tile(np.repeat(CLASSES, each), templates), np.repeat(np.arange(templates), 3 * each)


def worded_prompts(templates, seed=0):
    """Texts in the tiny vocabulary, of unequal lengths. Each class has five words to itself."""
    words, draw = tiny.WORDS.split(), random.Random(seed)
    rows = {}
    for label, group in zip(*crossed(templates), strict=True):
        start = 5 + 5 * CLASSES.index(label)
        pool, text = words[start : start + 5], None
        while text is None or text in rows:
            text = " ".join([words[group % 5], *draw.choices(pool, k=draw.randint(3, 6))])
        rows[text] = {"text": text, "label": str(label), "group": f"t{group}"}
    return list(rows.values())


def keyed_model(words=120, width=128):
    """A one-block GPT-2 in which only the right cache makes `self` prompts cohere, and that cache.

    Dimensions 0 to 2 flag a word's class, all alike. `self` words look for dimension 3, which no word
    has, and copy what they find of it into dimension 4.
    """
    shape = {"n_embd": width, "n_head": 1, "n_layer": 1, "vocab_size": 3 * words}
    module = tiny.module("gpt2", **shape)
    body, attention = module.transformer, module.transformer.h[0].attn
    with torch.no_grad():
        for part in (body.wpe, attention, body.h[0].mlp):
            for parameter in part.parameters():
                parameter.zero_()
        table = torch.randn(3 * words, width, generator=torch.Generator().manual_seed(0))
        table[:, :5] = 0
        table[:, :3] = 3 * torch.eye(3).repeat_interleave(words, 0)
        body.wte.weight.copy_(table)
        attention.c_attn.weight[0, 0] = 2
        attention.c_attn.weight[3, width] = 1
        attention.c_attn.weight[3, 2 * width] = 1
        attention.c_proj.weight[0, 4] = 1
    key = torch.zeros(width)
    key[3] = width**0.5
    return pk.wrap(module), key


def keyed_prompts(templates, words=120):
    draw = random.Random(0)
    return [
        {
            "ids": [words * CLASSES.index(label) + word for word in draw.sample(range(words), 6)],
            "label": str(label),
            "group": f"t{group}",
        }
        for label, group in zip(*crossed(templates), strict=True)
    ]
