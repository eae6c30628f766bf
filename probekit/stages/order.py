"""Which examples each training step takes: a function of the step, so a fork needs no position."""

from typing import Literal

import torch
from torch import Tensor

from probekit.components.cell import Cell
from probekit.data.splits import Split
from probekit.ground.errors import InputError

Ordering = Literal["replay", "file", "shuffle", "mixed"]


class Order:
    def __init__(
        self,
        cell: Cell,
        examples: Split,
        ordering: Ordering,
        batch_size: int,
        length: int,
        balance: str | None,
    ) -> None:
        self._cell, self._examples, self._ordering = cell, examples, ordering
        self._a_pass = -(-len(examples) // batch_size)
        self._passes = -(-length // self._a_pass) or 1
        self._classes = _classes(examples, balance, batch_size) if balance else None
        self._share = batch_size // len(self._classes) if self._classes else batch_size
        self._current: tuple[int, Tensor] | None = None

    def batch(self, step: int) -> Split:
        """The examples of a step, counted from 1."""
        done, index = divmod(step - 1, self._a_pass)
        number = done if self._ordering == "shuffle" else 0
        if self._current is None or self._current[0] != number:
            self._current = number, self._arrange(number)
        order = self._current[1]
        size, offset = len(order), 0
        if self._ordering == "mixed":  # one order holds all the passes
            size //= self._passes
            offset = done * size
        start, stop = (size * n // self._a_pass for n in (index, index + 1))
        return self._examples.take(order[offset + start : offset + stop].tolist())

    def _arrange(self, number: int) -> Tensor:
        generator = self._cell.generator("order", number)

        def shuffled(count: int) -> Tensor:
            in_order = self._ordering == "file"
            return torch.arange(count) if in_order else torch.randperm(count, generator=generator)

        size = len(self._examples)
        if self._classes is None:
            return shuffled(size * self._passes if self._ordering == "mixed" else size) % size
        places = torch.arange(self._a_pass * self._share)  # a small class starts over
        columns = [rows[shuffled(len(rows))][places % len(rows)] for rows in self._classes]
        return torch.stack(columns, 1).flatten()


def _classes(examples: Split, column: str, batch_size: int) -> list[Tensor]:
    members: dict[object, list[int]] = {}
    for index, value in enumerate(examples.column(column)):
        members.setdefault(value, []).append(index)
    most = min(map(len, members.values())) * len(members)
    if batch_size % len(members) or batch_size > most:
        raise InputError(
            f'To balance the {len(members)} classes of "{column}", batch_size must be a multiple '
            f"of {len(members)} and at most {most}, not {batch_size}."
        )
    return [torch.tensor(indices) for indices in members.values()]
