"""Modules that interventions add, as a notebook uses them."""

import warnings

import pytest
import torch
from safetensors.torch import load, save
from torch import nn

import probekit as pk
import tiny

SITE = "blocks.1.hook_resid_post"
IDS = tiny.ids(tiny.TEXTS[0])


def define(factor=1, cast=False, bias=True):
    class Branch(pk.Intervention):
        def build(self, model, data, generator):
            return nn.Linear(tiny.WIDTH, tiny.WIDTH, bias)

        def attach(self, hooks):
            hooks.edit(SITE, lambda x, c: x + factor * c.built(x.float() if cast else x))

    return Branch


class Sized(pk.Intervention):
    """Starts from the number of examples, times a tensor."""

    times: torch.Tensor

    def build(self, model, data, generator):
        return nn.PReLU(init=len(data.split()) * self.times.item())

    def attach(self, hooks):
        hooks.edit(SITE, lambda x, context: context.built(x))


def train(model):
    with torch.no_grad():
        for parameter in model.added.parameters():
            parameter += 1


@pytest.mark.parametrize("cast", [False, True])
def test_an_added_module_takes_the_models_dtype_and_follows_it(cast):
    model, item = tiny.model().to(torch.bfloat16), define(cast=cast)()
    with model.intervene(item):
        model.logits(IDS).sum().backward()
    weight = model.added["branch"].weight
    assert weight.dtype == torch.bfloat16 and weight.grad is not None
    model.zero_grad()
    assert all(parameter.grad is None for parameter in model.parameters())
    assert model.half() is model and weight.dtype == torch.float16
    model.module.float()  # behind the wrapper's back
    with model.intervene(item):
        assert model.logits(IDS).dtype == weight.dtype == torch.float32
    assert model.added["branch"].weight is weight


def test_added_modules_are_saved_on_request_and_load_into_another_model():
    model, other, item = tiny.model("llama"), tiny.model("llama"), define()()
    with model.intervene(item):
        train(model)
        expected = model.logits(IDS)
    assert list(model.state_dict()) == list(model.module.state_dict())
    stored = load(save(model.state_dict(added=True)))
    assert set(stored) - set(model.state_dict()) == {"added.branch.weight", "added.branch.bias"}
    with pytest.raises(pk.InputError, match="inside the `with"):
        other.load_state_dict(stored)
    with other.intervene(item):
        other.load_state_dict(stored)
    with other.intervene(item):
        assert torch.equal(other.logits(IDS), expected)


def test_a_class_that_is_defined_again_runs_its_new_code_on_the_trained_weights():
    model = tiny.model()
    plain = model.logits(IDS)
    with model.intervene(define(1)()):
        train(model)
        trained, weight = model.logits(IDS), model.added["branch"].weight
    with model.intervene(define(0)()):
        assert torch.equal(model.logits(IDS), plain)
    with model.intervene(define(1)()):
        assert torch.equal(model.logits(IDS), trained)
    assert model.added["branch"].weight is weight
    with pytest.raises(pk.InputError, match="defined again"), model.intervene(define(bias=False)()):
        pass
    assert model.added["branch"].weight is weight


def test_two_classes_of_one_name_in_one_recipe_stay_apart():
    def make(width):
        class Net(pk.Architecture):
            def create(self, data):
                return nn.Sequential(nn.Embedding(8, width), nn.Linear(width, 8))

        return Net()

    def size(cell):
        yield {"metric": "width", "value": cell.model.module[0].embedding_dim}

    arms = {f"w{width}": {"set": {"model": make(width)}} for width in (2, 3)}
    result = pk.run({"data": [[1, 2]], "arms": arms, "stages": {"read": {"probes": [size]}}})
    assert result.rows("width")["value"].tolist() == [2, 3]


def test_a_module_is_built_again_when_its_data_or_a_tensor_changes_in_place():
    model, data, times = tiny.model(), ["a cat"], torch.ones(1)

    def start():
        with model.intervene(Sized(times=times), data=data):
            return model.added["sized"].weight.item()

    assert start() == 1
    data.append("a dog")
    assert start() == 2
    times *= 5
    assert start() == 10
    train(model)
    data.append("a bird")
    with pytest.raises(pk.InputError, match="leave `data` out"):
        start()
    with model.intervene(Sized(times=times)):
        assert model.added["sized"].weight.item() == 11
    with pytest.raises(pk.InputError, match="another `times`"):
        model.intervene(Sized(times=times * 2), data=data).__enter__()


def test_a_module_that_does_not_depend_on_the_data_stays_the_same_object():
    model, item, seen = tiny.model(), define()(), set()
    with warnings.catch_warnings(action="error"):
        for data in (["a cat"], ["a dog"], None, ["a bird"]):
            with model.intervene(item, data=data):
                seen.add(model.added["branch"])
                train(model)
    assert len(seen) == 1


@pytest.mark.parametrize("pack", [lambda rows: rows, lambda rows: pk.Data({"all": rows})])
def test_what_was_remembered_of_token_rows_is_forgotten_when_they_change_in_place(pack):
    sums, rows = [], torch.ones(2, 3, dtype=torch.long)

    class Total(pk.Edit):
        def build(self, model, data, generator):
            sums.append(data.remember("sum", lambda: int(data.split().tokens().sum())))

    model, data = tiny.model(), pack(rows)
    recipe = {"model": model, "data": data, "stages": {"read": {"probes": [lambda cell: ()]}}}
    for _ in range(2):
        with model.intervene(Total(site=SITE), data=data):
            pk.run(recipe | {"interventions": [Total(site=SITE)]})
        rows += 1
    assert sums == [6, 6, 12, 12]


def test_names_and_token_roles_follow_changes_made_after_wrapping():
    model = tiny.model()
    assert (
        model.feed(tiny.TEXTS).ids[1, -1] == 0
        and len(model.find_sites("blocks.*.hook_mlp_out")) == 3
    )
    model.tokenizer.pad_token = "</s>"
    del model.module.transformer.h[2]
    assert (
        model.feed(tiny.TEXTS).ids[1, -1] == 1
        and len(model.find_sites("blocks.*.hook_mlp_out")) == 2
    )


def test_a_stage_in_which_nothing_gets_a_gradient_fails_unless_that_was_asked_for():
    class Hard(pk.Edit):
        def build(self, model, data, generator):
            return nn.Linear(tiny.WIDTH, 1)

        def edit(self, x, context):
            return x * (context.built.weight[0] > 0)

    fit = {"use": "train", "steps": 2, "optimizers": [{"use": "sgd", "parameters": "added.*"}]}
    arms = {"hard": {}, "frozen": {"interventions": [{"use": "freeze", "parameters": "added.*"}]}}
    recipe = {"model": tiny.model(), "data": tiny.TEXTS, "stages": {"fit": fit}, "arms": arms}
    with pytest.warns(UserWarning, match="No trained parameter got a gradient"):
        result = pk.run(recipe | {"interventions": [Hard(site=SITE)]})
    assert result.cells["status"].tolist() == ["failed", "ok"]
