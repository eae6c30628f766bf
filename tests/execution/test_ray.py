"""A real cluster of two nodes on loopback, with usage reporting off."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from pandas.testing import assert_frame_equal

import probekit as pk
import small
from probekit.execution.ray_session import private_environment

pytestmark = pytest.mark.slow
RAY = [sys.executable, "-m", "ray.scripts.scripts"]


@pytest.fixture
def cluster(tmp_path, tmp_path_factory):
    """Each node has a folder of its own, with its own log and trap."""
    pytest.importorskip("ray", reason="the extra `ray` is not installed")
    with socket.socket() as free:
        free.bind(("127.0.0.2", 0))
        port = free.getsockname()[1]
    environment = os.environ | private_environment(tmp_path_factory.mktemp("home"))
    environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # else no second node may join
    environment["SMALL_PAUSE"] = "0.1"  # so that no node can take all the jobs
    roles = {
        "head": [
            "--head",
            "--node-ip-address=127.0.0.2",
            f"--port={port}",
            "--include-dashboard=false",
            "--disable-usage-stats",
        ],
        "other": ["--node-ip-address=127.0.0.3", f"--address=127.0.0.2:{port}"],
    }
    common = [
        "--block",
        "--num-cpus=1",
        "--object-store-memory=200000000",
    ]
    nodes = []
    try:
        for name, role in roles.items():
            (folder := tmp_path / name).mkdir()
            with (folder / "ray.out").open("w") as out:
                own = environment | {"SMALL_LOG": str(folder / "log"), "PYTHONUNBUFFERED": "1"}
                nodes.append(
                    psutil.Popen(
                        [*RAY, "start", *role, *common], env=own, cwd=folder, stdout=out, stderr=out
                    )
                )
            deadline = time.monotonic() + 180
            while "Ray runtime started" not in (said := (folder / "ray.out").read_text()):
                assert time.monotonic() < deadline and nodes[-1].poll() is None, said
                time.sleep(0.2)
        yield f"127.0.0.2:{port}", environment
    finally:
        for node in nodes:
            with suppress(psutil.NoSuchProcess):
                for process in [*node.children(recursive=True), node]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()


def run_on(address, folder, environment):
    """The driver's paths are relative to its own folder, so they mean nothing on a node."""
    folder.mkdir()
    small.write_recipe(folder)
    words = ["run", "recipe.yaml", "--out", "out", "--trust-code", "--ray", address]
    ended = subprocess.run(
        [sys.executable, "-m", "probekit", *words],
        env=environment | {"PROBEKIT_CACHE": "cache"},
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    local = pk.run(folder / "recipe.yaml", trust_code=True, workers=1, fresh=True)
    assert_frame_equal(pk.load(folder / "out").metrics, local.metrics, check_exact=True)


def test_a_lost_nodes_jobs_are_retried_and_the_result_equals_a_local_runs(cluster, tmp_path):
    (tmp_path / "other" / "trap").write_text("fit 9,1,parent")  # a worker's parent is its node
    run_on(cluster[0], tmp_path / "driver", cluster[1])
    assert not (tmp_path / "other" / "trap").exists()
    head, other = ((tmp_path / name / "log").read_text().splitlines() for name in ("head", "other"))
    # The other node died in a fork, and the head took that fork up from the driver's checkpoint.
    assert (head + other).count("fit 1") == 2
    assert head.count("fit 12") == 8
    assert not [
        path for name in ("head", "other") for path in Path(tmp_path, name).rglob("*.safetensors")
    ]


def test_a_local_cluster_is_started_for_the_run(tmp_path):
    pytest.importorskip("ray", reason="the extra `ray` is not installed")
    run_on("local", tmp_path / "driver", dict(os.environ))
