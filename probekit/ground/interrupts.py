"""Ctrl-C waits while a model is being changed or put back, and at no other time.

Python raises `KeyboardInterrupt` wherever it happens to be, also between a change and the note of
how to undo it, or at the start of an `__exit__`. So while one of probekit's blocks is open, SIGINT
first comes to a `_Gate`, which reads the stack from the innermost call outwards:

- In an `uninterrupted` function, or while a block is entered or left, the signal waits.
- In `interruptibly`, which is how long work is called from such places, or under none of these, it
  goes straight on to the handler that was there before.

A signal that waits is passed on at the first call where it need not. Other threads get no signals.
"""

import inspect
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from types import FrameType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_EDGES = {"__enter__", "__exit__", "enter_context", "callback", "push", "close"}
_KEEPERS_OF_STATE = {"probekit", "contextlib", "torch"}
_PATIENCE = 5
"""A further Ctrl-C after this many seconds goes through, so that nothing can hang for good."""


def restoring(function: Callable[P, Iterator[T]]) -> Callable[P, AbstractContextManager[T]]:
    """`contextmanager`, for a block that must put something back."""
    plain = contextmanager(function)

    @wraps(function)
    def block(*args: P.args, **kwargs: P.kwargs) -> AbstractContextManager[T]:
        return _Gated(plain(*args, **kwargs))

    return block


def gated() -> AbstractContextManager[None]:
    """For code that changes something through torch's own blocks, such as `enable_grad`."""
    return _Gated(nullcontext())


def uninterrupted(function: Callable[P, T]) -> Callable[P, T]:
    """Ctrl-C waits for the function's end. An undo that it returns reaches `ExitStack.callback`."""

    @wraps(function)
    def _to_its_end(*args: P.args, **kwargs: P.kwargs) -> T:
        with gated():
            return function(*args, **kwargs)

    return _to_its_end


def interruptibly(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call what may take long, such as a model or a plugin. Ctrl-C is one more error that it raises."""
    return function(*args, **kwargs)


def _must_wait(frame: FrameType | None) -> bool:
    while frame is not None:
        name, module = frame.f_code.co_name, str(frame.f_globals.get("__name__"))
        if module == __name__ and name in ("interruptibly", "_to_its_end"):
            return name == "_to_its_end"
        if name in _EDGES and module.partition(".")[0] in _KEEPERS_OF_STATE:
            return True
        frame = frame.f_back
    return False


class _Gate:
    """The handler of SIGINT while `blocks` are open."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler, self.blocks = handler, 0
        self._waiting_since: float | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        since = self._waiting_since or time.monotonic()
        self._waiting_since = since
        if not _must_wait(frame) or time.monotonic() - since > _PATIENCE:
            self.pass_on(frame)
        elif sys.getprofile() is None:  # under a profiler it waits for the last block's end
            sys.setprofile(self._look_for_a_moment)

    def _look_for_a_moment(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "return":
            ready = frame.f_code.co_name == "__exit__" and not _must_wait(frame.f_back)
        elif event == "call":  # a generator that is being discarded would swallow the error
            ready = not frame.f_code.co_flags & inspect.CO_GENERATOR and not _must_wait(frame)
        else:
            ready = event == "c_call" and called.__name__ not in _EDGES and not _must_wait(frame)
        if ready:
            self.pass_on(frame)

    def pass_on(self, frame: FrameType | None) -> None:
        """Hand over the signal that is waiting, if one is."""
        if self._waiting_since is None:
            return
        self._waiting_since = None
        if sys.getprofile() == self._look_for_a_moment:
            sys.setprofile(None)
        self.handler(signal.SIGINT, frame)


class _Gated(AbstractContextManager[T]):
    def __init__(self, block: AbstractContextManager[T]) -> None:
        self._block = block
        self._gate: _Gate | None = None

    def __enter__(self) -> T:
        self._gate = _take_gate()
        try:
            return self._block.__enter__()
        except BaseException:
            _release(self._gate)
            raise

    def __exit__(self, *error: Any) -> bool | None:
        try:
            return self._block.__exit__(*error)
        finally:
            _release(self._gate)


def _take_gate() -> _Gate | None:
    """None where Ctrl-C raises nothing: in another thread, or if it is ignored or kills."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        return None
    gate = handler if isinstance(handler, _Gate) else _Gate(handler)
    if gate is not handler:
        signal.signal(signal.SIGINT, gate)
    gate.blocks += 1
    return gate


def _release(gate: _Gate | None) -> None:
    if gate is None:
        return
    gate.blocks -= 1
    if gate.blocks or threading.current_thread() is not threading.main_thread():
        return
    installed: object = signal.getsignal(signal.SIGINT)
    if installed is gate:  # else the user has set a handler since
        signal.signal(signal.SIGINT, gate.handler)
    gate.pass_on(inspect.currentframe())
