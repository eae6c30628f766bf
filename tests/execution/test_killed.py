"""Real runs of the command, ended by real signals and a real failure to write."""

import os
import resource
import subprocess
import sys
import time

import psutil
import pytest
from pandas.testing import assert_frame_equal

import probekit as pk
import small

pytestmark = pytest.mark.slow
STEPS = 2 * (12 + 8 + 8 + 6)  # two seeds of the control and its three forks


@pytest.fixture
def recipe(tmp_path, events):
    return small.write_recipe(tmp_path)


def command(recipe, workers=1, **options):
    words = ["run", recipe, "--out", recipe.parent / "out", "--trust-code", "--workers", workers]
    return subprocess.run(
        [sys.executable, "-m", "probekit", *map(str, words)],
        env=os.environ | {"PROBEKIT_CHECKPOINT_SECONDS": "0"},
        capture_output=True,
        text=True,
        timeout=300,
        **options,
    )


def assert_finishes_as_if_uninterrupted(recipe):
    resumed = pk.run(recipe, recipe.parent / "out", trust_code=True, workers=1)
    steps = [line for line in (recipe.parent / "log").read_text().splitlines() if "fit" in line]
    whole = pk.run(recipe, trust_code=True, share=False, workers=1)
    assert_frame_equal(pk.load(recipe.parent / "out").metrics, whole.metrics, check_exact=True)
    assert [c["fires"] for c in resumed.run["cells"]] == [c["fires"] for c in whole.run["cells"]]
    return len(steps)


@pytest.mark.parametrize(
    ("trap", "status"),
    [
        ("fit 3,1,kill", -9),  # in the shared beginning
        ("fit 9,2,kill", -9),  # inside a forked cell
        ("read None,3,kill", -9),
        ("report,1,kill", -9),  # with the tables written and the report not
        ("fit 7,5,interrupt", 130),
    ],
)
def test_a_killed_run_resumes_to_the_same_numbers_and_repeats_one_step_at_most(
    recipe, trap, status
):
    (recipe.parent / "trap").write_text(trap)
    ended = command(recipe)
    assert ended.returncode == status
    assert "Traceback" not in ended.stderr
    with pytest.raises(pk.InputError, match="has not finished"):
        pk.load(recipe.parent / "out")
    assert assert_finishes_as_if_uninterrupted(recipe) <= STEPS + 1


def test_a_dead_workers_job_goes_on_in_another(recipe):
    (recipe.parent / "trap").write_text("fit 9,2,kill")
    assert command(recipe, workers=2).returncode == 0
    assert not (recipe.parent / "trap").exists()
    assert assert_finishes_as_if_uninterrupted(recipe) <= STEPS + 2


def test_a_cell_that_kills_every_worker_is_marked_failed(recipe):
    (recipe.parent / "trap").write_text("read None,8,always")
    ended = command(recipe, workers=2)
    assert ended.returncode == 1
    assert "worker died" in ended.stdout


def others_with_this_log():
    log = os.environ["SMALL_LOG"]
    others = (p for p in psutil.process_iter(["environ"]) if p.pid != os.getpid())
    return [p.pid for p in others if (p.info["environ"] or {}).get("SMALL_LOG") == log]


def test_workers_die_with_a_killed_parent(recipe):
    (recipe.parent / "trap").write_text("fit 8,3,parent")
    assert command(recipe, workers=2).returncode == -9
    deadline = time.monotonic() + 30
    while survivors := others_with_this_log():
        assert time.monotonic() < deadline, survivors
        time.sleep(0.05)
    assert_finishes_as_if_uninterrupted(recipe)


@pytest.mark.parametrize("room", [8_000, 60_000], ids=["checkpoint", "tables"])
def test_a_write_that_finds_no_room_stops_the_run_and_loses_nothing(recipe, room):
    ended = command(
        recipe, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    )
    assert ended.returncode == 1
    assert "Could not write" in ended.stderr and "Traceback" not in ended.stderr
    assert assert_finishes_as_if_uninterrupted(recipe) <= STEPS + 1
