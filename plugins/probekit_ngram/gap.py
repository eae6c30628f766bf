"""The `gap` probe."""

from collections.abc import Iterator
from typing import ClassVar

import probekit as pk
from probekit_basics.training import NextToken
from probekit_ngram.losses import SampleProbe


class Gap(SampleProbe):
    """Validation loss minus training loss, in nats a token.

    `gap` subtracts `train_loss`, the loss of the current batch before its step, so it depends on
    which batch that is. `gap_fixed` subtracts `train_loss_fixed`, that of a uniform sample of the
    training split after the step. Outside next-token training there is only `gap_fixed`.
    """

    metrics: ClassVar = ("train_loss", "val_loss", "gap", "train_loss_fixed", "gap_fixed")

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row]:
        fixed, validation = (float(side.losses.mean()) for side in self.score(cell))
        values = {
            "val_loss": validation,
            "train_loss_fixed": fixed,
            "gap_fixed": validation - fixed,
        }
        objective = cell.objective or NextToken()
        if cell.loss is not None and isinstance(objective, NextToken) and not objective.target:
            values |= {"train_loss": cell.loss, "gap": validation - cell.loss}
        for metric, value in values.items():
            yield {"metric": metric, "value": value}
