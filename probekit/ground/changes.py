"""Changes to objects that can be taken back in any order, or lifted for a while.

What is hung on a module stays out of its copies: `copy.deepcopy` and `pickle` get a hook that does
nothing, and a method as it was.
"""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from probekit.ground.interrupts import restoring, uninterrupted

Undo = Callable[[], object]


@uninterrupted
def assign(target: Any, name: str, value: Any) -> Undo:
    """Set an attribute. Undoing it leaves no instance attribute that was not there before."""
    own = vars(target)
    was_own, old = name in own, getattr(target, name, None)
    existed = hasattr(target, name)
    setattr(target, name, value)
    if not existed or (name in own and not was_own):
        return partial(delattr, target, name)
    return partial(setattr, target, name, old)


@restoring
def restored(snapshot: Callable[[], Undo]) -> Iterator[None]:
    """Call `snapshot` when the block begins, and the function that it returns when the block ends."""
    restore = snapshot()
    try:
        yield
    finally:
        restore()


class Hook:
    """A torch hook that is known to be probekit's."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        return None if self.function is None else self.function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


class Override:
    """A method of one object that now goes through `around(original, *args, **kwargs)`."""

    def __init__(self, original: Any, around: Callable[..., Any] | None, was_own: bool) -> None:
        self.__wrapped__ = self.original = original  # transformers reads signatures
        self.around, self.was_own = around, was_own

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.around is None:
            return self.original(*args, **kwargs)
        return self.around(self.original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _itself, (self.original,)


class Shortcut(partial[Any]):
    """An `around` that only saves work, and returns what the original would."""


def computes_otherwise(target: Any, name: str) -> bool:
    """Whether something other than a `Shortcut` has taken the place of the class's method."""
    method, own = vars(target).get(name), name in vars(target)
    while own and isinstance(method, Override) and isinstance(method.around, Shortcut | None):
        method, own = method.original, method.was_own
    return own


def _itself(value: Any) -> Any:
    return value


def override(target: Any, name: str, around: Callable[..., Any]) -> Undo:
    """If something else has wrapped the method since, undoing leaves a wrapper that does nothing."""
    made = Override(getattr(target, name), around, name in vars(target))
    setattr(target, name, made)
    return partial(_withdraw, target, name, made)


def override_innermost(target: Any, name: str, around: Callable[..., Any]) -> Undo:
    """As `override`, but beneath the method's other overrides, which go on acting."""
    above = vars(target).get(name)
    if not isinstance(above, Override):
        return override(target, name, around)
    while isinstance(above.original, Override):
        above = above.original
    made = Override(above.original, around, above.was_own)
    above.original, above.was_own = made, True

    def undo() -> None:
        above.original, above.was_own = made.original, made.was_own
        _withdraw(target, name, made)

    return undo


def _withdraw(target: Any, name: str, made: Override) -> None:
    made.around = None
    while isinstance(top := vars(target).get(name), Override) and top.around is None:
        if top.was_own:
            setattr(target, name, top.original)
        else:
            delattr(target, name)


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

    @uninterrupted
    def add(self, owner: object, do: Callable[[], Undo], lifts: bool = True) -> None:
        self._stack.append(_Change(owner, do, lifts, do()))

    def remove(self, owner: object) -> None:
        first = next((i for i, c in enumerate(self._stack) if c.owner is owner), len(self._stack))
        above = _undo(self._stack[first:])
        self._stack[first:] = [c for c in self._stack[first:] if c.owner is not owner]
        _redo([change for change in above if change.owner is not owner])

    @restoring
    def lifted(self, owners: Container[object]) -> Iterator[None]:
        made = [change for change in self._stack if change.lifts and change.undo]
        first = next((i for i, change in enumerate(made) if change.owner in owners), len(made))
        undone = _undo(made[first:])
        staying = [change for change in undone if change.owner not in owners]
        try:
            _redo(staying)
            yield
        finally:
            _undo(staying)
            _redo([change for change in undone if change in self._stack])


def _undo(changes: list[_Change]) -> list[_Change]:
    done = [change for change in changes if change.undo]
    for change in reversed(done):
        assert change.undo
        change.undo()
        change.undo = None
    return done


def _redo(changes: list[_Change]) -> None:
    for change in changes:
        change.undo = change.do()
