"""A model with none of torch's time-first layers shows its layout by which tokens affect which."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import probekit as pk
from handwritten import SIZE, drawn

SQUARE = torch.tensor([[5, 6, 7], [8, 9, 10], [11, 12, 13]])
WIDE = torch.tensor([[5, 6, 7, 14], [8, 9, 10, 5]])


class Scan(nn.Module):
    """A recurrence over `[time, batch, width]`."""

    def __init__(self):
        super().__init__()
        self.step = nn.Linear(8, 8)

    def forward(self, x):
        states = [torch.zeros_like(x[0])]
        for token in x:
            states.append((token + self.step(states[-1])).tanh())
        return torch.stack(states[1:])


class Net(nn.Module):
    """`run(self, ids)` is its forward pass."""

    def __init__(self, run):
        super().__init__()
        self.run, self.embed, self.head = run, nn.Embedding(SIZE, 8), nn.Linear(8, SIZE)
        self.scan, self.norm = Scan(), nn.BatchNorm1d(8)
        self.places = nn.Parameter(torch.randn(9, 8))

    def forward(self, ids):
        return self.run(self, ids)


class OneHot(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.scan, self.head = nn.Linear(SIZE, 8), Scan(), nn.Linear(8, SIZE)

    def forward(self, ids):
        return self.head(self.scan(self.embed(F.one_hot(ids, SIZE).float())))


def time_first(net, ids):
    return net.head(net.scan(net.embed(ids)))


def turned_inside(net, ids):
    return time_first(net, ids.T).transpose(0, 1)


def centred(x):
    """Over the whole batch, so that every token affects every other."""
    return x - x.mean((0, 1))


def states_alone(net, row):
    return net.scan(net.embed(row[:, None]))[:, 0]


@pytest.mark.parametrize("ids", [SQUARE, WIDE])
@pytest.mark.parametrize(
    "run",
    [
        time_first,
        turned_inside,
        lambda net, ids: net.head(net.scan(net.embed(ids).transpose(0, 1)).transpose(0, 1)),
        lambda net, ids: time_first(net, ids.T),
        lambda net, ids: time_first(net, ids).flatten(0, 1),
        lambda net, ids: time_first(net, ids)[-1:],
    ],
)
def test_each_row_gets_the_states_and_logits_that_it_gets_alone(run, ids):
    net = drawn(Net, run)
    model, states = pk.wrap(net), torch.stack([states_alone(net, row) for row in ids])
    assert_close(model.activations(ids.tolist(), "scan")["scan"], states[:, -1])
    assert_close(model.logits(ids.tolist())[:, -1], net.head(states[:, -1]))


def test_a_model_without_a_table_is_tried_too():
    net = drawn(OneHot)
    assert_close(pk.wrap(net).logits(WIDE.tolist()), net(WIDE.T).transpose(0, 1))


def test_a_head_that_is_still_zero_does_not_hide_the_layout():
    net = drawn(Net, time_first)
    nn.init.zeros_(net.head.weight)
    found = pk.wrap(net).activations(SQUARE.tolist(), "scan")["scan"]
    assert_close(found, torch.stack([states_alone(net, row)[-1] for row in SQUARE]))


def test_training_takes_the_loss_along_time():
    net = drawn(Net, time_first)
    expected = F.cross_entropy(net(WIDE.T[:-1]).flatten(0, 1), WIDE.T[1:].flatten())
    stages = {"fit": {"use": "train", "steps": 1, "batch_size": 2}}
    result = pk.run({"model": net, "data": {"train": WIDE, "test": WIDE}, "stages": stages})
    assert result.rows("batch_loss")["value"].item() == pytest.approx(expected.item(), abs=1e-5)


def test_where_no_token_affects_another_only_an_embedding_of_positions_turns_the_ids():
    plain = drawn(Net, lambda net, ids: net.head(net.embed(ids)))
    with (model := pk.wrap(plain)).capture("embed", positions=-1) as acts:
        plain(SQUARE)
    assert_close(acts["embed"], plain.embed(SQUARE[:, -1:]))
    placed = drawn(Net, lambda net, ids: net.head(net.embed(ids) + net.places[: len(ids), None]))
    model = pk.wrap(placed)
    assert_close(model.logits(WIDE.tolist()), placed(WIDE.T).transpose(0, 1))


def with_a_memory(net, ids):
    net.calls = getattr(net, "calls", 0) + 1
    return time_first(net, ids) * net.calls


@pytest.mark.parametrize(
    "run",
    [
        lambda net, ids: net.head(net.norm(net.scan(net.embed(ids)).mT).mT),
        lambda net, ids: net.head(F.dropout(net.scan(net.embed(ids)), 0.3, training=True)),
        with_a_memory,
    ],
)
def test_batch_norm_dropout_and_a_kept_state_are_not_taken_for_mixed_rows(run):
    net = drawn(Net, run).train()
    found = pk.wrap(net).activations(SQUARE.tolist(), "scan")["scan"]
    assert_close(found, torch.stack([states_alone(net, row)[-1] for row in SQUARE]))


def test_rows_that_affect_each_other_after_time_was_mixed_are_measured_alone():
    net = drawn(Net, lambda net, ids: net.head(centred(net.scan(net.embed(ids.T)))).transpose(0, 1))
    found = pk.wrap(net).activations(SQUARE.tolist(), "head")["head"]
    assert_close(found, torch.stack([net(row[None])[0, -1] for row in SQUARE]))


def test_a_model_whose_tokens_meet_only_in_a_mean_needs_no_layout():
    net = drawn(Net, lambda net, ids: net.head(centred(net.embed(ids))))
    assert_close(pk.wrap(net).logits(WIDE.tolist()), net(WIDE))


def test_a_model_that_fits_no_layout_is_refused_until_it_states_one():
    net = drawn(Net, lambda net, ids: net.head(net.scan(centred(net.embed(ids)))))
    with pytest.raises(pk.InputError, match=r"both axes.*`batch_first = True`"):
        pk.wrap(net).logits(WIDE.tolist())
    net.batch_first = False
    assert_close(pk.wrap(net).logits(WIDE.tolist()), net(WIDE.T).transpose(0, 1))


def test_the_trial_is_made_once_and_writes_into_no_table():
    calls = []
    net = drawn(Net, lambda net, ids: calls.append(ids) or time_first(net, ids))
    net.embed.max_norm, before = 0.1, net.embed.weight.clone()
    model = pk.wrap(net)
    model.find_sites("scan")
    assert calls and torch.equal(net.embed.weight, before) and net.embed.max_norm == 0.1
    calls.clear()
    model.activations(WIDE.tolist(), "scan")
    model.logits(SQUARE.tolist())
    assert len(calls) == 2
