"""Gaussian noise, as causal tracing adds to a subject's embeddings."""

from typing import Self

import torch
from pydantic import NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor

import probekit as pk
from probekit_basics.edits.patching import reference_sample
from probekit_basics.positions import prompt_positions

_AT_ONCE = 64


class Noise(pk.Edit):
    """Add independent Gaussian noise to each activation.

    An example gets the same noise in every cell of a seed, so a patch is measured against the very
    corruption that it repairs.
    """

    std: NonNegativeFloat | None = None
    """Its standard deviation, given outright."""
    deviations: NonNegativeFloat | None = None
    """In place of `std`: so many times the standard deviation of the site's own values, taken over
    all units at these positions and heads in the reference examples."""
    split: str = "train"
    """Where the reference examples come from. Undivided data serves as `train`."""
    sample: PositiveInt = 1024
    """At most this many reference examples, drawn by the seed."""

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if (self.std is None) == (self.deviations is None):
            raise ValueError("give one of `std` and `deviations`")
        return self

    def unused_options(self) -> dict[str, str]:
        if self.std is None:
            return {}
        return dict.fromkeys(("split", "sample"), "`std` needs no reference examples")

    def check(self, model: pk.Model, data: pk.Data) -> None:
        super().check(model, data)
        if self.deviations is not None:
            data.split(self.split)

    def fitted_on(self, data: pk.Data) -> list[pk.Split]:
        return []  # a standard deviation knows no label, and cannot flatter a result

    def build(self, model: pk.Model, data: pk.Data, generator: torch.Generator) -> dict[str, float]:
        if self.deviations is None:
            return {site.name: self.std or 0 for site in model.find_sites(self.site)}
        split = data.split(self.split)
        chosen = reference_sample(split, self.sample, generator)
        key = "noise", data, self.split, chosen, self.site, self.positions, self.heads
        spread = model.remember(key, lambda: self._spread(model, split.take(chosen)))
        return {site: self.deviations * std for site, std in spread.items()}

    def edit(self, x: Tensor, context: pk.Context) -> Tensor:
        noise = torch.randn(x.shape, generator=context.generator)
        return x + context.built[context.site] * noise.to(x.device)

    def _spread(self, model: pk.Model, examples: pk.Split) -> dict[str, float]:
        positions = None
        if model.prompt_ids(examples.take([0])) is not None:
            positions = prompt_positions(self.positions) or ("prompt",)
        moments: dict[str, Tensor] = {}
        for batch in examples.batches(_AT_ONCE):
            activations = model.activations(batch, self.site, positions=positions, pool=None)
            for site, x in activations.items():
                x = x if self.heads is None else x[:, :, list(self.heads)]
                if positions:  # without the zeros that fill the shorter rows
                    counts = map(len, model.find_positions(batch, positions))
                    x = torch.cat([row[:count] for row, count in zip(x, counts, strict=True)])
                x = x.cpu().double()
                sums = torch.stack([x.new_tensor(x.numel()), x.sum(), x.square().sum()])
                moments[site] = moments.get(site, 0) + sums
        return {
            site: float((squares / count - (total / count) ** 2).clamp(min=0).sqrt())
            for site, (count, total, squares) in moments.items()
        }
