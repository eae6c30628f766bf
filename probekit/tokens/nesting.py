"""An edit may run the model again, as a patch does. What a tap notes in one pass is not the other's."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_DEPTH = ContextVar("depth", default=0)


def depth() -> int:
    return _DEPTH.get()


@contextmanager
def nested() -> Iterator[None]:
    token = _DEPTH.set(depth() + 1)
    try:
        yield
    finally:
        _DEPTH.reset(token)
