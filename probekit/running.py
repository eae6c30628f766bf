"""`run`: a recipe from its file to its result."""

import shutil
import time
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from probekit.errors import InputError
from probekit.execution import local
from probekit.execution.assembly import Course, assemble
from probekit.execution.job_queue import JobQueue
from probekit.execution.plan import Plan
from probekit.execution.preflight import Preflight
from probekit.execution.progress import Progress
from probekit.execution.provenance import events, provenance
from probekit.execution.record_store import RecordStore
from probekit.execution.remaining import Places, remaining_jobs
from probekit.execution.resources import Resources
from probekit.notes import collected
from probekit.recipe.recipe import Recipe, load_recipe
from probekit.results.folder import Folder
from probekit.results.result import Result
from probekit.stages.checkpoint import stored_record
from probekit.stages.record import Failure, Record
from probekit.storage import Cache, cache_folder, clear_leftovers, temporary_folder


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
) -> Result:
    """Run a recipe: a path, a shipped recipe's name, or a dict, which may hold live objects.

    With `out` the results and the report go into that folder, and running again resumes. Without
    it nothing is written. `set` maps dotted keys to values. A cell that fails is marked in
    `result.cells` and warned about; bad input raises `InputError`.
    """
    loaded = load_recipe(recipe, list((set or {}).items()), device, trust_code)
    result = execute(loaded, None if out is None else Path(out), workers, share, fresh, ray)
    if failed := [cell for cell in result.run["cells"] if cell["status"] == "failed"]:
        first = f"{failed[0]['id']}: {failed[0]['error']}"
        warnings.warn(f"{len(failed)} of {len(loaded.cells)} cells failed. {first}", stacklevel=2)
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
) -> Result:
    if workers is not None and workers < 1:
        raise InputError(f"workers must be 1 or more, not {workers}.")
    began, folder = time.perf_counter(), out and Folder(out)
    if folder:
        folder.require_usable()
        clear_leftovers()
    with ExitStack() as stack:
        stack.enter_context(recipe.code.active())
        temporary = stack.enter_context(temporary_folder())
        cache = Cache(cache_folder()) if folder else Cache(temporary, cache_folder())
        resources = Resources(cache if share and not fresh else Cache(temporary))
        notes = stack.enter_context(collected(list(recipe.notes)))
        preflight = Preflight(recipe, resources, devices=ray is None, load=ray is None)
        fed = preflight.fed()
        plan = Plan(recipe, resources, share)
        if not folder and next(plan.saved(), None):
            raise InputError("`save_weights` needs a result folder. Give `out`.")
        stages = {id(stage): stage for cell in recipe.cells for stage in cell.stages.values()}
        writers = [p.use for stage in stages.values() for p in stage.probes if p.writes_files]
        if writers and (ray or not folder):
            raise InputError(f"{writers[0]} writes into the result folder. Give `out`, and no Ray.")
        if plan.keys.live and ray:
            raise InputError("A recipe that holds live Python objects cannot run on Ray.")
        if folder:
            stack.enter_context(folder.writing(fresh, recipe.path))
        lasting = folder if not plan.keys.live else None
        scratch = lasting.scratch if lasting else temporary
        if plan.keys.live or not share or (fresh and not folder):
            cache = Cache(scratch)
        places = Places(
            lambda key: cache.find("checkpoints", f"{key}.safetensors"), scratch, bool(lasting)
        )
        store = RecordStore(lasting.records if lasting else None)
        stack.callback(store.flush)
        for key in plan.ends if fresh else ():  # lest an interrupted run go on from stale ones
            places.final(key).unlink(missing_ok=True)
        files = folder.files.resolve() if folder else None
        outcomes = {k: v for k, v in _stored(plan, store, places).items() if _is_whole(v, files)}
        count = 1 if plan.keys.live else workers or local.default_workers(plan, preflight)
        jobs = remaining_jobs(plan, outcomes, lambda path: bool(stored_record(path)), places, count)
        for job in jobs:
            job.files = files
        count = min(count, len(jobs))
        threads = recipe.threads or (1 if ray else max(1, torch.get_num_threads() // max(count, 1)))
        reused = outcomes.keys() - {key for job in jobs for key in job.record_keys}
        facts = provenance(plan) | {"threads": threads, "notes": notes, "fed": fed}
        with Progress(jobs, progress) as bars, recipe.code.sealed(not plan.keys.live):
            queue = JobQueue(jobs, store, bars, outcomes)
            if ray and jobs:
                from probekit.execution.cluster import run_on_ray

                run_on_ray(queue, resources, threads, workers, recipe.files, ray)
            elif count > 1:
                resources.release_model()
                local.run_in_workers(queue, resources, threads, count, recipe.files)
            else:
                local.run_here(queue, resources, threads)
        store.flush()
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
        result, outputs = assemble(recipe, courses, facts, files)
        if folder:
            for spec, stage in plan.saved():
                if isinstance(outcomes[key := plan.record_keys[spec][stage]], Record):
                    folder.keep_checkpoint(result, spec.id, stage, places.final(key))
            folder.write(result, outputs)
            if all(isinstance(each, Record) for each in outcomes.values()):  # else kept for a retry
                shutil.rmtree(folder.scratch, ignore_errors=True)
    return result


def _is_whole(outcome: Record | Failure, files: Path | None) -> bool:
    """A record whose files are gone is made again."""
    made = outcome.artifacts.values() if isinstance(outcome, Record) else ()
    return all(files and (files / each["folder"]).is_dir() for each in made if each["folder"])


def _stored(plan: Plan, store: RecordStore, places: Places) -> dict[str, Record | Failure]:
    """From this folder's earlier runs, and from any run's cached training."""
    wanted = {key for keys in plan.record_keys.values() for key in keys.values()}
    found: dict[str, Record | Failure] = dict(store.read(wanted))
    for key in plan.ends.keys() - found.keys():
        if record := stored_record(places.final(key)):
            found[key] = record
            store.add(key, record)
    return found
