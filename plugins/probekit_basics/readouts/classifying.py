"""Training and measuring a model that gives one vector of logits for each input."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import probekit as pk
from probekit import kit

__all__ = ["answer_classes"]

Labels = Literal["names", "numbers"] | None


class _Labelled(pk.Options):
    label: str = "label"
    """The column of class numbers from 0, or of a Hugging Face classifier's class names in any case."""
    labels: Labels = None
    """What that column holds. Needed where a number is also the name of another class, or where a
    `ClassLabel` and the model name the classes differently."""

    def _scored(self, cell: pk.Cell, batch: pk.Split) -> tuple[Tensor, Tensor]:
        """The logits `[batch, class]`, and the right classes."""
        logits = cell.model.logits(batch, **cell.inputs)
        labels = class_numbers(cell.model, batch, self.label, self.labels)
        if logits.ndim != 2 or labels.max() >= logits.shape[1]:
            raise pk.InputError(
                f"A classifier gives logits [batch, class]. This model gives {list(logits.shape)}, "
                f'and "{self.label}" goes up to {int(labels.max())}.'
            )
        return logits.float(), labels.to(logits.device)


class Classify(_Labelled, pk.Objective):
    """Cross-entropy of a classifier, averaged over the batch."""

    def loss(self, cell: pk.Cell, batch: pk.Split) -> Tensor:
        return F.cross_entropy(*self._scored(cell, batch))


class Classification(_Labelled, pk.Probe):
    """For each example: `class_loss`, and `class_correct` (0 or 1), whose mean is the accuracy."""

    metrics: ClassVar = ("class_loss", "class_correct")
    metric_scales: ClassVar = {"class_loss": pk.Scale(low=0)}
    metric_definitions: ClassVar = {
        "class_loss": "The cross-entropy of the right class, in nats.",
        "class_correct": (
            "1 where the likeliest class is the right one, and else 0. Its mean is the accuracy."
        ),
    }

    def check(self, cell: pk.Cell) -> None:
        class_numbers(cell.model, cell.examples, self.label, self.labels)

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row]:
        by_example: dict[str, tuple[float, bool]] = {}
        for part in cell.examples.batches(cell.batch_size):
            for batch in cell.model.batches(part):
                logits, labels = self._scored(cell, batch)
                losses = F.cross_entropy(logits, labels, reduction="none").tolist()
                values = zip(losses, (logits.argmax(1) == labels).tolist(), strict=True)
                by_example |= zip(batch.column("id"), values, strict=True)
        for number, metric in enumerate(self.metrics):
            for example in cell.examples:
                value = by_example[example["id"]][number]
                yield {"metric": metric, "value": value, "example": example["id"]}


def class_numbers(
    model: pk.Model,
    examples: pk.Split,
    column: str,
    labels: Labels = None,
    options: tuple[str, str] = ("labels: numbers", "labels: names"),
) -> Tensor:
    """`[batch]`, from numbers or from the model's own names for its classes. An error advises
    `options`, which are how the caller's user says `labels`."""
    classes = _Classes(model.traits.classes or {}, options)
    return torch.tensor([classes.number(value, labels) for value in examples.column(column)])


def answer_classes(model: pk.Model, examples: pk.Split, answers: kit.Answers) -> Tensor:
    """The same, for a probe whose option `answers` says what the column holds."""
    labels: dict[str | None, Labels] = {"ids": "numbers", "text": "names", None: None}
    options = "answers: ids", "answers: text"
    return class_numbers(model, examples, answers.column, labels[answers.stored], options)


class _Classes:
    def __init__(self, names: Mapping[str, int], options: tuple[str, str]) -> None:
        self._names, self._options = names, options
        folded = {name.casefold(): number for name, number in names.items()}
        self._folded = folded if len(folded) == len(names) else {}  # unless only case differs
        # transformers makes up LABEL_0, LABEL_1, ... for a model that names no classes.
        self._unnamed = all(name == f"LABEL_{number}" for name, number in names.items())
        self._numerals_clash = any(
            name.isdecimal() and int(name) != number for name, number in names.items()
        )

    def number(self, value: Any, labels: Labels) -> int:
        named = self._names.get(str(value), self._folded.get(str(value).casefold()))
        numbered = _as_number(value)
        if labels is None:
            labels = self._meaning(value, named, numbered)
        number = named if labels == "names" else numbered
        if number is None:
            hint = kit.suggest(value, self._names) if self._names else "Number the classes from 0."
            if labels == "numbers" and named is not None:
                hint = f"It is a name: give `{self._options[1]}`."
            raise pk.InputError(f'The model has no class "{value}". {hint}')
        return number

    def _meaning(self, value: Any, named: int | None, numbered: int | None) -> Labels:
        is_text = isinstance(value, str) and not isinstance(value, kit.Untyped)
        if numbered is None or (named is not None and is_text):
            return "names"
        if isinstance(value, kit.ClassName) and not self._unnamed:
            raise pk.InputError(
                f'The data calls class {numbered} "{value}", and the model has no class of that name. '
                f"{kit.suggest(value, self._names)} If both number their classes alike, give "
                f"`{self._options[0]}`."
            )
        if self._numerals_clash:
            raise pk.InputError(
                f"The model's classes have numerals as names, so {value} may be a class's number or "
                f"its name. Give `{self._options[0]}` or `{self._options[1]}`."
            )
        return "numbers"


def _as_number(value: Any) -> int | None:
    if isinstance(value, kit.ClassName):
        return value.number
    if isinstance(value, list | tuple):  # several labels, or one for each token
        return None
    numbers = kit.whole_numbers(value) or []
    return numbers[0] if len(numbers) == 1 and numbers[0] >= 0 else None
