"""`model.fork` in a training loop of the user's own."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import probekit as pk
import small


class Loop:
    """It draws from every source of randomness, and has a schedule and an added module."""

    def __init__(self):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        self.model, self.order = pk.wrap(small.Net()), torch.Generator().manual_seed(3)
        with self.model.intervene(small.Gain()):
            self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)

    def fork(self):
        return self.model.fork(self.optimizer, self.schedule, self.order)

    def steps(self, count, *items):
        with self.model.intervene(small.Gain(), *items):
            for _ in range(count):
                batch = small.rows(16)[torch.randperm(16, generator=self.order)[:4]]
                loss = F.cross_entropy(self.model(batch[:, :-1]).mT, batch[:, 1:])
                self.optimizer.zero_grad()
                (loss * (1 + random.random() + np.random.rand())).backward()
                self.optimizer.step()
                self.schedule.step()
        return {name: each.clone() for name, each in self.model.state_dict(added=True).items()}


def same(one, other):
    torch.testing.assert_close(one, other, atol=0, rtol=0)


def test_every_branch_of_a_fork_equals_a_run_that_went_there_straight():
    edit = pk.intervention("scale", site="mlp.0", factor=3)
    expected = []
    for items in ([], [edit]):
        straight = Loop()
        straight.steps(3)
        expected.append(straight.steps(4, *items))
    loop = Loop()
    loop.steps(3)
    fork = loop.fork()
    for index in (0, 1, 0, 1):
        same(loop.steps(4, *[edit] * index), expected[index])
        loop.model.eval()
        fork.restore()
    assert not torch.equal(*(each["embed.weight"] for each in expected))
    assert loop.model.module.head.weight is loop.model.module.embed.weight


def test_restoring_drops_a_module_and_a_parameter_group_that_a_branch_added():
    loop = Loop()
    loop.steps(1)
    fork = loop.fork()
    expected = loop.steps(2)
    fork.restore()
    with loop.model.intervene(small.Gain(id="more")):
        loop.optimizer.add_param_group({"params": loop.model.added["more"].parameters()})
    fork.restore()
    assert list(loop.model.added) == ["gain"]
    same(loop.steps(2), expected)


def test_a_fork_inside_an_overwrite_holds_the_models_own_weights():
    model = pk.wrap(small.Net())
    before = model.module.mlp[0].weight.clone()
    with model.intervene(small.Wipe()):
        fork = model.fork()
        assert not model.module.mlp[0].weight.any()
    fork.restore()
    assert torch.equal(model.module.mlp[0].weight, before)


def test_what_cannot_be_forked_is_named():
    with pytest.raises(pk.InputError, match="A list cannot be forked"):
        pk.wrap(small.Net()).fork([1])


def test_hash_reseed_repeats_a_draw_and_gives_another_on_request():
    model, ids = pk.wrap(small.Net().eval()), small.rows(2)

    def logits(**options):
        with model.intervene(pk.intervention("hash_reseed", site="embed", **options)):
            return model(ids)

    assert torch.equal(logits(), logits(draw=0)) and torch.equal(logits(draw=1), logits(draw=1))
    assert not torch.equal(logits(draw=1), logits())
