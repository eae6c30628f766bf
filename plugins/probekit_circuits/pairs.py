"""What the methods share: each input has a `source`, its corrupted copy."""

from typing import Any

import torch
from torch import Tensor

import probekit as pk


class Paired(pk.Options):
    source: str | tuple[Any, ...]
    """The column of corrupted inputs, each as long as its text. In Python also a list."""

    def check_pairs(self, model: pk.Model, examples: pk.Split) -> None:
        column = self.source
        if not isinstance(column, str):
            return
        texts, sources = model.remember(
            ("prompts and sources", examples, column),
            lambda: [model.prompt_ids(side) or [] for side in (examples, examples.reading(column))],
        )
        for index, (text, source) in enumerate(zip(texts, sources, strict=True)):
            if len(text) != len(source):
                raise _unequal(examples.describe(index), len(text), len(source))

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
        own_lengths = pk.on_host(context.prompt_lengths).tolist()
        source_lengths = pk.on_host(lengths).tolist()
        for row, (ours, theirs) in enumerate(zip(own_lengths, source_lengths, strict=True)):
            if ours != theirs:
                raise _unequal(examples.describe(row) if examples else f"input {row}", ours, theirs)
        return values


def _unequal(name: str, ours: int, theirs: int) -> pk.InputError:
    return pk.InputError(
        f"{name} has {ours} tokens and its source {theirs}, so it is unclear which tokens pair "
        "up. Make them equally long, or leave the row out."
    )


def _requests(metric: pk.Metric, cell: pk.Cell) -> list[pk.Request]:
    probe = metric.probe
    parts = probe.parts(cell.model, cell.examples) if isinstance(probe, pk.Combined) else ()
    return [part.request(cell.model) for part in parts or [probe]]


def check_metric(metric: pk.Metric, cell: pk.Cell) -> None:
    metric.check(cell)
    if any(request.text for request in _requests(metric, cell)):
        raise pk.InputError(f"{metric.probe.use} reads texts of its own, which have no `source`.")


def is_distance(metric: pk.Metric, cell: pk.Cell) -> bool:
    """Whether it compares the model with the unedited one, as `kl` does."""
    return any(request.baseline for request in _requests(metric, cell))


def require_slope(metric: pk.Metric, cell: pk.Cell, fix: str) -> None:
    """Where nothing has changed the model, a distance is at its minimum and has no gradient."""
    if not is_distance(metric, cell):
        return
    with cell.model.evaluating():
        for batch in metric.batches(cell.model, cell.examples, 256):
            if metric(cell.model, batch, **cell.inputs).abs().max() > 1e-6:
                return
    raise pk.InputError(
        f"On the unedited model {metric.name} is at its minimum, where its gradient is zero, so the "
        f"scores would be only rounding. {fix}"
    )


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
