"""Names for inputs that have no id, which do not depend on where in a list an input stands."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from probekit.ground.contents import content_digest


def by_content(inputs: Iterable[Any]) -> list[str]:
    """Repeats of one input are numbered, so that each makes its own random draws."""
    seen: Counter[str] = Counter()
    names = []
    for digest in map(content_digest, inputs):
        names.append(f"{digest}#{seen[digest]}")
        seen[digest] += 1
    return names
