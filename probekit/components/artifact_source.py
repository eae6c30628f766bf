"""An option that takes an artifact: from an earlier stage, from a file, or given in Python."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Annotated, Any, Self, TypeVar

import torch
from pydantic import Field, model_validator
from pydantic.json_schema import SkipJsonSchema
from torch import Tensor

from probekit.data.splits import Split
from probekit.data.units import input_marks
from probekit.ground.errors import InputError, suggest
from probekit.ground.options import Component, Options
from probekit.model import Model, runner_of
from probekit.results.artifacts import Artifact

C = TypeVar("C", bound=Component)
_SAMPLED, _ROUNDING = 64, 0.01
_MOST_INPUTS = 20_000


class ArtifactSource(Options):
    """`{from: STAGE.NAME}` is what a probe of the same cell made, and `{path: FILE}` a saved one."""

    maker: Annotated[str, Field(pattern=r"^.+\.[^.]+$")] | None = Field(None, alias="from")
    path: Path | None = None
    tensor: str | None = None
    """Which of several to take. Default: that of the edit's own site."""
    any_model: bool = False
    """Take a saved one although it was made on another model."""
    given: SkipJsonSchema[Any] = None
    """In Python, the artifact itself."""

    @model_validator(mode="before")
    @classmethod
    def _itself(cls, value: Any) -> Any:
        return {"given": value} if isinstance(value, Artifact) else value

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(each is not None for each in (self.maker, self.path, self.given)) != 1:
            raise ValueError("an artifact takes `from: STAGE.NAME` or `path: FILE`")
        return self

    @property
    def stage(self) -> str | None:
        return self.maker and self.maker.rpartition(".")[0]

    def load(self, model: Model) -> Artifact:
        if self.given is None and self.path is None:
            raise InputError(f"`from: {self.maker}` needs a recipe. Give `path`, or the artifact.")
        artifact: Artifact = Artifact.load(self.path) if self.path else self.given
        if not self.maker and not self.any_model:
            _require_model(artifact, model)
        return artifact

    def by_site(self, model: Model, sites: list[str]) -> dict[str, Tensor]:
        """One tensor serves every site."""
        artifact = self.load(model)
        only = self.tensor or (next(iter(artifact)) if len(artifact) == 1 else None)
        for name in [only] if only else sites:
            if name not in artifact.tensors:
                raise InputError(
                    f'The artifact {artifact.name} has nothing for "{name}". Name one of its tensors '
                    f"in `tensor`. {suggest(name, artifact)}"
                )
        return {site: artifact[only or site] for site in sites}


def awaited(component: Component) -> dict[str, ArtifactSource]:
    """By option, the artifacts that it takes from earlier stages."""
    return {k: v for k, v in vars(component).items() if isinstance(v, ArtifactSource) and v.maker}


def with_artifacts(component: C, find: Callable[[str], Artifact]) -> C:
    sources = awaited(component).items()
    filled = {k: v.model_copy(update={"given": find(str(v.maker))}) for k, v in sources}
    return component.model_copy(update=filled) if filled else component


def stamped(artifact: Artifact, model: Model | None, fitted_on: Sequence[Split]) -> Artifact:
    """With what another run needs to know of it: its model, and digests of its examples' inputs."""
    about = {} if model is None else _marks(model)
    if marks := {mark for split in fitted_on for _, mark in input_marks(split) if mark}:
        about["fitted_on"] = " ".join(sorted(marks)[:_MOST_INPUTS])
    return replace(artifact, about=about | dict(artifact.about))


def fitted_inputs(artifact: Artifact) -> frozenset[str]:
    return frozenset(str(artifact.about.get("fitted_on", "")).split())


def _marks(model: Model) -> dict[str, Any]:
    """A few weights know a model under any name, in any dtype, and with an adapter on it."""
    config = getattr(runner_of(model).adapter, "config", None)
    matrices = (p for p in model.traits.root.parameters() if p.ndim > 1 and p.is_floating_point())
    first = next(matrices, torch.empty(0)).detach().flatten()
    sample = [] if first.is_meta else first[:: max(1, len(first) // _SAMPLED) | 1].float().tolist()
    kind = getattr(config, "model_type", "")
    return {"model": model_name(model), "model_type": kind, "weights": sample}


def model_name(model: Model) -> str:
    """Of a folder, its last part: where it lies is its owner's business."""
    name = str(getattr(getattr(runner_of(model).adapter, "config", None), "name_or_path", ""))
    if name and (PurePath(name).is_absolute() or Path(name).exists()):
        return Path(name).resolve().name
    return name or type(model.traits.root).__name__


def _require_model(artifact: Artifact, model: Model) -> None:
    ours: Mapping[str, Any] = _marks(model)
    own, theirs = (torch.tensor(each.get("weights", [])) for each in (ours, artifact.about))
    if (
        len(own)
        and len(theirs)
        and (len(own) != len(theirs) or own.dist(theirs) > _ROUNDING * own.norm())
    ):
        raise InputError(
            f'The artifact {artifact.name} was made on "{artifact.about["model"]}", and this model, '
            f'"{ours["model"]}", has other weights. To use it even so, give it `any_model: true`.'
        )
