"""Two real processes on loopback train as one does. `two_ranks_training.py` has the checks."""

import subprocess
import sys

import pytest

from places import ROOT


@pytest.mark.slow
def test_two_ranks_keep_equal_weights_which_are_those_of_one_process():
    command = [sys.executable, ROOT / "tests/two_ranks_training.py"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout[-6000:] + ended.stderr[-3000:]
    assert "ok      Trainer under DDP" in ended.stdout
