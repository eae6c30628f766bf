"""Running a stage that changes no weights, for many cells, sharing what can be shared.

Sharing is an attempt. If a shared batch fails, it is split and tried again, down to one cell at a
time, so an error is laid only on the cell that causes it. A cell that ends up alone notes why.
Each attempt starts from the same state of the model, and one that changes that state has failed.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace

from probekit.components.cell import Cell
from probekit.ground.changes import assign
from probekit.ground.errors import StorageError, Unshareable, cause
from probekit.ground.notes import collected
from probekit.ground.randomness import seeded
from probekit.model import runner_of
from probekit.runner.building import BuiltIntervention, builds
from probekit.runner.foreign import obstacle_to_sharing
from probekit.stages.record import Record
from probekit.stages.shared_batch import Advance, Batch, Member
from probekit.stages.stage import Stage

Binder = Callable[[], AbstractContextManager[Sequence[BuiltIntervention]]]
"""Builds one cell's interventions. Modules that they add to the model last for the block."""
Measured = Record | Exception


class _Stateful(Unshareable):
    """No two cells can share a pass of this model."""


def measure_cells(
    stage: Stage,
    cell: Cell,
    binders: Sequence[Binder],
    advance: Advance = lambda _: None,
    seeds: Sequence[int] = (),
) -> Iterator[tuple[int, Measured]]:
    """Each cell's index and outcome, as soon as it is known."""
    company: dict[Member, int] = {}
    several = len(binders) > 1 and cell.has_model and stage.shares_work
    obstacle = obstacle_to_sharing(runner_of(cell.model)) if several else None
    with ExitStack() as stack:
        if cell.has_model:
            stack.enter_context(cell.model.evaluating())
            stack.callback(assign(runner_of(cell.model), "inputs", cell.inputs))
        attempts = _Attempts(stage, cell, advance)
        stack.callback(attempts.reset)
        for index, binder in enumerate(binders):
            outcome: Measured
            seed = seeds[index] if len(set(seeds)) > 1 else None
            try:
                with _remembering(cell, seed), binder() as bound:
                    if any(builds(built.item) for built in bound):
                        attempts.reset()  # it may have run the model
                    member, reason = Member(bound, seed=seed), obstacle
                    if several and not reason:
                        reason = member.why_alone(cell)
                    if several and not reason:
                        company[member] = index
                        continue
                    [outcome] = attempts.once([member])
                    _note_alone(outcome, reason)
            except StorageError:
                raise
            except Exception as error:  # whatever a plugin raises fails its cell alone
                outcome = error
            yield index, outcome
        if company:
            for member, outcome in attempts.splitting(list(company)).items():
                yield company[member], outcome


def _remembering(cell: Cell, seed: int | None) -> AbstractContextManager[None]:
    return nullcontext() if seed is None else runner_of(cell.model).remembering_for(seed)


class _Attempts:
    def __init__(self, stage: Stage, cell: Cell, advance: Advance) -> None:
        self._stage, self._cell, self._advance = stage, cell, advance
        self._state = runner_of(cell.model).state() if cell.has_model else None

    def reset(self) -> str | None:
        """Put the model back as the stage found it, and name something that had changed."""
        if self._state is None:
            return None
        changed, remembered = self._state.restore(), runner_of(self._cell.model).remembered
        if changed and remembered:  # a cell that is spared a pass would be in another state
            remembered.clear()
        return changed

    def once(self, members: list[Member]) -> list[Measured]:
        try:
            outcomes = _together(self._stage, self._cell, members, self._advance)
        finally:
            changed = self.reset()
        if changed and len(members) > 1:
            raise _Stateful(f'the model changes "{changed}" as it runs')
        return outcomes

    def splitting(self, members: list[Member], reason: str | None = None) -> dict[Member, Measured]:
        """`reason` says why these cells are no longer in a larger batch."""
        try:
            outcomes = dict(zip(members, self.once(members), strict=True))
        except StorageError:
            raise
        except Exception as error:
            if len(members) == 1:
                return {members[0]: error}
            parts, failure = _smaller(members, error), cause(error)
            reason = failure if isinstance(error, Unshareable) else None
        else:
            if len(members) == 1:
                _note_alone(outcomes[members[0]], reason)
            return outcomes
        outcomes = {}
        for part in parts:
            outcomes |= self.splitting(part, reason)
        records = [outcome for outcome in outcomes.values() if isinstance(outcome, Record)]
        if not reason and len(records) == len(members) == 2:  # neither cell is to blame
            _note_alone(records[0], f"a shared batch failed ({failure.rstrip('.'):.200})")
        return outcomes


def _note_alone(outcome: Measured, reason: str | None) -> None:
    if reason and isinstance(outcome, Record):
        outcome.notes.append(f"Cells ran one at a time, which is slower, because {reason}.")


def _smaller(members: list[Member], error: Exception) -> list[list[Member]]:
    if not isinstance(error, Unshareable):
        return [members[: len(members) // 2], members[len(members) // 2 :]]
    by_sites: dict[tuple[str, ...], list[Member]] = {}
    for member in members:
        by_sites.setdefault(tuple(site.name for site in member.sites), []).append(member)
    if len(by_sites) == 1 or isinstance(error, _Stateful):
        return [[member] for member in members]
    return list(by_sites.values())


def _together(stage: Stage, cell: Cell, members: list[Member], advance: Advance) -> list[Measured]:
    began, cell = time.perf_counter(), members[0].cell(cell)
    for member in members:
        member.record = Record()
    notes: list[str] = []
    if stage.shares_work:
        with seeded(cell.seed, cell.stage), collected(notes):
            batch = Batch(cell, members, stage.batch_tokens, advance)
            stage.exercise(cell, batch)
        if len(members) > 2 and (reason := batch.sharing.withdrawn):
            members[0].record.notes.append(f"Every cell ran through every layer, because {reason}.")
    shared = (time.perf_counter() - began) / len(members)
    outcomes: list[Measured] = []
    for member in members:
        began, record = time.perf_counter(), member.record
        record.notes += notes
        cell = member.cell(cell)
        try:
            with collected(record.notes):
                stage.report(cell, member)
            if len(stage.readouts) < len(stage.probes):
                with (
                    _remembering(cell, member.seed),
                    member.attached(cell),
                    collected(record.notes),
                ):
                    stage.measure(replace(cell, outputs=record.outputs), record)
            stage.label(cell, record)
            record.require_fired()
        except StorageError:
            raise
        except Exception as error:
            outcomes.append(error)
        else:
            record.seconds = shared + time.perf_counter() - began
            outcomes.append(record)
    return outcomes
