"""A module may be told of padding under any name and in any of the usual forms."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import probekit as pk
import tiny
from handwritten import SIZE, drawn

IDS = torch.tensor([[5, 6, 0, 0], [7, 8, 9, 10]])
REAL, ROWS = IDS > 0, [[5, 6], [7, 8, 9, 10]]
LAST = pk.intervention("scale", site="embed", factor=-1, positions=-1)


class Mean(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(SIZE, 8), nn.Linear(8, 2)

    def pooled(self, ids, real):
        return self.head((self.embed(ids) * real[..., None]).sum(1) / real.sum(1, keepdim=True))

    def by_hand(self, change):
        return torch.stack([self.head(change(self.embed(torch.tensor(r))).mean(0)) for r in ROWS])


class Mask(Mean):
    def forward(self, ids, mask):
        return self.pooled(ids, mask)


class Optional(Mean):
    def forward(self, ids, pads=None):
        return self.pooled(ids, torch.ones_like(ids) if pads is None else ~pads)


class Skip(Mean):
    def forward(self, ids, skip):
        return self.pooled(ids, 1 - skip)


class Sizes(Mean):
    def forward(self, ids, n):
        return self.pooled(ids, torch.arange(ids.shape[1]) < torch.as_tensor(n)[:, None])


class Additive(Mean):
    def forward(self, ids, mask):
        return self.pooled(ids, mask.exp())


class Segments(Mean):
    def forward(self, ids, second):
        return self.head((self.embed(ids) + second[..., None]).mean(1))


TOLD = [
    (Mask, REAL),
    (Mask, REAL.float()),
    (Optional, ~REAL),
    (Skip, (~REAL).long()),
    (Sizes, REAL.sum(1)),
    (Sizes, [2, 4]),
]


def last_flipped(x):
    return torch.cat([x[:-1], -x[-1:]])


@pytest.mark.parametrize(("make", "told"), TOLD)
def test_the_last_position_is_each_rows_last_real_token(make, told):
    net = drawn(make)
    model, expected = pk.wrap(net), net.by_hand(last_flipped)
    with model.intervene(LAST):
        assert_close(net(IDS, told), expected)
        assert_close(model(ROWS), expected)


@pytest.mark.parametrize(("make", "told"), TOLD)
def test_it_makes_room_for_a_prefix(make, told):
    net = drawn(make)
    model, soft = pk.wrap(net, tiny.tokenizer()), net.embed(tiny.ids("big dog"))[0]
    expected = net.by_hand(lambda x: torch.cat([soft, x]))
    with model.intervene(pk.intervention("cache_swap", content={"texts": "big dog"}, tokens=2)):
        assert_close(net(IDS, told), expected)
        assert_close(model(ROWS), expected)


def test_lengths_under_a_name_that_says_nothing_are_followed():
    class Upto(Sizes):
        def forward(self, ids, upto):
            return super().forward(ids, upto)

    net = drawn(Upto)
    expected = net.by_hand(last_flipped)
    with pk.wrap(net).intervene(LAST):
        assert_close(net(IDS, REAL.sum(1)), expected)


def test_padding_on_the_left_is_followed():
    net, ids = drawn(Mask), torch.tensor([[0, 0, 5, 6], ROWS[1]])
    expected = net.by_hand(lambda x: torch.cat([-x[:1], x[1:]]))
    with pk.wrap(net).intervene(pk.intervention("scale", site="embed", factor=-1, positions=0)):
        assert_close(net(ids, ids > 0), expected)


def test_zeros_and_ones_that_hide_nothing_are_no_padding():
    net = drawn(Segments)
    expected = net.head((last_flipped(net.embed(IDS.T)) + REAL.T[..., None]).mean(0))
    with pk.wrap(net).intervene(LAST):
        assert_close(net(IDS, REAL), expected)


@pytest.mark.parametrize(
    ("make", "told"), [(Additive, REAL.log()), (Mask, torch.tensor([[1, 0, 1, 1], [1, 1, 1, 1]]))]
)
def test_positions_are_refused_beside_a_mask_that_is_not_understood(make, told):
    net = drawn(make)
    with (
        pytest.raises(pk.InputError, match=r"`mask`.*attention_mask"),
        pk.wrap(net).intervene(LAST),
    ):
        net(IDS, told)
