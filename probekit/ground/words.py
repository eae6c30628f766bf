"""Numbers, lists and other people's text as a reader sees them, in a page and in the terminal."""

import math
import re
from collections.abc import Sequence
from typing import Any

_DIRECTION = re.compile("[\u202a-\u202e\u2066-\u2069]")
_CONTROL = re.compile(f"[\x00-\x08\x0b-\x1f\x7f-\x9f]|{_DIRECTION.pattern}")


def printable(text: object) -> str:
    return _CONTROL.sub(_escaped, str(text))


def undirected(text: str) -> str:
    """With the marks spelt out that would reverse or reorder whatever follows them."""
    return _DIRECTION.sub(_escaped, text)


def _escaped(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def encodable(text: str) -> str:
    """Half of a surrogate pair has no UTF-8, so it is written as its escape."""
    return text.encode(errors="backslashreplace").decode()


def piece(text: str) -> str:
    """A token with its white space showing."""
    shown = (c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return "".join(shown).replace(" ", "·")


def as_written(value: Any) -> Any:
    """8 for 8.0, which it becomes in a column that has gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def number(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, int | float):
        return str(value)
    if abs(value) < 1e15 and (value == int(value) or abs(value) >= 1000):
        return f"{round(value):,}"
    return rounded(value, 4 if abs(value) >= 1 else 3)


def rounded(value: float, digits: int) -> str:
    """To so many digits, or whole if it looks typed: 0.9991 is another setting than 0.999, and
    0.999999 than 1."""
    whole, short = f"{value:.14g}", f"{value:.{digits}g}"
    seems_round = short == f"{value:.{digits - 1}g}"
    return whole if whole == f"{value:.{10 if seems_round else digits + 1}g}" else short


def told_apart(one: float, other: float) -> list[str]:
    """Both numbers, with enough digits to show that they differ, unless that is only rounding."""
    gap = abs(1 - other / one) if one else 0
    if 1e-6 < gap < 0.01:
        return [f"{value:.{2 - math.floor(math.log10(gap))}g}" for value in (one, other)]
    return [number(one), number(other)]


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{seconds:.1f} s"


def counted(count: int, thing: str) -> str:
    return f"1 {thing}" if count == 1 else f"{count:,} {thing}s"


def listed(words: Sequence[str], most: int = 8) -> str:
    """Such as `a, b and c`, or `a, b and 7 more`."""
    if len(words) > most:
        words = [*words[: most - 1], f"{len(words) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def first_few(words: Sequence[str], most: int) -> str:
    """Such as `a, b`, or `a, b and 7 more`."""
    named = ", ".join(words[:most])
    return f"{named} and {len(words) - most} more" if len(words) > most else named
