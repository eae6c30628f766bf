"""A small real language model with all that makes a fork hard, and plugins to watch it with."""

import os
import signal
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import probekit as pk
from probekit import kit

VOCABULARY = 24


class Net(nn.Module):
    """Dropout, running statistics and a tied head."""

    def __init__(self, dropout=0.1):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 16)
        self.norm = nn.BatchNorm1d(16)
        self.mlp = nn.Sequential(
            nn.Linear(16, 32), nn.GELU(), nn.Dropout(dropout), nn.Linear(32, 16)
        )
        self.head = nn.Linear(16, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.norm(self.embed(ids).flatten(0, 1)).unflatten(0, ids.shape)
        return self.head(x + self.mlp(x)) / 8


class SmallNet(pk.Architecture):
    dropout: float = 0.1

    def create(self, data):
        return Net(self.dropout)


def rows(count, salt=0):
    generator = torch.Generator().manual_seed(salt)
    return torch.randint(VOCABULARY, (count, 7), generator=generator)


class Tokens(pk.Dataset):
    count: int = 16
    path: Path | None = None
    """A file that holds a number, which decides the tokens."""

    def load(self, tokenizer, cache):
        salt = int(self.path.read_text()) if self.path else 0
        splits = {"train": rows(self.count, salt), "validation": rows(6, salt + 100)}
        return pk.Data({name: kit.TokenRows(each) for name, each in splits.items()})


class Jitter(pk.Edit):
    size: float = 0.5

    def edit(self, x, context):
        return x + self.size * torch.randn(x.shape, generator=context.generator)


class Gain(pk.Intervention):
    """Adds a trainable layer."""

    def build(self, model, data, generator):
        return nn.Linear(16, 16)

    def attach(self, hooks):
        hooks.edit("mlp", lambda x, context: context.built(x))


class Wipe(pk.Intervention):
    def attach(self, hooks):
        weight = hooks.model.find_parameters("mlp.0.weight")["mlp.0.weight"]
        hooks.overwrite(weight, torch.zeros_like(weight))


class Watch(pk.Probe):
    """The held-out loss, and sums that change with any bit of any weight."""

    def measure(self, cell):
        note(f"{cell.stage} {cell.step}")
        tokens = cell.examples.tokens()
        logits = cell.model(tokens[:, :-1])
        yield {"metric": "held_out", "value": F.cross_entropy(logits.mT, tokens[:, 1:])}
        for name, tensor in cell.model.module.state_dict().items():
            yield {"metric": "sum", "value": tensor.double().sum(), "tensor": name}


class Trap(pk.Analysis):
    def analyse(self, result):
        note("report")
        yield pk.Verdict("Reached", "the end")


def note(event):
    """Log an event. The file `trap` beside the log may name one, its count, and how to die there."""
    if not (name := os.environ.get("SMALL_LOG")):
        return
    log = Path(name)
    with log.open("a") as stream:
        stream.write(f"{event}\n")
    time.sleep(float(os.environ.get("SMALL_PAUSE", 0)))
    trap = log.with_name("trap")
    try:
        wanted, count, how = trap.read_text().split(",")
        if event != wanted or log.read_text().splitlines().count(event) < int(count):
            return
        if how != "always":
            trap.unlink()
    except FileNotFoundError:  # another worker has sprung it
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    victim = os.getppid() if how == "parent" else os.getpid()
    os.kill(victim, signal.SIGINT if how == "interrupt" else signal.SIGKILL)


def recipe(**changes):
    """4 steps a pass, for 3 passes."""
    optimizer = {"use": "adamw", "lr": 0.01, "warmup": 2, "schedule": "cosine"}
    fit = {
        "use": "train",
        "passes": 3,
        "batch_size": 4,
        "optimizers": [optimizer],
        "probes": [Watch],
    }
    return {"model": SmallNet, "data": Tokens, "stages": {"fit": fit}, "analyses": []} | changes


FILE_RECIPE = """
plugins: [small.py]
model: small_net
data: tokens
seeds: [0, 1]
stages:
  fit: {use: train, passes: 3, batch_size: 4, order: shuffle, every: 1, probes: [watch]}
  read: {use: forward, probes: [watch]}
arms:
  control: {}
  jitter:
    interventions:
      - {use: jitter, site: mlp, size: {sweep: [0.5, 1]}, after_passes: 1, during: fit}
  wipe:
    interventions: [{use: wipe, after_steps: 6, during: fit}]
analyses: [trap]
"""


def write_recipe(folder):
    """The same as files, for the command line."""
    (folder / "small.py").write_bytes(Path(__file__).read_bytes())
    (folder / "recipe.yaml").write_text(FILE_RECIPE)
    return folder / "recipe.yaml"
