"""Where a run's remaining jobs go: this process, workers or Ray, and with how many threads each."""

import psutil
import torch

from probekit.execution import local
from probekit.execution.job_queue import JobQueue
from probekit.execution.plan import Plan
from probekit.execution.preflight import Preflight
from probekit.execution.progress import Progress
from probekit.execution.workspace import Workspace
from probekit.stages.record import Outcome

_STEPS_WORTH_A_WORKER = 200
_BYTES_A_WORKER, _BYTES_A_PARAMETER = 1 << 30, 20  # weight, original, gradient and two moments


class Scheduler:
    def __init__(
        self,
        plan: Plan,
        preflight: Preflight,
        workspace: Workspace,
        workers: int | None,
        ray: str | None,
    ) -> None:
        """`workers` and `ray` are what the user asked for."""
        self._plan, self._store, self._asked, self._ray = plan, workspace.store, workers, ray
        self._stored = workspace.stored()
        count = 1 if plan.keys.live else workers or _default_workers(plan, preflight)
        self._jobs = workspace.jobs(self._stored, count)
        self._workers = min(count, len(self._jobs))
        even_share = max(1, torch.get_num_threads() // max(self._workers, 1))
        self.threads = plan.recipe.threads or (1 if ray else even_share)
        self.reused = self._stored.keys() - {key for job in self._jobs for key in job.record_keys}
        """The keys of the records that no job makes again."""

    def run(self, progress: bool | None) -> dict[str, Outcome]:
        """Every outcome of the plan by its key, the stored ones too."""
        recipe, resources = self._plan.recipe, self._plan.resources
        with Progress(self._jobs, progress) as bars, recipe.code.sealed(not self._plan.keys.live):
            queue = JobQueue(self._jobs, self._store, bars, self._stored)
            if self._ray and self._jobs:
                from probekit.execution.cluster import run_on_ray

                run_on_ray(queue, resources, self.threads, self._asked, recipe.files, self._ray)
            elif self._workers > 1:
                resources.release_model()
                local.run_in_workers(queue, resources, self.threads, self._workers, recipe.files)
            else:
                local.run_here(queue, resources, self.threads)
        self._store.flush()
        return self._stored | queue.outcomes


def _default_workers(plan: Plan, preflight: Preflight) -> int:
    """Training uses few threads a cell, so it gets as many workers as cores and memory hold."""
    cells, segments = plan.recipe.cells, plan.segments()
    on_cpu = all(cell.model is None or cell.model.device == "cpu" for cell in cells)
    outlines = [model for model in preflight.outlines.values() if model is not None]
    size = max((sum(p.numel() for p in model.parameters()) for model in outlines), default=0)
    steps = sum(segment.stop - segment.start for segment in segments)
    if not on_cpu or steps * max(1, size / 1e7) < _STEPS_WORTH_A_WORKER:
        return 1
    room = psutil.virtual_memory().available // (_BYTES_A_WORKER + _BYTES_A_PARAMETER * size)
    return max(1, min(torch.get_num_threads() // (plan.recipe.threads or 1), room, len(plan.ends)))
