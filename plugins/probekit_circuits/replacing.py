"""What takes the place of a part's own value: that on the source, zeros, or its mean."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor

import probekit as pk
from probekit import kit
from probekit_basics.edits.patching import Ablate
from probekit_circuits.pairs import Paired

Means = dict[bool, dict[str, Tensor]]
"""As `ablate` builds them: by `context.trimmed`, then by site."""
_Positions = Sequence[kit.Position] | None


class Replacing(Paired):
    source: str | tuple[Any, ...] | None = None  # type: ignore[assignment]
    """The column of corrupted inputs, each as long as its text. In Python also a list. With
    `method: mean`, the column that the reference examples are read from, and not their text."""
    method: Literal["zero", "mean"] | None = None
    """In place of the values on `source`: zeros, or the mean that `ablate` takes."""
    split: str = "train"
    """Where the reference examples of a mean come from. Undivided data serves as `train`."""
    sample: PositiveInt = 1024
    """At most this many reference examples, drawn by the seed."""

    @model_validator(mode="after")
    def _one_replacement(self) -> Self:
        if self.method is None and self.source is None:
            raise ValueError("give `source`, or in its place `method: zero` or `method: mean`")
        if self.method == "zero" and self.source is not None:
            raise ValueError("give `source` or `method: zero`, not both")
        if self.method == "mean" and isinstance(self.source, tuple):
            raise ValueError("with `method: mean`, `source` names a column of the data")
        return self

    def unused_options(self) -> dict[str, str]:
        if self.method == "mean":
            return {}
        return dict.fromkeys(("split", "sample"), "only `method: mean` has reference examples")

    def check_pairs(self, model: pk.Model, examples: pk.Split) -> None:
        if self.method is None:
            super().check_pairs(model, examples)

    def with_sources(self, splits: Sequence[pk.Split]) -> list[pk.Split]:
        """Scores depend on both prompts of a pair."""
        if self.method or self.source is None:
            return list(splits)
        if isinstance(self.source, str):
            return [*splits, *(split.reading(self.source) for split in splits)]
        return [*splits, pk.Model.examples_of(self.source)]

    def ablation(self, sites: Sequence[str], positions: _Positions = None) -> Ablate:
        options = self.model_dump(include={"method", "source", "split", "sample"})
        return Ablate(site=tuple(sites), positions=tuple(positions or ("all",)), **options)

    def means(
        self,
        model: pk.Model,
        data: pk.Data,
        generator: torch.Generator,
        sites: Sequence[str],
        positions: _Positions = None,
    ) -> Means | None:
        """Those of the unedited model. None unless `method` is `mean`."""
        if self.method != "mean":
            return None
        with model.unedited():
            means: Means = self.ablation(sites, positions).build(model, data, generator)
        return means


class AblatePrompt(pk.Edit):
    """`ablate` with means that are given, in the prompt only, as a patch from a source is."""

    means: Any
    """None stands for zeros."""
    unit: int | None = None
    """Change only this index of the last axis."""

    def edit(self, x: Tensor, context: pk.Context) -> Tensor:
        values = torch.zeros_like(x)
        if self.means is not None:
            values = self.means[context.trimmed][context.site].to(x).expand_as(x)
        if self.unit is not None:
            values = values.where(torch.arange(x.shape[-1], device=x.device) == self.unit, x)
        return (
            context.where(context.chosen("prompt"), values, x) if context.has_positions else values
        )
