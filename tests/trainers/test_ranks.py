"""Two real processes on loopback train as one does. `two_ranks_training.py` has the checks."""

import json
import os
import socket
import subprocess
import sys

import pytest

from places import ROOT


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_two_ranks_keep_equal_weights_which_are_those_of_one_process(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [
        subprocess.Popen(
            [sys.executable, ROOT / "tests/two_ranks_training.py", tmp_path],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"},
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in "01":
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        assert {name: outcome for name, outcome in outcomes.items() if outcome != "ok"} == {}
