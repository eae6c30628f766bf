from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import probekit as pk
import tiny
from ngram_cases import DEVICES, brute_count, brute_frequencies, corpus, tuples
from probekit import kit
from probekit_ngram import counts as counting
from probekit_ngram.audit import CorpusAudit, collisions
from probekit_ngram.contexts import contexts, hash_rows
from probekit_ngram.counts import ContextCounts


@settings(derandomize=True, database=None, max_examples=60, deadline=None)
@given(
    order=st.integers(1, 8),
    vocabulary=st.sampled_from([4, 1024, 55_107, 150_000, 2**31 - 1]),
    seed=st.integers(0, 99),
    chunk=st.sampled_from([7, 1 << 18]),
)
def test_counts_equal_a_brute_force_count_at_any_order_and_vocabulary(
    order, vocabulary, seed, chunk
):
    random = np.random.default_rng(seed)
    train = random.choice([0, 1, vocabulary - 1], (30, 12))
    asked = np.concatenate([train, random.choice([0, 1, 2, vocabulary - 1, vocabulary], (30, 12))])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(counting, "_CHUNK", chunk)
        counts = ContextCounts(kit.TokenRows(train), order)
    count = brute_count(train.tolist(), order)
    expected = [[count[context] for context in tuples(row, order)] for row in asked.tolist()]
    assert counts(contexts(torch.tensor(asked), order)).tolist() == expected
    distinct = map(tuple, counts.distinct().tolist())
    assert dict(zip(distinct, counts.frequencies.tolist(), strict=True)) == count

    pairs = Counter(
        pair for row in train.tolist() for pair in zip(tuples(row, order), row[1:], strict=False)
    )
    singletons = Counter(count[context] for (context, _), n in pairs.items() if n == 1)
    spectrum = counts.spectrum
    assert dict(zip(spectrum.frequency, spectrum.contexts, strict=True)) == Counter(count.values())
    assert spectrum.singletons.tolist() == [singletons[f] for f in spectrum.frequency]
    assert (spectrum.missing_mass[spectrum.frequency == 1] == 1).all()


@pytest.mark.parametrize("device", DEVICES)
def test_counts_and_hashes_are_the_same_on_every_device(device):
    data = corpus()
    ids = data.split().tokens()
    found = contexts(ids.to(device), 3)
    assert ContextCounts.of(data, 3)(found).tolist() == brute_frequencies(data, ids, 3).tolist()
    assert hash_rows(found, 1009, 5).tolist() == hash_rows(found.cpu(), 1009, 5).tolist()


def test_padding_is_not_counted_in_texts_of_unequal_length():
    counts = ContextCounts(pk.Examples(tiny.TEXTS), 2, tiny.model())
    found = zip(map(tuple, counts.distinct().tolist()), counts.frequencies.tolist(), strict=True)
    assert dict(found) == brute_count([tiny.ids(text)[0].tolist() for text in tiny.TEXTS], 2)


@pytest.mark.parametrize("rows", [4096, 4099, 3000])
@pytest.mark.parametrize("stride", [1, 4096])
def test_the_hash_fills_rows_as_chance_would_also_from_high_bits_alone(rows, stride):
    found = torch.cartesian_prod(*[torch.arange(64) * stride] * 2)
    occupied = len(hash_rows(found, rows, seed=1).unique())
    assert occupied == pytest.approx(rows * (1 - (1 - 1 / rows) ** 4096), rel=0.03)
    assert (hash_rows(found, rows, 1) == hash_rows(found, rows, 2)).sum() < 10


@pytest.mark.parametrize("far", [7, 10**12])
def test_collisions_by_hand(far):
    found = collisions(np.array([0, 0, 0, 3, far]), np.array([5, 2, 1, 4, 8]))
    assert found == pytest.approx(
        {"collision_rate": 2 / 5, "solo_mass": 12 / 20, "owner_mass": 17 / 20}
    )


def test_the_audit_of_a_corpus_by_hand():
    # Token 0 is followed by 1, 1 and 2, so M(3) = 1/3. Token 1 is a context once.
    splits = {"train": torch.tensor([[0, 1], [0, 1], [0, 2], [1, 0]])}
    splits["validation"] = torch.tensor([[0, 0], [0, 1], [1, 1], [2, 0]])
    rows = CorpusAudit(orders=1, rows=1).measure(pk.Cell(None, pk.Data.of(splits)))
    found = {(row["metric"], row.get("frequency")): row["value"] for row in rows}
    assert found["unseen_share", None] == 1 / 4
    assert found["missing_mass", 3] == pytest.approx(1 / 3)
    assert found["missing_share", None] == pytest.approx(2 / 4 * 1 / 3 + 1 / 4)
    assert (found["collision_rate", None], found["owner_mass", None]) == (1 / 2, 3 / 4)
