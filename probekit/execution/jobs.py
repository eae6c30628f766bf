"""The pieces of work that can go to any process. A unit is one cell's result in one stage."""

import os
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from probekit.errors import StorageError, cause
from probekit.execution.bench import Bench
from probekit.execution.timeline import Timeline
from probekit.recipe.setup import Setup
from probekit.stages.checkpoint import Checkpoint, stored_record
from probekit.stages.measuring import measure_cells
from probekit.stages.record import Failure, Record
from probekit.stages.train import Train
from probekit.stages.trainer import Trainer

Advance = Callable[[float], object]
Outcomes = Iterator[tuple[str, Record | Failure]]


@dataclass(eq=False, kw_only=True)
class Job:
    counts: ClassVar[str] = "cells"

    stage: str
    cells: Sequence[Setup]
    units: Sequence[str]
    cost: int
    needs: Mapping[str, Path] = field(default_factory=dict)
    """The checkpoint of each earlier `train` stage, and of the fork in this one."""
    makes: Mapping[str, Path] = field(default_factory=dict)
    partial: Path | None = None
    """Where training is saved from time to time."""

    def outcomes(self, bench: Bench, advance: Advance) -> Outcomes:
        raise NotImplementedError

    def run(
        self, bench: Bench, advance: Advance, deliver: Callable[[str, Record | Failure], object]
    ) -> Failure | None:
        """A failure of the whole job is returned. Only one of storage stops the run."""
        try:
            for unit, outcome in self.outcomes(bench, advance):
                deliver(unit, outcome)
        except StorageError:
            raise
        except Exception as error:  # whatever a plugin raises fails its cells alone
            return _failure(error)
        return None


@dataclass(eq=False, kw_only=True)
class Segment(Job):
    """Training from a stage's start or a fork, up to the next fork or the stage's end."""

    counts: ClassVar[str] = "steps"
    stop: int

    def outcomes(self, bench: Bench, advance: Advance) -> Outcomes:
        with Timeline(bench, self.cells[0]) as timeline:
            timeline.catch_up(self.stage, self.needs)
            trainer = _trainer(timeline, self.stage, self.stop)
            saved = self.partial if self.partial and stored_record(self.partial) else None
            if start := saved or self.needs.get(self.stage):
                trainer.resume(Checkpoint.load(start, trainer.model.device))
                advance(trainer.step - (self.stop - self.cost))
            while True:
                trainer.run(self.stop, partial(self._pause, advance, time.monotonic()))
                if not self.partial or trainer.step == self.stop:
                    break
                trainer.checkpoint().save(self.partial)
            for path in self.makes.values():
                trainer.checkpoint().save(path)
        yield from ((unit, trainer.record) for unit in self.units)

    def _pause(self, advance: Advance, since: float) -> bool:
        advance(1)
        period = float(os.environ.get("PROBEKIT_CHECKPOINT_SECONDS", 120))
        return self.partial is not None and time.monotonic() - since >= period


class Measurement(Job):
    """A stage that changes no weights, for cells that have the same ones."""

    def outcomes(self, bench: Bench, advance: Advance) -> Outcomes:
        with Timeline(bench, self.cells[0]) as timeline:
            timeline.catch_up(self.stage, self.needs)
            timeline.share_weights()
            stage, cell = self.cells[0].stages[self.stage], timeline.cell(self.stage)
            binders = [partial(timeline.borrowed, setup, self.stage) for setup in self.cells]
            for index, outcome in measure_cells(stage, cell, binders, advance):
                yield (
                    self.units[index],
                    outcome if isinstance(outcome, Record) else _failure(outcome),
                )


class Alone(Job):
    """All of one cell, straight through on one model: the check on all sharing."""

    def outcomes(self, bench: Bench, advance: Advance) -> Outcomes:
        setup = self.cells[0]
        with Timeline(bench, setup) as timeline:
            for unit, (name, stage) in zip(self.units, setup.stages.items(), strict=True):
                if isinstance(stage, Train):
                    trainer = _trainer(timeline, name)
                    share = 1 / (trainer.length or 1) / len(self.units)
                    trainer.run(trainer.length, partial(advance, share))
                    if name in self.makes:
                        trainer.checkpoint().save(self.makes[name])
                    yield unit, trainer.record
                    continue
                binder: Any = partial(nullcontext, timeline.bound(setup.acting(name)))
                [(_, outcome)] = measure_cells(stage, timeline.cell(name), [binder], lambda _: None)
                if isinstance(outcome, Exception):
                    raise outcome
                advance(1 / len(self.units))
                yield unit, outcome


def _trainer(timeline: Timeline, name: str, stop: int | None = None) -> Trainer:
    """What starts only after `stop` is left out: other cells share these steps and not its faults."""
    stage, cell = timeline.setup.stages[name], timeline.cell(name)
    assert isinstance(stage, Train)
    acting = timeline.setup.acting(name).items()
    names = [n for n, item in acting if not stop or stage.window(item, cell.data)[0] < stop]
    return Trainer(stage, cell, timeline.bound(names), timeline.weights, len(names) < len(acting))


def _failure(error: Exception) -> Failure:
    return Failure(cause(error), "".join(traceback.format_exception(error)))
