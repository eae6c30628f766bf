"""On a model that puts time before the batch, sites and the wrapper's outputs have the batch first."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import probekit as pk
import tiny
from handwritten import LSTM, SIZE, drawn

SQUARE = torch.tensor([[5, 6, 7], [8, 9, 10], [11, 12, 13]])
"""As many rows as tokens, so that no shape tells the two apart."""


class Transformer(nn.Module):
    """As torch's layers are by default. With `turns`, it takes and gives the batch first."""

    def __init__(self, turns):
        super().__init__()
        self.turns, self.embed, self.head = turns, nn.Embedding(SIZE, 8), nn.Linear(8, SIZE)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(8, 2, 16, 0.0, norm_first=True) for _ in range(2)
        )

    def forward(self, ids):
        x = self.embed(ids).transpose(0, 1) if self.turns else self.embed(ids)
        for layer in self.layers:
            x = layer(x, nn.Transformer.generate_square_subsequent_mask(len(x)))
        return self.head(x.transpose(0, 1) if self.turns else x)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(SIZE, 8), nn.GRU(8, 8), nn.Linear(8, 2)

    def forward(self, text, text_lengths):
        packed = pack_padded_sequence(self.embed(text), text_lengths, enforce_sorted=False)
        return self.head(self.rnn(packed)[1][0])


class Flat(LSTM):
    """As in torch's example of a language model, it requires a state and flattens its output."""

    def forward(self, ids, hidden):
        logits, hidden = super().forward(ids, hidden or (None, None))
        return logits.flatten(0, 1), hidden


def flip(site, **options):
    return pk.intervention("scale", site=site, factor=-1, **options)


def flipping_last(module):
    def hook(_, args, x):
        return torch.cat([x[:-1], -x[-1:]])

    return module.register_forward_hook(hook)


def test_the_wrapper_turns_texts_and_their_logits_and_leaves_tensors_alone():
    net = drawn(LSTM)
    model = pk.wrap(net, tiny.tokenizer())
    for row, text in zip(model.logits(tiny.TEXTS), tiny.TEXTS, strict=True):
        alone = net(tiny.ids(text).T)[0][:, 0]
        assert_close(row[: len(alone)], alone)
    assert torch.equal(model.logits(SQUARE), net(SQUARE)[0])


def test_a_flat_output_gets_its_axes_back_and_loses_a_prefix():
    net = drawn(Flat)
    model = pk.wrap(net, tiny.tokenizer())
    expected = LSTM.forward(net, torch.cat([tiny.ids("big dog").T.expand(-1, 3), SQUARE]))[0][2:]
    with model.intervene(pk.intervention("cache_swap", content={"texts": "big dog"}, tokens=2)):
        assert_close(net(SQUARE, None)[0], expected.flatten(0, 1))
        assert_close(model.logits(SQUARE.T.tolist()), expected.transpose(0, 1))


@pytest.mark.parametrize("ids", [SQUARE, SQUARE[:, :2]])
def test_positions_count_time_in_a_call_of_the_users_own(ids):
    net = drawn(LSTM)
    with flipping_last(net.between):
        expected = net(ids)[0]
    with pk.wrap(net).intervene(flip("between", positions=-1)):
        assert_close(net(ids)[0], expected)


def test_a_capture_and_an_edit_get_the_batch_first_and_a_state_stays_as_it_is():
    net, seen = drawn(LSTM), {}
    model, (states, (last, _)) = pk.wrap(net), net.lower(net.embed(SQUARE))

    def note(x, context):
        seen.update(x=x, ids=context.ids)
        return x

    with (
        model.intervene(pk.intervention(note, site="embed")),
        model.capture("lower", "lower:1") as acts,
    ):
        net(SQUARE)
    assert torch.equal(seen["ids"], SQUARE.T)
    assert_close(seen["x"], net.embed(SQUARE.T))
    assert_close(acts["lower"], states.transpose(0, 1))
    assert_close(acts["lower:1"], last)


@pytest.mark.parametrize(
    ("turns", "site"),
    [(True, "layers.0"), (False, "layers.0"), (False, "blocks.0.hook_resid_post")],
)
@torch.no_grad()
def test_positions_count_time_in_torchs_transformer_layers(turns, site):
    net = drawn(Transformer, turns)
    model = pk.wrap(net)
    with flipping_last(net.layers[0]):
        expected = net(SQUARE) if turns else net(SQUARE.T).transpose(0, 1)
    with model.intervene(flip(site, positions=-1)):
        assert_close(model.logits(SQUARE.tolist()), expected)


def test_a_classifier_of_packed_sequences_is_read_by_its_lengths():
    net, lengths = drawn(Packed), torch.tensor([2, 3, 1])
    model, rows = pk.wrap(net), [SQUARE[:n, row] for row, n in enumerate(lengths)]
    with flipping_last(net.embed):
        expected = torch.cat([net(row[:, None], [len(row)]) for row in rows])
    with model.intervene(flip("embed", positions=-1)):
        assert_close(net(SQUARE, lengths), expected)
        assert_close(model([row.tolist() for row in rows]), expected)
