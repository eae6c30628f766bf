"""A claim as a recipe states it."""

import math
from numbers import Integral
from typing import Annotated, Any, Literal, Protocol, Self

from pydantic import Field, PositiveFloat, StrictFloat, model_validator

from probekit.ground.options import Many, Options
from probekit.report.paths import ELIDED

Selector = dict[str, str | bool | int | float | None]


class Limit(Options):
    """On a metric's mean."""

    below: float | None = None
    above: float | None = None

    @model_validator(mode="after")
    def _some_limit(self) -> Self:
        if self.below is None and self.above is None:
            raise ValueError("a limit takes `below`, `above` or both")
        return self

    def admits(self, value: float) -> bool:
        under = self.below is None or value < self.below
        return under and (self.above is None or value > self.above)


class Choose(Options):
    """Pick the best setting on one stage. The claim is judged on the stage that `left` names."""

    over: Annotated[Many[str], Field(min_length=1)]
    """The axes, or a probe's columns, whose values are picked."""
    stage: str
    best: Literal["lowest", "highest"]
    metric: str | None = None
    """Whose mean ranks the settings. Default: the claim's."""
    subject_to: dict[str, Limit] = {}
    """Only settings whose means of these metrics keep their limits: `{kl: {below: 0.1}}`."""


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
    choose: Choose | None = None

    @model_validator(mode="after")
    def _judged_elsewhere(self) -> Self:
        if self.choose is None:
            return self
        if "stage" not in self.left:
            raise ValueError("with `choose`, `left` must name the `stage` to judge the claim on")
        if any(str(each["stage"]) == self.choose.stage for each in self.selectors):
            raise ValueError(
                f'the stage "{self.choose.stage}" cannot both choose and judge, since the best of '
                "many looks better than it is on the same examples. Judge on other ones"
            )
        fixed = {*self.left, self.over, "example", "group", "metric", "value", "low", "high"}
        if taken := [name for name in self.choose.over if name in fixed]:
            raise ValueError(
                f"`{taken[0]}` cannot be chosen: `left` names it, or the claim is judged over it"
            )
        return self

    @model_validator(mode="after")
    def _margin(self) -> Self:
        if (self.relation == "within") != (self.margin is not None):
            raise ValueError("`is: within` needs a `margin`, and nothing else takes one")
        return self

    @property
    def selectors(self) -> list[Selector]:
        sides = (side for side in (self.left, self.right) if isinstance(side, dict))
        stage = {"stage": self.left["stage"]} if self.choose else {}
        return [{"metric": self.metric, **stage} | side for side in sides]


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
    """Whether a column's value is the one written. A column of mixed types holds text, and
    one of absolute paths their ends."""
    if found is None or wanted is None:
        return found is wanted or found == "null"
    if isinstance(found, str) or isinstance(wanted, str):
        shortened = str(found).startswith(f"{ELIDED}/") and str(wanted).endswith(str(found)[1:])
        return shortened or str(found) == str(wanted)
    if isinstance(found, Integral) and isinstance(wanted, Integral):
        return int(found) == int(wanted)  # two ids may differ in only their last digit
    return math.isclose(found, wanted, rel_tol=1e-12)
