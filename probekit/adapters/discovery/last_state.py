"""The last hidden state that a model has for each token."""

import torch

from probekit.adapters.discovery.attention import projections
from probekit.adapters.discovery.trial import Trace, Trial, Value
from probekit.tokens.containers import first_tensor


def find_last_state(
    trial: Trial, trace: Trace, tokens: tuple[int, ...], vocabulary: int | None
) -> str | None:
    """The name of its site: the input of the layer that gives the logits, or without such a layer
    the last output that is no logits. `tokens` is the shape of the ids in `trace`."""

    def by_token(value: Value) -> bool:
        return value.floats and value.shape[:-1] in (tokens, tokens[::-1])

    if (output := first_tensor(trace.output)) is None:
        return None
    ran = trace.once(module for module in trial.paths if module is not trial.root)
    for head in projections(ran)[-1:]:
        if by_token(trace[head].x) and _ranks_alike(trace[head].y, output):
            return f"{trial.paths[head]}:input"
    for module in sorted(ran, key=lambda module: -trace[module].end):
        state = trace[module].y
        if by_token(state) and not (state.shape[-1] == vocabulary and _ranks_alike(state, output)):
            return trial.paths[module]
    return None


def _ranks_alike(scores: Value, output: torch.Tensor) -> bool:
    """A cap, a temperature, a softmax or a transposition may stand between the two."""
    if scores.data is None or scores.shape[-1] != output.shape[-1]:
        return False
    ours, theirs = (x.argmax(-1).flatten().sort().values.cpu() for x in (scores.data, output))
    return torch.equal(ours, theirs)
