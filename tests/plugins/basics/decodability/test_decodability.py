import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import (
    PredefinedSplit,
    StratifiedGroupKFold,
    cross_val_predict,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import probekit as pk
import tiny
from planted import Lookup, lookups, measure, one, worded_prompts
from probekit_basics.decodability.probe import Decodability
from probekit_basics.decodability.resampling import accuracy_interval, shuffles


def hits(features, labels, folds, scale=StandardScaler):
    pipeline = make_pipeline(scale(), LogisticRegression(max_iter=1000))
    return cross_val_predict(pipeline, features, labels, cv=PredefinedSplit(folds)) == labels


def folds_of(rows):
    return rows[rows.metric == "correct"].fold.to_numpy(int)


def planted_rows(tables, labels, groups=None, **options):
    probe = Decodability(site="layers.*", **{"shuffles": 0} | options)
    return measure(probe, pk.wrap(Lookup(*tables)), lookups(labels, groups))


def test_it_equals_nested_cross_validation_written_by_hand():
    random = np.random.default_rng(0)
    labels, groups = random.integers(3, size=90), np.arange(90) // 3
    tables = (random.normal(size=(3, 90, 6)) + 0.9 * np.eye(6)[labels]).astype(np.float32)
    tables *= np.logspace(-3, 3, 6, dtype=np.float32)
    rows = planted_rows(tables, labels, groups)
    folds = np.empty(90, int)
    splitter = StratifiedGroupKFold(5, shuffle=True, random_state=0)
    for fold, (_, held) in enumerate(splitter.split(labels, labels, groups.astype(str))):
        folds[held] = fold
    assert (folds_of(rows) == folds).all()
    by_site = [hits(table, labels, folds) for table in tables]
    assert list(rows[rows.metric == "site_accuracy"].value) == [h.mean() for h in by_site]
    expected, chosen = np.empty(90), set()
    for held in folds == np.arange(5)[:, None]:
        best = np.argmax([hits(t[~held], labels[~held], folds[~held]).sum() for t in tables])
        expected[held] = by_site[best][held]
        chosen.add(best)
    assert len(chosen) > 1, "the folds must disagree for this to test the choice"
    assert (rows[rows.metric == "correct"].value == expected).all()
    assert one(rows, "accuracy").value == expected.mean()
    assert one(rows, "majority_accuracy").value == np.bincount(labels).max() / 90


@pytest.mark.slow
def test_on_cities_it_equals_a_pipeline_written_by_hand(outside_data):
    table = pd.read_csv(outside_data / "cities.csv")
    model = pk.wrap("distilbert/distilgpt2")
    data = table.rename(columns={"statement": "text", "city": "group"})
    rows = measure(Decodability(site="blocks.2.hook_resid_post", shuffles=0), model, data)
    assert (table.assign(fold=folds_of(rows)).groupby("city").fold.nunique() == 1).all()
    body, features = model.module.transformer, np.empty((len(table), 768), np.float32)
    body.h, body.ln_f = body.h[:3], torch.nn.Identity()
    ids = pd.Series(model.tokenizer(list(table.statement)).input_ids)
    for _, alike in ids.groupby(ids.map(len)):
        with torch.no_grad():
            features[alike.index] = body(torch.tensor(list(alike))).last_hidden_state[:, -1]
    expected = hits(features, table.label.to_numpy(), folds_of(rows))
    # Batches of other shapes round differently, which can move a statement on the boundary.
    assert (rows[rows.metric == "correct"].value != expected).mean() < 0.005
    assert one(rows, "accuracy").value == pytest.approx(expected.mean(), abs=0.003)


@pytest.mark.parametrize("pool", ["mean", "last"])
def test_texts_are_pooled_by_their_own_tokens_and_compared_with_a_bag_of_them(pool):
    prompts, model = worded_prompts(10), tiny.model()
    for row in prompts[::7]:
        row["label"] = "self"
    texts, labels = (np.array([row[key] for row in prompts]) for key in ("text", "label"))
    probe = Decodability(site="blocks.1.hook_resid_post", pool=pool, shuffles=0)
    rows = measure(probe, model, prompts)
    with torch.no_grad():
        states = [
            model.module(tiny.ids(t), output_hidden_states=True).hidden_states[2] for t in texts
        ]
    features = torch.cat([each.mean(1) if pool == "mean" else each[:, -1] for each in states])
    expected = hits(features.numpy(), labels, folds_of(rows))
    assert (rows[rows.metric == "correct"].value == expected).all()
    bag = hits(
        texts, labels, folds_of(rows), lambda: CountVectorizer(binary=True, analyzer=str.split)
    )
    assert one(rows, "bag_of_tokens_accuracy").value == bag.mean()


def test_the_best_of_24_layers_of_noise_is_at_chance():
    nested, best = [], []
    for random in map(np.random.default_rng, range(4)):
        rows = planted_rows(random.normal(size=(24, 96, 8)), np.arange(96) % 2, folds=3)
        nested.append(one(rows, "accuracy").value)
        best.append(rows[rows.metric == "site_accuracy"].value.max())
    assert np.mean(best) > 0.58
    assert np.mean(nested) == pytest.approx(0.5, abs=0.05)


def test_the_one_layer_that_holds_the_label_is_found_and_beats_every_shuffle():
    labels, tables = np.arange(60) % 2, np.random.default_rng(0).normal(size=(4, 60, 8))
    tables[2, :, 0] += 6 * labels
    rows = planted_rows(tables, labels, shuffles=19)
    assert one(rows, "accuracy").low > 0.8
    assert rows[rows.metric == "site_chosen"].set_index("layer").value[2] == 1
    assert rows[rows.metric == "shuffled_accuracy"].value.mean() == pytest.approx(0.5, abs=0.06)
    assert one(rows, "accuracy_p").value == 1 / 20


def test_labels_that_follow_only_the_template_are_at_chance_under_a_group_split():
    groups, grouped = np.arange(120) // 3, []
    for random in map(np.random.default_rng, range(10)):
        tables = [random.normal(size=(40, 64))[groups] + 0.1 * random.normal(size=(120, 64))]
        assert one(planted_rows(tables, groups % 2), "accuracy").value > 0.9
        grouped.append(planted_rows(tables, groups % 2, groups, shuffles=2))
    scores = pd.concat(grouped).groupby("metric")
    assert scores.value.mean()["accuracy"] == pytest.approx(0.5, abs=0.06)
    assert scores.value.mean()["shuffled_accuracy"] == pytest.approx(0.5, abs=0.06)
    assert scores.low.max()["accuracy"] < 0.6


def test_it_reads_a_model_without_tokens():
    labels = torch.arange(30) % 2
    images = tiny.images(30) + 2 * labels.view(-1, 1, 1, 1)
    data = [{"input": x, "label": int(y)} for x, y in zip(images, labels, strict=True)]
    rows = measure(Decodability(site="3", shuffles=2), tiny.convnet(), data)
    assert one(rows, "accuracy").value == 1
    assert "bag_of_tokens_accuracy" not in set(rows.metric)


def test_an_input_in_two_groups_is_refused_or_dropped():
    prompts = worded_prompts(4)
    doubled = [*prompts, prompts[0] | {"group": "t3"}]
    with pytest.raises(pk.InputError, match="Examples 0 and 24 are the same input"):
        measure(Decodability(), tiny.model(), doubled)
    probe = Decodability(site="hook_embed", duplicates="drop", shuffles=1)
    assert measure(probe, tiny.model(), doubled).equals(measure(probe, tiny.model(), prompts))


@pytest.mark.parametrize(
    ("options", "templates", "message"),
    [
        ({}, 2, '"alien".*occurs in 2 groups'),
        ({"label": "lable"}, 3, 'Did you mean "label"'),
        ({"label": "text"}, 3, "occurs in 1 group"),
        ({"site": "blocks.0.attn.hook_pattern"}, 3, "a column for each token"),
    ],
)
def test_what_cannot_be_decoded_is_refused_with_its_cause(options, templates, message):
    with pytest.raises(pk.InputError, match=message):
        measure(Decodability(**options), tiny.model(), worded_prompts(templates))


@pytest.mark.parametrize("right", [0, 31, 40])
def test_without_groups_the_interval_is_clopper_and_pearsons(right):
    found = accuracy_interval(np.arange(40) < right, np.arange(40) % 2, np.arange(40))
    assert found == pytest.approx(tuple(stats.binomtest(right, 40).proportion_ci()), abs=0.003)


@pytest.mark.parametrize("right", [15, 20])
def test_copies_within_a_group_do_not_narrow_the_interval(right):
    groups = np.arange(1000) // 50
    low, _ = accuracy_interval(groups < right, groups % 2, groups)
    assert low <= stats.binomtest(right, 20).proportion_ci().low


def test_a_shuffle_keeps_mixed_groups_counts_and_pure_groups_pure():
    labels, groups = np.array([0, 0, 1, 1, 1, 1, 0, 2, 2]), np.array(list("abacacbdd"))
    drawn = np.array(list(shuffles(labels, groups, 200, torch.Generator().manual_seed(0))))
    assert {tuple(row) for row in drawn[:, groups == "a"]} == {(0, 1, 1), (1, 0, 1), (1, 1, 0)}
    for name in "bcd":
        assert {tuple(row) for row in drawn[:, groups == name]} == {(0, 0), (1, 1), (2, 2)}


def test_a_shuffle_keeps_stratified_folds_balanced():
    groups = np.arange(60) // 2
    labels, folds = groups % 2, groups // 10
    drawn = list(shuffles(labels, groups, 20, torch.Generator().manual_seed(0), folds))
    assert {tuple(np.bincount(folds, each)) for each in drawn} == {(10, 10, 10)}
    assert len({tuple(each) for each in drawn}) == 20
