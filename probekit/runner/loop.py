"""What a user's loop, which enters one block for each step, needs to have kept between its blocks.

A stage prepares an intervention once, before its first step, and overwrites a weight once. So does
such a loop, and a block that follows a trainer finds what that had prepared.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from typing import Any

from torch import Tensor

from probekit.data.data import Data, LatestData
from probekit.ground.changes import Hook, assign
from probekit.ground.contents import content_digest
from probekit.ground.errors import InputError
from probekit.hooks.scope import Scope
from probekit.runner import ranks
from probekit.runner.added import Origin
from probekit.runner.building import BuiltIntervention, builds, origin_of
from probekit.runner.runner import Runner
from probekit.runner.schedule import Schedule, window, write_nothing

_MODULE = object()
"""The wrapper keeps added modules itself, and the user may drop them there."""


@dataclass
class _Followed:
    """One intervention of the loop."""

    origin: Origin | None
    built: Any
    """What its `build` returned, or `_MODULE`."""
    since: int
    """The step in which it was first given."""
    step: int
    """The latest."""
    overwritten: dict[Tensor, str] = field(default_factory=dict)
    """A digest of what each held before, for as long as the loop stays at that step."""
    by_trainer: bool = False
    is_written: bool = False
    """The trainer has made its overwrites."""


class Loop:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._latest = runner, LatestData()
        self._followed: dict[str, _Followed] = {}
        self._read: tuple[object, Data] = None, Data({})

    def data(self, given: Any, step: int | None) -> Data:
        """Reading takes long, so from step 2 on the same object counts as the same data."""
        if given is None:
            return Data({})
        if step in (None, 1) or given is not self._read[0]:
            self._read = given, self._latest.read(given)
        return self._read[1]

    def take_over(
        self,
        origins: Mapping[BuiltIntervention, Origin | None],
        step: int,
        overwritten: Collection[str],
    ) -> None:
        """Go on from a trainer's run, which has ended at `step`."""
        self._followed = {
            bound.name: _Followed(
                origin, _kept(bound), 1, step, by_trainer=True, is_written=bound.name in overwritten
            )
            for bound, origin in origins.items()
        }

    def prepared(
        self,
        step: int,
        item: Any,
        name: str,
        data: Data,
        seed: int,
        build: Callable[[], BuiltIntervention],
        reuse: Callable[[Any], BuiltIntervention],
    ) -> BuiltIntervention:
        """`build` prepares it anew, and `reuse` takes what its `build` returned in an earlier step."""
        known, origin = self._followed.get(name), None
        if builds(item):
            origin = origin_of(item, data, seed)
        if origin and known and known.origin and step > 1 and origin.data is None:
            origin = replace(origin, data=known.origin.data)
        if known is None or (step == 1 and known.step != 1) or not _same(origin, known.origin):
            is_late = step > 1 and bool(data.splits) and (known is None or known.by_trainer)
            bound = self._built_late(build, step) if is_late else build()
            if not window(item).holds(step):  # so that a misspelt site does not wait for its step
                with ExitStack() as stack:
                    bound.attach(self._runner, stack, write=write_nothing)
            self._followed[name] = _Followed(origin, _kept(bound), step, step)
            return bound
        if step != known.step:
            known.step, known.overwritten = step, {}
        return build() if known.built is _MODULE else reuse(known.built)

    def _built_late(self, build: Callable[[], BuiltIntervention], step: int) -> BuiltIntervention:
        """What it takes from the model, such as a mean, is not what the earlier steps had."""
        calls: list[None] = []
        root = self._runner.adapter.root
        with root.register_forward_pre_hook(Hook(lambda *_: calls.append(None))):
            bound = build()
        if calls and not bound.adds_module:
            raise InputError(
                f"{bound.name} would be prepared from the weights of step {step}, and training "
                "prepares it at step 1. After a trainer, give it the `data`, `seed` and place in the "
                "list that it had in pk.callback. To resume, enter its block with `step=1` before you "
                "load the weights. To prepare it from the present weights, leave `step` out."
            )
        return bound

    def attach(
        self, stack: ExitStack, step: int, bound: Sequence[BuiltIntervention]
    ) -> list[Scope]:
        schedule = Schedule(self._runner, {one: window(one.item) for one in bound})
        stack.callback(assign(self._runner.manager.calls, "step", step))
        done = {one: dict(self._followed[one.name].overwritten) for one in bound}
        return schedule.attach(stack, step, partial(self._write, schedule, done))

    def _write(
        self,
        schedule: Schedule,
        done: dict[BuiltIntervention, dict[Tensor, str]],
        bound: BuiltIntervention,
        tensor: Tensor,
        value: Tensor,
    ) -> None:
        """A further block of the same step writes again only if the old weights have been put back."""
        followed = self._followed[bound.name]
        if followed.is_written:
            return
        if followed.since > 1:
            raise InputError(
                f"{bound.name} overwrites weights once in training, and this loop first gave it at "
                f"step {followed.since}. Give it in every step from 1, and say with `after_steps` when "
                "it starts. To resume, enter its block with `step=1` before you load the weights."
            )
        if schedule.starts(bound, followed.step):
            now = content_digest(ranks.own_part(tensor))
            if done[bound].get(tensor, now) == now:
                followed.overwritten.setdefault(tensor, now)
                ranks.write(tensor, value)


def _kept(bound: BuiltIntervention) -> Any:
    return _MODULE if bound.adds_module else bound.built


def _same(origin: Origin | None, earlier: Origin | None) -> bool:
    if origin is None or earlier is None:
        return origin is earlier
    same_start = (origin.seed, origin.data) == (earlier.seed, earlier.data)
    return same_start and origin.contents == earlier.contents and not origin.differences(earlier)


def checked_step(step: Any) -> int:
    if isinstance(step, bool) or not isinstance(step, Integral) or step < 1:
        raise InputError(f"`step` is a whole number that counts from 1, not {step!r:.60}.")
    return int(step)
