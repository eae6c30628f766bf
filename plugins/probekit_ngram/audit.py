"""What can be said of a corpus and a hash without training."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

import probekit as pk
from probekit import kit
from probekit_ngram.contexts import contexts, draw_seed, hash_rows
from probekit_ngram.counts import ContextCounts, token_batches
from probekit_ngram.frequency import GapByFrequency, frequency_rows
from probekit_ngram.tables import NgramTable

COLLISION_METRICS = ("collision_rate", "solo_mass", "owner_mass")


def collisions(rows: np.ndarray, frequencies: np.ndarray) -> dict[str, float]:
    """From each distinct context's row and count. `Collisions` defines the three."""
    if rows.max() > 16 * len(rows):  # a vast table: number the occupied rows instead
        rows = np.unique(rows, return_inverse=True)[1]
    sharing = np.bincount(rows)
    largest = np.zeros(len(sharing), frequencies.dtype)
    np.maximum.at(largest, rows, frequencies)
    tokens = int(frequencies.sum())
    return {
        "collision_rate": 1 - int(np.count_nonzero(sharing)) / len(rows),
        "solo_mass": int(largest[sharing == 1].sum()) / tokens,
        "owner_mass": int(largest.sum()) / tokens,
    }


def _collision_rows(
    counts: ContextCounts, rows_of: Callable[[Tensor], Tensor], device: torch.device | str = "cpu"
) -> Iterator[pk.Row]:
    parts = (slice(start, start + (1 << 18)) for start in range(0, len(counts), 1 << 18))
    rows = torch.cat([rows_of(counts.distinct(part).to(device)).cpu() for part in parts])
    for metric, value in collisions(rows.numpy(), counts.frequencies.numpy()).items():
        yield {"metric": metric, "value": value, "order": counts.order}


class Collisions(pk.Probe):
    """How the training contexts share the rows of each of probekit's tables in the model."""

    metrics: ClassVar = COLLISION_METRICS
    metric_scales: ClassVar = dict.fromkeys(metrics, pk.Scale(0, 1))
    metric_definitions: ClassVar = {
        "collision_rate": (
            "The number of distinct contexts less that of occupied rows, as a share of the "
            "contexts. 0 means that no two share a row."
        ),
        "solo_mass": (
            "The share of training tokens whose context is alone in its row of the table."
        ),
        "owner_mass": (
            "The share of training tokens whose context is the commonest in its row of the table."
        ),
    }
    columns: ClassVar = ("order",)

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row]:
        model = cell.model
        for table in (*model.module.modules(), *model.added.modules()):
            if isinstance(table, NgramTable):
                counts = ContextCounts.of(cell.data, table.order, model)
                yield from _collision_rows(counts, table.rows_of, table.seed.device)


class CorpusAudit(pk.Probe):
    """How much a corpus offers a table to memorise. It needs no model.

    For each order: `distinct_contexts`; `unseen_share`, of validation tokens whose context is not
    in training; and `missing_share`, Q, the sum of M(f) times f's share of validation tokens. For
    each count f: `contexts`, `missing_mass` and `val_share`. For each table size: the collisions.
    """

    metrics: ClassVar = (
        *("distinct_contexts", "unseen_share", "missing_share"),
        *("contexts", "missing_mass", "val_share", *COLLISION_METRICS),
    )
    metric_scales: ClassVar = dict.fromkeys(
        set(metrics) - {"distinct_contexts", "contexts"}, pk.Scale(0, 1)
    )
    metric_definitions: ClassVar = {
        "distinct_contexts": "The number of different contexts in the training text.",
        "unseen_share": "The share of held-out tokens whose context is not in the training text.",
        "missing_share": (
            "Q, the estimated share of held-out tokens whose context is in the training text, but "
            "is never followed by them there."
        ),
        "contexts": "The number of different contexts that occur exactly f times in training.",
        "val_share": (
            "The share of held-out tokens whose context occurs exactly f times in training."
        ),
        "missing_mass": GapByFrequency.metric_definitions["missing_mass"],
        **Collisions.metric_definitions,
    }
    columns: ClassVar = ("order", "frequency", "rows")

    orders: Annotated[pk.Many[PositiveInt], Field(min_length=1)] = (2, 3)
    """The lengths of the contexts that are counted, in tokens."""
    rows: pk.Many[PositiveInt] = tuple(1 << bits for bits in range(10, 25, 2))
    """Table sizes. The seed draws the hash."""

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row]:
        for order in self.orders:
            counts = ContextCounts.of(cell.data, order)
            yield from ({**row, "order": order} for row in _spectrum_rows(counts, cell.examples))
            seed = draw_seed(cell.generator("hash", order))
            for size in self.rows:
                rows = _collision_rows(counts, partial(hash_rows, rows=size, seed=seed))
                yield from ({**row, "rows": size} for row in rows)

    def check(self, cell: pk.Cell) -> None:
        train = cell.data.split("train")
        if not isinstance(train, kit.TokenRows) or cell.examples is train:
            raise pk.InputError(
                "corpus_audit needs a corpus with a held-out split, such as {use: text, path: ...}."
            )


def _spectrum_rows(counts: ContextCounts, validation: pk.Split) -> Iterator[pk.Row]:
    spectrum = counts.spectrum
    tokens = np.zeros(len(spectrum.frequency) + 1)  # f = 0 first
    for ids, _ in token_batches(validation, None):
        f = counts(contexts(ids, counts.order)).flatten().numpy()
        tokens += np.bincount(spectrum.frequency.searchsorted(f, "right"), minlength=len(tokens))
    share, mass = tokens / tokens.sum(), spectrum.missing_mass
    yield {"metric": "distinct_contexts", "value": float(len(counts))}
    yield {"metric": "unseen_share", "value": float(share[0])}
    yield {"metric": "missing_share", "value": float(share[1:] @ mass)}
    yield from frequency_rows(
        spectrum.frequency, contexts=spectrum.contexts, missing_mass=mass, val_share=share[1:]
    )
