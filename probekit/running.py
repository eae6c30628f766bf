"""`run`: a recipe from its file to its result."""

import time
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path
from typing import Any

from probekit.adapters.ranks.support import require_one_rank
from probekit.execution.api_calls import require_allowed
from probekit.execution.assembly import assemble
from probekit.execution.plan import Plan
from probekit.execution.preflight import Preflight
from probekit.execution.provenance import provenance
from probekit.execution.resources import Resources
from probekit.execution.rounding import with_nudged_cells
from probekit.execution.scheduling import run_remaining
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
    allow_api: bool = False,
    replace: bool = False,
) -> Result:
    """Run a recipe: a path, a shipped recipe's name, or a dict, which may hold live objects.

    With `out` the results and the report go into that folder, and running again resumes. Without
    it nothing is written. `set` maps dotted keys to values. `replace` lets the run remove another
    recipe's result, or saved weights that it will not make again. A cell that fails is marked in
    `result.cells` and warned about; bad input raises `InputError`. `allow_api` lets probes send
    texts to a server, whose replies are stored in the cache even without `out`.
    """
    loaded = load_recipe(recipe, list((set or {}).items()), device, trust_code)
    folder = None if out is None else Path(out)
    result = execute(
        loaded, folder, workers, share, fresh, ray, replace=replace, allow_api=allow_api
    )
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
    allow_api: bool = False,
) -> Result:
    """Check, plan, do the remaining work, and keep the result. See `run` for the arguments."""
    require_one_rank()
    if workers is not None and workers < 1:
        raise InputError(f"workers must be 1 or more, not {workers}.")
    began = time.perf_counter()
    with recipe.code.active(), ExitStack() as stack, collected(list(recipe.notes)) as notes:
        workspace = Workspace(stack, out, share, fresh)
        resources = Resources(workspace.cache)
        preflight = Preflight(recipe, resources, devices=not ray, load=not ray)
        fed = preflight.fed()
        plan = Plan(with_nudged_cells(recipe, resources), resources, share)
        if not allow_api:
            require_allowed(plan)
        workspace.open(plan, preflight, remote=bool(ray), replace=replace)
        facts = provenance(plan)
        outcomes, reused, threads = run_remaining(workspace, preflight, workers, ray, progress)
        facts |= {"threads": threads, "notes": notes, "fed": fed}
        finished = datetime.now(UTC).isoformat(timespec="seconds")
        facts |= {"finished": finished, "seconds": time.perf_counter() - began}
        result, outputs = assemble(plan, outcomes, reused, facts, workspace.files)
        workspace.keep(result, outputs, outcomes)
    return result
