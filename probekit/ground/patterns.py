"""Dotted names with wildcards.

`*` stays within one part, `**` stands for any number of parts, and a part `[2:5]` for the numbers
from 2 up to but not including 5. A window is clipped to the numbers that exist.
"""

import re
from collections.abc import Iterable
from functools import lru_cache

from probekit.ground.errors import InputError

ADDED = "added."
"""What the names of sites and parameters start with, in a module that an intervention added."""
WINDOW = re.compile(r"\[(-?\d+)?:(-?\d+)?\]")


@lru_cache(maxsize=1024)
def _compile(pattern: str) -> tuple[re.Pattern[str], list[re.Match[str]]]:
    parts, windows = [], []
    for part in pattern.split("."):
        if window := WINDOW.fullmatch(part):
            _refuse_count_from_end(pattern, window)
            windows.append(window)
            parts.append(rf"(\d+|{re.escape(part)})\.")
        elif part == "**":
            parts.append(r"(?:[^.]+\.)*")
        else:
            parts.append(re.escape(part).replace(r"\*", "[^.]*") + r"\.")
    return re.compile("".join(parts)), windows


def _refuse_count_from_end(pattern: str, window: re.Match[str]) -> None:
    """Only a start before 0 with an end after it can be a window around an early block."""
    start, stop = window.groups()
    if int(stop or 0) < 0 or (int(start or 0) < 0 and stop is None):
        raise InputError(
            f'In "{pattern}", the window {window[0]} does not count from the end. Number its ends '
            "from 0, as in [10:12] for the last two of 12, or write `last` for the last block."
        )


def _holds(pattern: str, name: str, whole: bool) -> bool:
    compiled, windows = _compile(pattern)
    found = (compiled.fullmatch if whole else compiled.match)(f"{name}.")
    return found is not None and all(
        part == window[0] or int(window[1] or 0) <= int(part) < int(window[2] or int(part) + 1)
        for part, window in zip(found.groups(), windows, strict=True)
    )


def is_pattern(name: str) -> bool:
    return "*" in name or WINDOW.search(name) is not None


def matches(name: str, pattern: str) -> bool:
    return _holds(pattern, name, whole=True)


def covers(name: str, patterns: str | Iterable[str]) -> bool:
    """Whether a pattern names `name` itself or a module above it."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    return any(_holds(pattern, name, whole=False) for pattern in patterns)


def not_added(names: str | Iterable[str]) -> list[str]:
    """The names outside the modules that interventions add. Only these exist when `check` runs."""
    names = [names] if isinstance(names, str) else names
    return [name for name in names if not name.startswith(ADDED)]
