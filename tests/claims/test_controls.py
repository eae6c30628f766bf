"""Pairing rows and cells with those of a control."""

from itertools import product
from types import SimpleNamespace

import pandas as pd
import pytest

import probekit as pk
from probekit import kit

CELLS = [
    {"arm": arm, "seed": seed, "layer": layer, "size": size}
    for arm, layers, sizes in [
        ("plain", [None], [None]),
        ("deep", [0, 1], [None]),
        ("both", [0, 1], [0, 0.5]),
        ("other", [None], [0, 2]),
    ]
    for seed, layer, size in product([0, 1], layers, sizes)
]


@pytest.mark.parametrize(
    "native",
    [{}, {"size": 0}, {"size": 7}, {"size": None}, {"arm": "deep"}, {"arm": "plain", "seed": 0}],
    ids=str,
)
def test_baselines_are_those_of_a_search_through_all_pairs(native):
    def fits(cell, other):
        both = [k for k in ("seed", "layer", "size") if None not in (cell[k], other[k])]
        agrees = all(cell[k] == other[k] for k in both if k not in native)
        return agrees and native.items() <= other.items()

    table = pd.DataFrame(CELLS).assign(cell=list(map(str, CELLS)))
    found = kit.baselines(SimpleNamespace(cells=table, axes=["layer", "size"]), native)
    for cell in CELLS:
        anywhere = [other for other in CELLS if fits(cell, other)]
        in_its_arm = [other for other in anywhere if other["arm"] == cell["arm"]]
        assert sorted(found[str(cell)]) == sorted(map(str, in_its_arm or anywhere))


def test_a_partner_agrees_in_what_the_control_has_and_keeps_the_rows_index():
    fixed = {"metric": "m", "layer": None}
    control = pd.DataFrame(fixed | {"arm": "plain", "seed": [1, 0], "value": [10.0, 20.0]})
    edited = {"arm": "deep", "seed": [0, 1, 2], "layer": 3, "value": 0.0}
    rows = pd.DataFrame(fixed | edited, index=[7, 7, 5])
    values = kit.partners(rows, control, {"arm": "plain"})["value"]
    assert list(values.fillna(-1).items()) == [(7, 20), (7, 10), (5, -1)]
    with pytest.raises(pk.InputError, match="Several rows of m"):
        kit.partners(rows, control, {"arm": "plain"}, ignored=["seed"])


def test_without_control_rows_no_row_has_a_partner():
    rows = pd.DataFrame({"metric": "m", "arm": "deep", "value": [1.0, 2.0]}, index=[7, 7])
    values = kit.partners(rows, rows.head(0), {"arm": "plain"})["value"]
    assert list(values.isna().items()) == [(7, True), (7, True)]
