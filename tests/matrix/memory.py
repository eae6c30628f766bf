"""Watching the size of every measuring pass, and a device with little room."""

from contextlib import contextmanager

import pytest
import torch

from probekit.runner import sliced_logits
from probekit.runner.runner import Runner

FEW = 20
"""Tokens: two of the matrix's longest texts."""


@contextmanager
def passes_of_at_most(tokens, error):
    """A larger pass raises `error`, unless it has one row or is a step of training."""
    run = Runner.run

    def watched(runner, feed, *args, **options):
        trains = runner.manager.calls.step and torch.is_grad_enabled()
        size = len(feed) * max(s.mask.shape[1] - s.past for s in feed.streams.values())
        if size > tokens and len(feed) > 1 and not trains:
            raise error(f"a pass took in {size} tokens, where {tokens} is the most")
        return run(runner, feed, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runner, "run", watched)
        # So the tiny vocabulary counts as a large one, whose logits come in slices.
        patch.setattr(sliced_logits, "LOGITS_A_TOKEN", 8)
        yield
