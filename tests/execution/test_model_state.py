"""Each cell gets what it would get alone on a fresh model, whatever the model keeps in itself."""

import copy
import os
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import probekit as pk

ROW = torch.tensor([[1, 2, 3, 4, 5]])


class Clock:
    __slots__ = ("ticks",)

    def __init__(self):
        self.ticks = 0


class Net(nn.Module):
    """Its output depends on its earlier calls in every way that Python offers."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.embed, self.head = nn.Embedding(8, 8), nn.Linear(8, 8)
        self.calls, self.seen, self.clock = 0, [], Clock()
        self.inner = SimpleNamespace(by_name={}, clock=self.clock, array=np.zeros(1))
        self.total, self.dice = torch.zeros(()), random.Random(0)
        self.generator = torch.Generator().manual_seed(0)
        self.register_buffer("count", torch.zeros(()), persistent=False)
        self.register_buffer("first", None)
        self.code = nn.Parameter(torch.zeros(()), requires_grad=False)

    def forward(self, ids):
        x = self.embed(ids)
        if self.first is None:
            self.first = self.embed.weight.detach().mean()
            self.register_buffer("late", torch.ones(()))
        if self.training:
            self.code.data += 0.1
        self.calls += 1
        self.seen.append((self.calls, self.embed.weight.detach().mean()))
        self.clock.ticks += 1
        self.inner.by_name[f"call {self.calls}"] = np.float32(1)
        self.inner.array += 1
        self.total += 1
        self.late *= 1.1
        self.count = self.count + 1
        counts = self.calls + self.inner.clock.ticks + len(self.inner.by_name) + self.inner.array[0]
        noise = self.dice.random() + torch.rand((), generator=self.generator)
        held = self.total + self.count + self.late + self.first + sum(m for _, m in self.seen)
        return self.head(x) * (counts + noise + held + self.code) / 30


def loss_of(net):
    return F.cross_entropy(net(ROW)[0, :-1], ROW[0, 1:])


def by_hand(steps):
    net = Net()
    optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(net).backward()
        optimizer.step()
    return loss_of(net.eval()).item()


def recipe(model, stages, **when):
    same = {"use": "scale", "site": "embed", "factor": 1, **when}
    arms = {
        "control": {},
        "same": {"interventions": [same]},
        "twice": {"interventions": [same] * 2},
    }
    data = [{"ids": ROW[0].tolist()}]
    return {"model": model, "data": data, "stages": stages, "arms": arms, "analyses": []}


READ = {"use": "forward", "probes": ["loss"]}
FIT = {"use": "train", "steps": 3, "every": 1, "probes": ["loss"]} | {
    "optimizers": [{"use": "sgd", "lr": 0.1}]
}


def losses(result, stage):
    rows = result.rows("loss")
    return rows[rows.stage == stage].groupby("arm")["value"].last().tolist()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("way", ["shared", "alone", "live"])
def test_forks_probes_and_later_stages_equal_a_plain_loop(way):
    net = Net()
    stages = {"before": READ, "fit": FIT, "between": READ, "more": FIT, "after": READ}
    written = recipe(net if way == "live" else Net, stages, after_steps=1, during=["fit", "more"])
    result = pk.run(written, share=way != "alone")
    for stage, steps in {"before": 0, "fit": 3, "between": 3, "more": 6, "after": 6}.items():
        assert losses(result, stage) == pytest.approx([by_hand(steps)] * 3, rel=1e-5), stage
    assert loss_of(net.eval()).item() == by_hand(0)


class Stops(pk.Probe):
    """Stands for Ctrl-C in the third step of the first run."""

    def measure(self, cell):
        if cell.step == 3 and os.environ.pop("STOP", None):
            raise KeyboardInterrupt
        yield {"metric": "went_on", "value": 1}


class Made(pk.Architecture):
    def create(self, data):
        return Net()


def test_a_resumed_run_equals_a_plain_loop(tmp_path, monkeypatch):
    monkeypatch.setenv("PROBEKIT_CHECKPOINT_SECONDS", "0")
    monkeypatch.setenv("STOP", "1")
    written = recipe(Made, {"fit": FIT | {"probes": ["loss", Stops]}}) | {"arms": {"control": {}}}
    with pytest.raises(KeyboardInterrupt):
        pk.run(written, tmp_path)
    assert list(tmp_path.rglob("*.partial"))
    assert losses(pk.run(written, tmp_path), "fit") == pytest.approx([by_hand(3)], rel=1e-5)


def test_cells_that_only_measure_do_not_see_each_other():
    with pytest.warns(UserWarning, match='one at a time.*the model changes "model.calls"'):
        result = pk.run(recipe(Net, {"read": READ}))
    assert losses(result, "read") == pytest.approx([by_hand(0)] * 3, rel=1e-5)


def test_a_search_for_sites_leaves_no_trace():
    net = Net().eval()
    pk.wrap(net).traits.site_names()
    assert loss_of(net).item() == by_hand(0)


def test_a_fork_in_python_brings_back_attributes():
    net = Net()
    loss_of(net)
    fork, expected = pk.wrap(net).fork(), loss_of(copy.deepcopy(net)).item()
    for _ in range(2):
        assert loss_of(net).item() == expected
        fork.restore()


class Keeps(Net):
    def forward(self, ids):
        self.rest = iter(range(3))
        return super().forward(ids)


def test_what_cannot_be_stored_is_refused_only_where_it_is_needed():
    written = recipe(Keeps, {"fit": FIT}, after_steps=1)
    with pytest.warns(UserWarning, match='3 of 3 cells failed.*"model.rest".*--no-share'):
        pk.run(written)
    assert losses(pk.run(written, share=False), "fit") == pytest.approx([by_hand(3)] * 3, rel=1e-5)


def test_a_lazy_layer_is_refused():
    written = recipe(lambda: nn.Sequential(nn.Embedding(8, 8), nn.LazyLinear(8)), {"read": READ})
    with pytest.warns(UserWarning, match="gets its values in the first pass"):
        pk.run(written | {"arms": {"control": {}}})
