import copy

import pytest
import torch
import torch.nn.functional as F

import probekit as pk
import small
import tiny

IDS = small.rows(6)
ROWS = [{"ids": ids} for ids in IDS.tolist()]
FIT = {"use": "train", "steps": 2, "optimizers": [{"use": "sgd", "lr": 2}]}
START = {"use": "kl", "against": "start"}
BOTH = {"during": ["fit", "read"]}
HALVE = {"use": "scale", "site": "mlp", "factor": 0.5, "during": "read"}


def run(net, probes, fit=FIT, **more):
    recipe = {"model": net, "data": {"train": ROWS, "test": ROWS}, "analyses": []}
    return pk.run(recipe | {"stages": {"fit": fit, "read": {"probes": probes}}} | more)


def kl(reference, logits):
    p, q = reference[:, -1].log_softmax(1), logits[:, -1].log_softmax(1)
    return (p.exp() * (p - q)).sum(1)


def test_against_start_compares_with_the_weights_and_statistics_as_they_were_loaded():
    torch.manual_seed(0)
    net = small.Net(dropout=0).eval()
    twin, start = copy.deepcopy(net).train(), net(IDS)
    for _ in range(2):
        twin.zero_grad()
        F.cross_entropy(twin(IDS)[:, :-1].mT, IDS[:, 1:]).backward()
        torch.optim.SGD(twin.parameters(), 2).step()
    trained = twin.eval()(IDS)
    with twin.mlp.register_forward_hook(lambda _, args, x: x / 2):
        edited = twin(IDS)
    arms = {"control": [], "half": [HALVE], "whole": [HALVE | {"factor": 1}]}
    arms = {arm: {"interventions": items} for arm, items in arms.items()}
    probes = [START | {"name": "start"}, {"use": "kl", "name": "own"}]
    result = run(net, probes, FIT | {"every": 1, "probes": [START]}, arms=arms)
    for where, expected in [
        ({"stage": "fit", "arm": "control"}, kl(start, trained)),
        ({"probe": "start", "arm": "control"}, kl(start, trained)),
        ({"probe": "start", "arm": "half"}, kl(start, edited)),
        ({"probe": "own", "arm": "half"}, kl(trained, edited)),
    ]:
        assert result.rows("kl", **where)["value"].tolist() == pytest.approx(
            expected.tolist(), abs=1e-5
        )
        assert expected.max() > 1e-4
    assert result.rows("kl", probe="own", arm="control")["value"].max() < 1e-6


def test_against_start_can_be_part_of_a_loss():
    class Anchored(pk.Objective):
        def loss(self, cell, batch):
            own = cell.model.logits(batch)[:, -1, 5].mean()
            return own + 3 * pk.Metric(**START)(cell.model, batch).mean()

    net = tiny.module("llama", num_hidden_layers=1)
    twin, start = copy.deepcopy(net), net(IDS).logits.detach()
    for _ in range(3):
        twin.zero_grad()
        logits = twin(IDS).logits
        (logits[:, -1, 5].mean() + 3 * kl(start, logits).mean()).backward()
        torch.optim.SGD(twin.parameters(), 0.02).step()
    fit = FIT | {"steps": 3, "objective": Anchored, "optimizers": [{"use": "sgd", "lr": 0.02}]}
    found = run(net, [START], fit).rows("kl")["value"].tolist()
    assert found == pytest.approx(kl(start, twin(IDS).logits).tolist(), abs=1e-5)


def test_a_trained_model_is_not_compared_with_itself():
    net, freeze = tiny.module(n_layer=1), {"use": "freeze", "parameters": "lm_head"}
    for more in (
        {},
        {"fit": FIT | {"probes": ["kl"]}},
        {"interventions": [freeze | {"during": "fit"}]},
        {"arms": {"full": {}, "lora": {"interventions": [{"use": "lora"} | BOTH]}}},
    ):
        with pytest.raises(pk.InputError, match=r"with itself.*`against: start`"):
            run(net, ["kl"], **more)
    with pytest.warns(match="with itself"):
        assert run(net, ["kl"], interventions=[freeze | BOTH]).cells["status"].tolist() == [
            "failed"
        ]
    assert not run(net, [{"use": "kl", "against": "unedited"}]).rows("kl")["value"].any()


def test_outside_a_run_the_start_is_not_known():
    with pytest.raises(pk.InputError, match="Only a recipe's run"):
        pk.Metric(**START)(tiny.model(), tiny.TEXTS)
