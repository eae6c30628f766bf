"""Values of NumPy, pandas and torch give what the plain Python ones give."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal

import probekit as pk
import tiny

SITE = "blocks.1.hook_resid_pre"
COLUMNS = {
    "array": np.array(tiny.TEXTS),
    "series": pd.Series(tiny.TEXTS, index=[2, 0, 7]),
    "frame": pd.DataFrame({"text": tiny.TEXTS}, index=[2, 0, 7]),
}


@pytest.fixture(scope="module")
def model():
    return tiny.model()


def losses(model, data=tiny.TEXTS, factors=(0, 0.5, 1), seeds=(0, 1)):
    scale = {"use": "scale", "site": SITE, "factor": {"sweep": factors}}
    stages = {"read": {"use": "forward", "probes": ["loss"]}}
    recipe = {"model": model, "data": data, "seeds": seeds, "stages": stages}
    return pk.run(recipe | {"interventions": [scale]}).metrics


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_column_of_texts_is_read_in_order_whatever_its_index(model, kind):
    texts = COLUMNS[kind]
    assert torch.equal(model.logits(texts), model.logits(tiny.TEXTS))
    assert model.generate(texts, 3) == model.generate(tiny.TEXTS, 3)
    assert_frame_equal(losses(model, texts), losses(model))


@pytest.mark.parametrize("at", [0, 1])
@pytest.mark.parametrize("missing", [None, np.nan])
def test_a_missing_text_is_named(model, at, missing):
    texts = pd.Series(tiny.TEXTS, dtype=object)
    texts[at] = missing
    with pytest.raises(pk.InputError, match=f"Input {at} is {missing}, not a text"):
        model(texts)


@pytest.mark.parametrize("numbers", [np.arange(3), torch.arange(3)])
def test_seeds_from_an_array_draw_as_plain_ones_do(model, numbers):
    def sampled(seed):
        return model.generate(tiny.TEXTS, 6, temperature=5, seed=seed)

    def steered(seed):
        random = pk.intervention("add", site=SITE, vector=[1.0] * tiny.WIDTH, random=0)
        with model.intervene(random, seed=seed):
            return model.logits(tiny.TEXTS)

    assert sampled(numbers) == sampled(list(numbers)) == sampled([0, 1, 2])
    assert sampled(numbers[2]) == sampled(2) != sampled(1)
    assert torch.equal(steered(numbers[2]), steered(2))
    assert not torch.equal(steered(1), steered(2))


@pytest.mark.parametrize("held", [np.array, torch.tensor, lambda values: list(np.array(values))])
def test_a_sweep_and_seeds_may_be_arrays(model, held):
    plain = losses(model, factors=[0.0, 0.5, 1.0])
    assert_frame_equal(losses(model, factors=held([0, 0.5, 1]), seeds=held([0, 1])), plain)


def test_the_result_records_the_values_of_arrays(model, tmp_path):
    scale = {"use": "scale", "site": "blocks.$layer.hook_resid_pre", "factor": 1}
    recipe = {
        "model": model,
        "data": tiny.TEXTS,
        "axes": {"layer": np.arange(2)},
        "interventions": [scale],
        "stages": {"read": {"use": "forward", "probes": ["loss"]}},
    }
    changes = {"seeds": np.array([3]), "interventions.0.factor": {"sweep": np.linspace(0, 1, 3)}}
    pk.run(recipe, tmp_path, set=changes)
    stored = json.loads((tmp_path / "run.json").read_text())["recipe"]
    assert (stored["seeds"], stored["axes"]) == ([3], {"layer": [0, 1]})
    assert stored["interventions"][0]["factor"] == {"sweep": [0, 0.5, 1]}
