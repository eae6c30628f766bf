"""In which steps of training an intervention acts: in a stage, a user's loop or another's trainer.

A step is one update of the weights, and steps count from 1.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from probekit.ground.errors import InputError
from probekit.hooks.scope import Scope
from probekit.runner.building import BuiltIntervention, scheduled
from probekit.runner.runner import Runner

Write = Callable[[BuiltIntervention, Tensor, Tensor], None]
"""Gives a tensor a value for good, on behalf of an intervention."""


class Window(NamedTuple):
    """It acts in the steps `after + 1` to `until`."""

    after: int
    until: int

    def holds(self, step: int) -> bool:
        return self.after < step <= self.until


def window(item: Any, a_pass: int | None = None, length: int | None = None) -> Window:
    """`a_pass` and `length` count the steps of one pass and of the whole training, where known."""
    end = sys.maxsize if length is None else length
    if not scheduled(item):
        return Window(0, max(end, 1))
    if a_pass is None and (item.after_passes is not None or item.until_passes is not None):
        raise InputError(
            f"{item.use} counts passes, and the number of steps in a pass is not known here. "
            "Give it `after_steps` or `until_steps` instead."
        )
    after = item.after_steps or (item.after_passes or 0) * (a_pass or 0)
    until = min(item.until_steps or (item.until_passes or 0) * (a_pass or 0) or end, end)
    if after >= until:
        sizes = f" Training has {length} steps, {a_pass} in a pass." if a_pass else ""
        raise InputError(
            f"{item.use} would never act: it starts after step {after} and ends at step "
            f"{until}.{sizes}"
        )
    return Window(after, until)


def write_nothing(*_: object) -> None:
    """For attaching an intervention only to see what it does."""


class Schedule:
    def __init__(
        self, runner: Runner, windows: Mapping[BuiltIntervention, Window], stage: str = ""
    ) -> None:
        self._runner, self.windows, self._stage = runner, windows, stage

    def acting(self, step: int) -> list[BuiltIntervention]:
        return [bound for bound, steps in self.windows.items() if steps.holds(step)]

    def next_change(self, done: int) -> int:
        """The last step that has the same interventions as the one after `done`."""
        edges = (edge for steps in self.windows.values() for edge in steps if edge > done)
        return min(edges, default=sys.maxsize)

    def starts(self, bound: BuiltIntervention, step: int) -> bool:
        return self.windows[bound].after + 1 == step

    def attach(self, stack: ExitStack, step: int, write: Write = write_nothing) -> list[Scope]:
        """The interventions of a step, in the order written."""
        return [
            bound.attach(self._runner, stack, stage=self._stage, write=partial(write, bound))
            for bound in self.acting(step)
        ]
