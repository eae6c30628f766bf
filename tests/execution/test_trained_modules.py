"""A module that was trained: kept by the wrapper, used by a run, turned, saved and loaded."""

import copy
import json
import warnings

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

import probekit as pk

pytestmark = pytest.mark.filterwarnings("ignore:.*starts from the trained module")
IDS = torch.tensor([[1, 2, 3, 4], [5, 3, 1, 0]])
DATA = {"train": IDS.tolist(), "test": [[2, 2, 4, 1]]}
READ = {"use": "forward", "split": "train", "probes": ["loss"]}
FIT = {"use": "train", "steps": 3, "optimizers": [{"use": "sgd", "lr": 0.5, "parameters": "added"}]}


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Embedding(6, 4), nn.Tanh(), nn.Linear(4, 6))


class Learned(pk.Edit):
    knobs = ("strength", "positions")
    site: pk.Many[str] = ("1",)
    strength: float = 1
    start: float = 0.1

    def build(self, model, data, generator):
        layer = nn.Linear(4, 4, bias=False)
        nn.init.constant_(layer.weight, self.start)
        return layer

    def edit(self, x, context):
        return x + self.strength * context.built(x)


def loss_by_hand(weight, strength=1):
    embed, tanh, head = net()
    x = tanh(embed(IDS[:, :-1]))
    return F.cross_entropy(head(x + strength * x @ weight.T).transpose(1, 2), IDS[:, 1:])


def trained_by_hand(weight=None, strength=1):
    weight = torch.full((4, 4), 0.1) if weight is None else weight
    for _ in range(3):
        weight = weight - 0.5 * torch.func.grad(lambda w: loss_by_hand(w, strength))(weight)
    return weight.detach()


@pytest.fixture(scope="module")
def weight():
    return trained_by_hand()


@pytest.fixture
def model(weight):
    model = pk.wrap(net())
    with model.intervene(Learned()):
        model.added["learned"].weight.data.copy_(weight)
    return model


def loss_under(model, *items, **options):
    with model.intervene(*items, **options):
        return F.cross_entropy(model(IDS[:, :-1]).transpose(1, 2), IDS[:, 1:]).item()


def near(weight, strength=1):
    return pytest.approx(loss_by_hand(weight, strength).item(), abs=1e-5)


def run(model, items, stages=None, out=None, share=True, **keys):
    recipe = {"model": model, "data": DATA, "stages": stages or {"read": READ}}
    return pk.run(recipe | {"interventions": items} | keys, out, share=share)


def mean_loss(result, **selector):
    return result.rows("loss", **selector)["value"].mean()


def test_a_knob_keeps_the_module_and_any_other_change_is_refused_until_it_is_dropped(model, weight):
    assert loss_under(model, Learned(strength=0.5)) == near(weight, 0.5)
    for changed, seed in ((Learned(start=0), 0), (Learned(site="0"), 0), (Learned(), 1)):
        with pytest.raises(pk.InputError, match=r'del model.added\["learned"\]'):
            loss_under(model, changed, seed=seed)
    assert loss_under(model, Learned(start=0, id="other")) == near(weight, 0)
    assert loss_under(model, Learned(id="learned")) == near(weight)
    del model.added["learned"]
    assert loss_under(model, Learned(start=0)) == near(weight, 0)


def test_a_cast_is_no_training_and_a_module_put_there_by_hand_is_not_replaced():
    model = pk.wrap(net())
    loss_under(model, Learned())
    loss_under(model.double(), Learned(start=0))
    model.added["learned"] = copy.deepcopy(model.added["learned"])
    with pytest.raises(pk.InputError, match="is not the module that learned built"):
        loss_under(model, Learned(start=0))


def test_an_intervention_without_an_id_never_gets_the_module_of_its_neighbour():
    model, one, two = pk.wrap(net()), Learned(positions=0), Learned(positions=1)
    with model.intervene(one, two):
        model.added["learned_2"].weight.data += 1
    for items in ([two], [two, one]):
        with pytest.raises(pk.InputError, match='the trained module "learned_2"'):
            loss_under(model, *items)
    loss_under(model, one, two)


def test_a_knob_must_be_an_option_that_build_does_not_read():
    class Careless(Learned):
        knobs = ("start",)

    with pytest.raises(pk.InputError, match="reads `start`"):
        loss_under(pk.wrap(net()), Careless())
    with pytest.raises(pk.InputError, match="its own options"):

        class Misspelt(Learned):
            knobs = ("strenght",)


def test_a_layer_that_is_given_as_an_option_keeps_its_training(weight):
    class Given(Learned):
        layer: nn.Module

        def build(self, model, data, generator):
            return nn.Sequential(self.layer, nn.PReLU(init=1))

    model, item = pk.wrap(net()), Given(layer=nn.Linear(4, 4, bias=False))
    with model.intervene(item):
        item.layer.weight.data.copy_(weight)
    assert loss_under(model, item) == near(weight)
    assert mean_loss(run(model, [item])) == near(weight)


def test_a_run_refuses_a_trained_module_whose_option_has_changed_in_place():
    class Started(Learned):
        matrix: torch.Tensor

        def build(self, model, data, generator):
            layer = super().build(model, data, generator)
            layer.weight.data += self.matrix
            return layer

    model, item = pk.wrap(net()), Started(matrix=torch.eye(4))
    with model.intervene(item):
        model.added["started"].weight.data += 1
    item.matrix.zero_()
    with pytest.warns(UserWarning, match="among its options has changed"):
        assert run(model, [item]).failures


def test_a_run_uses_the_trained_module_and_leaves_it_as_it_was(model, weight):
    result = run(model, [{"use": Learned, "strength": {"sweep": [0.5, 1]}}], seeds=[3])
    assert mean_loss(result, strength=0.5) == near(weight, 0.5)
    assert mean_loss(result, strength=1) == near(weight)
    result = run(model, [Learned(during=["fit", "read"])], {"fit": FIT, "read": READ})
    assert mean_loss(result) == near(trained_by_hand(weight))
    assert torch.equal(model.added["learned"].weight, weight)
    with pytest.raises(pk.InputError, match="another `start`"):
        run(model, [Learned(start=0)])


@pytest.mark.parametrize("share", [True, False])
def test_a_sweep_of_a_knob_after_training_trains_once(weight, share):
    steps = []

    class Counted(Learned):
        def edit(self, x, context):
            steps.append(context.step)
            return super().edit(x, context)

    turn = {"turn": "counted", "during": "read", "strength": {"sweep": [0, 0.5, 2]}}
    items = [Counted(during=["fit", "read"]), turn]
    result = run(net, items, {"fit": FIT, "read": READ}, share=share)
    for strength in (0, 0.5, 2):
        assert mean_loss(result, strength=strength) == near(weight, strength)
    assert steps.count(1) == (1 if share else 3)


def test_a_knob_that_is_turned_in_training_trains_for_each_value():
    turn = {"turn": "learned", "during": "fit", "strength": {"sweep": [0.5, 2]}}
    result = run(net, [Learned(during=["fit", "read"]), turn], {"fit": FIT, "read": READ})
    for strength in (0.5, 2):
        assert mean_loss(result, strength=strength) == near(trained_by_hand(strength=strength))


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ({"turn": "learnt", "during": "read"}, 'Did you mean "learned"'),
        ({"turn": "learned", "during": "read", "start": 0}, "not a knob"),
        ({"turn": "learned", "strength": 0}, "needs `during`"),
        ({"turn": "learned", "during": "read", "strength": "much"}, "should be a valid number"),
    ],
)
def test_a_wrong_turn_is_refused(turn, message):
    with pytest.raises(pk.InputError, match=message):
        run(net, [Learned(), turn])


def test_a_second_entry_does_not_pass_for_the_trained_one():
    items = [Learned(during="fit"), Learned(during="read", strength=0.5)]
    with pytest.warns(UserWarning, match="learned_2 would be untrained"):
        assert run(net, items, {"fit": FIT, "read": READ}).failures


def test_a_module_saved_from_python_loads_in_python_and_in_a_recipe(model, weight, tmp_path):
    pk.save_added(model, "learned", path := tmp_path / "edit.safetensors")
    fresh = pk.wrap(net())
    with pytest.raises(pk.InputError, match="differs from the saved module in `site`"):
        pk.load_added(fresh, Learned(site="0"), path)
    assert not fresh.added
    with pytest.raises(pk.InputError, match="other weights"):
        pk.load_added(pk.wrap(net(1)), Learned(), path)
    with fresh.intervene(Learned()), pytest.raises(pk.InputError, match="before you enter"):
        pk.load_added(fresh, Learned(), path)
    pk.load_added(fresh, Learned(strength=3), path)
    assert loss_under(fresh, Learned(strength=0.5)) == near(weight, 0.5)
    with pytest.raises(pk.InputError, match="already has a trained module"):
        pk.load_added(fresh, Learned(), path)
    arms = {"new": {}, "saved": {"set": {"added.learned": str(path)}}}
    result = run(net, [Learned()], arms=arms)
    assert mean_loss(result, arm="saved") == near(weight)
    assert mean_loss(result, arm="new") == near(torch.full((4, 4), 0.1))
    with pytest.raises(pk.InputError, match='Did you mean "learned"'):
        run(net, [Learned()], added={"learnt": str(path)})


def test_a_module_saved_by_a_recipe_loads_and_knows_what_it_was_trained_on(weight):
    saved = run(net, [Learned()], {"fit": FIT | {"save_weights": "added"}}).artifact("learned")
    pk.load_added(fresh := pk.wrap(net()), Learned(), saved)
    assert loss_under(fresh, Learned()) == near(weight)
    claim = {"says": "It is low", "metric": "loss", "left": {"arm": "main"}, "is": "below"}
    for model, added in ((net, {"learned": saved}), (fresh, {})):
        result = run(model, [Learned()], added=added, claims=[claim | {"right": 9}])
        assert mean_loss(result) == near(weight)
        assert "to train the saved module" in result.run["claims"][0]["reason"]
    whole = FIT | {"save_weights": "added", "optimizers": ["sgd"]}
    with pytest.warns(UserWarning, match='changes the model.s own "0.weight"'):
        run(net, [Learned()], {"fit": whole})
    normed = nn.Sequential(*net(), nn.BatchNorm1d(4))
    with pytest.warns(UserWarning, match='changes the model.s own "3.running_mean"'):
        run(normed, [Learned()], {"fit": FIT | {"save_weights": "added"}})


def test_a_saved_module_is_refused_where_build_makes_something_else_beside_its_weights(tmp_path):
    class Scaled(Learned):
        def build(self, model, data, generator):
            layer = super().build(model, data, generator)
            layer.scale = len(data.split())
            return layer

    loss_under(model := pk.wrap(net()), Scaled(), data=[[1]])
    pk.save_added(model, "scaled", path := tmp_path / "edit.safetensors")
    with pytest.raises(pk.InputError, match='another "scale"'):
        pk.load_added(pk.wrap(net()), Scaled(), path, data=[[1], [2]])


@pytest.mark.parametrize("optimizer", [{"use": "adamw"}, {"use": "sgd", "weight_decay": 0.1}])
def test_weight_decay_leaves_an_orthogonal_matrix_orthogonal(optimizer):
    class Rotated(pk.Edit):
        def build(self, model, data, generator):
            return nn.utils.parametrizations.orthogonal(nn.Linear(4, 2, bias=False))

        def edit(self, x, context):
            return x - context.built(x) @ context.built.weight

    seen = []

    def look(cell):
        seen.append(cell.model.added["rotated"].weight.clone())
        return ()

    fit = FIT | {"optimizers": [optimizer], "probes": [look]}
    assert not run(net, [Rotated(site="1")], {"fit": fit}).failures
    assert torch.allclose(seen[-1] @ seen[-1].T, torch.eye(2), atol=1e-6)
    assert not torch.equal(seen[0], seen[-1])


SUBSPACE = {"site": "0", "rank": 4, "source": "source"}
EQUALITY = {
    "model": "equality_net",
    "data": {"use": "hierarchical_equality", "train": 16, "validation": 1, "test": 4},
}


@pytest.mark.parametrize(
    "where",
    [
        {},
        pytest.param({"workers": 2}, marks=pytest.mark.slow),
        pytest.param({"ray": "local"}, marks=pytest.mark.slow),
    ],
    ids=["here", "workers", "ray"],
)
def test_stored_work_is_never_served_for_other_saved_weights_or_another_knob(where, tmp_path):
    if "ray" in where:
        pytest.importorskip("ray", reason="the extra `ray` is not installed")
    seen = {}

    def look(cell):
        seen.update(module=copy.deepcopy(cell.model.module), rows=list(cell.examples))
        return ()

    pk.run(EQUALITY | {"stages": {"read": {"probes": [look]}}})
    module, rows, path = seen["module"], seen["rows"], tmp_path / "subspace.safetensors"
    model, labels = pk.wrap(module), torch.tensor([row["label"] for row in rows])
    with model.intervene(pk.intervention("interchange", **SUBSPACE), data=rows):
        span = model.added["interchange"].span

    def by_hand(units, source):
        h, other = (module[0](torch.stack([row[k] for row in rows])) for k in ("input", source))
        h[:, units] = other[:, units]
        return F.cross_entropy(module[1:](h), labels).item()

    read = {"use": "forward", "probes": ["classification"]}
    turn = {"turn": "interchange", "during": "turned", "source": "$source"}
    recipe = EQUALITY | {
        "stages": {"read": read, "turned": read},
        "interventions": [{"use": "interchange", **SUBSPACE}, turn],
        "added": {"interchange": str(path)},
    }
    turns = [(slice(0, 4), "source"), (slice(4, 8), "source"), (slice(4, 8), "input")]
    for units, source in turns[:1] if where else turns:
        span.data = torch.eye(16)[:, units]
        pk.save_added(model, "interchange", path)
        result = pk.run(recipe | {"axes": {"source": [source]}}, tmp_path / "out", **where)
        assert not result.failures
        losses = result.rows("class_loss").groupby("stage")["value"].mean().to_dict()
        expected = {"read": by_hand(units, "source"), "turned": by_hand(units, source)}
        assert losses == pytest.approx(expected, abs=1e-6)


SAVE = FIT | {"save_weights": "added"}
START = torch.full((4, 4), 0.1)
QUIET = {"analyses": []}


def stored(folder):
    return [load_file(file)["weight"] for file in sorted(folder.glob("artifacts/*"))]


def fails(cell):
    raise ZeroDivisionError


def test_running_again_loses_no_saved_module(weight, tmp_path):
    def again(model=None, fit=SAVE, seeds=(0, 1), **options):
        recipe = {"model": pk.wrap(model or net()), "data": DATA, "stages": {"fit": fit}}
        recipe |= {"interventions": [Learned()], "seeds": list(seeds)} | QUIET
        return pk.run(recipe, tmp_path, **options)

    again()
    changes = [{"steps": 2}, {"save_weights": False}, {"save_weights": "trained"}]
    for change in [{"seeds": [0]}, *({"fit": SAVE | change} for change in changes)]:
        with pytest.raises(pk.InputError, match="will not make again: artifacts/"):
            again(**change)
    (tmp_path / "run.json").write_text("{")
    with pytest.raises(pk.InputError, match="will not make again"):
        again(seeds=[0])
    again(seeds=[1, 0])
    assert not (tmp_path / "kept").exists()
    with pytest.warns(UserWarning, match="Moved into kept/"):
        again(net(1))
    assert [torch.allclose(x, weight) for x in stored(tmp_path / "kept")] == [True, True]
    again(fit=FIT, replace=True)
    assert not stored(tmp_path) and len(stored(tmp_path / "kept")) == 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(cells? failed|this run trained)")
@pytest.mark.parametrize("share", [True, False])
def test_a_failure_in_a_later_stage_loses_no_module(weight, tmp_path, share):
    def attempt(seed, probe):
        stages = {"fit": SAVE, "read": READ | {"probes": [probe]}}
        recipe = {"model": pk.wrap(net(seed)), "data": DATA, "stages": stages} | QUIET
        recipe["interventions"] = [Learned(during=["fit", "read"])]
        return pk.run(recipe, tmp_path, share=share, replace=True)

    assert attempt(0, fails).failures
    assert torch.allclose(pk.load(tmp_path).artifact("learned")["weight"], weight)
    attempt(1, "loss")
    attempt(1, fails)
    assert not (tmp_path / "kept").exists()
    attempt(0, fails)
    [kept], [earlier] = stored(tmp_path / "kept"), stored(tmp_path)
    assert torch.allclose(kept, weight) and not torch.allclose(earlier, weight)


@pytest.mark.parametrize("share", [True, False])
def test_null_gives_an_untrained_module_and_the_wrapper_keeps_its_own(model, weight, share):
    arms = {"own": {}, "null": {"set": {"added.learned": None}}, "own again": {}}
    result = run(model, [Learned()], arms=arms, share=share)
    assert mean_loss(result, arm="null") == near(START)
    assert mean_loss(result, arm="own") == mean_loss(result, arm="own again") == near(weight)
    item = Learned(during=["fit", "read"])
    result = run(model, [item], {"fit": FIT, "read": READ}, arms=arms, share=share)
    assert mean_loss(result, arm="null") == near(weight)
    assert mean_loss(result, arm="own") == near(trained_by_hand(weight))
    assert loss_under(model, Learned()) == near(weight)
    with pytest.raises(pk.InputError, match='Did you mean "learned"'):
        run(model, [Learned()], added={"learnt": None})


@pytest.mark.parametrize("change", [{"seed": 1}, {"item": Learned(start=0.2)}])
def test_an_optimizer_of_a_module_that_was_built_anew_refuses_to_step(change):
    model = pk.wrap(net())

    def step(optimizer=None, item=None, seed=0):
        with model.intervene(item or Learned(), seed=seed):
            model(IDS).sum().backward()
            (optimizer or torch.optim.SGD(model.added.parameters(), 0.1)).step()

    loss_under(model, Learned())
    stale = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(pk.InputError, match="would not train learned"):
        step(stale, **change)
    step(**change)


@pytest.mark.parametrize(
    ("optimizer", "strength", "reason"),
    [
        ({"parameters": "2"}, 1, "no optimizer include it"),
        ({"parameters": "added", "weight_decay": 0.1}, 0, "no gradient"),
        ({"parameters": "added", "lr": 0}, 1, "learning rate"),
    ],
)
def test_a_module_that_no_step_trains_gets_a_note_and_is_not_saved(optimizer, strength, reason):
    fit = {"optimizers": [{"use": "sgd"} | optimizer]}
    item = Learned(strength=strength, during=["fit", "read"])
    with pytest.warns(UserWarning, match=f'learned was not trained in "fit": .*{reason}'):
        assert not run(net, [item], {"fit": FIT | fit, "read": READ}).failures
    with pytest.warns(UserWarning, match=f"learned untrained: .*{reason}"):
        assert run(net, [item], {"fit": SAVE | fit, "read": READ}).failures


def test_a_module_that_was_trained_before_a_fork_or_came_trained_is_saved(model, weight):
    early = Learned(id="early", until_steps=1)
    arms = {"one": {}, "two": {"interventions": [Learned(id="late", after_steps=2)]}}
    result = run(net, [early], {"fit": SAVE}, arms=arms)
    assert not result.failures and not result.run["notes"]
    decayed = FIT | {"optimizers": [{"use": "sgd", "parameters": "added", "weight_decay": 0.1}]}
    arms["one"] = {"interventions": [Learned(id="late", after_steps=1)]}
    with pytest.warns(UserWarning, match="early was not trained.*no gradient"):
        run(net, [Learned(id="early", until_steps=1, strength=0)], {"fit": decayed}, arms=arms)
    fit = SAVE | {"optimizers": [{"use": "sgd", "parameters": "added.new"}]}
    with pytest.warns(UserWarning, match="learned was not trained"):
        result = run(model, [Learned(id="learned"), Learned(id="new")], {"fit": fit})
    assert torch.equal(result.artifact("learned")["weight"], weight)


def test_a_saved_module_knows_its_model_from_a_tuned_copy_and_from_another(model, tmp_path):
    pk.save_added(model, "learned", path := tmp_path / "edit.safetensors")
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        with warnings.catch_warnings(action="error"):
            pk.load_added(pk.wrap(net().to(dtype)), Learned(), path)
    for layer in (0, 2):
        tuned = net()
        tuned[layer].weight.data *= 1.001 if layer else 1.1
        with pytest.warns(UserWarning, match="weights of this model.* differ"):
            pk.load_added(pk.wrap(tuned), Learned(), path)
    with pytest.warns(UserWarning, match="differ"):
        result = run(tuned, [Learned()], added={"learned": str(path)})
    assert any("differ" in note for note in result.run["notes"])
    other = net(1)
    other[0] = net()[0]
    with pytest.raises(pk.InputError, match="other weights"):
        pk.load_added(pk.wrap(other), Learned(), path)


def test_a_file_without_a_digest_or_samples_of_every_parameter_loads(model, weight, tmp_path):
    pk.save_added(model, "learned", path := tmp_path / "edit.safetensors")
    about = dict(pk.Artifact.load(path).about)
    del about["weight_samples"], about["model_size"]
    header = json.dumps({"name": "learned", "about": about, "order": ["weight"]})
    save_file({"weight": weight}, path, {"probekit": header})
    with pytest.raises(pk.InputError, match="other weights"):
        pk.load_added(pk.wrap(net(1)), Learned(), path)
    with warnings.catch_warnings(action="error"):
        pk.load_added(fresh := pk.wrap(net()), Learned(), path)
    assert loss_under(fresh, Learned()) == near(weight)


def test_null_is_refused_where_build_returns_the_trained_layer(weight):
    class Given(Learned):
        layer: nn.Module

        def build(self, model, data, generator):
            return nn.Sequential(self.layer)

    model, item = pk.wrap(net()), Given(layer=nn.Linear(4, 4, bias=False))
    with model.intervene(item):
        item.layer.weight.data.copy_(weight)
    with pytest.warns(UserWarning, match="cannot have an untrained module"):
        assert run(model, [item], added={"given": None}).failures


def test_a_file_is_neither_loaded_damaged_nor_replaced_by_an_untrained_module(model, tmp_path):
    loss_under(fresh := pk.wrap(net()), Learned())
    for saved in (fresh, fresh, model):
        pk.save_added(saved, "learned", path := tmp_path / "edit.safetensors")
    content = path.read_bytes()
    with pytest.raises(pk.InputError, match="is untrained, and would replace"):
        pk.save_added(fresh, "learned", path)
    assert path.read_bytes() == content
    path.write_bytes(content[:-16] + bytes(16))
    with pytest.raises(pk.InputError, match="is damaged"):
        pk.load_added(fresh, Learned(), path)
