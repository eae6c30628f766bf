"""What a user should know, though it stops nothing."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_OPEN: ContextVar[list[str] | None] = ContextVar("notes", default=None)


def note(message: str) -> None:
    """In a run, say this once in the terminal and in the report. Elsewhere it is a warning."""
    notes = _OPEN.get()
    if notes is None:
        warnings.warn(message, stacklevel=2)
    elif message not in notes:
        notes.append(message)


def in_a_run() -> bool:
    return _OPEN.get() is not None


@contextmanager
def collected(notes: list[str]) -> Iterator[list[str]]:
    token = _OPEN.set(notes)
    try:
        yield notes
    finally:
        _OPEN.reset(token)
