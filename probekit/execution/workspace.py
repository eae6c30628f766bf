"""Where one run keeps things: its result folder, the shared cache, and a temporary folder."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from probekit.execution.identity import introduce
from probekit.execution.plan import Plan
from probekit.execution.preflight import Preflight
from probekit.execution.stores import Store
from probekit.ground import storage
from probekit.ground.digests import digest
from probekit.ground.errors import InputError
from probekit.ground.storage import Cache, cache_folder
from probekit.results.artifacts import has_its_files
from probekit.results.folder import Folder
from probekit.results.result import Result
from probekit.stages.checkpoint import stored_record
from probekit.stages.record import Outcome, Record


class Workspace:
    """`open` it for a plan, and `keep` the result. What it holds is let go when `stack` closes."""

    def __init__(self, stack: ExitStack, out: Path | None, share: bool, fresh: bool) -> None:
        self._folder = None if out is None else Folder(out)
        self._stack, self._fresh = stack, fresh
        self.record_in = cache(stored_record)  # checking a checkpoint reads all of it
        self.files = self._folder.work.files.resolve() if self._folder else None
        """Where probes may write."""
        if self._folder:
            self._folder.require_usable()
        storage.clear_leftovers()
        self._stack.callback(storage.clear_leftovers)  # of workers that die on the way
        self._temporary = self._stack.enter_context(storage.temporary_folder())
        lease = self._stack.enter_context(storage.cache_lease())
        if not share or fresh:
            self.cache = Cache(self._temporary)
        elif self._folder:
            self.cache = Cache(cache_folder(), None, lease)
        else:
            self.cache = Cache(self._temporary, cache_folder(), lease)

    def open(self, plan: Plan, preflight: Preflight, remote: bool, replace: bool) -> None:
        """Refuse what could not be kept, and take the folder. With `remote`, jobs run elsewhere."""
        self.plan, folder = plan, self._folder
        self._require_places(remote)
        preflight.require_storable()
        if folder:
            self._newcomer = introduce(plan, folder.path, replace)
            self._stack.enter_context(folder.held_for(self._newcomer, self._fresh))
        work = folder.work if folder and not plan.keys.live else None
        self.scratch = work.scratch if work else self._temporary
        self.resumable = work is not None
        # Fresh training stays out of the cache until the end: other runs may be reading the old.
        self._publishes = bool(work and work.is_fresh and plan.share)
        alone = plan.keys.live or not plan.share or self._publishes
        finals = Cache(self.scratch) if alone else self.cache
        here = str(folder.path.resolve() if folder else self._temporary)

        def final(key: str) -> Path:
            # Elsewhere, rounding or a served judge may have led to other texts or other rows.
            name = digest(key, here) if key in plan.after_outputs else key
            return finals.find("checkpoints", f"{name}.safetensors")

        self.final = cache(final)
        """By key, the checkpoint at the end of a `train` stage."""
        self.store = Store(work)
        self._stack.callback(self.store.flush)

    def _require_places(self, remote: bool) -> None:
        cells = self.plan.recipe.cells
        if not self._folder and any(cell.saving for cell in cells):
            raise InputError("`save_weights` needs a result folder. Give `out`.")
        stages = {id(stage): stage for cell in cells for stage in cell.stages.values()}
        writers = [p.use for stage in stages.values() for p in stage.probes if p.writes_files]
        if writers and (remote or not self._folder):
            raise InputError(f"{writers[0]} writes into the result folder. Give `out`, and no Ray.")
        if self.plan.keys.live and remote:
            raise InputError("A recipe that holds live Python objects cannot run on Ray.")

    def stored(self) -> dict[str, Outcome]:
        """Whole work from this folder's earlier runs, and from any run's cached training."""
        wanted = {key for keys in self.plan.record_keys.values() for key in keys.values()}
        records = self.store.records(wanted)
        for key in self.plan.ends.keys() - records.keys():
            if record := self.record_in(self.final(key)):
                records[key] = record
                self.store.add(key, record)
        return {
            key: record
            for key, record in records.items()
            if all(has_its_files(packed, self.files) for packed in record.artifacts.values())
        }

    def keep(
        self, result: Result, outputs: Iterable[dict[str, Any]], outcomes: Mapping[str, Outcome]
    ) -> None:
        if not self._folder:
            return
        records = {key: r for key, r in outcomes.items() if isinstance(r, Record)}
        weights = {
            (spec.id, stage): self.final(keys[stage])
            for spec, keys in self.plan.record_keys.items()
            for stage in spec.saving
            if keys[stage] in records
        }
        self._folder.write(self._newcomer, result, outputs, weights, self.resumable)
        if self._publishes:
            self._publish()
        used = {packed["folder"] for r in records.values() for packed in r.artifacts.values()}
        self._folder.work.finish(used, retry=len(records) < len(outcomes))

    def _publish(self) -> None:
        for checkpoint in map(self.final, self.plan.ends):
            cached = cache_folder() / "checkpoints" / checkpoint.name
            if storage.in_use(cached):
                continue
            if checkpoint.exists():
                storage.copy_file(checkpoint, cached)
            else:
                cached.unlink(missing_ok=True)
