"""The limits of containers and of Slurm, as their files and variables state them."""

import os
from types import SimpleNamespace

import pytest
import torch

import probekit as pk
import small
from probekit.execution import allowance, local
from probekit.execution.cluster import places
from probekit.recipe.recipe import load_recipe

MIB = 1 << 20
V2 = {
    "job/cpu.max": "250000 100000",
    "job/step/cpu.max": "max 100000",
    "job/memory.max": 300 * MIB,
    "job/memory.current": 250 * MIB,
    "job/memory.stat": f"anon 1\ninactive_file {50 * MIB}\n",
    "job/step/memory.max": "max",
}
V1 = {  # as in Docker, where the group's own folder is the root
    "cpu,cpuacct/cpu.cfs_quota_us": 300000,
    "cpu,cpuacct/cpu.cfs_period_us": 100000,
    "memory/memory.limit_in_bytes": 300 * MIB,
    "memory/memory.usage_in_bytes": 250 * MIB,
    "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {50 * MIB}\n",
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """One with 64 cores. `machine(memberships, files)` puts this process into control groups."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(allowance, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(allowance, "_CGROUPS", tmp_path / "groups")
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)

    def confine(memberships, files):
        (tmp_path / "cgroup").write_text(memberships)
        for name, content in files.items():
            (file := tmp_path / "groups" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{content}\n")

    return confine


@pytest.mark.parametrize(
    ("memberships", "files"),
    [("0::/job/step\n", V2), ("4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n", V1)],
)
def test_a_containers_limits_hold(machine, memberships, files):
    assert allowance.usable_threads() == 64
    machine(memberships, files)
    assert (allowance.usable_threads(), allowance.usable_memory()) == (3, 100 * MIB)


@pytest.mark.parametrize(
    ("variables", "workers"),
    [({"CPUS_PER_TASK": 1}, None), ({"MEM_PER_NODE": 1000}, None), ({"CPUS_ON_NODE": 2}, 2)],
)
def test_slurms_limits_decide_the_default_workers(machine, monkeypatch, variables, workers):
    class Started(BaseException):
        pass

    def start(queue, plan, threads, count):
        raise Started(count)

    def here(*arguments):
        raise Started(None)

    monkeypatch.setattr(local, "run_in_workers", start)
    monkeypatch.setattr(local, "run_here", here)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1 << 40))
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    with pytest.raises(Started) as started:
        pk.run(small.recipe(seeds=list(range(20))))
    assert started.value.args == (workers,)


def cells(device):
    return load_recipe(small.recipe(), [], device, False).cells


def test_each_worker_gets_the_next_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    given = [v["CUDA_VISIBLE_DEVICES"] for v in allowance.gpu_variables(cells("cuda"), 3)]
    assert given == ["4,6", "6,4", "4,6"]
    for device in ("cpu", "cuda:1"):
        assert allowance.gpu_variables(cells(device), 2) == [{}, {}]


def test_a_ray_job_must_fit_one_living_node():
    nodes = [
        {"Alive": True, "Resources": {"CPU": 8.0}},
        {"Alive": True, "Resources": {"CPU": 2.0, "GPU": 4.0}},
        {"Alive": False, "Resources": {"CPU": 64.0, "GPU": 8.0}},
    ]
    ray = SimpleNamespace(nodes=lambda: nodes)
    on_cpu, on_gpu = ([SimpleNamespace(cells=cells(device))] for device in ("cpu", "cuda"))
    assert (places(ray, on_cpu, 2), places(ray, on_gpu, 1)) == (5, 2)
    for jobs, threads in ((on_cpu, 10), (on_gpu, 4)):
        with pytest.raises(pk.InputError, match="on one node"):
            places(ray, jobs, threads)
