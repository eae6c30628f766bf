import copy

import pytest
import torch
import transformers

import probekit as pk

IDS = torch.tensor([[5, 9, 2, 7, 3], [4, 4, 8, 1, 6]])


@pytest.fixture
def model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 12, "n_embd": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return pk.wrap(transformers.GPT2LMHeadModel(config).eval())


def loreft(**options):
    return pk.intervention("loreft", site="blocks.0.hook_resid_post", positions="1:", **options)


def starting_weights(model):
    with model.intervene(loreft()):
        built = copy.deepcopy(model.added["loreft"])
    return built.span, built.source.weight, built.source.bias


def by_hand(module, span, weight, bias, strength=1):
    def edit(_, __, h):
        rotation = torch.linalg.cholesky(span.T @ span).inverse() @ span.T  # as by Gram-Schmidt
        change = (h @ weight.T + bias - h @ rotation.T) @ rotation
        return torch.cat([h[:, :1], (h + strength * change)[:, 1:]], 1)

    return module.transformer.h[0].register_forward_hook(edit)


def test_loreft_passes_the_five_checks(model):
    weights = starting_weights(model)
    pk.testing.check(
        model,
        [[5, 9, 2, 7], [4, 8]],
        loreft(),
        neutral=loreft(strength=0),
        oracle=lambda module: by_hand(module, *weights),
    )


def test_training_and_a_sweep_after_it_equal_plain_torch(model):
    def loss():
        return model.module(IDS, labels=IDS).loss

    weights = starting_weights(model)
    optimizer = torch.optim.AdamW(weights, lr=0.01)
    with by_hand(model.module, *weights):
        for _ in range(5):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
    expected = {}
    for strength in (0, 0.5, 1):
        with by_hand(model.module, *weights, strength):
            expected[strength] = loss().item()

    adamw = {"use": "adamw", "lr": 0.01}
    stages = {
        "fit": {"use": "train", "steps": 5, "mode": "eval", "optimizers": [adamw]},
        "read": {"use": "forward", "split": "train", "probes": ["loss"]},
    }
    turn = {"turn": "loreft", "during": "read", "strength": {"sweep": list(expected)}}
    items = [loreft(during=["fit", "read"]), turn]
    data = {"train": IDS.tolist()}
    result = pk.run({"model": model, "data": data, "stages": stages, "interventions": items})
    losses = result.rows("loss").groupby("strength")["value"].mean()
    assert losses.to_dict() == pytest.approx(expected, abs=1e-4)
