"""Training and measuring a model that gives one vector of logits for each input."""

from collections.abc import Iterator
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

import probekit as pk


class Classify(pk.Objective):
    """Cross-entropy of a classifier, averaged over the batch."""

    label: str = "label"
    """The column of class numbers from 0, or of a Hugging Face classifier's class names in any case."""

    def loss(self, cell: pk.Cell, batch: pk.Split) -> Tensor:
        return F.cross_entropy(*_scored(cell, batch, self.label))


class Classification(pk.Probe):
    """For each example: `class_loss`, and `class_correct` (0 or 1), whose mean is the accuracy."""

    metrics: ClassVar = ("class_loss", "class_correct")

    label: str = "label"
    """As in the objective `classify`."""

    def check(self, cell: pk.Cell) -> None:
        class_numbers(cell.model, cell.examples, self.label)

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row]:
        for batch in cell.examples.batches(cell.batch_size):
            logits, labels = _scored(cell, batch, self.label)
            values = F.cross_entropy(logits, labels, reduction="none"), logits.argmax(1) == labels
            for metric, each in zip(self.metrics, values, strict=True):
                for example, value in zip(batch, each.tolist(), strict=True):
                    yield {"metric": metric, "value": value, "example": example["id"]}


def class_numbers(model: pk.Model, examples: pk.Split, column: str) -> Tensor:
    """`[batch]`, from numbers or from the model's own names for its classes."""
    names = model.adapter.classes() or {}
    folded = {name.casefold(): number for name, number in names.items()}
    folded = folded if len(folded) == len(names) else {}  # unless only case tells two apart
    known = (
        names.get(str(value), folded.get(str(value).casefold(), value))
        for value in examples.column(column)
    )
    numbers = [str(each) for each in known]
    if wrong := [each for each in numbers if not each.isdecimal()]:
        hint = pk.suggest(wrong[0], names) if names else "Number the classes from 0."
        raise pk.InputError(f'The model has no class "{wrong[0]}". {hint}')
    return torch.tensor([int(each) for each in numbers])


def _scored(cell: pk.Cell, batch: pk.Split, column: str) -> tuple[Tensor, Tensor]:
    logits, labels = (
        cell.model.logits(batch, **cell.inputs),
        class_numbers(cell.model, batch, column),
    )
    if logits.ndim != 2 or labels.max() >= logits.shape[1]:
        raise pk.InputError(
            f"A classifier gives logits [batch, class]. This model gives {list(logits.shape)}, "
            f'and "{column}" goes up to {int(labels.max())}.'
        )
    return logits.float(), labels.to(logits.device)
