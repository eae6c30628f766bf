"""Finding the object on whose behalf a hook is called, where a library does not pass it."""

import traceback
from typing import TypeVar

T = TypeVar("T")


def caller(kind: type[T], method: str) -> T | None:
    """The innermost instance of `kind` whose `method` is running now."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == method and isinstance(found := frame.f_locals.get("self"), kind):
            return found
    return None
