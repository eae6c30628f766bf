"""A reseed keeps hash heads apart, and is saved with the weights."""

import copy
import io
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import probekit as pk
import tiny
from ngram_cases import corpus, gpt, loss

SIZES = 97, 101, 3001
ROWS = sum(SIZES)
IDS = torch.randint(200, (64, 32), generator=torch.Generator().manual_seed(0))
DATA = corpus()
TOKENS = DATA.split("train").tokens()


def hashed(ids, rows, factor=211):
    return (F.pad(ids, (1, 0))[..., :-1] * factor + ids) % rows


def stacked(ids):
    starts = 0, SIZES[0], SIZES[0] + SIZES[1]
    return torch.stack([hashed(ids, n) + at for n, at in zip(SIZES, starts, strict=True)], -1)


class Net(nn.Module):
    """Its table's first column holds each row's number. `read` gives `[batch, position, head, 4]`."""

    def __init__(self, read=lambda t, x: t(stacked(x)), rows=ROWS):
        super().__init__()
        self.table, self.head, self.read = nn.Embedding(rows, 4), nn.Linear(3, 200), read
        self.table.weight.data[:, 0] = torch.arange(rows)

    def forward(self, ids):
        vectors = self.read(self.table, ids)
        self.rows = vectors[..., 0].detach().long()
        return self.head(vectors[..., 1:].sum(-2))


def reseed(**options):
    return pk.intervention("hash_reseed", site="table", **options)


def rows_before_and_after(net, **options):
    net(IDS)
    before = net.rows
    with pk.wrap(net).intervene(reseed(**options)):
        net(IDS)
    return before, net.rows.contiguous()


@pytest.mark.parametrize(
    "read",
    [
        lambda t, x: t(stacked(x)),
        lambda t, x: t(stacked(x).permute(2, 1, 0)).permute(2, 1, 0, 3),
        lambda t, x: t(stacked(x).flatten()).view(*x.shape, 3, 4),
        lambda t, x: t(stacked(x[:, :-1])),
        lambda t, x: torch.stack([t(head) for head in stacked(x).unbind(-1)], 2),
        lambda t, x: torch.stack([t(step) for step in stacked(x).unbind(1)], 1),
    ],
    ids=["last", "first", "flat", "shifted", "a read each", "a loop over time"],
)
def test_each_head_keeps_its_own_rows(read):
    before, after = rows_before_and_after(Net(read))
    borders = torch.tensor(SIZES).cumsum(0)
    assert (torch.bucketize(after, borders, right=True) == torch.arange(3)).all()
    assert ((before != after).float().mean((0, 1)) > 0.9).all()
    pairs = torch.stack([before.flatten(), after.flatten()]).unique(dim=1)
    assert pairs.shape[1] == len(before.unique()) == len(after.unique())


def test_interleaved_heads_keep_theirs_too():
    net = Net(lambda t, x: t(torch.stack([hashed(x, 97, 5 + h) * 2 + h for h in (0, 1)], -1)), 194)
    before, after = rows_before_and_after(net)
    assert (after % 2 == torch.arange(2)).all() and (before != after).float().mean() > 0.9


def test_heads_that_share_all_rows_are_permuted_as_one():
    shared = Net(lambda t, x: t(torch.stack([hashed(x, 97), hashed(x, 97, 5)], -1)), 97)
    single = Net(lambda t, x: t(hashed(x, 97)[..., None]), 97)
    assert torch.equal(*(rows_before_and_after(net)[1][..., 0] for net in (shared, single)))


def test_heads_that_cannot_be_found_are_asked_for():
    def read(table, ids):
        rows, places = stacked(ids).unique(return_inverse=True)
        return table(rows)[places]

    with pytest.raises(pk.InputError, match="Give `head_rows`"):
        rows_before_and_after(Net(read))
    after = rows_before_and_after(Net(read), head_rows=SIZES)[1]
    assert (
        torch.bucketize(after, torch.tensor(SIZES).cumsum(0), right=True) == torch.arange(3)
    ).all()
    with pytest.raises(pk.InputError, match="adds up to 198"):
        rows_before_and_after(Net(read), head_rows=SIZES[:2])
    places = torch.randperm(sum(SIZES), generator=torch.Generator().manual_seed(0))
    with pytest.raises(pk.InputError, match="scattered"):
        rows_before_and_after(Net(lambda t, x: t(places[stacked(x)])))


class Bigrams(nn.Module):
    def __init__(self, tie=None):
        super().__init__()
        self.table, self.head, self.tie = nn.Embedding(12, 8), nn.Linear(8, 12), tie
        if tie == "by name":
            self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.table(hashed(ids, 12, 5))
        return x @ self.table.weight.T if self.tie == "by use" else self.head(x)


MODELS = {
    "permute": (Bigrams, {"site": "table"}),
    "rehash": (lambda: gpt(DATA, layers=1).module, {}),
}


def train(net, steps=2):
    optimizer = torch.optim.SGD(net.parameters(), 0.5)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(net, TOKENS).backward()
        optimizer.step()
    return loss(net, TOKENS).item()


def through_a_file(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def loaded(make, state):
    net = make()
    net.load_state_dict(state)
    return net


@pytest.mark.parametrize("method", MODELS)
def test_what_is_saved_or_copied_under_reseeds_or_after_them_is_the_trained_model(method):
    make, options = MODELS[method]
    net, items = make(), [pk.intervention("hash_reseed", id=name, **options) for name in "ab"]

    def copies():
        return [
            loaded(make, through_a_file(net.state_dict())),
            copy.deepcopy(net),
            through_a_file(net),
        ]

    with pk.wrap(net).intervene(*items):
        trained, made = train(net), copies()
    assert loss(net, TOKENS).item() != trained
    net.double().float()
    assert [loss(other, TOKENS).item() for other in made + copies()] == [trained] * 6
    made[1].load_state_dict(made[2].state_dict())
    assert loss(made[1], TOKENS).item() == trained
    again = pk.wrap(made[0]).intervene(items[0])
    with pytest.raises(pk.InputError, match="have its new hash already"), again:
        pass
    with pk.wrap(net).intervene(*items):
        assert loss(net, TOKENS).item() == trained
    later = train(net)  # under its own hash again
    assert [loss(other, TOKENS).item() for other in copies()] == [later] * 3


@pytest.mark.parametrize("method", MODELS)
def test_loading_inside_the_block_goes_on_where_it_was(method):
    make, options = MODELS[method]
    net, fresh, item = make(), make(), pk.intervention("hash_reseed", **options)
    start = copy.deepcopy(net.state_dict())
    with pk.wrap(net).intervene(item):
        first, trained = loss(net, TOKENS).item(), train(net)
        state = through_a_file(net.state_dict())
    with pk.wrap(fresh).intervene(item):
        for saved in (state, dict(state)):
            fresh.load_state_dict(saved)
            assert loss(fresh, TOKENS).item() == trained
            assert all(map(torch.equal, fresh.parameters(), net.parameters()))
        fresh.load_state_dict(start)
        assert loss(fresh, TOKENS).item() == first
        if method == "permute":
            with pytest.raises(pk.InputError, match="do not say whether"):
                fresh.load_state_dict(dict(start))


def trained_by_hand(net):
    """The logits of `Bigrams` with the rows that the reseed gives its look-ups."""
    numbered = Bigrams()
    numbered.table.weight.data[:, 0] = torch.arange(12)
    with pk.wrap(numbered).intervene(reseed()):
        numbered.head = nn.Identity()
        rows = numbered(TOKENS)[..., 0].long()
    assert not torch.equal(rows, hashed(TOKENS, 12, 5))
    return net.head(net.table.weight[rows])


def saved(net):
    return loaded(Bigrams, net.state_dict())(TOKENS)


def hooks_on(net):
    table = net.table
    return len(table._state_dict_hooks) + len(table._forward_hooks)


@pytest.mark.parametrize("frozen", [False, True])
def test_only_training_with_the_old_hash_ends_a_saved_reseed(frozen):
    net = Bigrams()
    net.table.requires_grad_(not frozen)
    with pk.wrap(net).intervene(reseed()):
        train(net)
    net(TOKENS)
    net.head.bias.data += 0.1
    net.half().float()
    assert torch.equal(saved(net), trained_by_hand(net))
    with pk.wrap(net).intervene(reseed(draw=1)):
        net(TOKENS)
        net.bfloat16().float()
    loss(net, TOKENS).backward()
    assert torch.equal(saved(net), trained_by_hand(net))
    train(net)
    assert torch.equal(saved(net), net(TOKENS))


def test_a_fork_brings_back_the_hash_of_its_weights_and_the_hooks_go():
    net = Bigrams()
    model = pk.wrap(net)
    early, first = model.fork(), net(TOKENS)
    train(net)
    with model.intervene(reseed()):
        train(net)
        inside, second = model.fork(), trained_by_hand(net)
        train(net)
    after, third = model.fork(), trained_by_hand(net)
    for _ in range(2):
        for fork, expected in (early, first), (inside, second), (after, third):
            fork.restore()
            assert torch.equal(saved(net), expected)
            train(net)
            assert torch.equal(saved(net), net(TOKENS))
    with model.intervene(reseed()):
        early.restore()
        train(net)
    assert torch.equal(saved(net), trained_by_hand(net))
    del fork, inside, after
    early.restore()
    assert not hooks_on(net)
    with model.intervene(reseed()):
        train(net)
        early.restore()
    assert not hooks_on(net) and torch.equal(saved(net), first)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: through_a_file(copy.deepcopy(x))])
def test_an_optimizer_that_is_copied_with_a_reordered_table_is_refused(copied):
    def step(net, optimizer):
        optimizer.zero_grad()
        loss(net, TOKENS).backward()
        optimizer.step()

    net = Bigrams()
    optimizer = torch.optim.Adam(net.parameters(), 0.1)
    with pk.wrap(net).intervene(reseed()):
        step(net, optimizer)
        twin, stale = copied((net, optimizer))
        with pytest.raises(pk.InputError, match="Copy both before"):
            step(twin, stale)
        for one in (net, twin):
            fresh = torch.optim.Adagrad(one.parameters(), 0.1, initial_accumulator_value=1)
            step(one, fresh)
            step(one, fresh)
    torch.testing.assert_close(twin(TOKENS), trained_by_hand(net))


def test_an_averaged_model_runs_inside_the_same_reseed():
    net = Bigrams()
    average = torch.optim.swa_utils.AveragedModel(net)
    with pk.wrap(net).intervene(reseed()):
        train(net)
        average.update_parameters(net)
    with pk.wrap(average.module).intervene(reseed()):
        assert torch.equal(average(TOKENS), trained_by_hand(net))


@pytest.mark.parametrize("offsets", [False, True])
def test_a_bag_is_reseeded_as_the_embedding_whose_rows_it_sums(offsets):
    def read(table, ids):
        rows = stacked(ids).view(-1, 3)
        given = (rows.flatten(), torch.arange(len(rows)) * 3) if offsets else (rows,)
        return table(*given).view(*ids.shape, 1, 4)

    plain, net, fresh = Net(), Net(read), Net(read)
    net.table = nn.EmbeddingBag.from_pretrained(plain.table.weight.detach().clone(), mode="sum")
    fresh.table = nn.EmbeddingBag(ROWS, 4, mode="sum")
    net.tokens = fresh.tokens = nn.Embedding(200, 1)  # by which the wrapper knows a model of tokens
    expected = net.head(plain.table.weight[rows_before_and_after(plain)[1], 1:].sum(2))
    with pk.wrap(net).intervene(reseed()):
        torch.testing.assert_close(net(IDS), expected)
        fresh.load_state_dict(net.state_dict())
    torch.testing.assert_close(fresh(IDS), expected)


def test_a_site_that_is_no_table_is_told_the_tables():
    wrong = pk.wrap(Bigrams()).intervene(pk.intervention("hash_reseed", site="head"))
    with pytest.raises(pk.InputError, match='such as "table"'), wrong:
        pass


@pytest.mark.parametrize("tie", ["by name", "by use"])
def test_a_tied_table_that_was_trained_under_a_reseed_is_not_saved_without_it(tie):
    net = Bigrams(tie)
    with pk.wrap(net).intervene(reseed()):
        assert torch.equal(net.state_dict()["table.weight"], net.table.weight)
        train(net)
    with pytest.raises(pk.InputError, match="cannot hold the new hash"):
        net.state_dict()


@pytest.mark.parametrize("method", MODELS)
def test_the_weights_of_a_run_have_the_hash_that_they_were_trained_with(method, tmp_path):
    make, options = MODELS[method]
    fit = {
        "use": "train",
        "passes": 2,
        "save_weights": True,
        "optimizers": [{"use": "sgd", "lr": 1}],
    }
    result = pk.run(
        {
            "model": make(),
            "data": {"train": TOKENS, "test": TOKENS[:8]},
            "stages": {"fit": fit, "read": {"use": "forward", "probes": ["loss"]}},
            "interventions": [
                {"use": "hash_reseed", "after_passes": 1, "during": ["fit", "read"], **options}
            ],
        },
        out=tmp_path / "run",
    )
    measured = result.metrics.query("stage == 'read' and metric == 'loss'").value.mean()
    net = loaded(make, result.weights(result.cells.cell[0]))
    assert loss(net, TOKENS[:8]).item() == pytest.approx(measured)


def test_a_run_that_could_not_save_its_reseed_is_refused_before_it_trains(tmp_path):
    class Counted(pk.Objective):
        def loss(self, cell, batch):
            steps.append(cell.step)
            return loss(cell.model.module, batch.tokens())

    steps = []
    fit = {"use": "train", "steps": 2, "objective": Counted(), "save_weights": True}
    recipe = {"model": Bigrams("by name"), "data": {"train": TOKENS}, "stages": {"fit": fit}}
    with pytest.warns(UserWarning, match="1 cells failed.*leave out `save_weights`"):
        pk.run(recipe | {"interventions": [reseed()]}, out=tmp_path / "run")
    assert not steps


def test_a_recipe_does_not_reseed_its_own_saved_weights_again(tmp_path):
    stages = {"fit": {"use": "train", "steps": 1, "save_weights": True}}
    recipe = {"data": {"train": TOKENS}, "stages": stages, "interventions": [reseed()]}
    result = pk.run(recipe | {"model": Bigrams()}, out=tmp_path / "run")
    net = loaded(Bigrams, result.weights(result.cells.cell[0]))
    with pytest.warns(UserWarning, match="1 cells failed.*have its new hash already"):
        pk.run(recipe | {"model": net}, out=tmp_path / "again")


@pytest.mark.slow
def test_another_process_does_not_reseed_saved_weights_again(tmp_path):
    script = """
import sys, torch, probekit as pk
net = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 50))
with pk.wrap(net).intervene(pk.intervention("hash_reseed", site="0")):
    torch.save(dict(net.state_dict()), sys.argv[1])
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "net.pt"], check=True)
    net = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50))
    net.load_state_dict(torch.load(tmp_path / "net.pt"))
    again = pk.wrap(net).intervene(pk.intervention("hash_reseed", site="0"))
    with pytest.raises(pk.InputError, match="have its new hash already"), again:
        pass


@pytest.mark.slow
def test_an_adapter_that_was_trained_under_a_reseed_is_not_saved_without_it(tmp_path):
    from peft import LoraConfig, get_peft_model

    base = tiny.module("llama", tie_word_embeddings=False)
    module = get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj"]))
    item = pk.intervention("hash_reseed", site="base_model.model.model.embed_tokens")
    with pk.wrap(module).intervene(item):
        module(TOKENS, labels=TOKENS).loss.backward()
        torch.optim.SGD(module.parameters(), 1).step()
        with pytest.raises(pk.InputError, match="adapter is saved without"):
            module.save_pretrained(tmp_path)


def test_weights_of_earlier_releases_load():
    net = gpt(DATA).module
    old = {name: x for name, x in net.state_dict().items() if not name.endswith("rehash")}
    assert loss(loaded(lambda: gpt(DATA, seed=1).module, old), TOKENS) == loss(net, TOKENS)


@pytest.mark.slow
def test_transformers_saves_the_reseed(tmp_path):
    module = tiny.module("llama", tie_word_embeddings=False)
    with pk.wrap(module).intervene(pk.intervention("hash_reseed", site="model.embed_tokens")):
        expected = module(TOKENS).logits
        module.save_pretrained(tmp_path)
    assert not torch.equal(module(TOKENS).logits, expected)
    assert torch.equal(type(module).from_pretrained(tmp_path)(TOKENS).logits, expected)


@pytest.mark.slow
def test_transformer_lens_saves_the_reseed():
    model, fresh = tiny.lens(), tiny.lens()
    wrong = model.intervene(pk.intervention("hash_reseed", site="hook_embed"))
    with pytest.raises(pk.InputError, match='such as "embed" or'), wrong:
        pass
    with model.intervene(pk.intervention("hash_reseed", site="embed")):
        expected = model(TOKENS)
        fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh(TOKENS), expected) and not torch.equal(model(TOKENS), expected)
