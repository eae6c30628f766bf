"""Masks and added tables on models that line their look-ups up with tokens in their own ways."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import probekit as pk
from ngram_cases import VOCABULARY, brute_count, brute_frequencies, corpus, tuples

DATA = corpus()
TOKENS = DATA.split("train").tokens()
HELD_OUT = DATA.split().tokens()
LIMIT = {1: 30, 2: 2, 3: 1}
"""By order, a threshold that masks some contexts and leaves some."""


def keys(ids, order=2, axis=-1):
    """A row for each context, without collisions."""
    padded = F.pad(ids.movedim(axis, -1), (order - 1, 0), value=VOCABULARY)
    rows = (padded.unfold(-1, order, 1) * 13 ** torch.arange(order)).sum(-1)
    return rows.movedim(-1, axis)


class Net(nn.Module):
    """`read(table, ids)` gives the vectors `[batch, position, ..., width]`, and those are kept."""

    def __init__(self, read, zero=False):
        super().__init__()
        self.table, self.head, self.read = nn.Embedding(4000, 4), nn.Linear(4, VOCABULARY), read
        if zero:
            nn.init.zeros_(self.table.weight)

    def forward(self, ids):
        self.vectors = self.read(self.table, ids)
        return self.head(self.vectors)

    def zeroed(self):
        return (self.vectors == 0).all(-1)


def rare(ids, order, threshold=None):
    return brute_frequencies(DATA, ids, order) <= (LIMIT[order] if threshold is None else threshold)


def mask(order=2, **options):
    stated = {"site": "table", "order": order, "threshold": LIMIT.get(order, 1)} | options
    return pk.intervention("mask_low", **stated)


def two_heads(ids):
    return torch.stack([keys(ids), keys(ids) + 200], -1)


SAME, TURNED = (lambda ids: ids), (lambda ids: ids.T)
LAYOUTS = {
    # How the model reads its table, what it is fed, and the positions that it looks up.
    "batch first": (lambda t, x: t(keys(x)), SAME, slice(None)),
    "time first": (lambda t, x: t(keys(x, axis=0)).transpose(0, 1), TURNED, slice(None)),
    "turned inside": (lambda t, x: t(keys(x).T).transpose(0, 1), SAME, slice(None)),
    "flattened": (lambda t, x: t(keys(x).flatten()).view(*x.shape, -1), SAME, slice(None)),
    "flattened by time": (
        lambda t, x: t(keys(x).T.flatten()).view(*x.T.shape, -1).transpose(0, 1),
        SAME,
        slice(None),
    ),
    "drops the last": (lambda t, x: t(keys(x[:, :-1])), SAME, slice(-1)),
    "time first, drops the last": (
        lambda t, x: t(keys(x[:-1], axis=0)).transpose(0, 1),
        TURNED,
        slice(-1),
    ),
    "whole contexts only": (lambda t, x: t(x[:, :-1] * 13 + x[:, 1:]), SAME, slice(1, None)),
    "heads last": (lambda t, x: t(two_heads(x)).sum(2), SAME, slice(None)),
    "heads first": (lambda t, x: t(two_heads(x).permute(2, 0, 1)).sum(0), SAME, slice(None)),
    "heads flattened": (
        lambda t, x: t(two_heads(x).flatten(1)).view(*x.shape, 2, -1).sum(2),
        SAME,
        slice(None),
    ),
    "read twice": (lambda t, x: t(keys(x)) + t(keys(x).T + 200).transpose(0, 1), SAME, slice(None)),
    "a loop over time": (
        lambda t, x: torch.stack([t(column) for column in keys(x).T], 1),
        SAME,
        slice(None),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_mask_zeroes_the_rare_contexts_however_the_model_lays_them_out(name):
    read, fed, positions = LAYOUTS[name]
    net = Net(read)
    with pk.wrap(net).intervene(mask(), data=DATA):
        for ids in (HELD_OUT[:8, :8], HELD_OUT[:5], HELD_OUT[:1, :3], HELD_OUT[:11]):
            net(fed(ids))
            assert torch.equal(net.zeroed(), rare(ids, 2)[:, positions])
    assert 0.1 < net.zeroed().float().mean() < 0.9


@pytest.mark.parametrize("only_flat", [True, False])
def test_flat_ids_are_one_sequence(only_flat):
    def read(table, ids):
        assert ids.ndim == 1 or not only_flat
        return table(keys(ids))

    net = Net(read)
    with pk.wrap(net).intervene(mask(), data=DATA):
        net(HELD_OUT[0])
    assert torch.equal(net.zeroed(), rare(HELD_OUT[:1], 2)[0])


@pytest.mark.parametrize("threshold", [2, len(TOKENS)])
def test_a_model_that_shifts_right_starts_each_sequence_with_the_same_context(threshold):
    net = Net(lambda t, x: t(keys(F.pad(x[:, :-1], (1, 0), value=VOCABULARY))))
    with pk.wrap(net).intervene(mask(threshold=threshold), data=DATA):
        net(HELD_OUT)
    assert torch.equal(net.zeroed()[:, 1:], rare(HELD_OUT[:, :-1], 2, threshold))
    assert (net.zeroed()[:, 0] == (threshold >= len(TOKENS))).all()


@pytest.mark.parametrize("at_once", [True, False])
def test_without_an_order_each_look_up_is_masked_by_its_own(at_once):
    def read(table, ids):
        rows = [keys(ids, 2), keys(ids, 3) + 200]
        return table(torch.stack(rows, -1)) if at_once else torch.stack([*map(table, rows)], 2)

    net = Net(read)
    with pk.wrap(net).intervene(mask(None), data=DATA):
        net(HELD_OUT)
    assert torch.equal(net.zeroed(), torch.stack([rare(HELD_OUT, n, 1) for n in (2, 3)], -1))
    with (
        pytest.raises(pk.InputError, match="order 2 and 3"),
        pk.wrap(net).intervene(mask(), data=DATA),
    ):
        pass


class Gated(nn.Module):
    """A table inside a module, whose result depends on every earlier token."""

    def __init__(self):
        super().__init__()
        self.rows, self.rnn = nn.Embedding(4000, 4), nn.GRU(4, 4, batch_first=True)

    def forward(self, ids):
        return self.rnn(self.rows(keys(ids, 3)))[0]


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.randn(4000, 4))

    def forward(self, ids):
        return self.rows[keys(ids, 3)]


@pytest.mark.parametrize("table", [None, Gated, Bare])
def test_the_order_is_found_and_a_wrong_one_refused(table):
    net = Net(lambda t, x: t(x) if table else t(keys(x, 3)))
    net.table = table() if table else net.table
    for order in (None, 3):
        with pk.wrap(net).intervene(mask(order), data=DATA):
            net(HELD_OUT)
        assert torch.equal(net.zeroed(), rare(HELD_OUT, 3))
    for order in (2, 4):
        wrong = pk.wrap(net).intervene(mask(order), data=DATA)
        with pytest.raises(pk.InputError, match="Give `order: 3`"), wrong:
            pass


def test_a_table_that_is_still_zero_is_verified_and_left_as_it_was():
    net = Net(lambda t, x: t(keys(x)), zero=True)
    with pk.wrap(net).intervene(mask(), data=DATA):
        net(TOKENS[:, :-1]).sum().backward()
    count = brute_count(TOKENS.tolist(), 2)
    rows = [keys(torch.tensor([t for t in context if t >= 0]))[-1] for context in count]
    assert net.table.weight.grad.any(1)[torch.stack(rows)].tolist() == [
        f > 2 for f in count.values()
    ]
    assert not net.table.weight.any()


@pytest.mark.parametrize(
    "read",
    [
        lambda t, x: t(x.roll(1, -1) * 13 + x),
        lambda t, x: t(keys(x[:, :].flatten())).view(*x.shape, -1),
        lambda t, x: t(keys(x, 3) // 169 * 13 + F.pad(x, (2, 0))[:, :-2]),
        lambda t, x: t(F.pad(x[:, 1:], (0, 1)) * 13 + x),
        lambda t, x: t(x.cumsum(-1)),
        lambda t, x: t(torch.ones_like(x).cumsum(-1)),
        lambda t, x: t(keys(x).unique()),
    ],
    ids=["rolled", "across rows", "skips", "ahead", "all so far", "positions", "unique"],
)
def test_look_ups_that_are_no_n_grams_are_refused(read):
    net = Net(read)
    refused = pytest.raises(pk.InputError, match=r"cannot tell which tokens|needs flat ids")
    with refused, pk.wrap(net).intervene(mask(), data=DATA):
        net(HELD_OUT)


@pytest.mark.parametrize(
    ("in_training", "message"),
    [
        (lambda t, x: t(keys(x[:, :-1])), "does not fit how it was read"),
        (lambda t, x: t(keys(F.pad(x[:, :-1], (1, 0)))), "looked up with other rows"),
        (lambda t, x: t(keys(x)) + t(keys(x)), "read more than the 1 times"),
    ],
)
def test_a_call_that_reads_otherwise_than_the_trial_is_refused(in_training, message):
    net = Net(lambda t, x: in_training(t, x) if t.training else t(keys(x)))
    with pytest.raises(pk.InputError, match=message), pk.wrap(net).intervene(mask(), data=DATA):
        net(HELD_OUT)


@pytest.mark.slow
def test_checkpointing_gives_the_plain_gradient_or_is_refused():
    def gradient(read, recomputed):
        torch.manual_seed(0)
        net = (
            Net(lambda t, x: checkpoint(read, t, x, use_reentrant=False))
            if recomputed
            else Net(read)
        )
        with pk.wrap(net).intervene(mask(), data=DATA):
            net(HELD_OUT[:11]).square().sum().backward()
        return net.table.weight.grad

    once, twice = LAYOUTS["turned inside"][0], LAYOUTS["read twice"][0]
    assert torch.equal(gradient(once, True), gradient(once, False))
    with pytest.raises(pk.InputError, match="gradient checkpointing"):
        gradient(twice, True)


class Cached(Net):
    """It keeps the tokens so far in its cache, and looks up only the new ones."""

    def __init__(self):
        super().__init__(None)

    def forward(self, ids, attention_mask=None, cache=None):
        whole = ids
        if cache is not None:
            whole = cache["ids"] = torch.cat([cache.get("ids", ids[:, :0]), ids], 1)
        return self.head(self.table(keys(whole)[:, -ids.shape[1] :]))


def test_decoding_with_and_without_a_cache_equals_a_hand_written_loop():
    torch.manual_seed(0)
    net, prompts = Cached(), [row[:n] for row, n in zip(HELD_OUT.tolist(), (3, 5, 3), strict=False)]
    expected = []
    for row in map(list, prompts):
        for _ in range(6):
            ids = torch.tensor([row])
            row.append(
                int(net.head(net.table(keys(ids)) * ~rare(ids, 2)[..., None])[0, -1].argmax())
            )
        expected.append(row[-6:])
    model = pk.wrap(net)
    assert model.generate_ids(prompts, 6) != expected
    with model.intervene(mask(), data=DATA):
        assert model.generate_ids(prompts, 6) == expected
        assert model.generate_ids(prompts, 6, cache=False) == expected
    with pytest.raises(pk.InputError, match="in a cache"), model.intervene(mask(), data=DATA):
        cache = {}
        net(HELD_OUT[:, :3], cache=cache)
        net(HELD_OUT[:, 3:4], cache=cache)


def test_contexts_start_after_padding_and_other_arguments_may_be_required():
    class Padded(Net):
        def forward(self, ids, attention_mask, labels):
            self.vectors = self.table(keys(ids.where(attention_mask.bool(), VOCABULARY)))
            return F.cross_entropy(self.head(self.vectors).mT, labels)

    net, real = Padded(None), torch.arange(11) >= torch.tensor([[0], [4], [9]])
    with pk.wrap(net).intervene(mask(), data=DATA):
        net(HELD_OUT[:3], real.long(), HELD_OUT[:3])
    for ids, kept, zeroed in zip(HELD_OUT, real, net.zeroed(), strict=False):
        assert torch.equal(zeroed[kept], rare(ids[kept][None], 2)[0])


def net_of(name):
    torch.manual_seed(0)
    return Net(LAYOUTS[name][0])


@pytest.mark.parametrize("name", ["batch first", "turned inside"])
def test_a_sweep_on_square_batches_equals_hand_written_masks(name):
    net, rows = net_of(name), HELD_OUT[:2, :7]  # three cells make a batch of 6 x 6
    sweep = {"use": "mask_low", "site": "table", "threshold": {"sweep": [0, 2, 8]}}
    result = pk.run(
        {
            "model": net,
            "data": {"train": TOKENS, "test": rows},
            "stages": {"read": {"use": "forward", "probes": ["loss"]}},
            "interventions": [sweep],
        }
    )
    got = result.metrics.query("metric == 'loss'").groupby("threshold").value.mean()
    for threshold, value in got.items():
        vectors = net.table(keys(rows[:, :-1])) * ~rare(rows[:, :-1], 2, threshold)[..., None]
        assert value == pytest.approx(F.cross_entropy(net.head(vectors).mT, rows[:, 1:]).item())
    assert len(set(got)) == 3


@pytest.mark.slow
def test_a_training_stage_equals_a_hand_written_loop(tmp_path):
    fit = {"use": "train", "passes": 2, "batch_size": len(TOKENS), "save_weights": True}
    result = pk.run(
        {
            "model": net_of("flattened by time"),
            "data": {"train": TOKENS, "test": HELD_OUT},
            "stages": {"fit": fit | {"optimizers": [{"use": "sgd", "lr": 1}], "probes": ["gap"]}},
            "interventions": [
                {"use": "mask_low", "site": "table", "threshold": 2, "after_passes": 1}
            ],
        },
        out=tmp_path / "run",
    )
    net, ids = net_of("batch first"), TOKENS[:, :-1]
    optimizer = torch.optim.SGD(net.parameters(), 1)
    for kept in (1, ~rare(ids, 2)[..., None]):
        optimizer.zero_grad()
        F.cross_entropy(net.head(net.table(keys(ids)) * kept).mT, TOKENS[:, 1:]).backward()
        optimizer.step()
    torch.testing.assert_close(result.weights(result.cells.cell[0]), dict(net.state_dict()))


class Recurrent(nn.Module):
    """Time first, with none of torch's layers that would say so."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 4), nn.Linear(4, VOCABULARY)

    def forward(self, ids):
        return self.head(self.embed(ids).cumsum(0))


def test_added_tables_and_their_masks_follow_a_time_first_model():
    net, ids = Recurrent(), HELD_OUT[:11]
    model, memory = pk.wrap(net), pk.intervention("ngram_memory", site="embed", rows=53, orders=2)
    with (
        model.intervene(memory),
        model.intervene(pk.intervention("mask_low", threshold=2), data=DATA),
    ):
        got = net(ids.T)
    rows = model.added["ngram_memory"].tables["2"](ids) * ~rare(ids, 2)[..., None]
    torch.testing.assert_close(got, net.head((net.embed(ids) + rows).cumsum(1)).transpose(0, 1))


@pytest.mark.parametrize(
    "make",
    [
        lambda: net_of("drops the last"),
        lambda: Net(lambda t, x: t(F.pad(x[:, :-1], (1, 0)))),
    ],
)
def test_the_gap_is_refused_where_logits_do_not_line_up_with_tokens(make):
    recipe = {"model": make(), "data": {"train": TOKENS, "test": HELD_OUT}}
    with pytest.warns(
        UserWarning, match=r"1 of 1 cells failed.*predicts the next token at each position"
    ):
        pk.run(recipe | {"stages": {"read": {"use": "forward", "probes": ["gap"]}}})


def test_input_ids_are_counted_without_their_padding():
    import datasets

    real = torch.arange(11) < torch.arange(len(TOKENS))[:, None] % 9 + 3
    batch = {"input_ids": TOKENS.where(real, 0), "attention_mask": real.long()}
    rows = [row[kept].tolist() for row, kept in zip(TOKENS, real, strict=True)]
    count = Counter(context for row in rows for context in tuples(row[:-1], 2))
    expected = [[count[c] <= 2 for c in tuples(row, 2)] for row in HELD_OUT.tolist()]
    table, net = datasets.Dataset.from_dict(batch), net_of("batch first")
    net.context_length = 10  # a row's last token is only a target
    with_text = table.add_column("text", ["a"] * len(table))
    for data in (batch, table, table.with_format("torch"), {"train": table}, with_text):
        with pk.wrap(net).intervene(mask(), data=data):
            net(HELD_OUT[:, :10])
        assert net.zeroed().tolist() == [row[:10] for row in expected]


class WithGru(Net):
    """Time first, by a layer that says so."""

    def __init__(self):
        super().__init__(lambda t, x: t(keys(x, axis=0)).transpose(0, 1))
        self.rnn = nn.GRU(4, 4)

    def forward(self, ids):
        self.vectors = self.read(self.table, ids)
        return self.head(self.rnn(self.vectors.transpose(0, 1))[0])


@pytest.mark.parametrize("make", [lambda: net_of("time first"), WithGru])
def test_a_time_first_model_needs_data_whose_axes_are_clear(make):
    net = make()
    model = pk.wrap(net)
    for data in (TOKENS.T, TOKENS.numpy(), {"train": TOKENS.T}):
        with pytest.raises(pk.InputError, match="which axis"), model.intervene(mask(), data=data):
            pass
    for data in (list(TOKENS), list(TOKENS.numpy()), TOKENS.tolist(), pk.Data({"train": TOKENS})):
        with model.intervene(mask(), data=data):
            net(HELD_OUT.T)
        assert torch.equal(net.zeroed(), rare(HELD_OUT, 2))


def test_token_tables_and_added_tables_of_a_time_first_model_need_that_too():
    memory = {"site": "embed", "rows": 53, "orders": 2}
    for items in (
        [mask(1, site="embed")],
        [pk.intervention("ngram_memory", **memory), pk.intervention("mask_low", threshold=2)],
        [pk.intervention("ngram_memory", collision_free=True, **memory)],
    ):
        block = pk.wrap(Recurrent()).intervene(*items, data=TOKENS.T)
        with pytest.raises(pk.InputError, match="which axis"), block:
            pass


def test_a_bag_is_masked_by_its_one_context_or_by_a_stated_order():
    def bag_of(rows):
        net = Net(lambda t, x: t(rows(x).view(-1, 2)).view(*x.shape, -1))
        net.table = nn.EmbeddingBag(4000, 4, mode="sum")
        net.tokens = nn.Embedding(VOCABULARY, 1)  # by which the wrapper knows a model of tokens
        return net

    mixed = bag_of(lambda x: torch.stack([keys(x, 2), keys(x, 3) + 200], -1))
    block = pk.wrap(mixed).intervene(mask(None), data=DATA)
    with pytest.raises(pk.InputError, match="pools the rows of different contexts"), block:
        pass
    for net, stated, order in (bag_of(two_heads), None, 2), (mixed, 3, 3):
        with pk.wrap(net).intervene(mask(stated), data=DATA):
            net(HELD_OUT)
        assert torch.equal(net.zeroed(), rare(HELD_OUT, order, 1))
