"""An option that takes an artifact: from an earlier stage, from a file, or given in Python."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from typing import Annotated, Any, Self, TypeVar

from pydantic import Field, model_validator
from pydantic.json_schema import SkipJsonSchema
from torch import Tensor

from probekit.components.likeness import SAMPLED, likeness, samples_of
from probekit.data.splits import Split
from probekit.data.units import origin_marks
from probekit.ground.digests import digest
from probekit.ground.errors import InputError, suggest
from probekit.ground.notes import note
from probekit.ground.options import Component, Options
from probekit.model import Model, runner_of
from probekit.results.artifacts import Artifact
from probekit.tokens.sites import Site

C = TypeVar("C", bound=Component)
_MOST_INPUTS = 60_000


class ArtifactSource(Options):
    """`{from: STAGE.NAME}` is what a probe of the same cell made, and `{path: FILE}` a saved one."""

    maker: Annotated[str, Field(pattern=r"^.+\.[^.]+$")] | None = Field(None, alias="from")
    """`STAGE.NAME`: the artifact of that name, which an earlier stage of the same cell made."""
    path: Path | None = None
    """A saved artifact's file."""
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
    def _one_origin(self) -> Self:
        if sum(origin is not None for origin in (self.maker, self.path, self.given)) != 1:
            raise ValueError("an artifact takes `from: STAGE.NAME` or `path: FILE`")
        return self

    @property
    def stage(self) -> str | None:
        """The stage that `from` names."""
        return self.maker.rpartition(".")[0] if self.maker else None

    def load(self, model: Model) -> Artifact:
        """The artifact. Unless `any_model` is set, one made on another model is refused, and a
        fine-tuned copy of its model gets a note."""
        if self.given is None and self.path is None:
            raise InputError(f"`from: {self.maker}` needs a recipe. Give `path`, or the artifact.")
        artifact: Artifact = Artifact.load(self.path) if self.path else self.given
        if not self.maker and not self.any_model:
            _require_model(artifact, model)
        return artifact

    def by_site(self, model: Model, sites: list[str]) -> dict[str, Tensor]:
        """The artifact's tensor for each of these sites. An only or chosen one serves them all.

        One that was made at a site serves it under any name, and a head or units of it get their part.
        """
        artifact = self.load(model)
        only = self.tensor
        if not only and len(artifact) == 1:
            [only] = artifact

        def missing(name: str) -> InputError:
            return InputError(
                f'The artifact {artifact.name} has nothing for "{name}". Name one of its tensors '
                f"in `tensor`. {suggest(name, artifact)}"
            )

        if only and only not in artifact.tensors:
            raise missing(only)
        by_origin = dict(artifact)
        if only:
            origin = artifact.about.get("site")
            by_origin = {origin if isinstance(origin, str) else only: artifact[only]}
        tensors = {}
        for site in sites:
            tensor = by_origin[site] if site in by_origin else _of_site(by_origin, site, model)
            if tensor is None and not only:
                raise missing(site)
            tensors[site] = artifact[str(only)] if tensor is None else tensor
        return tensors


def _of_site(by_origin: Mapping[str, Tensor], name: str, model: Model) -> Tensor | None:
    """A site's tensor among those that were made at other names."""

    def named(name: str) -> Site | None:
        with suppress(InputError):  # a tensor may be called anything
            sites = model.find_sites(name)
            return sites[0] if len(sites) == 1 else None
        return None

    site = named(name)
    for origin_name, tensor in by_origin.items():
        if site is None or (origin := named(origin_name)) is None or origin.tensor != site.tensor:
            continue
        if (origin.head, origin.units) == (site.head, site.units):
            return tensor
        if origin.layout.is_whole and not site.pattern and tensor.ndim == 1 + site.has_heads:
            return site.layout.cut(tensor[None, None])[0, 0]
    return None


def awaited(component: Component) -> dict[str, ArtifactSource]:
    """By option, the artifacts that it takes from earlier stages."""
    return {k: v for k, v in vars(component).items() if isinstance(v, ArtifactSource) and v.maker}


def with_artifacts(component: C, find: Callable[[str], Artifact]) -> C:
    options = awaited(component).items()
    filled = {k: v.model_copy(update={"given": find(str(v.maker))}) for k, v in options}
    return component.model_copy(update=filled) if filled else component


def stamped(artifact: Artifact, model: Model | None, fitted_on: Sequence[Split]) -> Artifact:
    """With what another run needs to know of it: its model, and digests of its examples' inputs."""
    about = {} if model is None else _marks(model)
    marks = [mark for split in fitted_on for _, mark in origin_marks(split)]
    fitted = with_fitted_inputs(replace(artifact, about=about), marks)
    return replace(artifact, about={**fitted.about, **artifact.about})


def with_fitted_inputs(artifact: Artifact, marks: Iterable[str]) -> Artifact:
    """With digests of further inputs that it was fitted on."""
    known = " ".join(sorted({*marks, *fitted_inputs(artifact)})[:_MOST_INPUTS])
    return replace(artifact, about={**artifact.about, "fitted_on": known}) if known else artifact


def fitted_inputs(artifact: Artifact) -> frozenset[str]:
    return frozenset(str(artifact.about.get("fitted_on", "")).split())


def _marks(model: Model) -> dict[str, Any]:
    kind = getattr(getattr(runner_of(model).adapter, "config", None), "model_type", "")
    return {"model": model_name(model), "model_type": kind, **samples_of(model.traits.root)}


def model_name(model: Model) -> str:
    """Of a folder, its last part: where it lies is its owner's business."""
    name = str(getattr(getattr(runner_of(model).adapter, "config", None), "name_or_path", ""))
    if name and (PurePath(name).is_absolute() or Path(name).exists()):
        return Path(name).resolve().name
    return name or type(model.traits.root).__name__


def _require_model(artifact: Artifact, model: Model) -> None:
    key = "likeness", digest([artifact.about.get(name) for name in SAMPLED])
    found = model.remember(key, partial(likeness, model.traits.root, artifact.about))
    if found == "same":
        return
    made = f'The artifact {artifact.name} was made on "{artifact.about["model"]}"'
    if found == "other":
        raise InputError(
            f'{made}, and this model, "{model_name(model)}", has other weights. To use it even so, '
            "give it `any_model: true`."
        )
    note(f'{made}. The weights of this model, "{model_name(model)}", differ, as after fine-tuning.')
