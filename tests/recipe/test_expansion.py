from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import probekit as pk
import small
from probekit.recipe.recipe import load_recipe

READ = {"read": {"use": "forward", "probes": ["loss"]}}


def cells(changes=(), **recipe):
    return load_recipe(small.recipe(**{"stages": READ} | recipe), list(dict(changes).items())).cells


def scale(**options):
    return {"use": "scale", "site": "mlp", "factor": 2} | options


values = st.lists(st.integers(1, 50), min_size=1, max_size=3, unique=True)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    seeds=values,
    everywhere=st.none() | values,
    declared=values,
    arms=st.lists(st.tuples(st.booleans(), st.none() | values), min_size=1, max_size=3),
)
def test_cells_are_the_product_of_each_arms_axes_and_hold_their_values(
    seeds, everywhere, declared, arms
):
    written, expected = {}, []
    for index, (uses_declared, own) in enumerate(arms):
        site = "mlp.$layer" if uses_declared else "mlp"
        written[f"a{index}"] = {
            "interventions": [scale(site=site, factor={"sweep": own} if own else 0)]
        }
        layers = [f"mlp.{n}" for n in declared] if uses_declared else ["mlp"]
        expected += product([f"a{index}"], everywhere or [16], layers, own or [0], seeds)
    found = cells(
        seeds=seeds,
        data={"use": small.Tokens, "count": {"sweep": everywhere} if everywhere else 16},
        axes={"layer": declared} if any(uses for uses, _ in arms) else {},
        arms=written,
    )
    edits = [cell.interventions["scale"] for cell in found]
    pairs = list(zip(found, edits, strict=True))
    assert sorted((c.arm, c.data.count, e.site[0], e.factor, c.seed) for c, e in pairs) == sorted(
        expected
    )
    assert len({cell.id for cell in found}) == len(expected)
    for cell, edit in pairs:
        assert cell.axes.get("factor", 0) == edit.factor
        assert cell.axes.get("count", 16) == cell.data.count


def test_a_bare_list_is_never_an_axis():
    [cell] = cells(interventions=[scale(positions=[1, 2])])
    assert cell.interventions["scale"].positions == (1, 2)
    assert (cell.arm, cell.seed, cell.axes) == ("main", 0, {})


def test_labels_name_values_that_are_not_scalars():
    sweep = {"sweep": {"first": [0], "ends": [0, -1]}, "as": "where"}
    found = cells(interventions=[scale(positions=sweep)])
    assert [(c.axes, c.interventions["scale"].positions) for c in found] == [
        ({"where": "first"}, (0,)),
        ({"where": "ends"}, (0, -1)),
    ]


def test_a_declared_axis_keeps_its_type_and_other_dollars_stay_text():
    inputs = {"whole": "$n", "inside": "a.$n.b", "price": "$5 or $name"}
    found = cells(
        axes={"n": {"range": [1, 6, 4]}}, stages={"read": READ["read"] | {"inputs": inputs}}
    )
    assert [cell.stages["read"].inputs for cell in found] == [
        {"whole": n, "inside": f"a.{n}.b", "price": "$5 or $name"} for n in (1, 5)
    ]


def test_set_goes_file_then_command_then_arm_and_replaces_without_merging():
    arms = {
        "a": {},
        "b": {"set": {"interventions.scale.factor": 4}},
        "c": {"set": {"interventions.0": scale()}},
    }
    found = cells({"interventions.scale.factor": 3}, interventions=[scale(positions=1)], arms=arms)
    edits = [cell.interventions["scale"] for cell in found]
    assert [(e.factor, e.positions) for e in edits] == [(3, (1,)), (4, (1,)), (2, ("all",))]


def test_an_arm_that_replaces_a_sweep_has_no_such_axis():
    arms = {"swept": {}, "fixed": {"set": {"data.count": 8}}}
    found = cells(data={"use": small.Tokens, "count": {"sweep": [4, 12]}}, arms=arms)
    assert [cell.id for cell in found] == [
        "swept count=4 seed=0",
        "swept count=12 seed=0",
        "fixed seed=0",
    ]


def test_set_reaches_into_an_arms_own_set_and_sweep():
    arms = {"a": {"set": {"data.count": 8}, "interventions": [scale(factor={"sweep": [1, 2]})]}}
    changes = {"arms.a.set.data.count": 4, "arms.a.interventions.scale.factor.sweep": [7]}
    [cell] = cells(changes, data={"use": small.Tokens}, arms=arms)
    assert (cell.data.count, cell.axes) == (4, {"factor": 7})


def test_shared_interventions_come_first_and_a_repeat_gets_a_number():
    own = [scale(factor=3), scale(enabled=False), scale(id="last", factor=5)]
    [cell] = cells(interventions=[scale()], arms={"a": {"interventions": own}})
    assert {name: e.factor for name, e in cell.interventions.items()} == {
        "scale": 2,
        "scale_2": 3,
        "last": 5,
    }


def test_loading_leaves_the_callers_dict_alone():
    recipe = small.recipe(stages=READ, interventions=[scale()])
    load_recipe(recipe, [("interventions.scale.factor", 9)])
    assert recipe["interventions"] == [scale()]


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"interventions": [scale(factor={"sweep": [1, 1.0]})]}, "same value twice"),
        ({"interventions": [scale(factor={"sweep": []})]}, "no values"),
        ({"interventions": [scale(positions={"sweep": [[1], [2]]})]}, "need labels"),
        ({"interventions": [scale(factor={"sweep": [1], "as": "seed"})]}, "reserved"),
        (
            {"interventions": [scale(factor={"sweep": [1]}), scale(factor={"sweep": [2]})]},
            "another axis",
        ),
        ({"interventions": [scale(factor={"sweep": {"a": {"sweep": [1]}}})]}, "inside a sweep"),
        ({"axes": {"layer": [1]}}, "Nothing uses this axis"),
        ({"seeds": [1, 1]}, "twice"),
        ({"seeds": 3}, "should be a valid list"),
        ({"arms": {"a": {"set": {"seeds": [1]}}}}, "An arm can set only"),
        ({"arms": {"a": {"set": {"stages.raed.split": "train"}}}}, 'Did you mean "read"'),
        ({"interventions": [scale(after_steps=1)]}, "no `train` stage"),
        ({"interventions": [scale(during="raed")]}, 'Did you mean "read"'),
        (
            {"interventions": [scale()], "stages": small.recipe()["stages"] | READ},
            "Say in which stages",
        ),
        ({"interventions": [scale(factor={"sweep": {"range": [0, 10**30]}})]}, "100,000 cells"),
        (
            {"interventions": [scale(factor={"sweep": {"range": [0, 50_001]}})], "seeds": [0, 1]},
            "100,000 cells",
        ),
        (
            {
                "interventions": [scale(factor={"sweep": [1], "as": "layer"})],
                "stages": {"r": {"probes": "decodability"}},
            },
            "column of decodability",
        ),
    ],
)
def test_what_cannot_be_meant_is_refused(recipe, message):
    with pytest.raises(pk.InputError, match=message):
        cells(**recipe)


def test_a_whole_list_of_interventions_can_be_swept():
    sweep = {"sweep": {"none": [], "two": [scale(), scale()]}, "as": "kind"}
    assert [list(cell.interventions) for cell in cells(interventions=sweep)] == [
        [],
        ["scale", "scale_2"],
    ]
