"""Running jobs on Ray. Data and checkpoints travel through its object store, not a shared disk.

The driver keeps every checkpoint on its own disk, so a lost node loses only its running jobs.
"""

import pickle
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import cloudpickle
import torch

from probekit.execution.job_queue import JobQueue
from probekit.execution.jobs import Job
from probekit.execution.keys import library_versions
from probekit.execution.plan import Plan
from probekit.execution.resources import Resources
from probekit.ground.errors import InputError, StorageError
from probekit.ground.options import components_in
from probekit.ground.storage import Cache, atomic, temporary_folder
from probekit.recipe.plugin_files import PluginFile, own_code
from probekit.stages.journal import Piece
from probekit.stages.record import Failure, Outcome
from probekit.usercode.reach import ReachedCode
from probekit.usercode.snapshot import Snapshot, current

_Reply = tuple[list[tuple[str, Outcome]], list[tuple[str, Piece]], Failure | None, dict[str, bytes]]
_PATIENCE = 300  # seconds for which a node that a job needs may be gone


def places(ray: Any, jobs: Iterable[Job], threads: int) -> int:
    """How many of these jobs the cluster runs at once. One that fits no node is refused."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    counts = []
    for cpus, gpus in {tuple(_resources(job, threads).values()) for job in jobs}:
        counts.append(sum(_fitting(node, cpus, gpus) for node in nodes))
        if not counts[-1]:
            sizes = {f"{n.get('CPU', 0):g} CPU and {n.get('GPU', 0):g} GPU" for n in nodes}
            raise InputError(
                f"A job needs {cpus} CPU and {gpus} GPU on one node, and the cluster's nodes have "
                f"{', or '.join(sorted(sizes))}. Add a node that is large enough, or change the "
                "recipe's `threads` or the model's device."
            )
    return max(counts, default=0)


def _fitting(node: Mapping[str, float], cpus: int, gpus: int) -> int:
    count = int(node.get("CPU", 0) // cpus)
    return min(count, int(node.get("GPU", 0) // gpus)) if gpus else count


def run_on_ray(queue: JobQueue, plan: Plan, threads: int, most: int | None, ray: Any) -> None:
    # CUDA holds memory until its process ends, so a worker that had a GPU is not used again.
    remotes = [ray.remote(max_retries=0, max_calls=gpus)(_work_from) for gpus in (0, 1)]
    data, code = ray.put(plan.resources.loaded), ray.put(current())
    files, software = plan.recipe.files, _software(queue.jobs)
    running: dict[Any, Job] = {}
    fitted = time.monotonic()
    while queue.unfinished:
        # One job more than fits keeps the queue short, and lets a cluster see cause to grow.
        limit = most or ray.cluster_resources().get("CPU", 0) // threads + 1
        while queue.ready and len(running) < limit:
            job = queue.take()
            needs = {stage: path.read_bytes() for stage, path in job.needs.items()}
            wanted = _resources(job, threads)
            task = remotes[wanted["num_gpus"]].options(**wanted)
            pickled = cloudpickle.dumps(job)
            running[task.remote(code, pickled, needs, data, files, threads, software)] = job
        for done in ray.wait(list(running), timeout=5)[0]:
            job = running.pop(done)
            try:
                _take_in(queue, job, ray.get(done))
            except ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, StorageError):
                    raise error.cause from error
                queue.finish(job, Failure(f"On a Ray node: {error.cause}", str(error)))
            except ray.exceptions.RayError as error:
                queue.lose(job, f"Its Ray node or worker was lost ({type(error).__name__})")
        try:
            places(ray, running.values(), threads)
            fitted = time.monotonic()
        except InputError:
            if time.monotonic() - fitted > _PATIENCE:
                raise


def _resources(job: Job, threads: int) -> dict[str, int]:
    model = job.cells[0].model
    if model and re.fullmatch(r"cuda:0*[1-9]\d*", model.device):
        raise InputError("Ray gives each job a GPU of its own choice. Use the device cuda.")
    on_gpu = model is not None and model.device.startswith("cuda")
    return {"num_cpus": threads, "num_gpus": 1 if on_gpu else 0}


def _software(jobs: Sequence[Job]) -> dict[str, str]:
    """Stored work is keyed by the driver's code, so a node must have the same."""
    plugins = components_in([spec.parts for job in jobs for spec in job.cells])
    packages = {"probekit", *(type(plugin).__module__.partition(".")[0] for plugin in plugins)}
    installed = (name for name in packages if not own_code(name))
    return library_versions() | {n: ReachedCode.reached(current(), [n]).digest for n in installed}


def _take_in(queue: JobQueue, job: Job, reply: _Reply) -> None:
    outcomes, pieces, failure, checkpoints = reply
    queue.keep(pieces)
    for stage, content in checkpoints.items():
        with atomic(job.makes[stage]) as temporary:
            temporary.write_bytes(content)
    for outcome in outcomes:
        queue.deliver(*outcome)
    queue.finish(job, failure)


def _work_from(code: Snapshot, *arguments: Any) -> _Reply:
    with code.active():
        return _work(*arguments)


def _work(
    pickled: bytes,
    needs: Mapping[str, bytes],
    data: dict[str, Any],
    files: Sequence[PluginFile],
    threads: int,
    software: Mapping[str, str],
) -> _Reply:
    torch.set_num_threads(threads)
    for file in files:
        file.load()
    job: Job = pickle.loads(pickled)
    for name, version in _software([job]).items():
        if version != software[name]:
            problem = f"A Ray node has another version of {name} than this machine."
            return [], [], Failure(problem), {}
    with temporary_folder() as folder:
        job = replace(
            job,
            needs={stage: folder / path.name for stage, path in job.needs.items()},
            makes={stage: folder / path.name for stage, path in job.makes.items()},
            partial=None,
        )
        for stage, content in needs.items():
            job.needs[stage].write_bytes(content)
        resources, outcomes = Resources(Cache(folder)), list[tuple[str, Outcome]]()
        resources.loaded = data
        pieces: list[tuple[str, Piece]] = []
        failure = job.run(
            resources, lambda amount: None, lambda *outcome: outcomes.append(outcome), pieces.extend
        )
        made = {stage: path.read_bytes() for stage, path in job.makes.items() if path.exists()}
    return outcomes, pieces, failure, made
