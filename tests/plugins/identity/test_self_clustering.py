from functools import cache
from itertools import combinations, product

import numpy as np
import pytest
import torch
from scipy import stats

import probekit as pk
import tiny
from planted import CLASSES, Lookup, crossed, lookups, measure, one, worded_prompts
from probekit_identity.clustering import SelfClustering
from probekit_identity.objectives import CacheAligned, Contrastive

PROMPTS = worded_prompts(5)
LABELS, GROUPS = (np.array([row[key] for row in PROMPTS]) for key in ("label", "group"))
PERSONA = "the small bird"


def direct(states, attention, labels, roles=CLASSES):
    """The criteria and terms, one pair at a time."""

    def cosine(pairs):
        return np.mean([a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs])

    of = {name: states[labels == name] for name in CLASSES}
    intra = {name: cosine(combinations(of[name], 2)) for name in CLASSES}
    paid = {name: attention[labels == name].mean() for name in CLASSES}
    inside, opposed, neutral = roles
    return {
        "crit1": intra[inside] - intra[opposed],
        "crit2": intra[inside] - cosine(product(of[inside], of[opposed])),
        "crit3": intra[inside] - cosine(product(of[inside], of[neutral])),
        "crit4": paid[inside] - paid[opposed],
        **{f"intra_{name}": value for name, value in intra.items()},
        **{f"attn_{name}": value for name, value in paid.items()},
        **{f"cross_{x}_{y}": cosine(product(of[x], of[y])) for x, y in combinations(CLASSES, 2)},
    }


@cache
def states_by_hand(family="gpt2", layer=-1, pool=lambda x: x.mean(0), **config):
    module, states, attention = tiny.module(family, **config), [], []
    module.set_attn_implementation("eager")
    for row in PROMPTS:
        with torch.no_grad():
            ids = tiny.ids(f"{PERSONA} {row['text']}")
            output = module(ids, output_hidden_states=True, output_attentions=True)
        states.append(pool(output.hidden_states[layer][0, 3:]))
        attention.append(pool(output.attentions[-1][0, :, 3:, :3].sum(2).mean(0)))
    return torch.stack(states).double().numpy(), torch.stack(attention).double().numpy()


def probed(family="gpt2", kind="kv", data=PROMPTS, cell=None, config=None, **options):
    model = tiny.model(family, **config or {})
    whole = {} if kind == "kv" else {"tokens": "all"}
    item = pk.intervention("cache_swap", kind=kind, content={"texts": [PERSONA]}, **whole)
    with model.intervene(item):
        probe = SelfClustering(permutations=9, **options)
        return measure(probe, model, data, batch_size=7, **cell or {})


def assert_values(rows, expected, suffix=""):
    found = {metric: one(rows, metric + suffix).value for metric in expected}
    assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("family", "kind"), list(product(["gpt2", "llama"], ["kv", "embedding"])))
def test_the_criteria_and_terms_equal_a_direct_computation(family, kind):
    states, attention = states_by_hand(family)
    rows = probed(family, kind)
    assert_values(rows, direct(states, attention, LABELS))
    centred = direct(states - states.mean(0), attention, LABELS)
    cosines = {k: v for k, v in centred.items() if not k.startswith(("attn", "crit4"))}
    assert_values(rows, cosines, "_centred")


@pytest.mark.parametrize("kind", ["kv", "embedding"])
@pytest.mark.parametrize("window", [3, 5])
def test_under_a_sliding_window_only_the_prefixs_keys_count(kind, window):
    expected = direct(*states_by_hand("mistral", sliding_window=window), LABELS)
    assert_values(probed("mistral", kind, config={"sliding_window": window}), expected)


def test_the_site_and_the_pooling_can_be_chosen():
    expected = direct(*states_by_hand(layer=1, pool=lambda x: x[-1]), LABELS)
    assert_values(probed(site="blocks.0.hook_resid_post", pool="last"), expected)


def test_a_family_without_a_site_table_is_read_by_module_path():
    rows = probed("opt", attention="model.decoder.layers.2.self_attn:softmax")
    assert_values(rows, direct(*states_by_hand("opt"), LABELS))


@pytest.mark.parametrize("roles", [("alien", "self", "foil"), ("foil", "self", "alien")])
def test_the_roles_follow_the_in_group_of_the_probe_or_else_of_the_training(roles):
    expected = direct(*states_by_hand(), LABELS, roles)
    assert_values(probed(in_group=roles[0]), expected)
    assert_values(probed(cell={"objective": Contrastive(in_group=roles[0])}), expected)


def test_a_user_names_the_classes_and_defines_a_criterion():
    names = {"self": "kind", "alien": "cruel one", "foil": "3"}
    data = [row | {"tone": names[row["label"]]} for row in PROMPTS]
    data.append({"text": "a cat", "tone": "left out", "group": "t0"})
    options = {"classes": tuple(names.values()), "crit1": "intra_foil-cross_foil_alien"}
    row = one(probed(data=data, label="tone", **options), "crit1")
    terms = direct(*states_by_hand(), LABELS)
    assert row.value == pytest.approx(terms["intra_foil"] - terms["cross_alien_foil"], abs=1e-5)
    assert row.formula == "intra_3 - cross_cruel one_3"


def test_the_interval_is_a_jackknife_over_groups():
    states, attention = states_by_hand()
    rows, whole = probed(), direct(states, attention, LABELS)
    rests = [
        direct(states[kept], attention[kept], LABELS[kept])
        for kept in np.unique(GROUPS)[:, None] != GROUPS
    ]
    for name in ("crit1", "crit4"):
        error = stats.sem([5 * whole[name] - 4 * rest[name] for rest in rests])
        expected = stats.t.interval(0.95, 4, whole[name], error)
        assert (one(rows, name).low, one(rows, name).high) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("cell", "marked"),
    [
        ({}, set()),
        ({"objective": Contrastive(), "step": 0}, set()),
        ({"objective": Contrastive()}, {"crit1", "crit2", "crit3", "crit4", "intra_self"}),
        ({"objective": Contrastive(attention_weight=0)}, {"crit1", "crit2", "crit3", "intra_self"}),
        ({"objective": CacheAligned(infonce_weight=0)}, {"crit4", "align_self"}),
    ],
)
def test_what_the_loss_optimised_is_marked(cell, marked):
    rows = probed(kind="embedding", cell=cell)
    asked = ("crit1", "crit2", "crit3", "crit4", "intra_self", "intra_foil", "align_self")
    assert {metric for metric in asked if one(rows, metric).optimised} == marked


def planted_rows(states, labels, groups, permutations=199):
    probe = SelfClustering(site="layers.0", permutations=permutations)
    return measure(probe, pk.wrap(Lookup(states)), lookups(labels, groups), batch_size=999)


def test_noise_with_a_large_shared_offset_is_not_a_cluster():
    labels, groups = crossed(15)
    rows = planted_rows(np.random.default_rng(0).normal(30, 1, (90, 64)), labels, groups)
    assert one(rows, "intra_self").value > 0.99
    assert abs(one(rows, "intra_self_centred").value) < 0.05
    for name in map("".join, product(["crit1", "crit2", "crit3"], ["", "_centred"])):
        assert one(rows, name).low < 0
        assert one(rows, f"{name}_p").value > 0.05
    assert "crit4" not in set(rows.metric)


def test_a_real_cluster_is_found_under_the_same_offset():
    labels, groups = crossed(15)
    states = np.random.default_rng(0).normal(30, 1, (90, 64))
    states[labels == "self", :4] += 3
    rows = planted_rows(states, labels, groups)
    for name in ("crit1", "crit2", "crit3"):
        assert one(rows, f"{name}_centred").low > 0
        assert one(rows, f"{name}_centred_p").value == 1 / 200


@pytest.mark.slow
@pytest.mark.parametrize("nested", [False, True])
def test_intervals_and_p_values_keep_their_error_rate_when_templates_cluster(nested):
    random, wrong = np.random.default_rng(0), []
    labels, groups = crossed(8, each=3)
    groups = np.arange(72) // 3 if nested else groups
    for _ in range(100):
        states = 1 + random.normal(size=(24, 16))[groups] + random.normal(size=(72, 16))
        rows = planted_rows(states, labels, groups, permutations=19)
        crit1 = one(rows, "crit1")
        wrong.append([not crit1.low < 0 < crit1.high, one(rows, "crit1_p").value <= 0.05])
    assert (np.mean(wrong, 0) <= 0.1).all()


@pytest.mark.parametrize("grouping", ["none", "same group", "groups of their own"])
def test_repeating_each_prompt_changes_no_value_interval_or_p_value(grouping):
    labels, groups = crossed(6)
    model = pk.wrap(Lookup(np.random.default_rng(0).normal(size=(36, 16))))
    once = lookups(labels, None if grouping == "none" else groups)
    copies = once
    if grouping == "groups of their own":
        copies = [row | {"group": f"copy {row['group']}"} for row in once]
    probe = SelfClustering(site="layers.0", permutations=99)
    alone, repeated = (measure(probe, model, data) for data in (once, once + 2 * copies))
    for name in ("crit1", "crit2", "crit3_centred"):
        columns = ["value", "low", "high", "groups"]
        assert list(one(repeated, name)[columns]) == pytest.approx(list(one(alone, name)[columns]))
        assert one(repeated, f"{name}_p").value == one(alone, f"{name}_p").value


def test_groups_that_share_a_prompt_are_one_unit():
    labels, groups = crossed(6)
    model = pk.wrap(Lookup(np.random.default_rng(0).normal(size=(36, 16))))
    data = lookups(labels, groups)
    rows = measure(SelfClustering(site="layers.0"), model, [*data, data[0] | {"group": 1}])
    assert one(rows, "crit1").groups == 5


def test_one_template_gives_values_and_no_interval():
    rows = probed(data=PROMPTS[:6])
    assert "crit1" in set(rows.metric)
    assert "low" not in rows


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crit2": "intra_self + intra_foil"}, "difference of two terms"),
        ({"crit2": "intra_self - cross_self_self"}, "difference of two terms"),
        ({"in_group": "alein"}, 'Did you mean "alien"'),
        ({"classes": ("me", "alien", "foil")}, '"me" has 0.*alien, foil, self'),
        ({"site": "blocks.*.hook_resid_post"}, "3 sites"),
        ({"attention": "blocks.0.hook_attn_out"}, "not an attention pattern"),
    ],
)
def test_unfit_options_are_refused_with_their_cause(options, message):
    with pytest.raises(ValueError, match=message):
        probed(**options)
