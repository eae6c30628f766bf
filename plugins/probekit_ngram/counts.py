"""Exact counts of contexts and their continuations, by one sort.

A context and its next token are packed into one 64-bit key, as digits. Where another digit would
overflow, the digits so far are replaced by their rank among those that occur. So keys never
collide, whatever the vocabulary and the order.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import probekit as pk
from probekit import kit
from probekit_ngram.contexts import contexts

_CHUNK = 1 << 18
"""Tokens handled at a time. Only the keys are ever held whole."""


class Spectrum(NamedTuple):
    """One entry for each count f that occurs, ascending."""

    frequency: np.ndarray
    contexts: np.ndarray
    """n(f): the contexts seen f times."""
    singletons: np.ndarray
    """N1(f): their (context, next token) pairs that were seen once."""

    @property
    def missing_mass(self) -> np.ndarray:
        """Good-Turing's M(f) = N1(f) / (f n(f)): the chance that the next token is a new one."""
        return self.singletons / (self.frequency * self.contexts)


class ContextCounts:
    """How often each context of one order occurs in a split. `counts(ngrams)` looks contexts up."""

    def __init__(self, split: pk.Split, order: int, model: pk.Model | None = None) -> None:
        """`model` is needed only to tokenize a split of texts."""
        self.order = order
        self._ranks: dict[int, Tensor] = {}
        self._frequent: dict[int, Tensor] = {}
        self._copies: dict[tuple[int, torch.device], Tensor] = {}
        with torch.device("cpu"):  # also while a recipe is checked on a model without weights
            keys = self._sorted_keys(split, model)
        self.tokens = len(keys)
        self._keys, self.frequencies, self.spectrum = _runs(keys, self._base)

    @classmethod
    def of(cls, data: pk.Data, order: int, model: pk.Model | None = None) -> "ContextCounts":
        """Those of the training split, counted once for all who ask."""
        split = data.split("train")
        if isinstance(split, kit.TokenRows):
            return data.remember(("context counts", order), lambda: cls(split, order))
        return cls(split, order, model)

    def __len__(self) -> int:
        return len(self._keys)

    def __call__(self, ngrams: Tensor) -> Tensor:
        """The count `[...]` of each context `[..., order]`, on its device."""
        index = self.index(ngrams)
        return self._on(self.frequencies, ngrams)[index].where(index >= 0, 0)

    def at_least(self, ngrams: Tensor, f: int) -> Tensor:
        """Whether each context's count is `f` or more. Few are, so few keys are searched."""
        if f not in self._frequent:
            self._frequent[f] = self._keys[self.frequencies >= min(f, self.tokens + 1)]
        if f == 0 or len(self._frequent[f]) == 0:  # all contexts, or none
            return ngrams.new_full(ngrams.shape[:-1], f == 0, dtype=torch.bool)
        return self._among(self._frequent[f], ngrams) >= 0

    def index(self, ngrams: Tensor) -> Tensor:
        """Each context's number among the distinct ones, or -1 if it was never seen."""
        return self._among(self._keys, ngrams)

    def _among(self, ordered: Tensor, ngrams: Tensor) -> Tensor:
        keys = self._rank(self._pack(ngrams), self.order)
        known = (ngrams < self._base - 1).all(-1)
        return _find(self._on(ordered, ngrams), keys).where(known, -1)

    def distinct(self, numbers: slice | Tensor = slice(None)) -> Tensor:
        """`[contexts, order]`: the contexts of those numbers."""
        keys, digits = self._keys[numbers], []
        for place in range(self.order, 0, -1):
            keys = self._ranks[place][keys] if place in self._ranks else keys
            digits.append(keys % self._base - 1)
            keys = keys // self._base
        return torch.stack(digits[::-1], -1)

    def _sorted_keys(self, split: pk.Split, model: pk.Model | None) -> np.ndarray:
        total = largest = 0
        for ids, following in token_batches(split, model):
            total += int((following >= 0).sum())
            largest = max(largest, int(ids.max()), int(following.max()))
        if not total:
            raise pk.InputError("There is nothing to count: no training example has two tokens.")
        self._base = largest + 2  # digit 0 is the start of a row
        keys = np.empty(total, np.int64)

        def fill(places: int) -> None:
            done = 0
            for ids, following in token_batches(split, model):
                whole = torch.cat([contexts(ids, self.order), following[..., None]], -1)
                part = self._pack(whole[..., :places]).numpy()[following.numpy() >= 0]
                keys[done : done + len(part)] = part
                done += len(part)
            keys.sort()

        bound = 1
        for place in range(self.order + 1):
            if bound * self._base >= 1 << 63:
                fill(place)
                self._ranks[place] = torch.from_numpy(keys[_starts(keys)])
                bound = len(self._ranks[place])
            bound *= self._base
        fill(self.order + 1)
        return keys

    def _pack(self, ngrams: Tensor) -> Tensor:
        """Negative for a context whose beginning was never seen."""
        keys = ngrams[..., 0] + 1
        for place in range(1, ngrams.shape[-1]):
            keys = self._rank(keys, place) * self._base + (ngrams[..., place] + 1)
        return keys

    def _rank(self, keys: Tensor, place: int) -> Tensor:
        return _find(self._on(self._ranks[place], keys), keys) if place in self._ranks else keys

    def _on(self, table: Tensor, like: Tensor) -> Tensor:
        key = id(table), like.device
        if key not in self._copies:
            self._copies[key] = table.to(like.device)
        return self._copies[key]

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_copies": {}}


def token_batches(split: pk.Split, model: pk.Model | None) -> Iterator[tuple[Tensor, Tensor]]:
    """Ids and next tokens, `[batch, position]` on the CPU. A negative next token is not counted."""
    if isinstance(split, kit.TokenRows):
        for batch in split.batches(max(1, _CHUNK // split.length)):
            assert isinstance(batch, kit.TokenRows)
            tokens = batch.tokens()
            yield tokens[:, :-1], tokens[:, 1:]
        return
    if model is None:
        raise pk.InputError(
            "Counting contexts needs a corpus here, such as {use: text, path: ...}."
        )
    if model.traits.encoder_decoder:
        raise pk.InputError(
            "Contexts are counted in one stream of tokens, and this model has an encoder and a decoder."
        )
    for batch in split.batches(256):
        feed = model.feed(batch)
        if feed.labels is None:
            raise pk.InputError("Contexts are made of tokens, and this data has none.")
        yield feed.ids.cpu(), feed.labels.cpu()


def _find(ordered: Tensor, keys: Tensor) -> Tensor:
    index = torch.searchsorted(ordered, keys.contiguous()).clamp(max=len(ordered) - 1)
    return index.where(ordered[index] == keys, -1)


def _starts(ordered: np.ndarray) -> np.ndarray:
    """True where a run of equal values starts."""
    return np.concatenate([[True], ordered[1:] != ordered[:-1]])


def _runs(keys: np.ndarray, base: int) -> tuple[Tensor, Tensor, Spectrum]:
    """Each context's key and count, and the spectrum. The keys' memory is used again."""
    # Pages that are never written cost nothing.
    frequencies = np.empty(len(keys), np.int32 if len(keys) < 1 << 31 else np.int64)
    spectra = []
    start = done = 0
    while start < len(keys):
        last = keys[min(start + _CHUNK, len(keys)) - 1] // base
        part = keys[start : start + np.searchsorted(keys[start:], (last + 1) * base)]
        context, new_pair = part // base, _starts(part)
        (first,) = _starts(context).nonzero()
        f = np.diff(first, append=len(part))
        singletons = np.add.reduceat(new_pair & np.append(new_pair[1:], True), first, dtype=int)
        spectra.append(_by_frequency(f, np.ones_like(f), singletons))
        filled = slice(done, done + len(first))
        keys[filled], frequencies[filled] = context[first], f
        start, done = start + len(part), filled.stop
    kept = keys[:done].copy() if 2 * done < len(keys) else keys[:done]
    spectrum = Spectrum(*_by_frequency(*np.concatenate(spectra, axis=1)))
    return torch.from_numpy(kept), torch.from_numpy(frequencies[:done]), spectrum


def _by_frequency(f: np.ndarray, *columns: np.ndarray) -> np.ndarray:
    """The counts that occur, and beneath them each column's sum for that count."""
    (occurring,) = np.bincount(f).nonzero()
    return np.array([occurring, *(np.bincount(f, x)[occurring] for x in columns)], np.int64)
