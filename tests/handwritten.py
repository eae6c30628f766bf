"""Tiny language models as users write them, which know nothing of probekit or transformers."""

import torch
from torch import nn

from tiny import HEADS, VOCABULARY, WIDTH

SIZE = len(VOCABULARY)


def drawn(make, *args):
    """In eval mode, with the same weights each time."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return make(*args).eval()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        pattern = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(later, -torch.inf).softmax(-1)
        return self.out((pattern @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.attn, self.ln_2 = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 40), nn.GELU(), nn.Linear(40, WIDTH))

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    """It has learnt positions, and takes no mask, cache or embeddings."""

    def __init__(self):
        super().__init__()
        self.embed, self.places = nn.Embedding(SIZE, WIDTH), nn.Embedding(64, WIDTH)
        self.h = nn.Sequential(Block(), Block())
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, SIZE)

    def forward(self, idx):
        x = self.embed(idx) + self.places(torch.arange(idx.shape[1]))
        return self.head(self.norm(self.h(x)))


class LSTM(nn.Module):
    """It reads `[time, batch]` ids, and returns its last state beside the logits."""

    def __init__(self):
        super().__init__()
        self.embed, self.lower = nn.Embedding(SIZE, WIDTH), nn.LSTM(WIDTH, WIDTH)
        self.between, self.upper = nn.Linear(WIDTH, WIDTH), nn.LSTM(WIDTH, WIDTH, num_layers=2)
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, SIZE)

    def forward(self, ids, state=(None, None)):
        x, lower = self.lower(self.embed(ids), state[0])
        x, upper = self.upper(self.between(x), state[1])
        return self.head(self.norm(x)), (lower, upper)


def seen_at(module, side, run, time_first):
    """`[position, width]` of a module's input (0) or output (1), while `run` feeds one sequence."""
    seen = []
    with module.register_forward_hook(lambda _, args, y: seen.append((args[0], y)[side])):
        run()
    x = seen[0][0] if isinstance(seen[0], tuple) else seen[0]
    return x[:, 0] if time_first else x[0]
