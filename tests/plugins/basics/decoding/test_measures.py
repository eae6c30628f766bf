import pytest
from scipy.stats import binomtest

import probekit as pk
import tiny
from probekit_basics.decoding.measures import (
    DecodeMeasures,
    ExactMatch,
    char_f2,
    formed,
    loop,
    repetition,
)


@pytest.mark.parametrize(
    ("ids", "neighbours", "looping"),
    [([], 0, 0), ([5], 0, 0), ([5, 5], 1, 0), ([5, 5, 6, 7, 7], 0.5, 0), ([1, 2] * 5, 0, 6 / 8)],
)
def test_repetition_sees_neighbours_and_loop_sees_longer_cycles(ids, neighbours, looping):
    assert (repetition(ids), loop(ids)) == (neighbours, looping)


@pytest.mark.parametrize(
    ("ids", "eos", "reference", "expected"),
    [
        ([], True, None, False),
        ([1, 2], False, None, False),
        ([1, 1, 2, 3, 4, 5], True, None, True),  # repetition is exactly 0.2
        ([1, 1, 2, 3, 4], True, None, False),
        ([1, 2, 3], True, 15, True),
        ([1, 2, 3], True, 16, False),
        ([1, 2, 3, 4, 5], True, 2, True),
        ([1, 2, 3, 4, 5, 6], True, 2, False),
    ],
)
def test_formed_includes_its_bounds(ids, eos, reference, expected):
    assert formed(ids, eos, reference) is expected


@pytest.mark.parametrize(
    ("output", "reference", "expected"),
    [
        ("a b c d e f", "abcdef", 1),
        ("你好", "你好", 2 / 6),  # orders 3 to 6 count as 0
        ("", "abc", 0),
        ("aaaa", "ab", 5 * 0.25 * 0.5 / (4 * 0.25 + 0.5) / 6),  # one clipped match
    ],
)
def test_char_f2_equals_values_worked_out_by_hand(output, reference, expected):
    assert char_f2(output, reference) == pytest.approx(expected)


def test_scores_appear_only_where_there_is_a_reference():
    data = pk.Data.of([{"text": "a", "reference": "the cat sat"}, {"text": "a"}])
    output = {"output": " the cat sat", "output_ids": [5, 7, 10], "eos": True}
    cell = pk.Cell(tiny.model(), data, outputs=[output | {"example": name} for name in "01"])
    found = {
        (row["example"], row["metric"]): row["value"] for row in DecodeMeasures().measure(cell)
    }
    assert [found["0", name] for name in ("pieces", "exact", "chrf", "char_f2")] == [3, 1, 1, 1]
    assert found["1", "formed"] == 1
    assert ("1", "exact") not in found


def test_exact_match_has_the_exact_binomial_interval():
    model = tiny.model()
    references = [*model.generate(tiny.TEXTS[:2], 4), "something else"]
    data = pk.Data.of(
        [{"text": t, "reference": r} for t, r in zip(tiny.TEXTS, references, strict=True)]
    )
    [row] = ExactMatch(max_new_tokens=4).measure(pk.Cell(model, data))
    expected = (2 / 3, *binomtest(2, 3).proportion_ci(method="exact"))
    assert (row["value"], row["low"], row["high"]) == pytest.approx(expected)
