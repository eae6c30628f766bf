"""Replacing activations: by those of a paired input, of a random one, their mean, or zero."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor

import probekit as pk
from probekit_basics.values import Values, as_tensor, fitted


class Patch(pk.Edit):
    """Copy activations from the unedited run on `source` into the run on the input.

    To denoise, the model reads the corrupt text and `source` is the clean one; to noise, the other
    way round. Only the prompt is patched, never the tokens generated after it. A pair may differ in
    length only if `positions` all count from the start, or all from the end.
    """

    source: str | tuple[Any, ...] | None = None
    """The column of paired inputs. In Python also a list: one for each input, or one for all."""
    values: Values | None = None
    """Given activations in place of `source`: one token's for all, or a capture of the site."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.source is None) == (self.values is None):
            raise ValueError("give one of `source` and `values`")
        if self.source is not None and {"generated", "prefix"} & set(self.positions):
            raise ValueError("`source` has activations only for the positions of the prompt")
        return self

    def edit(self, x: Tensor, context: pk.Context) -> Tensor:
        if self.source is None:
            return self._given(x, context)
        if not context.has_positions:
            return context.donor(self._sources(context))[0]
        values, lengths = context.donor(self._sources(context), _alignment(self.positions))
        self._require_pairing(lengths.tolist(), context.prompt_lengths.tolist(), context)
        numbers = context.positions
        return context.where(
            (numbers >= 0) & (numbers < context.prompt_lengths[:, None]), values, x
        )

    def _sources(self, context: pk.Context) -> list[Any]:
        if not isinstance(self.source, str):
            return context.pair(self.source or ())
        if context.examples is None:
            raise pk.InputError(
                f'patch reads the column "{self.source}", and the model was given no examples. '
                "Give `source` a list of texts, or call the model on pk.Examples."
            )
        return context.examples.column(self.source)

    def _require_pairing(self, theirs: list[int], ours: list[int], context: pk.Context) -> None:
        numbers = [p for p in self.positions if isinstance(p, int)]
        one_end = len(numbers) == len(self.positions) and len({p < 0 for p in numbers}) == 1
        for row, lengths in enumerate(zip(theirs, ours, strict=True)):
            outside = [p for p in numbers if not -min(lengths) <= p < min(lengths)]
            if outside or (lengths[0] != lengths[1] and not one_end):
                examples = context.examples
                name = f"input {row}" if examples is None else f"example {examples[row]['id']}"
                problem = (
                    f"so position {outside[0]} is not in both."
                    if outside
                    else "so it is unclear which tokens pair up. Make them equal, or give "
                    "`positions` that all count from the start or all from the end."
                )
                raise pk.InputError(
                    f"patch: {name} has {lengths[1]} tokens and its source {lengths[0]}, {problem}"
                )

    def _given(self, x: Tensor, context: pk.Context) -> Tensor:
        if (captured := context.line_up(self.values, x)) is not None:
            return captured
        values = as_tensor(self.values).to(x.device)
        if values.ndim < x.ndim:
            return fitted(values, x, context, "`values`").expand_as(x)
        values = torch.stack(context.pair(values))
        if any(ours not in (1, theirs) for ours, theirs in zip(values.shape, x.shape, strict=True)):
            raise pk.InputError(
                f'`values` has the shape {list(values.shape)}, and "{context.site}" {list(x.shape)}.'
            )
        if context.has_positions and values.shape[1] > 1 and not context.mask.all():
            raise pk.InputError(
                "`values` holds whole sequences, and this batch is padded, so its tokens may not "
                "line up. Give `source`, a capture as it came, or values for one position."
            )
        return values.expand_as(x)


class Ablate(pk.Edit):
    """Replace activations with zeros, their mean, or those of another example.

    `mean` averages each reference example over the ablated positions of its prompt, and then the
    examples. `resample` draws another example for each input; tokens pair up from the end if all
    `positions` are negative, else from the start, and past that example's end its last one serves.
    In a decoder, the reference examples have only the start token.
    """

    method: Literal["zero", "mean", "resample"] = "zero"
    split: str = "train"
    """Where the reference examples come from. Undivided data serves as `train`."""
    source: str | None = None
    """Read this column of the reference examples, and not their text."""
    sample: PositiveInt = 1024
    """At most this many reference examples, drawn by the seed."""

    def check(self, model: pk.Model, data: pk.Data) -> None:
        super().check(model, data)
        if self.method != "zero":
            self._inputs(data.split(self.split).take([0]))

    def build(self, model: pk.Model, data: pk.Data, generator: torch.Generator) -> Any:
        if self.method == "zero":
            return None
        split = data.split(self.split)
        drawn = torch.randperm(len(split), generator=generator)[: self.sample]
        chosen = tuple(sorted(drawn.tolist()))
        if self.method == "resample":
            inputs = [model.input_of(each) for each in self._inputs(split.take(chosen))]
            return model.reader.prompts(inputs) or inputs
        known = [p for p in self.positions if p not in ("generated", "prefix", "all")]
        positions = tuple(known) if len(known) == len(self.positions) else None

        def means() -> dict[str, Tensor]:
            inputs = self._inputs(split.take(chosen))
            found = model.activations(inputs, self.site, positions=positions, pool="mean")
            return {site: each.float().mean(0).to(model.device) for site, each in found.items()}

        key = "ablate", data, self.split, chosen, self.source, self.site, positions
        return model.remember(key, means)

    def edit(self, x: Tensor, context: pk.Context) -> Tensor:
        if self.method == "zero":
            return torch.zeros_like(x)
        if self.method == "mean":
            return context.built[context.site].expand_as(x)
        pairs = zip(context.inputs, context.seeds, strict=True)
        drawn = [_another(context.built, own, seed) for own, seed in pairs]
        return context.donor(drawn, _alignment(self.positions))[0]

    def _inputs(self, split: pk.Split) -> pk.Split:
        if self.source is None:
            return split
        values = split.column(self.source)
        first = values[0]
        key = "text" if isinstance(first, str) else "ids" if isinstance(first, list) else "input"
        return pk.Examples({key: value} for value in values)


def _alignment(positions: Sequence[pk.Position]) -> Literal["start", "end"]:
    return "end" if all(isinstance(p, int) and p < 0 for p in positions) else "start"


def _another(pool: Sequence[Any], own: Any, seed: int) -> Any:
    """A random member that is not the row's own input, which would ablate nothing."""
    for index in torch.randperm(len(pool), generator=torch.Generator().manual_seed(seed)):
        other = pool[index]
        if own is None or not np.array_equal(own, other):
            return other
    raise pk.InputError(
        "To resample, ablate needs a reference example that differs from the input."
    )
