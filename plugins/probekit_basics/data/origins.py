"""What a table's row is known by in any stage, however that stage formats it."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from probekit_basics.data.cells import Record, Records

_AT_ONCE = 256  # rows; Arrow is slow to give single cells


class Origins:
    """A row's values as they were written, and its input without shots if it has any."""

    def __init__(self, written: Records, without_shots: Sequence[Any] | None) -> None:
        self._written, self._without_shots = written, without_shots
        self._block: tuple[int, list[Record]] = -1, []

    def __call__(self, index: int) -> list[Any]:
        start = index - index % _AT_ONCE
        if self._block[0] != start:
            self._block = start, self._written[start : start + _AT_ONCE]
        row = as_text(list(self._block[1][index - start].values()))
        return [row, self._without_shots[index]] if self._without_shots else [row]


def as_text(values: Sequence[Any]) -> str:
    """Equal for equal values. A lone text is itself."""
    return "\0".join([v if isinstance(v, str) else _ENCODER.encode(v) for v in values])


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    value = value.tobytes() if hasattr(value, "tobytes") else value
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else repr(value)


_ENCODER = json.JSONEncoder(default=_plain, skipkeys=True)
