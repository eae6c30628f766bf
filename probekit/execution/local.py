"""Running jobs on this machine: in this process, or in workers.

Workers are fresh interpreters and not `multiprocessing`'s, which would run the user's script again.
"""

import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import cloudpickle
import psutil
import torch

from probekit.execution import worker
from probekit.execution.job_queue import JobQueue
from probekit.execution.jobs import Job
from probekit.execution.plan import Plan
from probekit.execution.preflight import Preflight
from probekit.execution.resources import Resources
from probekit.recipe.plugin_files import PluginFile
from probekit.usercode.snapshot import current

_STEPS_WORTH_A_WORKER = 200
_BYTES_A_WORKER, _BYTES_A_PARAMETER = 1 << 30, 20  # weight, original, gradient and two moments


def default_workers(plan: Plan, preflight: Preflight) -> int:
    """Training uses few threads a cell, so it gets as many workers as cores and memory hold."""
    cells, segments = plan.recipe.cells, plan.segments()
    on_cpu = all(cell.model is None or cell.model.device == "cpu" for cell in cells)
    outlines = [each for each in preflight.outlines.values() if each is not None]
    size = max((sum(p.numel() for p in each.parameters()) for each in outlines), default=0)
    steps = sum(segment.stop - segment.start for segment in segments)
    if not on_cpu or steps * max(1, size / 1e7) < _STEPS_WORTH_A_WORKER:
        return 1
    room = psutil.virtual_memory().available // (_BYTES_A_WORKER + _BYTES_A_PARAMETER * size)
    return max(1, min(torch.get_num_threads() // (plan.recipe.threads or 1), room, len(plan.ends)))


def run_here(queue: JobQueue, resources: Resources, threads: int) -> None:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        while queue.ready:
            job = queue.take()
            queue.finish(job, job.run(resources, partial(queue.advance, job), queue.deliver))
    finally:
        torch.set_num_threads(before)


class _Worker:
    def __init__(self, start: tuple[Any, ...]) -> None:
        self.pipe, theirs = Pipe()
        self.process = subprocess.Popen(
            [sys.executable, "-P", worker.__file__, str(theirs.fileno())],
            stdin=subprocess.PIPE,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        theirs.close()
        self.job: Job | None = None
        self._send(sys.path, current(), start)

    def give(self, job: Job) -> None:
        self.job = job
        self._send(job)

    def _send(self, *messages: object) -> None:
        with suppress(ConnectionError):  # its death shows when the pipe is read
            for message in messages:
                self.pipe.send_bytes(cloudpickle.dumps(message))

    def kill(self) -> int:
        self.process.kill()
        self.process.communicate()
        self.pipe.close()
        return self.process.returncode


def run_in_workers(
    queue: JobQueue, resources: Resources, threads: int, count: int, files: Sequence[PluginFile]
) -> None:
    start = (
        threads,
        files,
        resources.cache,
        {key: data.digest for key, data in resources.loaded.items()},
    )
    workers: dict[Connection, _Worker] = {}
    try:
        while queue.unfinished:
            while len(workers) < count:
                new = _Worker(start)
                workers[new.pipe] = new
            for each in workers.values():
                if each.job is None and queue.ready:
                    each.give(queue.take())
            for pipe in wait([pipe for pipe, each in workers.items() if each.job]):
                assert isinstance(pipe, Connection)
                if not _listen(workers[pipe], queue):
                    del workers[pipe]
    finally:
        for each in workers.values():
            each.kill()


def _listen(source: _Worker, queue: JobQueue) -> bool:
    """Pass on one message. False if the worker is dead."""
    job = source.job
    assert job is not None
    try:
        kind, content = source.pipe.recv()
    except (EOFError, OSError):
        queue.lose(job, f"Its worker died (status {source.kill()})")
        return False
    if kind == "advance":
        queue.advance(job, content)
    elif kind == "deliver":
        queue.deliver(*content)
    elif kind == "finish":
        source.job = None
        queue.finish(job, content)
    else:
        raise content
    return True
