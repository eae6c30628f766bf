"""Which rows of an `nn.Embedding` belong to which of its hash heads, found by looking many up.

A head's rows are taken to be evenly spaced, from the least that it was seen to read to the greatest.
"""

from itertools import combinations
from statistics import mean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import probekit as pk
from probekit_ngram.layouts import Layout, is_stepwise, layouts
from probekit_ngram.reads import in_decoder
from probekit_ngram.trials import WAYS, Calling, Pass, Trial, trying

BITS = torch.arange(2)
"""Two ids that any model can read."""
_ROWS, _SAMPLES = 512, 1 << 15
_OPENING = 4
"""A sequence's first slots may look up a row that all heads share, so they are left out."""
_UNKNOWN_VOCABULARY = 256


class Heads(NamedTuple):
    rows: tuple[range, ...] = ()
    """Of each head. Empty if all read the same rows."""
    seen: Tensor = BITS[:0]
    """Every row that was read, also at the start of a sequence."""


def find_heads(model: pk.Model, site: str, vocabulary: int | None) -> Heads:
    """`site` holds the table's ids. An `InputError` holds the reason why they were not found."""
    reasons, decoder = [], in_decoder(model, site)
    for way in WAYS[:1] if model.traits.encoder_decoder else WAYS:
        try:
            with trying(model, site, Calling(way, decoder)) as trial:
                return _search(trial, vocabulary)
        except pk.InputError as error:
            reasons.append(error)
    raise reasons[0]


def _search(trial: Trial, vocabulary: int | None) -> Heads:
    first = trial.settle(BITS)
    rows, length = trial.calling.rows, trial.calling.length
    trial.require_read(first)
    tokens = torch.arange(vocabulary or _vocabulary(trial, first))
    others = [
        trial.run(ids, len(first.values)) for ids in (trial.draw(tokens), trial.draw(BITS[:1]))
    ]
    reads = _reads(first, length)
    varying = set()
    for other in others:
        for n, (ids, other_ids) in enumerate(zip(reads, _reads(other, length), strict=False)):
            if ids.shape != other_ids.shape:
                raise pk.InputError("the number of its look-ups depends on the tokens")
            if not torch.equal(ids, other_ids):
                varying.add(n)
    shapes = [reads[n].shape for n in sorted(varying)]
    fitting = [list(layouts(shape, rows, length)) for shape in shapes]
    if not all(fitting):
        raise pk.InputError("its look-ups do not each belong to one position of one sequence")
    if sum(options[0].heads for options in fitting) <= 1:
        return Heads()
    rows, passes = _sample(trial, tokens, first)
    looked_up = [_reads(one, length) for one in passes]
    heads = []
    for n, options in zip(sorted(varying), fitting, strict=True):
        flat = torch.stack([reads[n].flatten() for reads in looked_up])
        heads += _narrowest(flat, rows, length, options)
    _require_shared_rows_used(heads)
    spans = [_span(head) for head in heads]
    if all(_alike(spans[0], span, len(head)) for span, head in zip(spans, heads, strict=True)):
        return Heads()
    seen = torch.cat([ids.flatten() for reads in looked_up for ids in reads]).unique()
    return Heads(tuple(spans), seen)


def _reads(one: Pass, length: int) -> list[Tensor]:
    if is_stepwise([ids[..., None] for ids in one.values], length):
        return [torch.stack(one.values)]
    return one.values


def _vocabulary(trial: Trial, first: Pass) -> int:
    """The size of the table that is looked up with the tokens themselves, else that of the logits."""
    for table, reads in first.looked_up.items():
        if table is not trial.module and torch.equal(reads[0].unique(), BITS):
            return table.num_embeddings
    if first.output is not None and first.output.ndim > (1 if trial.calling.way == "flat" else 2):
        return first.output.shape[-1]
    return _UNKNOWN_VOCABULARY


def _sample(trial: Trial, tokens: Tensor, first: Pass) -> tuple[int, list[Pass]]:
    """The rows of each pass, and enough passes to come close to both ends of every head."""
    rows = 1 if trial.calling.way == "flat" else _ROWS
    count = min(_ROWS, -(-_SAMPLES // rows // max(1, trial.calling.length - _OPENING)))
    passes = []
    for salt in range(count):
        passes.append(trial.run(trial.draw(tokens, salt, rows), len(first.values)))
        if len(passes[-1].values) < len(first.values):
            raise pk.InputError(f"the model failed on random tokens below {len(tokens)}")
    return rows, passes


def _narrowest(flat: Tensor, rows: int, length: int, options: list[Layout]) -> list[np.ndarray]:
    """Each head's look-ups in `[pass, look-up]`, by the layout that gives heads the fewest rows."""

    def by_head(layout: Layout) -> list[np.ndarray]:
        grid = layout.grid(flat, rows)
        opening = min(_OPENING, grid.shape[2] // 2)
        # The model may be time first although nothing has shown it yet.
        return list(grid[:, min(opening, rows - 1) :, opening:].flatten(0, 2).T.numpy())

    fits = [o for o in options if flat.shape[1] == rows * (length + o.extra) * o.heads]
    if not fits:
        raise pk.InputError("the number of its look-ups does not follow that of the sequences")
    sizes = [mean(len(_span(head)) for head in by_head(layout)) for layout in fits]
    return by_head(
        next(o for o, size in zip(fits, sizes, strict=True) if size <= 1.05 * min(sizes))
    )


def _span(head: np.ndarray) -> range:
    least = int(head.min())
    return range(least, int(head.max()) + 1, int(np.gcd.reduce(head - least)) or 1)


def _alike(one: range, other: range, samples: int) -> bool:
    """As far as so many samples can tell."""
    slack = 16 * (one.stop - one.start) // samples
    ends = abs(one.start - other.start), abs(one.stop - other.stop)
    return (
        one.step == other.step and (one.start - other.start) % one.step == 0 and max(ends) <= slack
    )


def _require_shared_rows_used(heads: list[np.ndarray]) -> None:
    """Heads whose spans overlap must meet there, or else their rows are scattered among each other's."""
    seen = [(np.unique(head), _span(head)) for head in heads]
    for (one, _), (other, other_span) in combinations(seen, 2):
        inside = (one >= other_span.start) & (one < other_span.stop)
        inside &= (one - other_span.start) % other_span.step == 0
        expected = inside.sum() * len(other) / len(other_span)
        if expected > 20 and not np.isin(one, other).any():
            raise pk.InputError("the rows of its heads lie scattered among each other's")
