"""Running jobs on this machine: in this process, or in workers.

Workers are fresh interpreters and not `multiprocessing`'s, which would run the user's script again.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, Queue
from threading import Thread
from typing import Any

import cloudpickle
import torch

from probekit.execution.allowance import gpu_variables
from probekit.execution.job_queue import JobQueue
from probekit.execution.jobs import Job
from probekit.execution.plan import Plan
from probekit.execution.resources import Resources
from probekit.execution.worker import READY
from probekit.ground.interrupts import restoring
from probekit.usercode.snapshot import current

_Inbox = Queue[tuple["_Worker", bytes | None]]
"""Each worker's messages, and then None when it has died."""


def run_here(queue: JobQueue, resources: Resources, threads: int) -> None:
    with _on_threads(threads):
        while queue.ready:
            job = queue.take()
            advance = partial(queue.advance, job)
            queue.finish(job, job.run(resources, advance, queue.deliver, queue.keep))


@restoring
def _on_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class _Worker:
    def __init__(self, start: tuple[Any, ...], inbox: _Inbox, variables: dict[str, str]) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | variables,
            start_new_session=True,
        )
        self.job: Job | None = None
        Thread(target=self._listen, args=(inbox,), daemon=True).start()
        self.send(sys.path, current(), start)

    def send(self, *messages: object) -> None:
        assert self.process.stdin is not None
        for message in map(cloudpickle.dumps, messages):
            with suppress(OSError):  # its death shows when its output ends
                self.process.stdin.write(pickle.dumps(message))
                self.process.stdin.flush()

    def _listen(self, inbox: _Inbox) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as output, suppress(EOFError, OSError, pickle.UnpicklingError):
            while output.readline() not in (READY, b""):
                pass
            while True:
                inbox.put((self, pickle.load(output)))
        inbox.put((self, None))

    def kill(self) -> int:
        assert self.process.stdin is not None
        self.process.kill()
        with suppress(OSError):
            self.process.stdin.close()
        return self.process.wait()


def run_in_workers(queue: JobQueue, plan: Plan, threads: int, count: int) -> None:
    digests = {key: data.digest for key, data in plan.resources.loaded.items()}
    start = threads, plan.recipe.files, plan.resources.cache, digests
    variables = gpu_variables(plan.recipe.cells, count)
    workers: dict[_Worker, int] = {}
    inbox: _Inbox = Queue()
    try:
        while queue.unfinished:
            for number in set(range(count)).difference(workers.values()):
                workers[_Worker(start, inbox, variables[number])] = number
            for worker in workers:
                if worker.job is None and queue.ready:
                    worker.job = queue.take()
                    worker.send(worker.job)
            try:
                sender, message = inbox.get(timeout=1)  # Windows cannot interrupt an endless wait
            except Empty:
                continue
            if message is not None:
                _pass_on(sender, queue, *pickle.loads(message))
                continue
            del workers[sender]
            status = sender.kill()
            if sender.job:
                queue.lose(sender.job, f"Its worker died (status {status})")
    finally:
        for worker in workers:
            worker.kill()


def _pass_on(sender: _Worker, queue: JobQueue, kind: str, *content: Any) -> None:
    job = sender.job
    assert job is not None
    if kind == "advance":
        queue.advance(job, *content)
    elif kind == "deliver":
        queue.deliver(*content)
    elif kind == "keep":
        queue.keep(*content)
    elif kind == "finish":
        sender.job = None
        queue.finish(job, *content)
    else:
        raise content[0]
