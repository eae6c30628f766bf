"""Scheduling what is left of a plan: as which jobs, in which processes, on how many threads."""

from collections.abc import Container, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from probekit.execution import cluster, local
from probekit.execution.allowance import usable_memory, usable_threads
from probekit.execution.job_queue import JobQueue
from probekit.execution.jobs import Alone, Job, Measurement, Training
from probekit.execution.plan import Plan, Segment
from probekit.execution.preflight import Preflight
from probekit.execution.progress import Progress
from probekit.execution.ray_session import connected
from probekit.execution.spreading import Spreading
from probekit.execution.workspace import Workspace
from probekit.recipe.cell_spec import CellSpec
from probekit.stages.record import Outcome

_STEPS_WORTH_A_WORKER = 200
_BYTES_A_WORKER, _BYTES_A_PARAMETER = 1 << 30, 20  # weight, original, gradient and two moments


def run_remaining(
    space: Workspace, preflight: Preflight, workers: int | None, ray: str | None, bars: bool | None
) -> tuple[dict[str, Outcome], set[str], int]:
    """Every outcome of the plan by its key, the keys of those that an earlier run made, and the
    threads of a job. `workers` and `ray` are what the user asked for."""
    plan, stored = space.plan, space.stored()
    count = 1 if plan.keys.live else workers or _default_workers(plan, preflight)
    jobs = _jobs(space, preflight, stored, count, eager=True)
    # A job that waits for its parts takes the place of one of them.
    count = min(count, sum(job.cost > 0 or not job.piece_keys for job in jobs))
    even_share = max(1, usable_threads() // max(count, 1))
    threads = plan.recipe.threads or (1 if ray else even_share)
    with ExitStack() as stack:
        stack.enter_context(plan.recipe.code.sealed(not plan.keys.live))
        session = stack.enter_context(connected(ray)) if ray and jobs else None
        if session:
            room = cluster.places(session, jobs, threads)
            if not workers:
                jobs = _jobs(space, preflight, stored, room, eager=False)
        progress = stack.enter_context(closing(Progress(jobs, bars)))
        queue = JobQueue(jobs, space.store, progress, stored)
        if session:
            cluster.run_on_ray(queue, plan, threads, workers, session)
        elif count > 1:
            plan.resources.release_model()
            local.run_in_workers(queue, plan, threads, count)
        else:
            local.run_here(queue, plan.resources, threads)
    space.store.flush()
    reused = stored.keys() - {key for job in jobs for key in job.record_keys}
    return stored | queue.outcomes, reused, threads


def _default_workers(plan: Plan, preflight: Preflight) -> int:
    """Training uses few threads a cell, so it gets as many workers as cores and memory hold."""
    on_cpu = all(cell.model is None or cell.model.device == "cpu" for cell in plan.recipe.cells)
    outlines = [model for model in preflight.outlines.values() if model is not None]
    size = max((sum(p.numel() for p in model.parameters()) for model in outlines), default=0)
    steps = sum(segment.stop - segment.start for segment in plan.segments)
    if not on_cpu or steps * max(1, size / 1e7) < _STEPS_WORTH_A_WORKER:
        return 1
    room = usable_memory() // (_BYTES_A_WORKER + _BYTES_A_PARAMETER * size)
    return max(1, min(usable_threads() // (plan.recipe.threads or 1), room, len(plan.ends)))


def _jobs(
    space: Workspace, preflight: Preflight, done: Container[str], workers: int, eager: bool
) -> list[Job]:
    """`done` holds the keys that have a record. For `eager`, see `Spreading`."""
    plan = space.plan
    if plan.share:
        jobs = _shared(plan, done, space, Spreading(plan, preflight, done, workers, eager))
    else:
        jobs = list(_alone(plan, done, space))
    for job in jobs:
        job.files = space.files
    return jobs


def _shared(plan: Plan, done: Container[str], space: Workspace, spreading: Spreading) -> list[Job]:
    trainings: dict[Segment, Job] = {}

    def path(segment: Segment) -> Path:
        if segment.last:
            return space.final(segment.key)
        return space.scratch / f"{segment.key}.safetensors"

    def need(segment: Segment) -> Path:
        if segment not in trainings and not space.record_in(path(segment)):
            train(segment)
        return path(segment)

    def earlier(spec: CellSpec, stage: str) -> dict[str, Path]:
        keys = plan.record_keys[spec]
        return {name: need(plan.ends[keys[name]]) for name in spec.trained_before(stage)}

    def train(segment: Segment) -> None:
        needs = earlier(segment.spec, segment.stage)
        if segment.parent:
            needs[segment.stage] = need(segment.parent)
        trainings[segment] = Training(
            stage=segment.stage,
            cells=[segment.spec],
            record_keys=[segment.key] if segment.last else [],
            cost=segment.stop - segment.start,
            stop=segment.stop,
            uses=plan.artifacts_for([segment.spec], segment.stage),
            needs=needs,
            makes={segment.stage: path(segment)} if segment.key in kept or not segment.last else {},
            partial=space.scratch / f"{segment.key}.partial" if space.resumable else None,
        )

    saved = {keys[name] for spec, keys in plan.record_keys.items() for name in spec.saving}
    kept = saved | {key for keys in plan.record_keys.values() for key in list(keys.values())[:-1]}
    for key, segment in plan.ends.items():
        if key in saved:
            need(segment)
        if key not in done and segment not in trainings:
            train(segment)
    measurements: list[Job] = []
    for group in plan.groups.values():
        for keys, parts in spreading.divide(group):
            (spec, stage), cells = group[keys[0]], [group[key][0] for key in keys]
            needs, uses = earlier(spec, stage), plan.artifacts_for(cells, stage)
            job = Measurement(
                stage=stage, cells=cells, record_keys=keys, cost=len(keys), needs=needs, uses=uses
            )
            if space.resumable or parts > 1:
                job.piece_keys = [(plan.text_keys.get(key, ""), key) for key in keys]
            measurements += [job] if parts == 1 else job.divided(parts)
    seeds = {seed: index for index, seed in enumerate(plan.recipe.header.seeds)}
    return sorted([*trainings.values(), *measurements], key=lambda job: seeds[job.cells[0].seed])


def _alone(plan: Plan, done: Container[str], space: Workspace) -> Iterator[Job]:
    for spec, keys in plan.record_keys.items():
        wanted = list(keys.values())
        saves = {name: space.final(keys[name]) for name in spec.saving}
        if any(key not in done for key in wanted) or not all(map(space.record_in, saves.values())):
            yield Alone(stage="cells", cells=[spec], record_keys=wanted, cost=1, makes=saves)
