"""What the methods share: each input has a `source`, its corrupted twin."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import probekit as pk


class Attached(pk.Intervention):
    """Hooks that a probe holds for its own passes."""

    fill: Callable[[pk.Hooks], object]

    def attach(self, hooks: pk.Hooks) -> None:
        self.fill(hooks)


class Paired(pk.Options):
    source: str | tuple[Any, ...]
    """The column of corrupted twins, each as long as its text. In Python also a list."""

    def check_pairs(self, model: pk.Model, examples: pk.Split) -> None:
        if isinstance(column := self.source, str):
            sides = model.remember(
                ("twins", examples, column),
                lambda: [
                    model.reader.prompts(e) or [] for e in (examples, examples.reading(column))
                ],
            )
            for index, (ours, theirs) in enumerate(zip(*sides, strict=True)):
                _require_equal(examples.describe(index), len(ours), len(theirs))

    def on_source(self, context: pk.Context) -> Tensor:
        """The site's value when the unedited model reads the sources."""
        examples = context.examples
        if not isinstance(self.source, str):
            sources = context.pair(self.source)
        elif examples is None:
            raise pk.InputError(
                f'`source` names the column "{self.source}", and the model was given no examples. '
                "Give `source` a list of texts, or call the model on mappings."
            )
        else:
            sources = examples.column(self.source)
        values, lengths = context.donor(sources)
        sides = (pk.on_host(each).tolist() for each in (context.prompt_lengths, lengths))
        for row, (ours, theirs) in enumerate(zip(*sides, strict=True)):
            if ours != theirs:
                _require_equal(examples.describe(row) if examples else f"input {row}", ours, theirs)
        return values


def _require_equal(name: str, ours: int, theirs: int) -> None:
    if ours != theirs:
        raise pk.InputError(
            f"{name} has {ours} tokens and its source {theirs}, so it is unclear which tokens pair "
            "up. Make them equally long, or leave the row out."
        )


def check_metric(metric: pk.Metric, cell: pk.Cell, at_the_text: bool) -> None:
    """`at_the_text`: the gradient is taken on the text alone."""
    metric.check(cell)
    probe = metric.probe
    parts = probe.parts(cell.model, cell.examples) if isinstance(probe, pk.Combined) else ()
    requests = [each.request(cell.model) for each in parts or [probe]]
    if any(request.text for request in requests):
        raise pk.InputError(f"{probe.use} reads texts of its own, which have no `source`.")
    if at_the_text and requests[0].baseline:
        pk.note(
            f"On the unedited model {probe.use} is at its minimum, where its gradient is zero, so "
            "those scores are only rounding. Use another metric, or for edges `steps` above 1."
        )


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
