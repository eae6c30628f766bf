"""A claim as a recipe states it."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, StrictFloat, model_validator

from probekit.ground.options import Many, Options

Selector = dict[str, str | bool | int | float | None]


class Limit(Options):
    """On a metric's mean."""

    below: float | None = None
    """The mean must be less than this."""
    above: float | None = None
    """The mean must be greater than this."""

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
    """Whose rows rank the settings. Its examples must differ from those that judge the claim."""
    best: Literal["lowest", "highest"]
    """Which mean wins."""
    metric: str | None = None
    """Whose mean ranks the settings. Default: the claim's."""
    subject_to: dict[str, Limit] = {}
    """Only settings whose means of these metrics keep their limits: `{kl: {below: 0.1}}`."""


class Claim(Options):
    """A statement about `left - factor * right`, judged by a 95% interval."""

    says: str
    """The claim in words, for the report."""
    metric: str
    """What is compared. A side may name a `metric` of its own."""
    left: Selector = {}
    """The rows that the claim is about, by the values of any columns. `step` defaults to the last."""
    relation: Literal["below", "above", "within"] = Field(alias="is")
    """How `left` stands to `factor` times `right`."""
    right: StrictFloat | Selector
    """A number, or the rows to compare with, chosen as `left` is."""
    factor: float = 1
    """What `right` is multiplied by."""
    margin: PositiveFloat | None = None
    """For `within`: how far apart the two sides may be."""
    over: str | None = None
    """The independent unit: `seed`, `group`, `example` or an axis. Default: seeds if the recipe
    trains, else groups if the data has them, else examples."""
    choose: Choose | None = None
    """Pick the best setting on another stage first."""

    @model_validator(mode="after")
    def _judged_elsewhere(self) -> Self:
        if self.choose is None:
            return self
        if "stage" not in self.left:
            raise ValueError("with `choose`, `left` must name the `stage` to judge the claim on")
        if any(str(side["stage"]) == self.choose.stage for side in self.selectors):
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

    @property
    def ranked_by(self) -> str:
        """The metric that `choose` ranks settings by."""
        if self.choose and self.choose.metric:
            return self.choose.metric
        return str(self.selectors[0]["metric"])
