"""The last hidden state is what a model's head reads, whichever kind of head that is."""

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import probekit as pk
import tiny
from handwritten import SIZE, drawn

IDS = tiny.ids("the cat sat on")


def last_state(module):
    model = pk.wrap(module)
    site = model.traits.last_state()
    return model.activations(IDS.tolist(), site, pool=None)[site]


@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("llama", "SequenceClassification"),
        ("gpt2", "SequenceClassification"),
        ("gpt2", "TokenClassification"),
        ("llama", "QuestionAnswering"),
        ("bert", "QuestionAnswering"),
        ("bert", "SequenceClassification"),
    ],
)
def test_it_is_the_base_models_output_under_a_head_for_a_task(family, head):
    config = tiny.module(family).config
    module = drawn(getattr(transformers, f"AutoModelFor{head}").from_config, config)
    assert_close(last_state(module), module(IDS, output_hidden_states=True).hidden_states[-1])


def test_it_is_what_the_unembedding_of_a_masked_model_reads():
    module = tiny.module("bert")
    assert_close(last_state(module), module.cls.predictions.transform(module.bert(IDS)[0]))


class Headed(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.finish, self.embed, self.norm = finish, nn.Embedding(SIZE, 8), nn.LayerNorm(8)
        self.mlp = nn.Sequential(nn.Linear(8, SIZE), nn.Tanh(), nn.Linear(SIZE, 8))
        self.head, self.classes, self.ends = nn.Linear(8, SIZE), nn.Linear(8, 3), nn.Linear(8, 2)
        self.value = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
        self.score = nn.Linear(8, 1)

    def states(self, ids):
        return self.norm(self.mlp(self.embed(ids).cumsum(1)))

    def forward(self, ids):
        return self.finish(self, self.states(ids))


FINISHES = {
    "last logits": lambda net, x: net.head(x)[:, [-1]],
    "last logits, without their axis": lambda net, x: net.head(x)[:, -1],
    "logits of the last state": lambda net, x: net.head(x[:, [-1]]),
    "logits before positions": lambda net, x: net.head(x).mT,
    "logits and values": lambda net, x: (net.head(x), net.value(x)[..., 0]),
    "values and logits": lambda net, x: (net.head(x), net.value(x))[::-1],
    "a reward": lambda net, x: net.score(x)[:, -1, 0],
    "classes of each token": lambda net, x: net.classes(x),
    "mean classes": lambda net, x: net.classes(x).mean(1),
    "pooled by attention": lambda net, x: net.classes((net.score(x).softmax(1) * x).sum(1)),
    "ends of an answer": lambda net, x: net.ends(x).unbind(-1),
    "no head": lambda net, x: x,
}


@pytest.mark.parametrize("name", FINISHES)
@torch.no_grad()
def test_it_is_never_the_scores_of_a_handwritten_head(name):
    net = drawn(Headed, FINISHES[name])
    assert_close(last_state(net), net.states(IDS))
