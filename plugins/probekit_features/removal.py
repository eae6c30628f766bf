"""Taking a direction, or a whole concept, out of the activations."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

import probekit as pk
from probekit_basics.patching import prompt_positions, reference_sample
from probekit_basics.values import Vector, by_site, check_saved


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
        given = by_site(self.direction, model, self.site)
        if self.random is not None:  # sites that share a direction share its control
            generator.manual_seed(generator.initial_seed() + self.random)
            shapes = {id(each): each.shape for each in given.values()}
            drawn = {key: torch.randn(shape, generator=generator) for key, shape in shapes.items()}
            given = {site: drawn[id(each)] for site, each in given.items()}
        if not all(each.any() for each in given.values()):
            raise pk.InputError("The direction of project is zero, so there is nothing to remove.")
        return given, {}

    def edit(self, x: Tensor, context: pk.Context) -> Tensor:
        (given, bases), site = context.built, context.site
        flat = by_token(x, context)
        if site not in bases:
            vectors, part = given[site], x.shape[flat.ndim - 1 :]
            if vectors.shape[-len(part) :] != part:
                raise pk.InputError(
                    f'The direction has the shape {list(vectors.shape)}, and "{site}" needs '
                    f"{list(part)}. Was it found on another model, or at another kind of site?"
                )
            bases[site] = _orthonormal(vectors.reshape(-1, flat.shape[-1])).to(x.device)
        return (flat - flat @ bases[site].T @ bases[site]).view_as(x)


def _orthonormal(rows: Tensor) -> Tensor:
    if len(rows) == 1:  # this way keeps the graph, so that a direction can be trained
        return F.normalize(rows.float())
    _, sizes, basis = torch.linalg.svd(F.normalize(rows.cpu().double()), full_matrices=False)
    found: Tensor = basis[sizes > 1e-6 * sizes[0]].float()
    return found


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
        fitted = data.split(self.split)
        self._classes(fitted)
        inputs = {repr(model.input_of(each)) for each in fitted}
        if shared := sum(repr(model.input_of(each)) in inputs for each in data.split()):
            pk.note(
                f"erase is fitted on {shared:,} of the rows that are measured, which flatters it."
            )

    def build(self, model: pk.Model, data: pk.Data, generator: torch.Generator) -> Any:
        from concept_erasure import LeaceEraser

        split = data.split(self.split)
        examples = split.take(reference_sample(split, self.sample, generator))
        classes, erasers = self._classes(examples), dict[str, tuple[Tensor, ...]]()

        def so_far(x: Tensor, context: pk.Context) -> Tensor:
            return _erased(x, context, erasers)

        for site in (each.name for each in model.find_sites(self.site)):
            where = {"site": list(erasers), "positions": self.positions, "heads": self.heads}
            with model.intervene(*[pk.intervention(so_far, **where)] if erasers else []):
                x, repeats = self._read(model, examples, site)
            z = classes.repeat_interleave(repeats, 0)
            eraser = LeaceEraser.fit(x.flatten(1).double(), z.double())
            parts = eraser.bias, eraser.proj_right, eraser.proj_left
            erasers[site] = tuple(each.float().to(model.device) for each in parts)
        return erasers

    def edit(self, x: Tensor, context: pk.Context) -> Tensor:
        return _erased(x, context, context.built)

    def _read(self, model: pk.Model, examples: pk.Split, site: str) -> tuple[Tensor, Tensor]:
        """The vectors to fit on, and how many each example gave."""
        positions = prompt_positions(self.positions)
        if self.pool != "each" or model.reader.prompts(examples.take([0])) is None:
            pool = "last" if self.pool == "each" else self.pool
            x = model.activations(examples, site, positions=positions, pool=pool)[site]
            return x, torch.ones(len(x), dtype=torch.long)
        x = model.activations(examples, site, positions=positions, pool=None)[site]
        counts = torch.tensor([*map(len, model.find_positions(examples, positions or "prompt"))])
        return x[torch.arange(x.shape[1]) < counts[:, None]], counts

    def _classes(self, examples: pk.Split) -> Tensor:
        labels = [str(each) for each in examples.column(self.label)]
        if len(names := sorted(set(labels))) < 2:
            raise pk.InputError(
                f'erase needs two classes, and "{self.label}" is always "{names[0]}".'
            )
        return F.one_hot(torch.tensor([*map(names.index, labels)]))


def _erased(x: Tensor, context: pk.Context, erasers: Mapping[str, tuple[Tensor, ...]]) -> Tensor:
    (mean, reading, writing), flat = erasers[context.site], by_token(x, context)
    return (flat - (flat - mean) @ reading.T @ writing.T).view_as(x)
