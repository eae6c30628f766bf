import pytest
import torch

import probekit as pk
import tiny
from probekit.recipe.recipe import load_recipe

GRID = {
    "data": [{"ids": [1, 2, 3]}],
    "axes": {"layer": {"range": [0, "blocks"]}},
    "interventions": [
        {
            "use": "ablate",
            "site": "blocks.$layer.attn.hook_z",
            "heads": {"sweep": {"range": [1, "heads"]}, "as": "head"},
        }
    ],
    "stages": {"read": {"use": "forward", "probes": ["loss"]}},
}


def configured(name="gpt2", **config):
    return {"use": "hf", "name": name, "pretrained": False, "config": config}


def points(**recipe):
    return [(cell.arm, *cell.axes.values()) for cell in load_recipe(GRID | recipe).cells]


def test_ranges_follow_the_model_of_each_arm():
    arms = {"a": {}, "b": {"set": {"model.config": {"n_layer": 1, "n_head": 2}}}}
    found = points(model=configured(n_layer=2, n_head=3), arms=arms)
    assert found == [("a", 0, 1), ("a", 0, 2), ("a", 1, 1), ("a", 1, 2), ("b", 0, 1)]


def test_a_model_from_python_is_counted():
    found = points(model=tiny.module(n_layer=3, n_head=2))
    assert found == [("main", 0, 1), ("main", 1, 1), ("main", 2, 1)]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (configured(n_layer={"sweep": [1, 2]}), "differ in their number of `blocks`"),
        (configured(n_layer="$layer"), "cannot count its `blocks`"),
        (configured("t5", num_layers=2, num_decoder_layers=3), "states one number of blocks"),
        (torch.nn.Identity, "states one number of blocks"),
    ],
)
def test_a_count_that_is_not_one_number_is_refused(model, message):
    with pytest.raises(pk.InputError, match=message):
        points(model=model)


@pytest.mark.parametrize("name", ["blocks.last.hook_mlp_out", "transformer.h.last.mlp"])
def test_last_is_the_last_block(name):
    module, seen = tiny.module(n_layer=3), []
    module.transformer.h[2].mlp.register_forward_hook(lambda _, __, out: seen.append(out))
    model = pk.wrap(module)
    with model.capture(name) as acts:
        model(torch.tensor([[1, 2, 3]]))
    assert torch.equal(acts[name], seen[-1])
    with pytest.raises(pk.InputError, match="no site"):
        model.find_sites(name.replace("last", "-1"))
