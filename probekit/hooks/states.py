"""What the interventions keep for each row of one call of the model.

State belongs to a sequence, as the key/value cache does. A call that goes on from cached tokens
starts with the state that they left, and any other starts with none. Every value is a tensor with
one entry for each row, so rows can be chosen or reordered without the plugin's help.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

Values = Mapping[str, Tensor]
"""One owner's state. Each tensor is `[row, ...]`, over the owner's own rows."""


class Owner(Protocol):
    name: str
    rows: slice | None


@dataclass(eq=False)
class States:
    values: dict[Owner, Values] = field(default_factory=dict)
    """A firing replaces its owner's entry, and never changes the one that it found."""
    lost: dict[Owner, str] = field(default_factory=dict)
    """The owners whose state after the cached tokens is unknown, each with the reason."""
    found: dict[Hashable, Values] = field(default_factory=dict)
    """What each rule found, for when gradient checkpointing runs it again."""
    missed: dict[tuple[Owner, str], tuple[Hashable, str]] = field(default_factory=dict)
    """The names that were looked for in vain, each with the rule and its site."""

    def onward(self) -> "States":
        """For the next step of decoding, with the same rows."""
        return States(dict(self.values))


def take_rows(values: Values, rows: Tensor) -> Values:
    """The state of the rows with these numbers, in this order."""
    return {name: x[rows.to(x.device)] for name, x in values.items()}


RowState = Mapping[Owner, Values]
"""One row's state, while it passes from one batch to another. Each tensor is `[1, ...]`."""


def by_row(states: States, rows: int) -> list[RowState]:
    """For each row of the call. Each owner's `rows` must still be what they were in it."""
    parts: list[dict[Owner, Values]] = [{} for _ in range(rows)]
    for owner, values in states.values.items():
        for index, part in enumerate(parts[owner.rows or slice(None)]):
            part[owner] = {name: x[index : index + 1] for name, x in values.items()}
    return list(parts)


def outline(state: RowState) -> Hashable:
    """Equal for rows whose states can be joined."""
    return frozenset(
        (owner, name, x.shape, x.dtype)
        for owner, values in state.items()
        for name, x in values.items()
    )


def joined(rows: Sequence[RowState]) -> States:
    """For a call on these rows. Those of one cell must have the same `outline`."""
    parts: dict[Owner, list[Values]] = {}
    for state in rows:
        for owner, values in state.items():
            parts.setdefault(owner, []).append(values)
    return States(
        {
            owner: {name: torch.cat([values[name] for values in own]) for name in own[0]}
            for owner, own in parts.items()
        }
    )
