"""How much of this machine a run may use. In a container or a Slurm job, that is less than it sees."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from probekit.ground.options import components_in
from probekit.loading.devices import allotted_gpus
from probekit.recipe.cell_spec import CellSpec

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The limit, the use, and the name of the file cache that can be dropped, in cgroups v2 and v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def usable_threads() -> int:
    """torch's number, as far as there are cores for it."""
    limits = [torch.get_num_threads(), _slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE")]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # without a limit, the quota is "max" or -1
                quota, period = (int(word) for file in files for word in _words(group / file))
                limits.append(math.ceil(quota / period))
    return min(limit for limit in limits if limit > 0)


def usable_memory() -> int:
    """In bytes, beyond what is in use."""
    limits = [psutil.virtual_memory().available]
    granted = _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * _slurm("CPUS_ON_NODE")
    if granted:
        limits.append((granted << 20) - psutil.Process().memory_info().rss)
    for group in _groups("memory"):
        for limit, use, cached in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                limits.append(int(_words(group / limit)[0]))
                limits[-1] -= int(_words(group / use)[0])
                words = _words(group / "memory.stat")
                limits[-1] += int(words[words.index(cached) + 1])
    return max(0, min(limits))


def gpu_variables(cells: Sequence[CellSpec], workers: int) -> list[dict[str, str]]:
    """For each worker, the environment in which `cuda` means the next GPU in turn. Where the recipe
    names a GPU by its number, the numbers keep their meaning."""
    parts = {id(part): part for spec in cells for part in spec.parts}
    devices = {str(dict(part).get("device")) for part in components_in(list(parts.values()))}
    if {name for name in devices if name.startswith("cuda")} != {"cuda"}:
        return [{}] * workers
    count = torch.cuda.device_count()
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        gpus = visible.split(",")[:count]
    else:
        gpus = list(map(str, allotted_gpus(count) or range(count)))
    turns = (number % len(gpus) for number in range(workers))
    return [{"CUDA_VISIBLE_DEVICES": ",".join(gpus[turn:] + gpus[:turn])} for turn in turns]


def _slurm(name: str) -> int:
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, whose limits hold too."""
    try:
        lines = _MEMBERSHIPS.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / group for group in (own, *own.parents))


def _words(file: Path) -> list[str]:
    return file.read_text().split()
