"""Token ids in whatever form torch, NumPy or Python hands them over."""

from collections.abc import Callable
from typing import Any

from probekit.ground.errors import InputError


def each_row(ids: Any, read: Callable[[list[int]], Any]) -> Any:
    """`read` of one id or of a sequence of them, and a list of that for a batch."""
    given = _plain(ids)
    row = [_plain(token) for token in given] if isinstance(given, list) else [given]
    if row and all(isinstance(part, list) for part in row):
        return [each_row(part, read) for part in row]
    for token in row:
        if not isinstance(token, int) or isinstance(token, bool) or token < 0:
            raise InputError(f"A token id is a whole number from 0 up, unlike {token!r:.60}.")
    return read(row)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if hasattr(value, "__iter__") and not isinstance(value, str) else value
