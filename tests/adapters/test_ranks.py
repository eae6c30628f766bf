"""`check_ranks.py` has the checks that need two processes."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import probekit as pk
import tiny
from places import ROOT
from probekit.ground.changes import override, override_innermost


@pytest.mark.slow
def test_two_ranks_give_what_one_process_gives():
    command = [sys.executable, ROOT / "tests/check_ranks.py", "cpu"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout[-6000:] + ended.stderr[-3000:]
    assert all(f"ok      {kind}:training" in ended.stdout for kind in ("ddp", "fsdp", "tp"))


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"])
def test_a_recipe_under_a_launcher_is_refused_before_it_writes(monkeypatch, tmp_path, variable):
    recipe = {"model": tiny.model(), "data": tiny.TEXTS, "stages": {"read": {"probes": ["loss"]}}}
    monkeypatch.setenv(variable, "2")
    with pytest.raises(pk.InputError, match=r"one of 2 ranks.*Ray.*pk\.callback"):
        pk.run(recipe, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    monkeypatch.setenv(variable, "1")
    assert len(pk.run(recipe).metrics)


def test_data_parallel_over_several_devices_is_refused():
    threaded = nn.DataParallel(nn.Linear(2, 2))
    threaded.device_ids = [0, 1]
    with pytest.raises(pk.InputError, match="Use one of DistributedDataParallel"):
        pk.wrap(threaded)


@pytest.mark.parametrize("as_input", [lambda x: x, lambda x: [{"input": row} for row in x]])
def test_an_input_without_an_id_draws_by_its_contents_and_its_repeats_draw_anew(as_input):
    model, x = pk.wrap(nn.Sequential(nn.Identity()).eval()), torch.eye(3)[[0, 1, 2, 2]]
    with model.intervene(pk.intervention("noise", site="0", std=1)):
        together, alone = model(as_input(x)), model(as_input(x[1:2]))
    assert torch.equal(together[1:2], alone)
    assert len(set((together - x)[:, 0].tolist())) == 4


@pytest.mark.parametrize("inner_first", [False, True])
def test_an_innermost_override_runs_beneath_the_others_and_goes_in_any_order(inner_first):
    layer = nn.Identity()
    outer = override(layer, "forward", lambda forward, x: forward(x) * 2)
    inner = override_innermost(layer, "forward", lambda forward, x: forward(x) + 1)
    assert layer(3) == 8
    first, second = (inner, outer) if inner_first else (outer, inner)
    first()
    assert layer(3) == (6 if inner_first else 4)
    second()
    assert "forward" not in vars(layer)
