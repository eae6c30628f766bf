from collections import Counter
from functools import partial

import pytest
import torch
from pandas.testing import assert_frame_equal

import probekit as pk
import small


def during_fit(use, **options):
    return {"interventions": [{"use": use, "during": "fit", **options}]}


ARMS = {
    "control": {},
    "late": during_fit(small.Jitter, site="mlp", after_steps={"sweep": [4, 6]}),
    "brief": during_fit(small.Jitter, site="mlp", after_steps=4, until_steps=9),
    "frozen": during_fit("freeze", parameters="embed", after_passes=2),
    "wiped": during_fit(small.Wipe, after_passes=1),
    "grown": during_fit(small.Gain, after_passes=1, during=["fit", "more", "read"]),
    "read_only": during_fit("scale", site="mlp", factor={"sweep": [0, 2, 3]}, during="read"),
    "steered": during_fit("ablate", site="mlp", method="mean", during=["before", "read"]),
    "wider": {"set": {"model.dropout": 0.3}},
}


def staged(**changes):
    recipe = small.recipe(model={"use": small.SmallNet}, arms=ARMS, **changes)
    fit, read = recipe["stages"]["fit"], {"use": "forward", "probes": [small.Watch]}
    recipe["stages"] = {
        "before": read,
        "fit": fit | {"order": "shuffle"},
        "more": fit | {"passes": 2},
        "read": read,
    }
    return recipe


@pytest.fixture(scope="module")
def forked():
    return pk.run(staged(), workers=1)


def assert_same_bits(shared, alone, cells):
    assert_frame_equal(shared.metrics, alone.metrics, check_exact=True)
    assert [c["fires"] for c in shared.run["cells"]] == [c["fires"] for c in alone.run["cells"]]
    assert shared.rows("held_out", stage="read")["value"].nunique() == len(shared.cells) == cells


def test_forked_cells_equal_cells_run_alone_bit_for_bit(forked):
    assert_same_bits(forked, pk.run(staged(), share=False, workers=1), 12)


@pytest.mark.slow
def test_forked_cells_of_two_seeds_equal_cells_run_alone_bit_for_bit():
    shared, alone = (pk.run(staged(seeds=[0, 1]), share=s, workers=1) for s in (True, False))
    assert_same_bits(shared, alone, 24)


@pytest.mark.slow
def test_workers_give_the_same_bits_as_one_process(forked):
    assert_frame_equal(forked.metrics, pk.run(staged(), workers=2).metrics, check_exact=True)


def test_a_shared_beginning_is_trained_once(events):
    arms = {name: ARMS[name] for name in ("control", "late", "brief")}
    pk.run(small.recipe(arms=arms), set={"stages.fit.every": 1})
    branches = [1] * 4 + [2] * 2 + [3] * 3 + [4] * 3
    assert Counter(events()) == {f"fit {step}": count for step, count in enumerate(branches, 1)}


def test_a_fork_that_changes_nothing_equals_the_control():
    arms = {"control": {}, "same": during_fit("scale", site="mlp", factor=1, after_steps=5)}
    result = pk.run(small.recipe(arms=arms))
    control, same = (result.rows("sum", last=False, arm=arm)["value"].tolist() for arm in arms)
    assert control == same


def test_a_cell_does_not_depend_on_its_arms_name_or_on_the_other_arms():
    among = pk.run(small.recipe(arms={name: ARMS[name] for name in ("wiped", "brief", "late")}))
    alone = pk.run(small.recipe(arms={"renamed": ARMS["brief"]}))
    assert among.rows("sum", arm="brief")["value"].tolist() == alone.rows("sum")["value"].tolist()


def test_a_run_without_a_folder_leaves_no_trace(events, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    state, arms = torch.get_rng_state(), {n: ARMS[n] for n in ("late", "grown", "steered")}
    pk.run(staged(threads=1) | {"arms": arms}, workers=1)
    assert [path.name for path in tmp_path.iterdir()] == ["log"]
    assert torch.equal(state, torch.get_rng_state())
    assert torch.get_num_threads() == 2


def test_a_live_model_is_left_as_it_was_and_never_served_from_stored_work(tmp_path):
    model = pk.wrap(small.Net())
    before = {name: tensor.clone() for name, tensor in model.module.state_dict().items()}
    recipe = small.recipe(model=model, arms={name: ARMS[name] for name in ("control", "wiped")})
    recipe["arms"]["grown"] = during_fit(small.Gain)
    first = pk.run(recipe, tmp_path).rows("held_out")["value"]
    torch.testing.assert_close(model.module.state_dict(), before, atol=0, rtol=0)
    assert not model.added
    model.module.embed.weight.data *= 2
    assert (pk.run(recipe, tmp_path).rows("held_out")["value"] != first).all()


class Breaks(pk.Edit):
    how: str

    def edit(self, x, context):
        return {"not": lambda: x, "nan": lambda: x * torch.nan, "raise": lambda: 1 / 0}[self.how]()


@pytest.mark.parametrize("stage", ["fit", "read"])
def test_a_failed_cell_has_a_cause_and_no_rows_and_spoils_no_other(stage):
    edit = {
        "use": Breaks,
        "site": "mlp",
        "how": {"sweep": ["nan", "not", "raise"]},
        "during": stage,
    }
    edit |= {"after_passes": 1} if stage == "fit" else {}
    claim = {"says": "x", "metric": "held_out", "is": "above", "right": 0}
    claims = [claim | {"left": {"arm": "edited", "how": how}} for how in ("nan", "not")]
    recipe = small.recipe(
        arms={"control": {}, "edited": {"interventions": [edit]}}, claims=claims, seeds=[0, 1, 2]
    )
    recipe["stages"]["read"] = {"use": "forward", "probes": ["loss"]}
    with pytest.warns(UserWarning, match="6 of 12 cells failed"):
        result = pk.run(recipe, workers=1)
    errors = result.cells.groupby("how")["error"].first()
    assert "nan" in errors["nan"].lower() and "ZeroDivisionError" in errors["raise"]
    assert set(result.metrics["cell"]) == set(result.cells.query("status == 'ok'")["cell"])
    assert result.rows("loss", how="not")["value"].tolist() == pytest.approx(
        result.rows("loss", arm="control")["value"].tolist()
    )
    assert result.claims["verdict"].tolist() == ["inconclusive", "supported"]
    assert "failed" in result.claims["reason"][0]


def test_a_site_that_never_fires_in_training_fails_its_cell():
    module = small.Net()
    module.unused = torch.nn.Linear(2, 2)
    with pytest.warns(UserWarning, match='never fired at "unused"'):
        pk.run(small.recipe(model=module, interventions=[{"use": small.Jitter, "site": "unused"}]))


def assert_sharing_changes_nothing(recipe, distinct):
    shared, alone = (pk.run(recipe, share=share, workers=1) for share in (True, False))
    assert set(shared.cells["status"]) == {"ok"}
    assert_frame_equal(shared.metrics, alone.metrics, check_exact=True)
    assert shared.rows("held_out").groupby("stage")["value"].nunique().max() == distinct


def test_a_build_sees_the_same_added_modules_whether_shared_or_alone():
    def arm(*items):
        return {"interventions": list(items)}

    def mean(*during):
        return {"use": "ablate", "site": "head:input", "method": "mean", "during": during}

    def gain(*during, **schedule):
        return {"use": small.Gain, "during": during, **schedule}

    arms = {
        "written_later": arm(mean("read"), gain("fit", "read")),
        "within": arm(gain("fit"), mean("fit")),
        "beyond": arm(gain("fit"), mean("fit", "read")),
        "ending": arm(gain("fit", until_passes=2), mean("fit")),
    }
    recipe = small.recipe(arms=arms)
    recipe["stages"]["read"] = {"use": "forward", "probes": [small.Watch]}
    assert_sharing_changes_nothing(recipe, 4)


def test_a_stated_default_differs_from_one_that_the_model_supplies():
    module = small.Net()
    module.probekit_defaults = {"jitter": {"size": 2}}
    arms = {
        "unsaid": during_fit(small.Jitter, site="mlp"),
        "stated": during_fit(small.Jitter, site="mlp", size=0.5),
    }
    assert_sharing_changes_nothing(small.recipe(model=module, arms=arms), 2)


def test_an_optimizer_may_name_a_module_that_is_added_after_a_fork():
    recipe = small.recipe(arms={"late": during_fit(small.Gain, after_passes={"sweep": [1, 2]})})
    recipe["stages"]["fit"]["optimizers"] = [{"use": "adamw", "parameters": "added.*"}]
    assert_sharing_changes_nothing(recipe, 2)
