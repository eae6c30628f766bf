"""A pretend device cannot be uninstalled, so each of these has a process of its own."""

import subprocess
import sys

import pytest

from places import ROOT

pytestmark = pytest.mark.slow


def output(script, *words):
    ended = subprocess.run([sys.executable, ROOT / script, *words], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout[-6000:] + ended.stderr[-3000:]
    return ended.stdout.splitlines()


@pytest.mark.parametrize("device", ["pretend", "pretend-mps"])
def test_every_recipe_gives_the_cpus_values(device):
    passed = [line for line in output("tests/check_device.py", device) if line.startswith("ok")]
    assert len(passed) == len(list((ROOT / "recipes").glob("*.yaml"))) + 6


def test_no_token_step_or_cell_waits_for_the_device_more_than_twice():
    waits = [float(line.split()[-1]) for line in output("benchmarks/waits.py")]
    assert len(waits) == 7 and max(waits) <= 2


def test_the_gpu_benchmark_compares_equal_work():
    lines = output("benchmarks/gpu.py", "--device", "cpu", "--layers", "1", "--width", "24")
    assert len(lines) == 3 and all("100% of the answers agree" in line for line in lines)
