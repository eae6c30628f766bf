"""`gap_by_frequency`: which contexts carry the gap."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt

import probekit as pk
from probekit_ngram.contexts import START
from probekit_ngram.counts import ContextCounts, Spectrum
from probekit_ngram.gap import SampleProbe


class GapByFrequency(SampleProbe):
    """Validation loss minus that of a fixed training sample, by the training count f of the context.

    For bins of f from `frequency` to just below twice that: `bin_gap`, and each side's share of
    tokens, `bin_train_mass` and `bin_val_mass`. f = 0 has mass and no gap. For each exact f:
    `exact_gap`, `exact_train_tokens`, `exact_val_tokens`, `missing_mass`, and `matched_gap`, the
    mean over the `matched_contexts` that are in both samples of each one's own gap.
    """

    metrics: ClassVar = (
        *("bin_gap", "bin_train_mass", "bin_val_mass", "context_excess"),
        *("exact_gap", "exact_train_tokens", "exact_val_tokens", "missing_mass"),
        *("matched_gap", "matched_contexts"),
    )
    metric_scales: ClassVar = dict.fromkeys(
        ("bin_train_mass", "bin_val_mass", "missing_mass"), pk.Scale(0, 1)
    )
    metric_definitions: ClassVar = {
        "bin_gap": (
            "Held-out loss minus training loss, in nats a token, on the tokens whose context's "
            "count in training lies in one bin."
        ),
        "bin_train_mass": (
            "The share of training tokens whose context's count in training lies in one bin."
        ),
        "bin_val_mass": (
            "The share of held-out tokens whose context's count in training lies in one bin."
        ),
        "context_excess": (
            "What one context adds to the gap: its held-out loss minus its training loss, times "
            "its share of the held-out tokens."
        ),
        "exact_gap": (
            "Held-out loss minus training loss, in nats a token, on the tokens whose context "
            "occurs exactly f times in training."
        ),
        "exact_train_tokens": (
            "The number of sampled training tokens whose context occurs exactly f times in "
            "training."
        ),
        "exact_val_tokens": (
            "The number of sampled held-out tokens whose context occurs exactly f times in "
            "training."
        ),
        "missing_mass": (
            "M(f), Good-Turing's estimate of the chance that a context seen f times is next "
            "followed by a token that never followed it in training."
        ),
        "matched_gap": (
            "The mean of each context's own held-out loss minus training loss, over the contexts "
            "of one count that are in both samples."
        ),
        "matched_contexts": "The number of contexts of one count that are in both samples.",
    }
    columns: ClassVar = ("order", "frequency", "context")

    batches: PositiveInt = 32
    """The batches in each sample. It is drawn once for a seed, so all steps and arms share it."""
    orders: Annotated[pk.Many[PositiveInt], Field(min_length=1)] = (2, 3)
    """The lengths of the contexts that are counted, in tokens."""
    exact: bool = True
    """Also yield the rows for each exact f, which `kernel_test` reads. They are many."""
    top: NonNegativeInt = 10
    """At the last step, name this many contexts with the largest `context_excess`: their own gap
    times their share of validation tokens."""

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row]:
        sides = self.score(cell)
        losses = [side.losses.numpy() for side in sides]
        for order in self.orders:
            counts = ContextCounts.of(cell.data, order, cell.model)
            ngrams = [side.contexts(order) for side in sides]
            f = [counts(side).numpy() for side in ngrams]
            rows = list(_bins(f, losses))
            numbers = [counts.index(side).numpy() for side in ngrams]
            shared, _, val_tokens, gaps = _compare(numbers, losses)
            shared_f = counts.frequencies.numpy()[shared]
            if self.exact:
                rows += _exact(f, losses, counts.spectrum)
                values, sizes, matched = _group(shared_f, gaps)
                rows += frequency_rows(values, matched_gap=matched, matched_contexts=sizes)
            excess = gaps * val_tokens / len(losses[1])
            named = self.top if cell.last_step else 0
            for i in (-excess).argsort(kind="stable")[:named]:
                (row,) = frequency_rows(shared_f[[i]], context_excess=excess[[i]])
                tokens = counts.distinct(torch.tensor(shared[i])).tolist()
                rows.append({**row, "context": " ".join(_spell(cell.model, t) for t in tokens)})
            yield from ({**row, "order": order} for row in rows)


def frequency_rows(frequencies: np.ndarray, **metrics: np.ndarray) -> Iterator[Mapping[str, Any]]:
    for metric, values in metrics.items():
        for f, value in zip(frequencies.tolist(), values.tolist(), strict=True):
            yield {"metric": metric, "value": float(value), "frequency": f}


def octaves(f: np.ndarray) -> np.ndarray:
    """The lower edge of each count's bin: 0, 1, 2, 2, 4, 4, 4, 4, 8, ..."""
    return (1 << np.frexp(f)[1].astype(np.int64)) >> 1


def _compare(keys: list[np.ndarray], losses: list[np.ndarray]) -> list[np.ndarray]:
    """The keys that both sides have, their tokens on each side, and their gap."""
    (train, train_n, train_loss), (val, val_n, val_loss) = map(_group, keys, losses)
    both, left, right = np.intersect1d(train, val, assume_unique=True, return_indices=True)
    return [both, train_n[left], val_n[right], val_loss[right] - train_loss[left]]


def _group(keys: np.ndarray, losses: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    values, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    return values, sizes, np.bincount(groups, losses) / sizes


def _bins(f: list[np.ndarray], losses: list[np.ndarray]) -> Iterator[pk.Row]:
    bins = [octaves(side) for side in f]
    both, _, _, gaps = _compare(bins, losses)
    yield from frequency_rows(both, bin_gap=gaps)
    every = np.union1d(*bins)
    train, val = (np.bincount(every.searchsorted(b), minlength=len(every)) / len(b) for b in bins)
    yield from frequency_rows(every, bin_train_mass=train, bin_val_mass=val)


def _exact(f: list[np.ndarray], losses: list[np.ndarray], spectrum: Spectrum) -> Iterator[pk.Row]:
    both, train, val, gaps = _compare(f, losses)
    mass = spectrum.missing_mass[spectrum.frequency.searchsorted(both)]
    return frequency_rows(
        both, exact_gap=gaps, exact_train_tokens=train, exact_val_tokens=val, missing_mass=mass
    )


def _spell(model: pk.Model, token: int) -> str:
    if token == START:
        return "start"
    return str(token) if model.tokenizer is None else repr(model.decode([token]).replace(" ", "·"))
