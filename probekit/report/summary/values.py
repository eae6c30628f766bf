"""An option's value in a sentence. What is long, withheld or written like code is not quoted."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from probekit.ground.words import listed, number

_MOST, _LONGEST = 6, 40
_PLAIN = re.compile(rf"[\w -]{{1,{_LONGEST}}}")


def quoted(option: str, value: Any) -> str | None:
    if value is None or value == []:
        return "none"
    if isinstance(value, int | float):
        return number(value)
    if isinstance(value, list):
        items = list(filter(None, (quoted(option, item) for item in value[:_MOST])))
        fits = len(items) == len(value) and sum(map(len, items)) <= _LONGEST
        return listed(items) if fits else None
    if isinstance(value, dict):
        stage = str(value.get("maker") or "").rpartition(".")[0]
        return f"from the stage {stage}" if stage else None
    if option in ("name", "path") and not value.startswith("<"):
        return PurePath(value).name if option == "path" else value
    return value if _PLAIN.fullmatch(value) else None


def the_axes(axes: Sequence[str]) -> str:
    return f"the {'axes' if axes[1:] else 'axis'} {listed(axes)}"
