"""Plugins whose results are no function of one example alone, to stop and divide a stage with."""

import os

import torch
from torch import nn

import probekit as pk
import small
import tiny


class Counting(nn.Module):
    """From the first text of `late` tokens on, it counts its passes and adds their number."""

    def __init__(self, late):
        super().__init__()
        self.embed, self.head = nn.Embedding(len(tiny.VOCABULARY), 8), nn.Linear(8, 25)
        self.late, self.passes = late, 0

    def forward(self, ids):
        if self.passes or ids.shape[1] >= self.late:
            self.passes += 1
        return self.head(self.embed(ids) + self.passes / 10)


class Tiny(pk.Architecture):
    counts_from: int | None = None
    """A length of text, from which on the model has a state."""

    def load_tokenizer(self):
        return tiny.tokenizer()

    def create(self, data):
        return tiny.module("llama") if self.counts_from is None else Counting(self.counts_from)


class Logged(pk.Edit):
    """Logs each example that it sees, and its process."""

    def edit(self, x, context):
        if context.positions.eq(0).any():
            small.note(f"process {os.getpid()}")
            for name in context.examples.column("id"):
                small.note(f"example {name}")
        return x


class Steps(pk.Edit):
    """Logs each generated token that it sees."""

    def edit(self, x, context):
        for name in context.examples.column("id"):
            small.note(f"example {name}")
        return x


class Shaky(pk.Edit):
    """Draws from torch's global generator."""

    def edit(self, x, context):
        return x + torch.randn_like(x)


class Counts(pk.Edit):
    """Adds the number of its calls, which it keeps in what it has built."""

    def build(self, model, data, generator):
        return {}

    def edit(self, x, context):
        context.built["calls"] = context.built.get("calls", 0) + 1
        return x + context.built["calls"] / 10


class Paired(pk.Edit):
    count: int

    def edit(self, x, context):
        return x + torch.tensor(context.pair(range(self.count)))[:, None, None] / self.count


class Top(pk.Readout):
    def read(self, reading):
        yield {"metric": "top", "value": reading.logits[:, 0].amax(1)}


class Centred(pk.Combined):
    def parts(self, model, examples):
        return [Top()]

    def combine(self, model, examples, values):
        yield {"metric": "centred", "value": values[:, 0] - values.mean()}


class Length(pk.Probe):
    times: int = 1

    def measure(self, cell):
        small.note("probed")
        for output in cell.outputs:
            value = self.times * len(output["output_ids"])
            yield {"metric": "length", "value": value, "example": output["example"]}


def examples(count):
    """Of 2 to 7 words, in no order, each with a partner of its length."""
    words, draw = tiny.WORDS.split(), torch.Generator().manual_seed(0)

    def text(length):
        return " ".join(words[n] for n in torch.randint(len(words), (length,), generator=draw))

    lengths = [2 + 5 * n % 6 for n in range(count)]
    return [{"text": text(length), "other": text(length)} for length in lengths]
