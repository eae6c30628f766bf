"""For probes that read a language model's answer from its probabilities."""

from collections.abc import Sequence

from torch import Tensor

from probekit.model import Model, runner_of
from probekit.runner.continuations import probabilities


def continuation_probabilities(
    model: Model,
    prompts: Sequence[Sequence[int]],
    continuations: Sequence[Sequence[int]],
    batch_tokens: int | None = None,
) -> Tensor:
    """Float64 `[prompt, continuation]`, of a causal language model without any intervention.

    Both are token ids. A continuation gets 0 if its start already has less than one in a million.
    """
    return probabilities(runner_of(model), prompts, continuations, batch_tokens)
