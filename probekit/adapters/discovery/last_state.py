"""The last hidden state that a model has for each token."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from probekit.adapters.discovery.attention import projections
from probekit.adapters.discovery.trial import Trace, Trial, Value
from probekit.tokens.containers import tensors_in

_FEW = 2
"""So many scores for each token may be returned apart, as a value or the ends of an answer are."""


def find_last_state(
    trial: Trial,
    trace: Trace,
    tokens: tuple[int, ...],
    vocabulary: int | None,
    body: nn.Module | None,
) -> str | None:
    """The name of its site: the output of `body`, or the input of the layer that gives the logits,
    or without such a layer the last output that is no scores. `tokens` is the shape of the ids."""

    def by_token(value: Value) -> bool:
        return value.floats and value.shape[:-1] in (tokens, tokens[::-1])

    outputs = [x for x in tensors_in(trace.output) if 0 < x.ndim <= 3]
    outputs += [x.mT for x in outputs if x.ndim == 3]  # as torch's losses want them
    ran = trace.once(module for module in trial.paths if module is not trial.root)
    if body is not None and body in ran and by_token(trace[body].y):
        return trial.paths[body]
    head = _head(trace, ran, outputs, vocabulary)
    if head is not None and by_token(trace[head].x):
        return f"{trial.paths[head]}:input"
    for module in sorted(ran, key=lambda module: -trace[module].end):
        state = trace[module].y
        if not by_token(state) or state.shape[-1] == 1:  # such as the weights of a pooling
            continue
        if head is not None and trace[module].end > trace[head].start:
            continue
        if not (state.shape[-1] == vocabulary and _is_returned(state, outputs)):
            return trial.paths[module]
    return None


def _head(
    trace: Trace, ran: Sequence[nn.Module], outputs: Sequence[Tensor], vocabulary: int | None
) -> nn.Module | None:
    """The unembedding, even if another head runs after it, or else a last layer that gives scores."""
    layers = [layer for layer in projections(ran) if trace[layer].x.shape and trace[layer].y.shape]
    for layer in reversed(layers):
        scores = trace[layer].y
        if vocabulary and scores.shape[-1] >= max(vocabulary, 8) and _is_returned(scores, outputs):
            return layer
    if not layers:
        return None
    last = layers[-1]
    width = trace[last].y.shape[-1]
    if any(trace[layer].x.shape[-1] == width for layer in layers):  # it may be that of a state
        later = (module for module in ran if trace[module].start > trace[last].end)
        is_normed = any(list(module.parameters()) for module in later)
        return last if _is_returned(trace[last].y, outputs) and not is_normed else None
    # A model may pick or pool the scores of its tokens.
    return last if width <= _FEW or any(x.shape[-1] == width for x in outputs) else None


def _is_returned(scores: Value, outputs: Sequence[Tensor]) -> bool:
    """A cap, a temperature, a softmax, a transposition or a choice of positions may lie between."""
    if scores.data is None:
        return False
    ours = scores.data.flatten(0, -2)
    for output in outputs:
        if output.ndim < 2 or output.shape[-1] != ours.shape[-1]:
            continue
        theirs = output.flatten(0, -2).cpu()
        if torch.equal(*(x.argmax(-1).sort().values for x in (ours, theirs))):
            return True
        best, picked = (x.topk(min(4, x.shape[-1])).indices for x in (ours, theirs))
        if len(theirs) < len(ours) and (picked[:, None] == best).all(2).any(1).all():
            return True
    return False
