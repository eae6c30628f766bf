"""`site: {from: STAGE.NAME, top: n}`: the parts of a model that an earlier probe scored highest."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from pydantic import (
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from torch import Tensor

from probekit.components.artifact_source import ArtifactSource
from probekit.ground.errors import InputError, suggest
from probekit.ground.notes import note
from probekit.ground.options import Component, validate
from probekit.ground.patterns import ADDED
from probekit.ground.randomness import generator
from probekit.model import Model
from probekit.results.artifacts import Artifact
from probekit.runner.building import SITE_OPTIONS
from probekit.tokens.site_names import HEAD, UNITS, head_name, long_name

_AXES = ("position", "head", "unit")
_MOST_NOTED = 30
_Part = tuple[int, int]
"""The number of its site, and its place in that site's scores."""


@dataclass(frozen=True)
class _Scored:
    """One site's scores, with a place for each head and unit that can be picked."""

    site: str
    """Without its head and units."""
    heads: Sequence[int | str | None]
    """`*` stands for all heads together, and None for a site without any."""
    units: Sequence[int] | None
    """None if the units have no scores of their own."""
    scores: Tensor
    """`[head * unit]`."""
    suffix: str = ""
    """The units that were scored together, as written."""

    def names(self, places: Sequence[int]) -> list[str]:
        """Units of one head share a name, and so an edit."""
        by_head: dict[int, list[int]] = {}
        for place in sorted(places):
            head, unit = divmod(place, len(self.scores) // len(self.heads))
            by_head.setdefault(head, []).append(unit)
        return [self._head(head) + self._units(units) for head, units in by_head.items()]

    def _head(self, index: int) -> str:
        head = self.heads[index]
        if isinstance(head, int):
            return head_name(self.site, head)
        return f"{self.site}.h*" if head else self.site

    def _units(self, indices: Sequence[int]) -> str:
        if self.units is None:
            return self.suffix
        return f"[{','.join(str(self.units[index]) for index in indices)}]"


class BestParts(ArtifactSource):
    """The heads, units or whole sites with the best scores in an artifact."""

    top: PositiveInt
    """How many to take."""
    rank: Literal["absolute", "helpful", "highest"] = "absolute"
    """`absolute`: the largest in size first. `helpful`: the most negative first, whose loss lowers
    the metric most. `highest`: the most positive first."""
    random: NonNegativeInt | None = None
    """The control: as many other parts from the same layers, by the draw of this number."""

    @model_validator(mode="before")
    @classmethod
    def _from_python(cls, value: Any) -> Any:
        if isinstance(value, Mapping) and isinstance(value.get("from"), Artifact):
            return {("given" if key == "from" else key): part for key, part in value.items()}
        return value

    def __len__(self) -> int:
        """A plugin's validator may count its sites."""
        return self.top

    def site_names(self, model: Model, seed: int) -> tuple[str, ...]:
        """In the order of the artifact's sites, which need not be that of their ranks."""
        artifact = self.load(model)
        if self.tensor and self.tensor not in artifact.tensors:
            hint = suggest(self.tensor, artifact)
            raise InputError(f'The artifact {artifact.name} has no "{self.tensor}". {hint}')
        names = [self.tensor] if self.tensor else list(artifact)
        scored = [_scored(artifact, name, model) for name in names]
        repeats = _repeats(scored)
        picked = self._best(scored, repeats, artifact.name)
        if self.random is not None:
            picked = _others(scored, picked, repeats, generator(seed, "parts", self.random))
        elif self.maker and len(picked) <= _MOST_NOTED:
            ranked = ", ".join(scored[site].names([place])[0] for site, place in picked)
            note(f"The top {self.top} of {self.maker}, in order: {ranked}.")
        places: list[list[int]] = [[] for _ in scored]
        for site, place in picked:
            places[site].append(place)
        return tuple(name for one, at in zip(scored, places, strict=True) for name in one.names(at))

    def _best(
        self, scored: Sequence[_Scored], repeats: Collection[_Part], artifact: str
    ) -> list[_Part]:
        count = sum(len(one.scores) for one in scored) - len(repeats)
        if self.top > count:
            raise InputError(f"`top` is {self.top}, and {artifact} scores only {count:,} parts.")
        scores = torch.cat([one.scores for one in scored])
        keys = {"absolute": -scores.abs(), "helpful": scores, "highest": -scores}[self.rank]
        best = keys.argsort(stable=True)[: self.top + len(repeats)]
        starts = torch.tensor([0, *(len(one.scores) for one in scored)]).cumsum(0)
        sites = torch.bucketize(best, starts, right=True) - 1
        parts = zip(sites.tolist(), (best - starts[sites]).tolist(), strict=True)
        return [part for part in parts if part not in repeats][: self.top]


def _repeats(scored: Sequence[_Scored]) -> set[_Part]:
    """The parts that an earlier site's scores have too, as where a head is scored beside its layer."""
    counts, seen, repeats = Counter(one.site for one in scored), set[str](), set()
    for site, one in enumerate(scored):
        if counts[one.site] == 1:
            continue
        for place in range(len(one.scores)):
            [name] = one.names([place])
            if name in seen:
                repeats.add((site, place))
            seen.add(name)
    return repeats


def _over_positions(artifact: Artifact, name: str, scores: Tensor) -> Tensor:
    """A position's score is a mean over the examples that have it, so it weighs by their share."""
    shares = artifact.about.get("shares", {}).get(name, ())
    if len(shares) != len(scores):
        raise InputError(
            f"The artifact {artifact.name} has scores by position, but not the `shares` of examples "
            "that have each position, so they cannot be summed. Score again, or without `position`."
        )
    return torch.tensordot(scores.new_tensor(shares), scores, 1)


def _scored(artifact: Artifact, name: str, model: Model) -> _Scored:
    scores, by = torch.as_tensor(artifact[name]).cpu().double(), list(artifact.about.get("by", ()))
    if scores.ndim != len(by) or by != [axis for axis in _AXES if axis in by]:
        raise InputError(
            f"The artifact {artifact.name} does not hold scores of sites, heads or units. Take one "
            "that does, such as that of `attribution`."
        )
    if not scores.isfinite().all():
        raise InputError(f'The scores of "{name}" in {artifact.name} are NaN or infinite.')
    if "position" in by:
        scores = _over_positions(artifact, name, scores)
    if "head" not in by and "unit" not in by:
        return _Scored(name, [None], None, scores.flatten())
    # An added module's sites exist only while it is attached, so they go by their names alone.
    site = None if name.startswith(ADDED) else model.find_sites(name)[0]
    base, written = (site.long_name if site else name), None
    if match := UNITS.fullmatch(base):
        base, written = match[1], match[2]
    heads: Sequence[int | str | None] = [None]
    if site and site.has_heads:
        base = match[1] if (match := HEAD.fullmatch(base)) else base
        heads = range(len(scores)) if "head" in by else ["*"]
        heads = heads if site.head is None else [site.head]
    elif "head" in by:
        raise InputError(f'{artifact.name} has scores by head, and "{name}" has no heads.')
    one = _Scored(base, heads, None, scores.flatten())
    if "unit" not in by:
        return replace(one, suffix=f"[{written}]" if written else "")
    listed = list(dict.fromkeys(map(int, written.split(",")))) if written else None
    return replace(one, units=listed or range(scores.shape[-1]))


def _others(
    scored: Sequence[_Scored],
    picked: Sequence[_Part],
    repeats: Collection[_Part],
    draws: torch.Generator,
) -> list[_Part]:
    """As many scored parts that were not picked. Heads and units come from the same sites. A whole
    site has no other of its kind in its layer, so it gives way to its like in another."""

    def kind(one: _Scored) -> str:
        if one.units is not None or isinstance(one.heads[0], int):
            return one.site
        parts = (long_name(one.site) or one.site).split(".")
        return ".".join("*" if part.isdecimal() or part == "last" else part for part in parts)

    kinds, taken, others = [kind(one) for one in scored], {*picked, *repeats}, []
    for wanted, count in sorted(Counter(kinds[site] for site, _ in picked).items()):
        sites = [site for site, name in enumerate(kinds) if name == wanted]
        parts = ((site, place) for site in sites for place in range(len(scored[site].scores)))
        free = [part for part in parts if part not in taken]
        if len(free) < count:
            raise InputError(
                f'`random` needs {count} other parts of "{wanted}", and only {len(free)} were '
                "scored and not picked. Lower `top`, or score more of them."
            )
        others += [free[n] for n in torch.randperm(len(free), generator=draws)[:count].tolist()]
    return others


class TakesSites(Component):
    """A plugin whose `site` or `sites` may be `BestParts`. Its own code sees only their names."""

    @field_validator(*SITE_OPTIONS, mode="wrap", check_fields=False)
    @classmethod
    def _best_parts(
        cls, value: Any, as_declared: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> Any:
        try:
            return as_declared(value)
        except ValidationError:
            if not isinstance(value, Mapping | BestParts):
                raise
        try:
            as_declared(["a0.h0"])
        except ValidationError:
            raise ValueError("takes one name, so it cannot take the best parts") from None
        if isinstance(value, BestParts):
            return value
        if isinstance(value, Artifact):
            raise ValueError('say how many parts to take: {"from": artifact, "top": 10}')
        return validate(BestParts, "it", value, info.context)


def picks_sites(plugin: Component) -> bool:
    """Whether its sites have no names yet. It can be checked only once they have."""
    return any(isinstance(option, BestParts) for option in vars(plugin).values())
