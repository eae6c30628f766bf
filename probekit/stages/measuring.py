"""Running a stage that changes no weights, for many cells, sharing what can be shared.

Sharing is an attempt. Cells that cannot share, or whose batch fails, run again in smaller company
and at last alone, so an error is laid only on the cell that causes it.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace

from probekit.components.probes import Cell
from probekit.errors import StorageError
from probekit.hooks.rules import Unshareable
from probekit.models.binding import Bound
from probekit.randomness import seeded
from probekit.stages.batching import Batch, Member
from probekit.stages.record import Record
from probekit.stages.stage import Stage

Binder = Callable[[], AbstractContextManager[Sequence[Bound]]]
"""Builds one cell's interventions. Modules that they add to the model last for the block."""
Advance = Callable[[float], object]
Outcome = Record | Exception


def measure_cells(
    stage: Stage, cell: Cell, binders: Sequence[Binder], advance: Advance
) -> Iterator[tuple[int, Outcome]]:
    """Each cell's index and outcome, as soon as it is known."""
    company: dict[Member, int] = {}
    with ExitStack() as stack:
        if cell._model is not None:
            stack.enter_context(cell.model.evaluating())
        for index, binder in enumerate(binders):
            outcome: Outcome
            try:
                with binder() as bound:
                    member = Member(bound)
                    if len(binders) > 1 and cell._model is not None and member.can_share(cell):
                        company[member] = index
                        continue
                    outcome = _together(stage, cell, [member], advance)[0]
            except StorageError:
                raise
            except Exception as error:  # whatever a plugin raises fails its cell alone
                outcome = error
            yield index, outcome
        for member, outcome in _attempt(stage, cell, list(company), advance):
            yield company[member], outcome


def _attempt(
    stage: Stage, cell: Cell, members: list[Member], advance: Advance
) -> Iterator[tuple[Member, Outcome]]:
    if not members:
        return
    try:
        outcomes = _together(stage, cell, members, advance)
    except StorageError:
        raise
    except Exception as error:
        if len(members) == 1:
            yield members[0], error
            return
        parts = _smaller(members, error)
    else:
        yield from zip(members, outcomes, strict=True)
        return
    for part in parts:
        yield from _attempt(stage, cell, part, advance)


def _smaller(members: list[Member], error: Exception) -> list[list[Member]]:
    if not isinstance(error, Unshareable):
        return [members[: len(members) // 2], members[len(members) // 2 :]]
    by_sites: dict[tuple[str, ...], list[Member]] = {}
    for member in members:
        by_sites.setdefault(tuple(site.name for site in member.sites), []).append(member)
    return list(by_sites.values()) if len(by_sites) > 1 else [[member] for member in members]


def _together(stage: Stage, cell: Cell, members: list[Member], advance: Advance) -> list[Outcome]:
    began = time.perf_counter()
    for member in members:
        member.record = Record()
    with seeded(cell.seed, cell.stage):
        stage.exercise(cell, Batch(cell, members, stage.batch_tokens, advance))
    shared = (time.perf_counter() - began) / len(members)
    outcomes: list[Outcome] = []
    for member in members:
        began, record = time.perf_counter(), member.record
        try:
            if len(stage.readouts) < len(stage.probes):
                with member.attached(cell):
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
