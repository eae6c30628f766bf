"""Running a stage that changes no weights, for many cells, sharing what can be shared.

Sharing is an attempt. If a shared batch fails, it is split and tried again, down to one cell at a
time, so an error is laid only on the cell that causes it. A cell that ends up alone notes why.
Each attempt starts from the same state of the model, and one that changes that state has failed.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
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
from probekit.stages.shared_batch import Batch, CellRun
from probekit.stages.stage import Stage

Binder = Callable[[], AbstractContextManager[Sequence[BuiltIntervention]]]
"""Builds one cell's interventions. Modules that they add to the model last for the block."""
Advance = Callable[[float], object]
Outcome = Record | Exception
Reset = Callable[[], str | None]
"""Puts the model back as the stage found it, and names something that had changed."""


class _Stateful(Unshareable):
    """No two cells can share a pass of this model."""


def measure_cells(
    stage: Stage, cell: Cell, binders: Sequence[Binder], advance: Advance
) -> Iterator[tuple[int, Outcome]]:
    """Each cell's index and outcome, as soon as it is known."""
    company: dict[CellRun, int] = {}
    several = len(binders) > 1 and cell.has_model and stage.shares_work
    obstacle = obstacle_to_sharing(runner_of(cell.model)) if several else None
    with ExitStack() as stack:
        if cell.has_model:
            stack.enter_context(cell.model.evaluating())
            stack.callback(assign(runner_of(cell.model), "inputs", cell.inputs))
        reset = _resetter(cell)
        stack.callback(reset)
        for index, binder in enumerate(binders):
            outcome: Outcome
            try:
                with binder() as bound:
                    if any(builds(one.item) for one in bound):
                        reset()  # it may have run the model
                    run = CellRun(bound)
                    reason = obstacle or _why_alone(run, cell) if several else None
                    if several and not reason:
                        company[run] = index
                        continue
                    outcome = _noted(_then_reset(stage, cell, [run], advance, reset)[0], reason)
            except StorageError:
                raise
            except Exception as error:  # whatever a plugin raises fails its cell alone
                outcome = error
            yield index, outcome
        for run, outcome in _attempt(stage, cell, list(company), advance, reset, None):
            yield company[run], outcome


def _resetter(cell: Cell) -> Reset:
    if not cell.has_model:
        return lambda: None
    runner = runner_of(cell.model)
    state = runner.state()

    def reset() -> str | None:
        changed = state.restore()
        if changed and runner.remembered:  # a cell that is spared a pass would be in another state
            runner.remembered.clear()
        return changed

    return reset


def _why_alone(run: CellRun, cell: Cell) -> str | None:
    try:
        run.require_shareable(cell)
    except Unshareable as reason:
        return str(reason)
    return None


def _noted(outcome: Outcome, reason: str | None) -> Outcome:
    if reason and isinstance(outcome, Record):
        outcome.notes.append(f"Cells ran one at a time, which is slower, because {reason}.")
    return outcome


def _attempt(
    stage: Stage,
    cell: Cell,
    runs: list[CellRun],
    advance: Advance,
    reset: Reset,
    reason: str | None,
) -> list[tuple[CellRun, Outcome]]:
    """`reason` says why these cells are no longer in a larger batch."""
    if not runs:
        return []
    try:
        outcomes = _then_reset(stage, cell, runs, advance, reset)
    except StorageError:
        raise
    except Exception as error:
        if len(runs) == 1:
            return [(runs[0], error)]
        parts, failure = _smaller(runs, error), cause(error)
        reason = failure if isinstance(error, Unshareable) else None
    else:
        alone = reason if len(runs) == 1 else None
        return [(run, _noted(each, alone)) for run, each in zip(runs, outcomes, strict=True)]
    found = [pair for part in parts for pair in _attempt(stage, cell, part, advance, reset, reason)]
    records = [outcome for _, outcome in found if isinstance(outcome, Record)]
    if not reason and len(records) == len(runs) == 2:  # neither cell is to blame
        _noted(records[0], f"a shared batch failed ({failure.rstrip('.'):.200})")
    return found


def _smaller(runs: list[CellRun], error: Exception) -> list[list[CellRun]]:
    if not isinstance(error, Unshareable):
        return [runs[: len(runs) // 2], runs[len(runs) // 2 :]]
    if isinstance(error, _Stateful):
        return [[run] for run in runs]
    by_sites: dict[tuple[str, ...], list[CellRun]] = {}
    for run in runs:
        by_sites.setdefault(tuple(site.name for site in run.sites), []).append(run)
    return list(by_sites.values()) if len(by_sites) > 1 else [[run] for run in runs]


def _then_reset(
    stage: Stage, cell: Cell, runs: list[CellRun], advance: Advance, reset: Reset
) -> list[Outcome]:
    try:
        outcomes = _together(stage, cell, runs, advance)
    finally:
        changed = reset()
    if changed and len(runs) > 1:
        raise _Stateful(f'the model changes "{changed}" as it runs')
    return outcomes


def _together(stage: Stage, cell: Cell, runs: list[CellRun], advance: Advance) -> list[Outcome]:
    began = time.perf_counter()
    for run in runs:
        run.record = Record()
    notes: list[str] = []
    if stage.shares_work:
        with seeded(cell.seed, cell.stage), collected(notes):
            batch = Batch(cell, runs, stage.batch_tokens, advance)
            stage.exercise(cell, batch)
        if len(runs) > 2 and (reason := batch.sharing.withdrawn):
            runs[0].record.notes.append(f"Every cell ran through every layer, because {reason}.")
    shared = (time.perf_counter() - began) / len(runs)
    outcomes: list[Outcome] = []
    for run in runs:
        began, record = time.perf_counter(), run.record
        record.notes += notes
        try:
            if len(stage.readouts) < len(stage.probes):
                with run.attached(cell), collected(record.notes):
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
