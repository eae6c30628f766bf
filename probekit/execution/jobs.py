"""The pieces of work that can go to any process. A record is one cell's result in one stage."""

import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, cast

from probekit.execution.cell_state import CellState
from probekit.execution.resources import Resources
from probekit.execution.stores import checkpoint_seconds
from probekit.ground.errors import StorageError, cause
from probekit.recipe.cell_spec import CellSpec
from probekit.runner.carrying import LOST
from probekit.stages.checkpoint import Checkpoint, stored_record
from probekit.stages.journal import TEXTS, Keeping, Piece
from probekit.stages.measuring import measure_cells
from probekit.stages.record import Failure, Outcome, Record
from probekit.stages.shared_batch import Advance
from probekit.stages.train import Train
from probekit.stages.trainer import Trainer

Outcomes = Iterator[tuple[str, Outcome]]
Keep = Callable[[list[tuple[str, Piece]]], object]
"""Is given the pieces of cells that are not finished, each after its key."""


@dataclass(eq=False, kw_only=True)
class Job:
    counts: ClassVar[str] = "cells"

    stage: str
    cells: Sequence[CellSpec]
    record_keys: Sequence[str]
    cost: float
    needs: Mapping[str, Path] = field(default_factory=dict)
    """The checkpoint of each earlier `train` stage, and of the fork in this one."""
    makes: Mapping[str, Path] = field(default_factory=dict)
    partial: Path | None = None
    """Where training is saved from time to time."""
    uses: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By cell and stage, the key of a record whose artifacts or outputs it needs."""
    given: dict[str, Outcome] = field(default_factory=dict)
    """Those records, once the job may start. Only those of `source_keys` have their rows."""
    files: Path | None = None
    """Where probes may write."""
    piece_keys: Sequence[tuple[str, str]] = ()
    """For each cell, the keys of its texts and of its other pieces. Empty if none are kept."""
    pieces: dict[str, list[Piece]] = field(default_factory=dict)
    """Those that there are, once the job may start."""

    @property
    def source_keys(self) -> set[str]:
        """Of the records whose outputs are data."""
        return {
            key
            for spec in self.cells
            for name, key in self.uses.get(spec.id, {}).items()
            if any(stage.source == name for stage in spec.stages.values())
        }

    def made_by(self, spec: CellSpec, stage: str) -> Outcome:
        return self.given[self.uses[spec.id][stage]]

    def outcomes(self, resources: Resources, advance: Advance, keep: Keep) -> Outcomes:
        raise NotImplementedError

    def run(
        self,
        resources: Resources,
        advance: Advance,
        deliver: Callable[[str, Outcome], object],
        keep: Keep,
    ) -> Failure | None:
        """A failure of the whole job is returned. Only one of storage stops the run."""
        try:
            for key, outcome in self.outcomes(resources, advance, keep):
                deliver(key, outcome)
        except StorageError:
            raise
        except Exception as error:  # whatever a plugin raises fails its cells alone
            return _failure(error)
        return None


@dataclass(eq=False, kw_only=True)
class Training(Job):
    """Training from a stage's start or a fork, up to the next fork or the stage's end."""

    counts: ClassVar[str] = "steps"
    stop: int

    def outcomes(self, resources: Resources, advance: Advance, keep: Keep) -> Outcomes:
        with CellState(resources, self.cells[0], self.made_by, self.files) as state:
            state.catch_up(self.stage, self.needs)
            trainer = _trainer(state, self.stage, self.stop)
            saved = self.partial if self.partial and stored_record(self.partial) else None
            if start := saved or self.needs.get(self.stage):
                trainer.resume(Checkpoint.load(start, trainer.model.device))
                advance(trainer.step - (self.stop - self.cost))
            while True:
                trainer.run(self.stop, partial(self._pause, advance, time.monotonic()))
                if not self.partial or trainer.step == self.stop:
                    break
                checkpoint = trainer.checkpoint()
                if LOST not in checkpoint.attributes:  # else no run could go on from it
                    checkpoint.save(self.partial)
            _finish(state, trainer)
            for path in self.makes.values():
                trainer.checkpoint().save(path)
        yield from ((key, trainer.record) for key in self.record_keys)

    def _pause(self, advance: Advance, since: float) -> bool:
        advance(1)
        return self.partial is not None and time.monotonic() - since >= checkpoint_seconds()


@dataclass(eq=False, kw_only=True)
class Measurement(Job):
    """A stage that changes no weights, for cells that have the same ones.

    With several `parts` it takes only its `part` of the batches, and gives pieces and no records.
    A later job makes those. That one also does what the parts could not, and so meets their errors.
    """

    part: int = 0
    parts: int = 1

    def outcomes(self, resources: Resources, advance: Advance, keep: Keep) -> Outcomes:
        with CellState(resources, self.cells[0], self.made_by, self.files) as state:
            state.catch_up(self.stage, self.needs)
            state.share_weights()
            stage, cell = state.stage(self.stage), state.cell(self.stage)
            binders = [partial(state.borrowed, spec, self.stage) for spec in self.cells]
            seeds, keeping = [spec.seed for spec in self.cells], self._keeping(keep)
            for index, outcome in measure_cells(stage, cell, binders, advance, keeping, seeds):
                if self.parts > 1:
                    continue
                if isinstance(outcome, Record):
                    yield self.record_keys[index], state.finished(outcome, self.cells[index])
                else:
                    yield self.record_keys[index], _failure(outcome)

    def divided(self, parts: int) -> list[Job]:
        """The same work as so many parts, and the job that joins them."""
        share = partial(replace, self, record_keys=[], cost=self.cost / parts, parts=parts)
        return [*(share(part=part, given={}) for part in range(parts)), replace(self, cost=0)]

    def _keeping(self, keep: Keep) -> Keeping[int] | None:
        if not self.piece_keys:
            return None

        def keep_by_key(pieces: list[tuple[int, Piece]]) -> None:
            keep([(self._key(index, piece), piece) for index, piece in pieces])

        stored = {
            index: [*self.pieces.get(texts, ()), *self.pieces.get(others, ())]
            for index, (texts, others) in enumerate(self.piece_keys)
        }
        return Keeping(stored, keep_by_key, checkpoint_seconds(), self.part, self.parts)

    def _key(self, index: int, piece: Piece) -> str:
        texts, others = self.piece_keys[index]
        return texts if piece.task == TEXTS else others


class Alone(Job):
    """All of one cell, straight through on one model: the check on all sharing."""

    def outcomes(self, resources: Resources, advance: Advance, keep: Keep) -> Outcomes:
        spec, records, share = self.cells[0], dict[str, Record](), 1 / len(self.record_keys)
        with CellState(resources, spec, lambda _, stage: records[stage], self.files) as state:
            for key, (name, stage) in zip(self.record_keys, spec.stages.items(), strict=True):
                if stage.trains:
                    trainer = _trainer(state, name)
                    trainer.run(trainer.length, partial(advance, share / (trainer.length or 1)))
                    records[name] = _finish(state, trainer)
                    if name in self.makes:
                        trainer.checkpoint().save(self.makes[name])
                else:
                    binder: Any = partial(nullcontext, state.bound(spec.acting(name), name))
                    [(_, outcome)] = measure_cells(state.stage(name), state.cell(name), [binder])
                    if isinstance(outcome, Exception):
                        raise outcome
                    records[name] = state.finished(outcome, spec)
                    advance(share)
                yield key, records[name]


def _trainer(state: CellState, name: str, stop: int | None = None) -> Trainer:
    """What starts only after `stop` is left out: other cells share these steps and not its faults."""
    stage, cell = cast(Train, state.stage(name)), state.cell(name)
    acting = state.spec.acting(name)
    names = [n for n, item in acting.items() if not stop or stage.window(item, cell.data)[0] < stop]
    trainer = Trainer(
        stage, cell, state.bound(names, name), state.weights, len(names) < len(acting)
    )
    if stage.saves_added and len(names) == len(acting):
        state.require_trained(name, trainer.left_out())  # before any training can be lost
    return trainer


def _finish(state: CellState, trainer: Trainer) -> Record:
    record = state.finished(trainer.record, state.spec)
    if trainer.stage.saves_added and trainer.step == trainer.length:
        state.require_trained(trainer.cell.stage, trainer.untrained())
        state.keep_added(trainer.cell.stage, record)
    return record


def _failure(error: Exception) -> Failure:
    return Failure(cause(error), "".join(traceback.format_exception(error)))
