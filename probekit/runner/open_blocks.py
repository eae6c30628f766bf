"""The interventions of open `model.intervene` blocks, which a run inside them does not list."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from probekit.data.data import Data
from probekit.ground.changes import Undo
from probekit.hooks.scope import Scope
from probekit.runner.runner import Runner


class Opened(NamedTuple):
    name: str
    item: Any
    """As the user wrote it, with its artifacts."""
    data: Data
    scopes: Sequence[Scope]
    """Those of its block."""


_OPEN: WeakKeyDictionary[Runner, tuple[Opened, ...]] = WeakKeyDictionary()


def note_open(runner: Runner, opened: Sequence[Opened]) -> Undo:
    def close() -> None:
        _OPEN[runner] = tuple(one for one in _OPEN[runner] if all(one is not o for o in opened))

    _OPEN[runner] = *_OPEN.get(runner, ()), *opened
    return close


def acting_on(runner: Runner) -> Iterator[tuple[Runner, Opened]]:
    """Those that act on its module now, each with the runner of the wrapper that opened it."""
    for owner, opened in list(_OPEN.items()):
        if owner.adapter.root is runner.adapter.root:
            acting = owner.manager.scopes()
            for one in opened:
                if any(scope.name == one.name and scope in acting for scope in one.scopes):
                    yield owner, one
