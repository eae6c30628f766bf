"""A scope is the unit of undoing: one intervention, one capture, or the runner's own changes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import Tensor

from probekit.data.splits import Split
from probekit.ground.errors import InputError, Unshareable
from probekit.hooks.call import Call, Prefix
from probekit.tokens.positions import Tokens
from probekit.tokens.sites import Site

WeightForm = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]
"""From the model's `state_dict` to the entries that an intervention would have it hold instead."""


class Donor(NamedTuple):
    """A site on other inputs, which were padded on the right."""

    values: list[Tensor]
    """One for each time that it fired."""
    streams: dict[str, Tokens]


class Standing(Enum):
    """How far an intervention counts as part of the model, and so stays on when others are lifted."""

    CHANGE = auto()
    ADDITION = auto()
    """It owns a module. It stays on in `unedited()`, in donor passes and while others are built."""
    PART = auto()
    """It says that it is part of the model, so it also stays on in a baseline."""


@dataclass(eq=False)
class Scope:
    name: str = "The capture"
    built: Any = None
    seed: int = 0
    stage: str = ""
    rows: slice | None = None
    """This cell's rows of a shared batch."""
    standing: Standing = Standing.CHANGE
    intervenes: bool = False
    """It belongs to an intervention, and not to a capture or the runner."""
    write: Callable[[Tensor, Tensor], None] | None = None
    """The trainer's way to overwrite a weight for good."""
    donor: Callable[["Scope", Call, Site, Any, Split | None], Donor] | None = None
    """The runner's way to a site's value on other inputs."""
    prefix: Prefix | None = None
    sees_packed: bool = False
    """Its rules get packed sequences as the model has them, and not with a row for each."""
    depth: int = 0
    """How many suspensions lay around it when it opened. Only passes at that depth count for it."""
    passes: int = 0
    sites: list[Site] = field(default_factory=list)
    edits: bool = False
    """Some rule of it is an edit."""
    changes: int = 0
    """How many other things it does to a forward pass, which `unedited()` lifts."""
    overwrites: int = 0
    """How many of those give a weight another value."""
    as_weights: bool = False
    """All that it does is in the `state_dict`, once that has been through any `weight_form`."""
    weight_form: WeightForm | None = None
    fires: dict[str, int] = field(default_factory=dict)
    ignored: dict[str, bool] = field(default_factory=dict)
    """For each edited site that was traced: whether the model dropped the result every time."""

    @property
    def structural(self) -> bool:
        return self.standing is not Standing.CHANGE

    def counts(self) -> dict[str, int]:
        """How often each site fired; without sites, the passes that it saw. Empty if none ran."""
        if not self.passes and not any(self.fires.values()):
            return {}
        return dict(self.fires) or {"": self.passes}

    def require_alone(self) -> None:
        if self.rows is not None:
            raise Unshareable(f"{self.name} changes the model for every row")

    @property
    def dropped(self) -> list[str]:
        """The edited sites that the model has ignored so far."""
        return [site for site, ignored in self.ignored.items() if ignored]

    def require_heeded(self) -> None:
        if dropped := self.dropped:
            path = dropped[0].partition(":")[0]
            raise InputError(
                f'{self.name} edits "{dropped[0]}", and the model ignores that tensor, so the edit '
                "changed nothing. If the module returns several tensors, as the router of a mixture "
                f'of experts does, name the one that is used: "{path}:1".'
            )
