from collections import defaultdict
from statistics import mean

import pytest
import torch

import probekit as pk
import tiny
from ngram_cases import brute_count, corpus, gpt, loss, tuples
from probekit_ngram.audit import Collisions
from probekit_ngram.frequency import GapByFrequency
from probekit_ngram.gap import Gap

DATA = corpus()


def measure(probe, model, data=DATA, **cell):
    with model.evaluating():
        return list(probe.measure(pk.Cell(model, data, **cell)))


def test_the_gaps_subtract_the_batch_and_the_training_sample():
    model = gpt(DATA)
    train, val = (loss(model, split.tokens()).item() for split in DATA.splits.values())
    found = {row["metric"]: row["value"] for row in measure(Gap(), model, loss=2.0)}
    expected = {"val_loss": val, "train_loss": 2, "train_loss_fixed": train}
    assert found == pytest.approx(expected | {"gap": val - 2, "gap_fixed": val - train}, abs=1e-5)


def test_the_gap_of_texts_weighs_tokens_and_skips_padding():
    model = tiny.model()
    data = pk.Data.of({"train": tiny.PAIRED, "validation": tiny.TEXTS})
    each = [loss(model.logits, tiny.ids(text), "none")[0] for text in tiny.TEXTS]
    found = {row["metric"]: row["value"] for row in measure(Gap(), model, data)}
    assert found["val_loss"] == pytest.approx(torch.cat(each).mean().item(), abs=1e-5)
    assert "gap" not in found


def test_a_gap_needs_two_splits():
    with pytest.raises(pk.InputError, match="same split for both"):
        measure(Gap(), tiny.model(), pk.Data.of(tiny.TEXTS))


def test_gap_by_frequency_equals_a_token_by_token_tally():
    model, count = gpt(DATA), brute_count(DATA.split("train").tokens().tolist(), 2)
    train, val = defaultdict(list), defaultdict(list)
    for side, split in zip((train, val), DATA.splits.values(), strict=True):
        tokens = split.tokens()
        for row, losses in zip(tokens.tolist(), loss(model, tokens, "none").tolist(), strict=True):
            for context, value in zip(tuples(row[:-1], 2), losses, strict=True):
                side[context].append(value)

    def pooled(side, *counts):
        return [x for context, values in side.items() if count[context] in counts for x in values]

    rows = measure(GapByFrequency(orders=2, top=1), model)
    found = {(row["metric"], row["frequency"]): row["value"] for row in rows}
    own = {c: mean(val[c]) - mean(train[c]) for c in val if c in count}
    worst = max(own, key=lambda c: own[c] * len(val[c]))
    expected = {
        ("bin_gap", 4): mean(pooled(val, 4, 5, 6, 7)) - mean(pooled(train, 4, 5, 6, 7)),
        ("bin_train_mass", 2): len(pooled(train, 2, 3)) / 480,
        ("bin_val_mass", 0): len(pooled(val, 0)) / 480,
        ("bin_train_mass", 0): 0,
        ("exact_gap", 3): mean(pooled(val, 3)) - mean(pooled(train, 3)),
        ("exact_val_tokens", 3): len(pooled(val, 3)),
        ("matched_gap", 2): mean(gap for c, gap in own.items() if count[c] == 2),
        ("matched_contexts", 2): sum(count[c] == 2 for c in own),
        ("missing_mass", 1): 1,
        ("context_excess", count[worst]): own[worst] * len(val[worst]) / 480,
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-5)
    assert ("bin_gap", 0) not in found
    assert rows[-1]["context"] == " ".join(map(str, worst)).replace("-1", "start")


def test_a_collision_free_table_has_no_collisions_and_one_row_has_all():
    distinct = len(brute_count(DATA.split("train").tokens().tolist(), 2))
    free, one = (
        [row["value"] for row in measure(Collisions(), gpt(DATA, orders=2, **options))]
        for options in ({"collision_free": True}, {"rows": 1})
    )
    assert free == [0, 1, 1] and one[:2] == pytest.approx([1 - 1 / distinct, 0])
