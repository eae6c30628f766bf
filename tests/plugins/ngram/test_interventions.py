import copy
import runpy
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch

import probekit as pk
import tiny
from ngram_cases import DEVICES, brute_count, brute_frequencies, corpus, gpt, loss, tuples
from places import ROOT
from probekit_ngram.contexts import contexts

DATA = corpus()
TOKENS = DATA.split("train").tokens()
HELD_OUT = DATA.split().tokens()[:6]
INPUTS = [{"ids": row[: 4 + index]} for index, row in enumerate(HELD_OUT.tolist())]
EXAMPLE = runpy.run_path(str(ROOT / "examples" / "own_tables.py"))


def by_hand(masked):
    @contextmanager
    def oracle(module):
        def zero(table, args, out):
            return out.masked_fill(
                masked(brute_frequencies(DATA, args[0], table.order))[..., None], 0
            )

        with ExitStack() as stack:
            for table in module.memory.tables.values():
                stack.enter_context(table.register_forward_hook(zero))
            yield

    return oracle


@pytest.mark.parametrize("inject", ["input", "v"])
def test_mask_high_passes_the_five_checks(inject):
    strong, neutral = (pk.intervention("mask_high", threshold=t) for t in (3, 10**6))
    model, oracle = gpt(DATA, inject=inject), by_hand(lambda f: f >= 3)
    pk.testing.check(model, INPUTS, strong, neutral=neutral, oracle=oracle, data=DATA)


def test_mask_low_passes_the_five_checks_and_finds_no_training_context_unseen():
    strong, neutral = (pk.intervention("mask_low", threshold=t) for t in (2, 0))
    model, oracle = gpt(DATA), by_hand(lambda f: f <= 2)
    pk.testing.check(model, TOKENS[:6], strong, neutral=neutral, oracle=oracle, data=DATA)
    pk.testing.check_oracle(model, INPUTS, neutral, by_hand(lambda f: f == 0), data=DATA)


@pytest.mark.parametrize("device", DEVICES)
def test_the_masks_are_complementary_and_masking_all_is_having_no_table(device):
    model, ids = gpt(DATA, device=device), HELD_OUT[:, :-1].to(device)

    def vectors(*items):
        with model.intervene(*items, data=DATA), model.capture("memory.tables.3") as found:
            return model(ids), found["memory.tables.3"]

    low = vectors(pk.intervention("mask_low", threshold=1))[1]
    high = vectors(pk.intervention("mask_high", threshold=2))[1]
    assert low.any() and high.any() and torch.equal(low + high, vectors()[1])
    nothing = vectors(pk.intervention("mask_high", threshold=0))[0]
    assert torch.equal(nothing, gpt(DATA, orders=[], device=device)(ids))
    trigrams = vectors(pk.intervention("mask_high", threshold=0, order=2))[0]
    assert torch.equal(trigrams, gpt(DATA, orders=3, device=device)(ids))


def test_a_masked_position_sends_its_row_no_gradient():
    model = gpt(DATA, collision_free=True, orders=2)
    with model.intervene(pk.intervention("mask_low", threshold=2), data=DATA):
        loss(model, TOKENS).backward()
    table, count = model.memory.tables["2"], brute_count(TOKENS.tolist(), 2)
    moved = table.embedding.weight.grad.to_dense().any(1)[table.rows_of(torch.tensor(list(count)))]
    assert moved.tolist() == [f > 2 for f in count.values()]


@pytest.mark.parametrize("use", ["table_freeze", "backbone_freeze"])
def test_frozen_weights_are_bit_identical_after_20_adamw_steps(use):
    model = gpt(DATA, inject="y")
    for table in model.memory.tables.values():
        table.embedding.sparse = False
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad(set_to_none=False)
            loss(model, TOKENS[:8]).backward()
            optimizer.step()

    train(3)
    before = {name: value.clone() for name, value in model.named_parameters()}
    with model.intervene(pk.intervention(use)):
        train(20)
    same = {name for name, value in model.named_parameters() if torch.equal(value, before[name])}
    group = {name for name in before if "tables" in name or "gates" in name}
    assert len(group) == 4 and same == (group if use == "table_freeze" else set(before) - group)


@pytest.mark.parametrize("use", ["table_freeze", "backbone_freeze"])
def test_the_freezes_pass_the_five_checks(use):
    @contextmanager
    def oracle(module):
        module.requires_grad_(use == "table_freeze")
        module.memory.requires_grad_(use != "table_freeze")
        yield
        module.requires_grad_(True)

    item = pk.intervention(use)
    pk.testing.check(gpt(DATA), INPUTS, item, neutral=item, oracle=oracle)


def test_each_reseed_gives_a_new_hash_in_any_order_of_attachment():
    model = gpt(DATA, rows=1 << 14)
    first, second = (pk.intervention("hash_reseed", id=name) for name in "ab")
    found = contexts(TOKENS, 2).flatten(0, 1).unique(dim=0)

    def rows(*items):
        with model.intervene(*items):
            return model.memory.tables["2"].rows_of(found)

    maps = [rows(), rows(first), rows(second), rows(first, second)]
    assert all((a == b).sum() <= 1 for i, a in enumerate(maps) for b in maps[:i])
    assert torch.equal(rows(second, first), maps[3]) and torch.equal(rows(), maps[0])


@pytest.mark.parametrize("options", [{}, {"method": "permute"}])
def test_a_reseed_passes_the_five_checks_and_only_moves_rows(options):
    model, item = gpt(DATA, orders=2), pk.intervention("hash_reseed", **options)
    table, read = model.memory.tables["2"], []
    with model.intervene(item), model.capture("memory.tables.2.embedding:input") as found:
        model(pk.Examples(INPUTS))
        read.append(found["memory.tables.2.embedding:input"])
    before = table.rows_of(contexts(model.feed(pk.Examples(INPUTS)).ids, 2))
    shared = [rows.flatten()[:, None] == rows.flatten() for rows in (before, read[0])]
    assert torch.equal(*shared) == bool(options)  # a permutation keeps collisions; a hash does not

    def oracle(module):
        return table.register_forward_hook(lambda *_: table.embedding.weight[read[0]])

    off = item.model_copy(update={"enabled": False})
    pk.testing.check(model, INPUTS, item, neutral=off, oracle=oracle)


def test_table_reset_passes_the_five_checks_on_tables_and_gates_that_have_moved():
    model, fresh = gpt(DATA, inject="v"), gpt(DATA, inject="v")
    for parameter in model.memory.parameters():
        torch.nn.init.normal_(parameter)

    @contextmanager
    def oracle(module):
        moved, module.memory = module.memory, fresh.memory
        yield
        module.memory = moved

    item = pk.intervention("table_reset")
    off = item.model_copy(update={"enabled": False})
    pk.testing.check(model, INPUTS, item, neutral=off, oracle=oracle)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_ngram_memory_passes_the_five_checks_on_hugging_face_models(family):
    model = tiny.model(family)
    strong = pk.intervention("ngram_memory", rows=53)
    other = tiny.model(family)
    with other.intervene(strong):
        tables = copy.deepcopy(other.added["ngram_memory"].tables)

    def oracle(module):
        return module.get_input_embeddings().register_forward_hook(
            lambda _, args, out: out + tables["2"](args[0]) + tables["3"](args[0])
        )

    neutral = pk.intervention("ngram_memory", rows=53, zero_init=True)
    pk.testing.check(model, tiny.TEXTS, strong, neutral=neutral, oracle=oracle)


def test_the_named_interventions_find_added_tables_also_under_padding_and_a_cache():
    model, memory = tiny.model(), pk.intervention("ngram_memory", rows=53, orders=2)
    count = brute_count([tiny.ids(text)[0].tolist() for text in tiny.TEXTS], 2)
    site, mask = "added.ngram_memory.tables.2", pk.intervention("mask_low", threshold=0)
    with model.intervene(memory):
        with model.intervene(mask, data=tiny.TEXTS), model.capture(site) as found:
            model(["the cat ran to a dog"])
        expected = [count[c] > 0 for c in tuples(tiny.ids("the cat ran to a dog")[0].tolist(), 2)]
        assert found[site][0].any(-1).tolist() == expected
        for item in (mask, pk.intervention("hash_reseed")):
            pk.testing.check_liveness(model, tiny.PAIRED, item, data=tiny.TEXTS)
            pk.testing.check_invariance(model, tiny.PAIRED, item, data=tiny.TEXTS)
        with model.intervene(pk.intervention("backbone_freeze")):
            learning = [name for name, p in model.named_parameters() if p.requires_grad]
        assert learning == [f"{site}.embedding.weight"]


def test_a_mask_on_a_users_own_table_equals_a_hand_written_hook():
    module = EXAMPLE["TrigramLM"]()
    rare = brute_frequencies(DATA, HELD_OUT[:, :-1], 3)[..., None] <= 1
    item = pk.intervention("mask_low", site="trigrams", order=3, threshold=1)

    def oracle(module):
        return module.trigrams.register_forward_hook(lambda _, args, out: out * ~rare)

    pk.testing.check_oracle(module, HELD_OUT, item, oracle, data=TOKENS)


@pytest.mark.slow
def test_the_example_finds_the_gap_in_rare_contexts(capsys):
    with torch.random.fork_rng():
        EXAMPLE["main"](Path(torch.nn.functional.__file__))
    lines = capsys.readouterr().out.splitlines()[1:]
    gaps = {line.split()[0]: float(line.split()[-1]) for line in lines}
    assert len(set(gaps.values())) == 6 and 0 < gaps["mask_low"] < gaps["control"] / 2


@pytest.mark.parametrize(
    ("use", "options", "message"),
    [
        ("table_freeze", {}, "finds no tables.*`parameters`"),
        ("table_reset", {"parameters": "trigrams"}, "did not see the initial value"),
        ("hash_reseed", {}, "finds no tables.*`site`"),
        ("hash_reseed", {"site": "head"}, "is a Sequential"),
        ("hash_reseed", {"site": "trigrams", "method": "rehash"}, "method: permute"),
        ("mask_low", {"threshold": 1}, "finds no tables"),
        ("mask_low", {"threshold": 1, "site": "trigrams", "order": 2}, "Give `order: 3`"),
        ("mask_low", {"threshold": 1, "site": "trigrams:input", "order": 3}, "needs vectors"),
        ("ngram_memory", {}, "needs `site`"),
    ],
)
def test_what_a_users_model_leaves_unsaid_is_asked_for(use, options, message):
    model, item = pk.wrap(EXAMPLE["TrigramLM"]()), pk.intervention(use, **options)
    with pytest.raises(pk.InputError, match=message), model.intervene(item, data=TOKENS):
        model(HELD_OUT)
