"""Taking a direction, or a whole concept, out of the activations."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

import probekit as pk
from probekit import kit
from probekit_basics.edits.patching import reference_sample
from probekit_basics.edits.subspaces import orthonormal
from probekit_basics.edits.values import Vector, by_site, check_saved
from probekit_basics.positions import prompt_positions


class Project(pk.Edit):
    """Remove a direction: `x - (x · r) r`, with r of length 1. Several rows span a subspace to remove."""

    direction: Vector
    """Numbers, a tensor in Python, or an artifact: `{from: find.direction}` or `{path: FILE}`."""
    random: NonNegativeInt | None = None
    """The control: remove the random direction or subspace of this number instead."""

    def check(self, model: pk.Model, data: pk.Data) -> None:
        super().check(model, data)
        check_saved(self.direction, model)

    def build(self, model: pk.Model, data: pk.Data, generator: torch.Generator) -> Any:
        refuse_patterns(self, model)
        given = by_site(self.direction, model, self.site)
        if not all(vectors.any() for vectors in given.values()):
            raise pk.InputError("The direction of project is zero, so there is nothing to remove.")
        removed = given
        if self.random is not None:
            removed = _controls(given, kit.nth_draw(generator, self.random))
        return cache(partial(self._basis_at, given, removed))

    def edit(self, x: Tensor, context: pk.Context) -> Tensor:
        flat = by_token(x, context)
        basis: Tensor = context.built(context.site, x.shape[flat.ndim - 1 :], x.device)
        return (flat - flat @ basis.T @ basis).view_as(x)

    def _basis_at(
        self,
        given: Mapping[str, Tensor],
        removed: Mapping[str, Tensor],
        site: str,
        part: torch.Size,
        device: torch.device,
    ) -> Tensor:
        one_head = part == (1, *given[site].shape[-1:]) and given[site].ndim == 1
        if given[site].shape[-len(part) :] != part and not one_head:
            raise pk.InputError(
                f'The direction has the shape {list(given[site].shape)}, and "{site}" needs '
                f"{list(part)}. Was it found on another model, or at another kind of site?"
            )
        return self._basis(given[site], removed[site], part).to(device)

    def _basis(self, real: Tensor, removed: Tensor, part: torch.Size) -> Tensor:
        """Within the chosen heads. A control has as many dimensions as the real rows span."""
        chosen = of_heads(part, self.heads)
        real, removed = (v.reshape(-1, len(chosen)) * chosen.to(v.device) for v in (real, removed))
        if not real.any():
            raise pk.InputError("The direction of project is zero in the chosen `heads`.")
        basis = orthonormal(real)
        return basis if self.random is None else orthonormal(removed[: len(basis)])


def _controls(given: Mapping[str, Tensor], generator: torch.Generator) -> dict[str, Tensor]:
    """Sites that have equal directions get one and the same random one."""
    drawn: dict[str, Tensor] = {}
    for site, vectors in given.items():
        same = next((s for s in drawn if torch.equal(given[s].cpu(), vectors.cpu())), None)
        drawn[site] = drawn[same] if same else torch.randn(vectors.shape, generator=generator)
    return drawn


def of_heads(part: torch.Size, heads: Sequence[int] | None) -> Tensor:
    """For a token's tensor of the shape `part`, flattened: true at the entries of those heads."""
    if heads is None:
        return torch.ones(part.numel(), dtype=torch.bool)
    count = part[0]
    chosen = torch.tensor([head in heads or head - count in heads for head in range(count)])
    if len(part) < 2 or not all(-count <= head < count for head in heads):
        raise pk.InputError(f"A site of the shape {list(part)} lacks the `heads` {list(heads)}.")
    return chosen.repeat_interleave(part[1:].numel())


def refuse_patterns(edit: pk.Edit, model: pk.Model) -> None:
    if patterns := [site.name for site in model.find_sites(edit.site) if site.pattern]:
        raise pk.InputError(
            f'{edit.use} needs a vector for each token, and "{patterns[0]}" holds attention weights.'
        )


def by_token(x: Tensor, context: pk.Context) -> Tensor:
    """In float32, with one axis for all that belongs to a token, or to an input without tokens."""
    return x.float().flatten(2 if context.has_positions else 1)


class Erase(pk.Edit):
    """LEACE (Belrose et al., arXiv:2306.03819): the least change that makes the class means equal.

    No linear classifier can then do better than chance on the examples that it was fitted on. With
    several sites, each is fitted with the earlier ones in place.
    """

    label: str = "label"
    """The column of classes."""
    split: str = "train"
    """Where the examples to fit on come from. Undivided data serves as `train`."""
    pool: Literal["mean", "last", "each"] = "last"
    """What is fitted of an example's tokens at `positions`. Match it to how the concept is read."""
    sample: PositiveInt = 8192
    """At most this many examples, drawn by the seed."""

    def check(self, model: pk.Model, data: pk.Data) -> None:
        super().check(model, data)
        self._classes(data.split(self.split))

    def used_libraries(self) -> list[str]:
        return ["concept-erasure"]

    def fitted_on(self, data: pk.Data) -> list[pk.Split]:
        return [data.split(self.split)]

    def build(self, model: pk.Model, data: pk.Data, generator: torch.Generator) -> Any:
        refuse_patterns(self, model)
        split = data.split(self.split)
        examples = split.take(reference_sample(split, self.sample, generator))
        classes, erasers = self._classes(examples), dict[str, tuple[Tensor, ...]]()

        def so_far(x: Tensor, context: pk.Context) -> Tensor:
            return _erased(x, context, erasers)

        for site in [site.name for site in model.find_sites(self.site)]:
            where = {"site": list(erasers), "positions": self.positions, "heads": self.heads}
            earlier = [pk.intervention(so_far, **where)] if erasers else []
            with model.intervene(*earlier):
                x, repeats = self._read(model, examples, site)
            chosen = of_heads(x.shape[1:], self.heads)
            parts = _fitted(site, x.flatten(1), classes.repeat_interleave(repeats, 0), chosen)
            erasers[site] = tuple(part.float().to(model.device) for part in parts)
        return erasers

    def edit(self, x: Tensor, context: pk.Context) -> Tensor:
        return _erased(x, context, context.built)

    def _read(self, model: pk.Model, examples: pk.Split, site: str) -> tuple[Tensor, Tensor]:
        """The vectors to fit on, and how many each example gave."""
        positions = prompt_positions(self.positions)
        if self.pool != "each" or model.prompt_ids(examples.take([0])) is None:
            pool = "last" if self.pool == "each" else self.pool
            x = model.activations(examples, site, positions=positions, pool=pool)[site]
            return x, torch.ones(len(x), dtype=torch.long)
        x = model.activations(examples, site, positions=positions, pool=None)[site]
        counts = torch.tensor([*map(len, model.find_positions(examples, positions or "prompt"))])
        return x[torch.arange(x.shape[1]) < counts[:, None]], counts

    def _classes(self, examples: pk.Split) -> Tensor:
        labels = [str(label) for label in examples.column(self.label)]
        if len(names := sorted(set(labels))) < 2:
            raise pk.InputError(
                f'erase needs two classes, and "{self.label}" is always "{names[0]}".'
            )
        numbers = {name: number for number, name in enumerate(names)}
        return F.one_hot(torch.tensor([numbers[label] for label in labels]))


def _fitted(site: str, x: Tensor, classes: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, and the matrices that read and write the concept, in the `chosen` columns of `x`.

    The package drops directions by their covariance with a class, which is small for a rare class.
    Scaled classes make that a correlation, so that only rounding need be dropped.
    """
    from concept_erasure import LeaceEraser

    part, z = x[:, chosen].double(), classes[:, classes.any(0)].double()
    eraser = LeaceEraser.fit(part, z / z.mean(0).sqrt(), svd_tol=1e-6, constrain_cov_trace=False)
    left = z.T @ (eraser(part) - eraser.bias) / z.sum(0)[:, None]
    if not left.norm(dim=1).max() <= 1e-3 * part.norm(dim=1).mean():
        raise pk.InputError(
            f'At "{site}" no eraser makes the means of {z.shape[1]:,} classes equal. Fit it on more '
            "examples, or merge classes."
        )
    if z.shape[1] > part.shape[1]:
        pk.note(
            f'The {z.shape[1]:,} classes outnumber the units of "{site}", so erase may take all.'
        )
    mean = part.new_zeros(len(chosen))
    reading, writing = part.new_zeros(2, len(eraser.proj_right), len(chosen))
    mean[chosen], reading[:, chosen] = eraser.bias, eraser.proj_right
    writing[:, chosen] = eraser.proj_left.T
    return mean, reading, writing.T


def _erased(x: Tensor, context: pk.Context, erasers: Mapping[str, tuple[Tensor, ...]]) -> Tensor:
    mean, reading, writing = (part.to(x.device) for part in erasers[context.site])
    flat = by_token(x, context)
    return (flat - (flat - mean) @ reading.T @ writing.T).view_as(x)
