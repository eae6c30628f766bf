"""Tensors that are given as options, and how they line up with a site."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, Discriminator, Tag, WithJsonSchema
from torch import Tensor

import probekit as pk

__all__ = ["Vector", "by_site", "check_saved"]


def as_tensor(value: Any) -> Tensor:
    """In float32 or better. A tensor keeps its graph, so that a vector can be trained."""
    tensor = torch.as_tensor(value)
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _numbers(value: Any) -> Any:
    try:
        tensor = as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError("should be numbers, in lists of equal length") from None
    if not tensor.numel() or not tensor.isfinite().all():
        raise ValueError("should be one or more finite numbers")
    return value


Values = Annotated[Any, AfterValidator(_numbers), WithJsonSchema({"type": ["array", "number"]})]


def _kind(value: Any) -> str:
    return "artifact" if isinstance(value, Mapping | pk.ArtifactSource) else "numbers"


Vector = Annotated[
    Annotated[pk.ArtifactSource, Tag("artifact")] | Annotated[Values, Tag("numbers")],
    Discriminator(_kind),
]


def by_site(vector: Any, model: pk.Model, sites: Sequence[str]) -> dict[str, Tensor]:
    """The value of a `Vector` option at each site that the names reach."""
    names = [site.name for site in model.find_sites(sites)]
    if isinstance(vector, pk.ArtifactSource):
        return {site: as_tensor(x) for site, x in vector.by_site(model, names).items()}
    return dict.fromkeys(names, as_tensor(vector))


def check_saved(vector: Any, model: pk.Model) -> None:
    """Refuse a saved artifact that cannot serve, before any work."""
    if isinstance(vector, pk.ArtifactSource) and not vector.maker:
        vector.load(model)


def fitted(value: Tensor, x: Tensor, context: pk.Context, name: str) -> Tensor:
    """`value`, checked to stand for one token's (or one input's) part of `x`, the same for all."""
    part = x.shape[2 if context.has_positions else 1 :]
    while value.ndim > len(part) and len(value) == 1:
        value = value[0]
    sizes = zip(reversed(value.shape), reversed(part), strict=False)
    if value.ndim > len(part) or any(ours not in (1, theirs) for ours, theirs in sizes):
        raise pk.InputError(
            f'{name} has the shape {list(value.shape)}, and "{context.site}" needs {list(part)}.'
        )
    return value.to(x.device)
