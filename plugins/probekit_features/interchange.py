"""Distributed alignment search (Geiger et al., arXiv:2303.02536)."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor, nn

import probekit as pk
from probekit import kit
from probekit_basics.edits.patching import Patch
from probekit_basics.readouts.classifying import answer_classes
from probekit_basics.readouts.logits import answer_request
from probekit_features.removal import by_token, of_heads, refuse_patterns


class Subspace(nn.Module):
    def __init__(self, start: Tensor, chosen: Tensor) -> None:
        super().__init__()
        self.span = nn.Parameter(start)
        """`[width, rank]`. Only the space that its columns span matters."""
        self.chosen = nn.Buffer(chosen[:, None], persistent=False)
        """`[width, 1]`, false in the heads that are left alone."""

    @property
    def basis(self) -> Tensor:
        """Orthonormal columns."""
        basis: Tensor = torch.linalg.qr(self.span.float() * self.chosen).Q
        return basis


class Interchange(Patch):
    """Patch only a learned subspace: `h + (h_source - h) B Bᵀ`, with B orthonormal.

    A `train` stage learns B while the model stays frozen; give its objective the counterfactual
    answers. `model.added[id].basis` is B. A subspace can work through a path that the model never
    uses, so compare with an untrained B, a random model and arbitrary labels.
    """

    knobs: ClassVar = ("source", "source_positions", "values")

    rank: PositiveInt
    """How many dimensions the subspace has."""
    _sample: tuple[Any, ...] = ()
    """An input that shows how wide the site is, where there is no data."""

    @model_validator(mode="after")
    def _take_sample(self) -> Self:
        self._sample = self.source[:1] if isinstance(self.source, tuple) else ()
        return self

    def check(self, model: pk.Model, data: pk.Data) -> None:
        super().check(model, data)
        if len(model.find_sites(kit.not_added(self.site))) > 1:
            raise pk.InputError("interchange learns a subspace of one site. Write one for each.")

    def build(self, model: pk.Model, data: pk.Data, generator: torch.Generator) -> Subspace:
        refuse_patterns(self, model)
        example: pk.Split | tuple[Any, ...]
        if data.splits:
            example = next(iter(data.splits.values())).take([0])
        elif self._sample:
            example = self._sample
        else:
            raise pk.InputError("interchange needs `data`, to see how wide its site is.")
        [x, *others] = model.activations(example, self.site).values()
        chosen = of_heads(x.shape[1:], self.heads)
        if others or self.rank > chosen.sum():
            raise pk.InputError(
                f"interchange needs one site, and a `rank` of at most its width, {int(chosen.sum())}."
            )
        start = torch.linalg.qr(torch.randn(len(chosen), self.rank, generator=generator)).Q
        return Subspace(start.contiguous(), chosen)

    def attach(self, hooks: pk.Hooks) -> None:
        super().attach(hooks)
        hooks.freeze(hooks.model.module.parameters())

    def edit(self, x: Tensor, context: pk.Context) -> Tensor:
        here, there = by_token(x, context), by_token(super().edit(x, context), context)
        with torch.autocast(x.device.type, enabled=False):
            basis = context.built.basis
            return (here + (there - here) @ basis @ basis.T).view_as(x)


class InterchangeAccuracy(pk.Answering, pk.Readout):
    """1 where the model's likeliest output is the counterfactual answer, and else 0.

    Every token of a longer answer must be the likeliest.
    """

    metrics: ClassVar = ("interchange_accuracy",)
    metric_definitions: ClassVar = {
        "interchange_accuracy": (
            "1 where the model's likeliest output is the counterfactual answer, and else 0."
        ),
    }

    answer: str = "answer"
    """The column of what the output should be under the interchange: texts, tokens or classes."""

    def answer_columns(self) -> Sequence[kit.Answers]:
        return [self.answers_in(self.answer, eos=False)]

    def request(self, model: pk.Model) -> pk.Request:
        return pk.Request() if _classifies(model) else answer_request(self.answer_columns()[0])

    def score_tokens(self, reading: pk.Reading) -> Tensor:
        return reading.logits.argmax(2)

    def read(self, reading: pk.Reading) -> Iterator[pk.Row]:
        wanted, chosen = reading.labels, reading.token_scores
        assert chosen is not None
        if _classifies(reading.model):
            numbers = answer_classes(reading.model, reading.examples, self.answer_columns()[0])
            wanted = numbers.to(chosen)[:, None]
        right = ((chosen == wanted) | (wanted < 0)).all(1)
        yield {"metric": "interchange_accuracy", "value": right}


def _classifies(model: pk.Model) -> bool:
    reads_tokens = any(isinstance(part, nn.Embedding) for part in model.module.modules())
    return model.traits.classes is not None or not reads_tokens
