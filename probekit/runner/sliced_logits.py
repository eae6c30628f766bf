"""The logits of a long prompt, a few positions at a time.

The pass keeps what the unembedding reads, which is far smaller than what it gives. Where the model
does more to its logits, as in a soft cap, a pass over one token does that to each slice.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from probekit.adapters.shortcuts import Head
from probekit.ground.changes import override
from probekit.runner import passes
from probekit.runner.budget import LOGITS_A_TOKEN
from probekit.runner.runner import Runner
from probekit.tokens.feed import Feed, unpadded
from probekit.tokens.positions import Tokens, take


def positions_at_once(runner: Runner, head: Head, slots: Tensor) -> int:
    """How many of `slots` `[batch, n]` may have their logits at one time.

    It is n where slices cannot be taken. With gradients a slice is computed again in the backward
    pass, which only a stage's probes pay for, and only if the head is the last thing in the model.
    """
    for_gradients = _may_be_last(runner, head) and runner.budget.limit is not None
    if "forward" in vars(head.module) or (torch.is_grad_enabled() and not for_gradients):
        return slots.shape[1]
    price = len(slots) * head.module.out_features / LOGITS_A_TOKEN
    return max(1, min(slots.shape[1], int(runner.budget.tokens() / price)))


def _may_be_last(runner: Runner, head: Head) -> bool:
    return head.by_columns and not runner.adapter.logit_caps()


class SlicedLogits:
    """Making one makes the pass. Take the slices while the same interventions are attached."""

    def __init__(
        self,
        runner: Runner,
        head: Head,
        feed: Feed,
        inputs: Mapping[str, Any],
        slots: Tensor,
        **options: Any,
    ) -> None:
        self._runner, self._head, self._feed, self._inputs = runner, head, feed, inputs
        first: list[Tensor] = []

        def keep(whole: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            assert feed.main is not None
            self._states = take(x, slots + x.shape[1] - feed.main.width)  # after any soft tokens
            first.append(whole(self._states[:, :1]))
            return first[0].clone()

        with runner.manager.opened() as scope:
            runner.manager.change(scope, partial(override, head.module, "forward", keep))
            logits = runner.adapter.logits(runner.run(feed, inputs, tensors=[slots], **options))
        self._is_last = _may_be_last(runner, head) and torch.equal(logits, first[0].to(logits))

    def at(self, rows: slice, slots: slice) -> Tensor:
        """Float32 `[rows, slots, vocabulary]`."""
        states, head = self._states[rows, slots], self._head.module
        count = states.shape[:2].numel()
        self._runner.budget.note(count, count * head.out_features / LOGITS_A_TOKEN)
        coarse = passes.has_coarse_weights(head)
        logits = passes.in_float32(head, states) if coarse else head.forward(states)
        if not self._is_last:
            logits = self._finished(logits, rows)
        passes.require_fine_enough(self._runner, logits)
        return logits.float()

    def _finished(self, logits: Tensor, rows: slice) -> Tensor:
        """What the model makes of this output of its head."""
        runner, feed = self._runner, self._feed

        def first(tokens: Tokens | None) -> Tokens | None:
            return None if tokens is None or tokens.ids is None else unpadded(tokens.ids[rows, :1])

        values = None if feed.values is None else feed.values[rows]
        short = replace(Feed(first(feed.main), first(feed.source)), values=values)
        given = partial(override, self._head.module, "forward", lambda _, x: logits)
        with runner.bare(), runner.leaving_no_trace(), runner.manager.opened() as scope:
            runner.manager.change(scope, given)
            return runner.adapter.logits(runner.run(short, self._inputs))
