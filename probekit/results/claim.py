"""A claim as a recipe states it."""

import math
from typing import Any, Literal, Protocol, Self

from pydantic import Field, PositiveFloat, StrictFloat, model_validator

from probekit.options import Options

Selector = dict[str, str | bool | int | float | None]


class Claim(Options):
    """A statement about `left - factor * right`, judged by a 95% interval."""

    says: str
    metric: str
    left: Selector = {}
    """Values of any columns. `step` defaults to the last."""
    relation: Literal["below", "above", "within"] = Field(alias="is")
    right: StrictFloat | Selector
    factor: float = 1
    margin: PositiveFloat | None = None
    """For `within`."""
    over: str | None = None
    """The independent unit: `seed`, `group`, `example` or an axis."""

    @model_validator(mode="after")
    def _margin(self) -> Self:
        if (self.relation == "within") != (self.margin is not None):
            raise ValueError("`is: within` needs a `margin`, and nothing else takes one")
        return self

    @property
    def selectors(self) -> list[Selector]:
        sides = (side for side in (self.left, self.right) if isinstance(side, dict))
        return [{"metric": self.metric} | side for side in sides]


class JudgedCell(Protocol):
    """What a claim needs to know of a cell."""

    @property
    def id(self) -> str: ...

    @property
    def coordinates(self) -> dict[str, Any]:
        """Its arm, its seed and its axes."""

    @property
    def trains(self) -> bool: ...


def same(found: Any, wanted: Any) -> bool:
    """Whether a column's value is the one written. A column of mixed types holds text."""
    if found is None or wanted is None:
        return found is wanted or found == "null"
    if isinstance(found, str) or isinstance(wanted, str):
        return str(found) == str(wanted)
    return math.isclose(found, wanted, rel_tol=1e-12)
