"""Which recipe a result came from. It is told by digests alone, because the folder gets sent."""

from collections.abc import Iterable
from dataclasses import dataclass

from probekit.ground.digests import digest


@dataclass(frozen=True)
class Origin:
    file: list[str]
    """Of the recipe's path, both whole and as seen from the result folder. A dict has none."""
    text: str | None
    """Of that file's contents."""
    cells: list[str]
    """Of all that each cell does, but not of its name or seed."""
    outline: list[str]
    """Of each model and data set, and of which stages, probes and interventions there are."""

    def goes_on_from(self, old: "Origin") -> bool:
        """Whether this is the recipe of `old`, perhaps moved, extended or edited."""
        if self.is_apart_from(old):
            return False
        if set(old.cells) <= set(self.cells):
            return True
        if self.file and old.file and self.text != old.text:  # edited, unless nothing is left
            return not set(old.outline).isdisjoint(self.outline)
        return set(old.outline) <= set(self.outline)

    def is_apart_from(self, old: "Origin") -> bool:
        """Whether this is another file, and one that does not have all the cells of `old`."""
        other_file = bool(self.file and old.file) and set(self.file).isdisjoint(old.file)
        return other_file and not set(old.cells) <= set(self.cells)


def mark(*parts: object) -> str:
    return digest(*parts)[:12]


def stage_marks(name: str, use: str, probes: Iterable[str]) -> list[str]:
    return [mark("stage", name, use), *(mark("probe", name, probe) for probe in probes)]


def intervention_mark(use: str) -> str:
    return mark("intervention", use)
