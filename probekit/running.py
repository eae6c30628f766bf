"""`run`: a recipe from its file to its result."""

import time
import warnings
from collections.abc import Mapping
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from probekit.execution import local
from probekit.execution.assembly import Course, assemble
from probekit.execution.job_queue import JobQueue
from probekit.execution.plan import Plan
from probekit.execution.preflight import Preflight
from probekit.execution.progress import Progress
from probekit.execution.provenance import events, provenance
from probekit.execution.resources import Resources
from probekit.execution.rounding import with_nudged_cells
from probekit.execution.workspace import Workspace
from probekit.ground.errors import InputError
from probekit.ground.notes import collected
from probekit.recipe.recipe import Recipe, load_recipe
from probekit.results.result import Result


def run(
    recipe: str | PathLike[str] | Mapping[str, Any],
    out: str | PathLike[str] | None = None,
    *,
    set: Mapping[str, Any] | None = None,
    workers: int | None = None,
    device: str | None = None,
    share: bool = True,
    fresh: bool = False,
    ray: str | None = None,
    trust_code: bool = False,
    replace: bool = False,
) -> Result:
    """Run a recipe: a path, a shipped recipe's name, or a dict, which may hold live objects.

    With `out` the results and the report go into that folder, and running again resumes. Without
    it nothing is written. `set` maps dotted keys to values. `replace` lets the run remove another
    recipe's result, or saved weights that it will not make again. A cell that fails is marked in
    `result.cells` and warned about; bad input raises `InputError`.
    """
    loaded = load_recipe(recipe, list((set or {}).items()), device, trust_code)
    folder = None if out is None else Path(out)
    result = execute(loaded, folder, workers, share, fresh, ray, replace=replace)
    if result.failures:
        cell, (message, _) = next(iter(result.failures.items()))
        count = f"{len(result.failures)} of {len(loaded.cells)}"
        warnings.warn(f"{count} cells failed. {cell}: {message}", stacklevel=2)
    if any(claim["faulty"] for claim in result.run["claims"]):
        error = InputError(result.run["problems"][0])
        vars(error)["result"] = result  # the rows are not lost
        raise error
    for message in (*result.run["notes"], *result.run["problems"]):
        warnings.warn(message, stacklevel=2)
    return result


def execute(
    recipe: Recipe,
    out: Path | None,
    workers: int | None,
    share: bool,
    fresh: bool,
    ray: str | None,
    progress: bool | None = None,
    replace: bool = False,
) -> Result:
    if workers is not None and workers < 1:
        raise InputError(f"workers must be 1 or more, not {workers}.")
    began = time.perf_counter()
    with (
        recipe.code.active(),
        Workspace(out, share, fresh, replace) as workspace,
        collected(list(recipe.notes)) as notes,
    ):
        resources = Resources(workspace.cache)
        preflight = Preflight(recipe, resources, devices=ray is None, load=ray is None)
        fed = preflight.fed()
        plan = Plan(with_nudged_cells(recipe, resources), resources, share)
        workspace.open(plan, preflight, remote=bool(ray))
        outcomes = workspace.stored()
        count = 1 if plan.keys.live else workers or local.default_workers(plan, preflight)
        jobs = workspace.jobs(outcomes, count)
        count = min(count, len(jobs))
        threads = recipe.threads or (1 if ray else max(1, torch.get_num_threads() // max(count, 1)))
        reused = outcomes.keys() - {key for job in jobs for key in job.record_keys}
        facts = provenance(plan) | {"threads": threads, "notes": notes, "fed": fed}
        with Progress(jobs, progress) as bars, recipe.code.sealed(not plan.keys.live):
            queue = JobQueue(jobs, workspace.store, bars, outcomes)
            if ray and jobs:
                from probekit.execution.cluster import run_on_ray

                run_on_ray(queue, resources, threads, workers, recipe.files, ray)
            elif count > 1:
                resources.release_model()
                local.run_in_workers(queue, resources, threads, count, recipe.files)
            else:
                local.run_here(queue, resources, threads)
        workspace.store.flush()
        finished = datetime.now(UTC).isoformat(timespec="seconds")
        facts |= {"finished": finished, "seconds": time.perf_counter() - began}
        outcomes |= queue.outcomes
        courses = [
            Course(
                spec,
                {name: outcomes[key] for name, key in keys.items()},
                events(plan, spec),
                reused.issuperset(keys.values()),
            )
            for spec, keys in plan.record_keys.items()
        ]
        result, outputs = assemble(recipe, resources, courses, facts, workspace.files)
        workspace.keep(result, outputs, outcomes)
    return result
