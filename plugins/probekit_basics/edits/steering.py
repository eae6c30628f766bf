"""Adding a vector to activations, and the random directions that serve as its control."""

from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, NonNegativeInt, model_validator
from torch import Tensor

import probekit as pk
from probekit import kit
from probekit_basics.edits.values import Vector, by_site, check_saved, fitted

__all__ = ["Side", "examples_of"]

Side = Annotated[dict[str, str | bool] | pk.Many[str], Field(min_length=1)]


class Add(pk.Edit):
    """Add `strength` times a vector: a given one, or the mean of `toward` minus that of `away`."""

    strength: float = 1
    """What the vector is multiplied by. It may be negative."""
    vector: Vector | None = None
    """Numbers, a tensor in Python, or an artifact: `{from: find.direction}` or `{path: FILE}`. The
    file may also be anyone's .npy, .pt or .safetensors."""
    toward: Side | None = None
    """Texts; a column of the `train` split; or the values that pick examples from it:
    `{label: positive}`."""
    away: Side | None = None
    """The other side of the contrast, written like `toward`."""
    pool: Literal["mean", "last"] = "last"
    """Which of each text's tokens go into the means."""
    normalize: bool = False
    """Make the vector's length 1 first, so that `strength` is the length that is added."""
    random: NonNegativeInt | None = None
    """The control: add the random direction of this number instead, at the same length. At several
    sites the random vectors are as alike as the real ones."""

    @model_validator(mode="after")
    def _one_vector(self) -> Self:
        if (self.vector is None) != bool(self.toward) or bool(self.toward) != bool(self.away):
            raise ValueError("give either `vector`, or both `toward` and `away`")
        return self

    def unused_options(self) -> dict[str, str]:
        return {} if self.toward else {"pool": "the vector is given"}

    def check(self, model: pk.Model, data: pk.Data) -> None:
        super().check(model, data)
        check_saved(self.vector, model)
        for side in filter(None, (self.toward, self.away)):
            _examples(side, data)

    def build(
        self, model: pk.Model, data: pk.Data, generator: torch.Generator
    ) -> dict[str, Tensor]:
        if self.toward and self.away:
            toward, away = (self._means(side, model, data) for side in (self.toward, self.away))
            vectors = {site: toward[site] - away[site] for site in toward}
        else:
            vectors = by_site(self.vector, model, self.site)
        if self.random is not None:
            generator = kit.nth_draw(generator, self.random)
            vectors = _turned_at_random(vectors, generator, by_head=self.heads is not None)
        return {site: self._scaled(vector).to(model.device) for site, vector in vectors.items()}

    def fitted_on(self, data: pk.Data) -> list[pk.Split]:
        sides = [_examples(side, data) for side in (self.toward, self.away) if side]
        by_column = any(_is_column(side, data) for side in (self.toward, self.away) if side)
        return [*sides, data.split("train")] if by_column else sides

    @kit.tokenwise
    def edit(self, x: Tensor, context: pk.Context) -> Tensor:
        vector = fitted(context.built[context.site], x, context, "The vector of add")
        return x + self.strength * vector

    def _means(self, side: Any, model: pk.Model, data: pk.Data) -> dict[str, Tensor]:
        def measure() -> dict[str, Tensor]:
            pooled = model.activations(_examples(side, data), self.site, pool=self.pool)
            return {site: values.float().mean(0) for site, values in pooled.items()}

        return model.remember(("add", repr(side), self.site, self.pool, data), measure)

    def _scaled(self, vector: Tensor) -> Tensor:
        if not self.normalize:
            return vector
        # With `heads`, lengths are each head's own, since the other heads' parts are not added.
        axis = None if self.heads is None else -1
        length = torch.linalg.vector_norm(vector, dim=axis, keepdim=True)
        if not length.all():
            raise pk.InputError("The vector of add is zero, so it has no direction to normalize.")
        return vector / length


def _turned_at_random(
    vectors: dict[str, Tensor], generator: torch.Generator, by_head: bool
) -> dict[str, Tensor]:
    """The vectors after one random rotation, which keeps their lengths and the angles between them.
    So along the stream they add up as the real ones do."""
    turned = {}
    for shape in dict.fromkeys(vector.shape for vector in vectors.values()):
        sites = [site for site, vector in vectors.items() if vector.shape == shape]
        noise = [torch.randn(shape, generator=generator) for _ in sites]
        width = shape[-1] if by_head and shape else shape.numel()
        real, drawn = (
            torch.stack([part.cpu() for part in parts], -1).double().reshape(-1, width, len(sites))
            for parts in ([vectors[site] for site in sites], noise)
        )
        result = _basis(drawn) @ (_basis(real).mT @ real)  # [head, width, site]
        for site, vector in zip(sites, result.unbind(-1), strict=True):
            turned[site] = vector.reshape(shape).to(vectors[site])
    return turned


def _basis(columns: Tensor) -> Tensor:
    """Orthonormal columns, by Gram and Schmidt's order and signs."""
    basis, triangle = torch.linalg.qr(columns.detach())
    return basis * torch.where(triangle.diagonal(dim1=-2, dim2=-1) < 0, -1, 1)[..., None, :]


def _is_column(side: Any, data: pk.Data) -> bool:
    one_word = not isinstance(side, dict) and len(side) == 1
    return one_word and any(split.has(side[0]) for split in data.splits.values())


def _examples(side: Any, data: pk.Data) -> pk.Split:
    if _is_column(side, data):
        pk.note(f'add reads the column "{side[0]}" of the data, and not that word as a text.')
    elif not isinstance(side, dict):
        return pk.Examples(side)
    return examples_of(side, data.split("train"))


def examples_of(side: dict[str, str | bool] | tuple[str, ...], split: pk.Split) -> pk.Split:
    """One side of a contrast: a column of the split, or its examples with some values."""
    if not isinstance(side, dict):
        return pk.Examples(side) if len(side) > 1 else split.reading(side[0])
    for column, wanted in side.items():
        values = [str(value) for value in split.column(column)]
        if str(wanted) not in values:
            hint = kit.suggest(wanted, values)
            raise pk.InputError(f'No example of the split has "{wanted}" in "{column}". {hint}')
        split = split.take(index for index, value in enumerate(values) if value == str(wanted))
    return split
