"""The usual objective and optimizers."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, model_validator
from torch import Tensor, nn

import probekit as pk
from probekit import kit
from probekit_basics.readouts.logits import nothing_to_score

__all__ = ["NextToken"]


class NextToken(pk.Answering, pk.Objective):
    """Cross-entropy of each next token, averaged over the batch's tokens, in float32.

    In the data `outputs`, only the generated tokens are scored.
    """

    target: str | None = None
    """A column of answers that follow the prompts. Then only they are scored."""
    eos: bool = False
    """End each target with EOS, so that a causal model learns to stop."""

    @model_validator(mode="after")
    def _ends_a_target(self) -> Self:
        if self.eos and not self.target:
            raise ValueError("`eos` ends each target, so it needs `target`")
        return self

    def answer_columns(self) -> Sequence[kit.Answers]:
        return [self.answers_in(self.target, eos=self.eos or None)] if self.target else []

    def count_terms(self, cell: pk.Cell, batch: pk.Split) -> float:
        if self.target:
            rows = cell.model.find_answers(batch, self.answer_columns()[0])
            return sum(len(row.answers[0]) for row in rows)
        if isinstance(batch, kit.TokenRows):
            return len(batch) * batch.length
        if outputs := batch.generated_ids():
            return sum(map(len, outputs))
        return sum(len(ids) - 1 for ids in cell.model.prompt_ids(batch) or ())

    def loss(self, cell: pk.Cell, batch: pk.Split) -> Tensor:
        feed = cell.model.feed(batch, target=next(iter(self.answer_columns()), None))
        if feed.labels is None or not cell.model.traits.causal:
            raise pk.InputError("next_token needs a model that predicts next tokens.")
        outputs = None if self.target else batch.generated_ids()
        if cell.model.traits.encoder_decoder and not self.target and not outputs:
            raise pk.InputError("With an encoder and a decoder, next_token needs `target`.")
        if not self.target and not outputs and feed.labels.shape[1] < 2:
            raise nothing_to_score(batch, 0)
        logits = cell.model.logits(feed, **cell.inputs)
        if logits.shape[:-1] != feed.labels.shape:
            raise pk.InputError(
                f"next_token needs logits for every position, and for {list(feed.labels.shape)} "
                f"tokens this model returns {list(logits.shape)}. Have its forward() return "
                "[batch, position, vocabulary], also when it is given no targets."
            )
        # Of outputs that are all empty, a mean would be NaN.
        mean = "sum" if outputs and not any(outputs) else "mean"
        return F.cross_entropy(logits.flatten(0, 1).float(), feed.labels.flatten(), reduction=mean)


class Minimise(pk.Objective):
    """The mean of a metric over the batch, such as `kl`, or a readout of your own."""

    metric: pk.Metric
    """A readout that gives one number for each example."""

    def loss(self, cell: pk.Cell, batch: pk.Split) -> Tensor:
        return self.metric(cell.model, batch, **cell.inputs).float().mean()


class Maximise(Minimise):
    """Minus the mean of a metric over the batch, such as `logit_diff`."""

    def loss(self, cell: pk.Cell, batch: pk.Split) -> Tensor:
        return -super().loss(cell, batch)


class AdamW(pk.Optimizer):
    """Adam with decoupled weight decay: `torch.optim.AdamW(fused=True)`."""

    betas: tuple[NonNegativeFloat, NonNegativeFloat] = (0.9, 0.999)
    """The decay rates of the moving averages of the gradient and of its square."""
    eps: NonNegativeFloat = 1e-8
    """Added to the denominator of each step."""
    weight_decay: NonNegativeFloat = 0.01
    """Each step shrinks the weights by this times the learning rate."""
    decay: pk.Many[str] | None = None
    """Patterns: only the matrices among these parameters decay. Default: every parameter."""

    def create(self, parameters: Mapping[str, nn.Parameter]) -> torch.optim.Optimizer:
        for pattern in self.decay or ():
            if not self.optional and not any(kit.covers(name, [pattern]) for name in parameters):
                raise pk.InputError(
                    f'The pattern "{pattern}" in `decay` of adamw matches none of its parameters. '
                    f"{kit.suggest(pattern, parameters)} If only some arms or steps have them, give "
                    "`optional: true`."
                )
        groups: list[dict[str, Any]] = [{"params": []}, {"params": [], "weight_decay": 0}]
        for name, parameter in parameters.items():
            decays = self.decay is None or (parameter.ndim > 1 and kit.covers(name, self.decay))
            groups[0 if decays else 1]["params"].append(parameter)
        return torch.optim.AdamW(
            groups, self.lr, self.betas, self.eps, self.weight_decay, fused=True
        )


class SGD(pk.Optimizer):
    """Stochastic gradient descent."""

    momentum: NonNegativeFloat = 0
    """The share of the last step that is carried into the next."""
    weight_decay: NonNegativeFloat = 0
    """This times each weight is added to its gradient."""

    def create(self, parameters: Mapping[str, nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.SGD(
            parameters.values(), self.lr, self.momentum, weight_decay=self.weight_decay
        )
