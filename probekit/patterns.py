"""Dotted names with wildcards: `*` stays within one part, and `**` stands for any number of parts."""

import re
from collections.abc import Iterable
from functools import lru_cache


@lru_cache(maxsize=1024)
def _compile(pattern: str) -> re.Pattern[str]:
    parts = (
        r"(?:[^.]+\.)*" if part == "**" else re.escape(part).replace(r"\*", "[^.]*") + r"\."
        for part in pattern.split(".")
    )
    return re.compile("".join(parts))


def matches(name: str, pattern: str) -> bool:
    return _compile(pattern).fullmatch(f"{name}.") is not None


def covers(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern names `name` itself or a module above it."""
    return any(_compile(pattern).match(f"{name}.") for pattern in patterns)
