"""Changes to objects that can be taken back in any order, or lifted for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

Undo = Callable[[], object]


def assign(target: Any, name: str, value: Any) -> Undo:
    """Set an attribute. Undoing it leaves no instance attribute that was not there before."""
    own = vars(target)
    was_own, old = name in own, getattr(target, name, None)
    existed = hasattr(target, name)
    setattr(target, name, value)
    if not existed or (name in own and not was_own):
        return partial(delattr, target, name)
    return partial(setattr, target, name, old)


@dataclass(eq=False)
class _Change:
    owner: object
    do: Callable[[], Undo]
    lifts: bool
    undo: Undo | None = None


class Changes:
    """A stack. Taking one from the middle undoes those above it and then does them again."""

    def __init__(self) -> None:
        self._stack: list[_Change] = []

    def add(self, owner: object, do: Callable[[], Undo], lifts: bool = True) -> None:
        self._stack.append(_Change(owner, do, lifts, do()))

    def remove(self, owner: object) -> None:
        first = next((i for i, c in enumerate(self._stack) if c.owner is owner), len(self._stack))
        above = self._undo(self._stack[first:])
        self._stack[first:] = [c for c in self._stack[first:] if c.owner is not owner]
        self._redo([change for change in above if change.owner is not owner])

    @contextmanager
    def lifted(self) -> Iterator[None]:
        undone = self._undo([change for change in self._stack if change.lifts])
        try:
            yield
        finally:
            self._redo(undone)

    @staticmethod
    def _undo(changes: list[_Change]) -> list[_Change]:
        done = [change for change in changes if change.undo]
        for change in reversed(done):
            assert change.undo
            change.undo()
            change.undo = None
        return done

    @staticmethod
    def _redo(changes: list[_Change]) -> None:
        for change in changes:
            change.undo = change.do()
