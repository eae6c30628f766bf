"""Running a stage that changes no weights, for many cells, sharing what can be shared.

Sharing is an attempt. If a shared batch fails, it is split and tried again, down to one cell at a
time, so an error is laid only on the cell that causes it. A cell that ends up alone notes why.
Each attempt starts from the same state of the model, and one that changes that state has failed.
It goes on from the batches that earlier attempts, runs or other processes have stored.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace

from probekit.components.cell import Cell
from probekit.components.company import Company
from probekit.ground.changes import assign
from probekit.ground.errors import StorageError, Unshareable, cause
from probekit.ground.notes import collected
from probekit.ground.randomness import seeded
from probekit.model import runner_of
from probekit.runner.building import BuiltIntervention, builds
from probekit.runner.built_state import BuiltState
from probekit.runner.foreign import obstacle_to_sharing
from probekit.stages.journal import Journal, Keeping, Piece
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
    keeping: Keeping[int] | None = None,
    seeds: Sequence[int] = (),
) -> Iterator[tuple[int, Measured]]:
    """Each cell's index and outcome, as soon as it is known. `keeping` has the cells by their
    indices. If it names only a part of the batches, the records lack their rows."""
    company: list[Member] = []
    indices: dict[Member, int] = {}
    several = len(binders) > 1 and cell.has_model and stage.shares_work
    obstacle = obstacle_to_sharing(runner_of(cell.model)) if several else None
    with ExitStack() as stack:
        if cell.has_model:
            stack.enter_context(runner_of(cell.model).budget.limited(stage.batch_tokens))
            stack.enter_context(cell.model.evaluating())
            stack.callback(assign(runner_of(cell.model), "inputs", cell.inputs))
        attempts = _Attempts(stage, cell, advance, keeping or Keeping(), indices)
        stack.callback(attempts.reset)
        for index, binder in enumerate(binders):
            outcome: Measured
            seed = seeds[index] if len(set(seeds)) > 1 else None
            try:
                with _remembering(cell, seed), binder() as bound:
                    if any(builds(built.item) for built in bound):
                        attempts.reset()  # it may have run the model
                    member, reason = Member(bound, seed=seed), obstacle
                    indices[member] = index
                    if several and not reason:
                        reason = member.why_alone(cell)
                    if several and not reason:
                        company.append(member)
                        continue
                    attempts.exercise([member])
                    [(_, outcome)] = attempts.complete([member])
                    del indices[member]  # and with it what was built
                    _note_alone(outcome, reason)
            except StorageError:
                raise
            except Exception as error:  # whatever a plugin raises fails its cell alone
                outcome = error
            yield index, outcome
        if company:
            for member, outcome in attempts.splitting(company):
                yield indices[member], outcome


def _remembering(cell: Cell, seed: int | None) -> AbstractContextManager[None]:
    return nullcontext() if seed is None else runner_of(cell.model).remembering_for(seed)


class _Attempts:
    def __init__(
        self,
        stage: Stage,
        cell: Cell,
        advance: Advance,
        keeping: Keeping[int],
        indices: dict[Member, int],
    ) -> None:
        """`indices` has each cell that is being measured."""
        self._stage, self._cell, self._advance = stage, cell, advance
        self._keeping, self._indices = keeping, indices
        self._state = runner_of(cell.model).state() if cell.has_model else None
        self._built = BuiltState()

    def reset(self) -> str | None:
        """Put the model and what was built back as the stage found them, and say what had changed."""
        if self._state is None:
            return None
        changed, remembered = self._state.restore(), runner_of(self._cell.model).remembered
        if changed and remembered:  # a cell that is spared a pass would be in another state
            remembered.clear()
        if self._built.restore():
            return "an intervention changes what its `build` returned"
        return changed and f'the model changes "{changed}"'

    def exercise(self, members: list[Member]) -> None:
        """The work that the cells share. If it succeeds, `complete` must follow."""
        for member in members:
            member.record = Record()
        self._built = BuiltState(bound for member in members for bound in member.bound)
        if not self._stage.shares_work:
            return
        state = self._state
        if any(bound.adds_module for bound in members[0].bound):
            state = runner_of(self._cell.model).state()

        def stateful() -> bool:
            return bool((state and state.changed()) or self._built.changed())

        try:
            resumed = _together(
                self._stage, self._cell, members, self._kept(members), stateful, self._advance
            )
        except Exception:
            self.reset()
            raise
        if resumed and state and stateful():  # the stored batches would have found it changed
            state.restore()
            self.reset()
            for member in members:
                self._keeping.stored[self._indices[member]].clear()
            return self.exercise(members)
        if len(members) > 1 and (changed := self.reset()):
            raise _Stateful(f"{changed} as it runs")

    def _kept(self, members: list[Member]) -> Keeping[Member]:
        given = self._keeping

        def keep(pieces: list[tuple[Member, Piece]]) -> None:
            if given.keep:
                given.keep([(self._indices[member], piece) for member, piece in pieces])

        stored = {member: given.stored.get(self._indices[member], []) for member in members}
        return Keeping(stored, keep if given.keep else None, given.period, given.part, given.parts)

    def complete(self, members: list[Member]) -> Iterator[tuple[Member, Measured]]:
        """Each cell's own work. It finds the model as it would if it had been alone."""
        cell = replace(self._cell, _company=Company(member.record.outputs for member in members))
        for member in members:
            outcome: Measured = member.record
            if len(members) > 1 and self._stage.probes_each_cell:
                self._built = BuiltState(member.bound)
            try:
                if self._keeping.parts == 1:
                    _complete(self._stage, member.cell(cell), member)
            except StorageError:
                raise
            except Exception as error:
                outcome = error
            if len(members) == 1 or self._stage.probes_each_cell:
                self.reset()
            yield member, outcome

    def splitting(
        self, members: list[Member], reason: str | None = None
    ) -> Iterator[tuple[Member, Measured]]:
        """`reason` says why these cells are no longer in a larger batch."""
        try:
            self.exercise(members)
        except StorageError:
            raise
        except Exception as error:
            if len(members) == 1:
                yield members[0], error
                return
            parts, failure = _smaller(members, error), cause(error)
            reason = failure if isinstance(error, Unshareable) else None
        else:
            for member, outcome in self.complete(members):
                if len(members) == 1:
                    _note_alone(outcome, reason)
                yield member, outcome
            return
        outcomes = (pair for part in parts for pair in self.splitting(part, reason))
        if reason or len(members) > 2:
            yield from outcomes
            return
        both = list(outcomes)
        if all(isinstance(outcome, Record) for _, outcome in both):  # neither cell is to blame
            _note_alone(both[0][1], f"a shared batch failed ({failure.rstrip('.'):.200})")
        yield from both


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


def _together(
    stage: Stage,
    cell: Cell,
    members: list[Member],
    keeping: Keeping[Member],
    stateful: Callable[[], bool],
    advance: Advance,
) -> bool:
    """Returns whether stored batches were used."""
    cell = members[0].cell(cell)
    began, seed = time.perf_counter(), (cell.seed, cell.stage)
    with seeded(*seed), collected([]) as notes:
        batch = Batch(cell, members, stage.batch_tokens, advance)
        journal = batch.journal = Journal(
            members, keeping, seed=seed, notes=notes, stateful=stateful, advance=advance
        )
        stage.exercise(cell, batch)
    if stage.probes_each_cell or not journal.whole:  # else the records are about to be stored
        journal.hand_on()
    if len(members) > 2 and (reason := batch.sharing.withdrawn):
        members[0].record.notes.append(f"Every cell ran through every layer, because {reason}.")
    seconds = (time.perf_counter() - began) / len(members)
    for member in members:
        member.record.notes += notes
        member.record.seconds += seconds
    return journal.resumed


def _complete(stage: Stage, cell: Cell, member: Member) -> None:
    began, record = time.perf_counter(), member.record
    with collected(record.notes):
        stage.report(cell, member)
    if stage.probes_each_cell:
        with _remembering(cell, member.seed), member.attached(cell), collected(record.notes):
            stage.measure(replace(cell, outputs=record.outputs), record)
    stage.label(cell, record)
    record.require_fired()
    record.seconds += time.perf_counter() - began
