"""What the interventions keep for each row of one call of the model.

State belongs to a sequence, as the key/value cache does. A call that goes on from cached tokens
starts with the state that they left, and any other starts with none. Every value is a tensor with
one entry for each row, so rows can be chosen or reordered without the plugin's help.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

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
