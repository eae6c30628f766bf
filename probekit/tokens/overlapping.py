"""Sites of one list that share entries, as a layer's heads and one of them do."""

from collections.abc import Hashable, Sequence
from itertools import combinations

from probekit.ground.errors import InputError
from probekit.tokens.sites import Site


def each_entry_once(sites: Sequence[Site]) -> list[Site]:
    """Without the sites that lie within another. Two that overlap only in part are an error."""
    by_tensor: dict[Hashable, list[Site]] = {}
    for site in sites:
        by_tensor.setdefault(site.tensor, []).append(site)
    inner: set[int] = set()
    pairs = [
        pair for alike in by_tensor.values() for pair in combinations(alike, 2) if _meet(*pair)
    ]
    for first, second in pairs:
        if _holds(first, second):
            inner.add(id(second))
        elif _holds(second, first):
            inner.add(id(first))
    for first, second in pairs:
        if not inner & {id(first), id(second)}:
            raise InputError(
                f'"{first.name}" and "{second.name}" overlap, so what they share would be edited '
                "twice. Name each head and unit once."
            )
    return [site for site in sites if id(site) not in inner]


def _meet(one: Site, other: Site) -> bool:
    if None not in (one.head, other.head) and one.head != other.head:
        return False
    return one.units is None or other.units is None or not set(one.units).isdisjoint(other.units)


def _holds(outer: Site, inner: Site) -> bool:
    if outer.head not in (None, inner.head):
        return False
    return outer.units is None or (inner.units is not None and {*inner.units} <= {*outer.units})
