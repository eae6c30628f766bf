"""Which rows of a comparison belong to one independent unit."""

from collections.abc import Mapping, Sequence

import pandas as pd

from probekit.data.units import connected

Repeated = Mapping[str, str]
"""For each example whose input came before, the id of the first that has it."""
OF_DATA = ("group", "example")


def stated_unit(over: str | None, trains: bool) -> str | None:
    """A claim's unit, as far as the recipe decides it. None leaves it to the data. Other seeds and
    other examples both count wherever there are any, so `over: seed` says no more than nothing."""
    if over not in (None, "seed"):
        return over
    return "seed" if trains else None


def in_units(
    sides: Sequence[pd.DataFrame], repeated: Sequence[Repeated], by_group: bool
) -> list[pd.DataFrame]:
    """The sides with each example's unit as its `group`, if any unit has several examples.

    Examples are one unit if on any side they share an input or, with `by_group`, a group. So an
    example without a group is a unit of its own.
    """
    if by_group and not any(repeated) and all(rows["group"].notna().all() for rows in sides):
        return list(sides)
    links: set[tuple[tuple[str, str], tuple[str, str]]] = set()
    varied = [_has_several_inputs(*side) for side in zip(sides, repeated, strict=True)]
    for rows, firsts, varies in zip(sides, repeated, varied, strict=True):
        examples = rows["example"].dropna().unique() if firsts else ()
        if varies or not any(varied):  # a control with one input for all ties nothing
            links |= {(("example", n), ("example", firsts[n])) for n in examples if n in firsts}
        if by_group and rows["group"].notna().any():
            pairs = rows[["example", "group"]].dropna().itertuples(index=False)
            links |= {(("example", name), ("group", group)) for name, group in pairs}
    if not links:
        return list(sides) if by_group else [rows.assign(group=None) for rows in sides]
    roots = connected(sorted(links))

    def unit(example: str) -> str:
        kind, name = roots.get(("example", example), ("example", example))
        return name if kind == "group" else f"example {name}"

    return [
        rows.assign(group=rows["example"].map(unit, na_action="ignore").fillna(rows["group"]))
        for rows in sides
    ]


def _has_several_inputs(rows: pd.DataFrame, firsts: Repeated) -> bool:
    return len({firsts.get(name, name) for name in rows["example"].dropna().unique()}) > 1


def on_shared_groups(sides: Sequence[pd.DataFrame]) -> list[pd.DataFrame]:
    """For outputs, of which each side may have kept others: the rows of the prompts that all have.

    An example without a group is in that of its own outputs.
    """
    if any(rows["example"].isna().any() for rows in sides):
        return list(sides)
    sides = [rows.assign(group=rows["group"].fillna(rows["example"])) for rows in sides]
    shared = set.intersection(*(set(rows["group"]) for rows in sides))
    return [rows[rows["group"].isin(shared)] for rows in sides]
