"""Where one run keeps things: its result folder, the shared cache, and a temporary folder."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, Self

from probekit.execution.identity import introduce
from probekit.execution.jobs import Job
from probekit.execution.plan import Plan
from probekit.execution.preflight import Preflight
from probekit.execution.record_store import RecordStore
from probekit.execution.remaining import Places, remaining_jobs
from probekit.ground.errors import InputError
from probekit.ground.storage import (
    Cache,
    cache_folder,
    cache_lease,
    clear_leftovers,
    copy_file,
    in_use,
    temporary_folder,
)
from probekit.ground.tensor_files import require_storable
from probekit.results.artifacts import has_its_files
from probekit.results.folder import Folder
from probekit.results.result import Result
from probekit.stages.checkpoint import stored_record
from probekit.stages.record import Outcome, Record


class Workspace:
    """Enter it, `open` it for a plan, and `keep` the result."""

    def __init__(self, out: Path | None, share: bool, fresh: bool, replace: bool) -> None:
        self._folder = None if out is None else Folder(out)
        self._share, self._fresh, self._replace = share, fresh, replace
        self._stack = ExitStack()
        self._record_in = cache(stored_record)  # checking a checkpoint reads all of it
        self.files = self._folder.work.files.resolve() if self._folder else None
        """Where probes may write."""

    def __enter__(self) -> Self:
        if self._folder:
            self._folder.require_usable()
        clear_leftovers()
        self._stack.callback(clear_leftovers)  # of workers that die on the way
        self._temporary = self._stack.enter_context(temporary_folder())
        lease = self._stack.enter_context(cache_lease())
        if not self._share or self._fresh:
            self.cache = Cache(self._temporary)
        elif self._folder:
            self.cache = Cache(cache_folder(), None, lease)
        else:
            self.cache = Cache(self._temporary, cache_folder(), lease)
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def open(self, plan: Plan, preflight: Preflight, remote: bool) -> None:
        """Refuse what could not be kept, and take the folder. With `remote`, jobs run elsewhere."""
        self._plan, folder = plan, self._folder
        self._require_places(remote)
        _require_storable_weights(plan, preflight, remote)
        if folder:
            self._newcomer = introduce(plan, folder.path, self._replace)
            self._stack.enter_context(folder.held_for(self._newcomer, self._fresh))
        work = folder.work if folder and not plan.keys.live else None
        scratch = work.scratch if work else self._temporary
        # Fresh training stays out of the cache until the end: other runs may be reading the old.
        self._publishes = bool(work and work.is_fresh and self._share)
        alone = plan.keys.live or not self._share or self._publishes
        finals = Cache(scratch) if alone else self.cache
        final = cache(lambda key: finals.find("checkpoints", f"{key}.safetensors"))
        self._places = Places(final, scratch, bool(work))
        self.store = RecordStore(work.records if work else None)
        self._stack.callback(self.store.flush)

    def _require_places(self, remote: bool) -> None:
        if not self._folder and next(self._plan.saved(), None):
            raise InputError("`save_weights` needs a result folder. Give `out`.")
        cells = self._plan.recipe.cells
        stages = {id(stage): stage for cell in cells for stage in cell.stages.values()}
        writers = [p.use for stage in stages.values() for p in stage.probes if p.writes_files]
        if writers and (remote or not self._folder):
            raise InputError(f"{writers[0]} writes into the result folder. Give `out`, and no Ray.")
        if self._plan.keys.live and remote:
            raise InputError("A recipe that holds live Python objects cannot run on Ray.")

    def stored(self) -> dict[str, Outcome]:
        """Whole work from this folder's earlier runs, and from any run's cached training."""
        wanted = {key for keys in self._plan.record_keys.values() for key in keys.values()}
        records = self.store.read(wanted)
        for key in self._plan.ends.keys() - records.keys():
            if record := self._record_in(self._places.final(key)):
                records[key] = record
                self.store.add(key, record)
        return {
            key: record
            for key, record in records.items()
            if all(has_its_files(packed, self.files) for packed in record.artifacts.values())
        }

    def jobs(self, done: Mapping[str, Outcome], workers: int) -> list[Job]:
        jobs = remaining_jobs(self._plan, done, self._record_in, self._places, workers)
        for job in jobs:
            job.files = self.files
        return jobs

    def keep(
        self, result: Result, outputs: Iterable[dict[str, Any]], outcomes: Mapping[str, Outcome]
    ) -> None:
        if not self._folder:
            return
        records = {key: r for key, r in outcomes.items() if isinstance(r, Record)}
        keys = self._plan.record_keys
        weights = {
            (spec.id, stage): self._places.final(keys[spec][stage])
            for spec, stage in self._plan.saved()
            if keys[spec][stage] in records
        }
        self._folder.write(self._newcomer, result, outputs, weights)
        if self._publishes:
            self._publish()
        used = {packed["folder"] for r in records.values() for packed in r.artifacts.values()}
        self._folder.work.finish(used, retry=len(records) < len(outcomes))

    def _publish(self) -> None:
        for checkpoint in map(self._places.final, self._plan.ends):
            cached = cache_folder() / "checkpoints" / checkpoint.name
            if in_use(cached):
                continue
            if checkpoint.exists():
                copy_file(checkpoint, cached)
            else:
                cached.unlink(missing_ok=True)


def _require_storable_weights(plan: Plan, preflight: Preflight, remote: bool) -> None:
    resources = plan.resources
    trained = {
        (resources.name(spec.model), id(resources.data(spec))): spec
        for spec in reversed(plan.recipe.cells)
        if spec.trains
    }
    for key, spec in trained.items():
        model = preflight.outlines.get(key)
        if model is None and not remote:
            with suppress(Exception):  # whatever the user's code raises fails its cells later
                model = resources.model(spec)
        if model is not None:
            require_storable(dict([*model.named_parameters(), *model.module.named_buffers()]))
