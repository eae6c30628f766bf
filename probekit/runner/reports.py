"""The single numbers in the interventions' state, which is all of it that leaves the runner."""

from collections.abc import Mapping
from typing import Any

import torch

from probekit.hooks.states import States
from probekit.runner import passes
from probekit.runner.runner import Runner
from probekit.tokens.feed import Feed

Numbers = dict[str, dict[str, float]]
"""Of one row: by intervention and name, the values that are a single number."""


def numbers_in(states: States, rows: int) -> list[Numbers]:
    """For each row of the call."""
    numbers: list[Numbers] = [{} for _ in range(rows)]
    for owner, values in states.values.items():
        single = {name: x.tolist() for name, x in values.items() if x.ndim == 1}
        for index, of_row in enumerate(numbers[owner.rows or slice(None)]):
            of_row[owner.name] = {name: column[index] for name, column in single.items()}
    return numbers


def numbers_after(runner: Runner, feed: Feed, inputs: Mapping[str, Any]) -> list[Numbers]:
    """For each row, after a forward pass."""
    states, head = States(), passes.private_head(runner)
    if head is None or feed.main is None:
        runner.run(feed, inputs, states=states)
    else:  # one token's logits are the least that can be asked for
        slots = torch.zeros_like(feed.main.prompt[:, None])
        passes.logits_at(runner, head, feed, inputs, slots, states=states)
    return numbers_in(states, len(feed))
