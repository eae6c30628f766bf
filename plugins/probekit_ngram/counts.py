"""Exact counts of contexts and their continuations, by one sort.

A context and its next token are packed into one 64-bit key, as digits. Where another digit would
overflow, the digits so far are replaced by their rank among those that occur. So keys never
collide, whatever the vocabulary and the order.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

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


class Counted(NamedTuple):
    """Which of an example's tokens count."""

    target: str | None = None
    """The column of answers that are fed after the prompts, or to a decoder."""
    decoder: bool = False
    """In a model with an encoder and a decoder: the decoder's, and not the encoder's."""


_TEXTS = Counted()


class ContextCounts:
    """How often each context of one order occurs in a split. `counts(ngrams)` looks contexts up."""

    def __init__(
        self, split: pk.Split, order: int, model: pk.Model | None = None, counted: Counted = _TEXTS
    ) -> None:
        """`model` is not needed for token rows."""
        self.order, self.sequences = order, len(split)
        self._ranks: dict[int, Tensor] = {}
        self._frequent: dict[int, Tensor] = {}
        self._copies: dict[tuple[int, torch.device], Tensor] = {}
        with torch.device("cpu"):  # also while a recipe is checked on a model without weights
            keys = self._sorted_keys(partial(token_batches, split, model, counted))
        self.tokens = len(keys)
        self._keys, self.frequencies, self.spectrum = _runs(keys, self._base)

    @classmethod
    def of(
        cls, data: pk.Data, order: int, model: pk.Model | None = None, counted: Counted = _TEXTS
    ) -> "ContextCounts":
        """Those of the training split, counted once for all who ask."""
        split = data.split("train")
        if isinstance(split, kit.TokenRows) and counted == _TEXTS:
            return data.remember(("context counts", order), lambda: cls(split, order))
        return cls(split, order, model, counted)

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

    def _sorted_keys(self, batches: Callable[[], Iterator[tuple[Tensor, Tensor]]]) -> np.ndarray:
        total = largest = 0
        for ids, following in batches():
            total += int((following >= 0).sum())
            largest = max(largest, int(ids.max()), int(following.max()))
        if not total:
            raise pk.InputError("There is nothing to count: no training example has two tokens.")
        self._base = largest + 2  # digit 0 is the start of a row
        keys = np.empty(total, np.int64)

        def fill(places: int) -> None:
            done = 0
            for ids, following in batches():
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


def token_batches(
    split: pk.Split, model: pk.Model | None, counted: Counted = _TEXTS
) -> Iterator[tuple[Tensor, Tensor]]:
    """Ids and next tokens, `[batch, position]` on the CPU. A negative next token is not counted.

    A sequence's last token is only a target, except in an encoder.
    """
    if isinstance(split, kit.TokenRows) and counted == _TEXTS:
        for batch in split.batches(max(1, _CHUNK // split.length)):
            assert isinstance(batch, kit.TokenRows)
            tokens = batch.tokens()
            yield tokens[:, :-1], tokens[:, 1:]
        return
    if model is None:
        raise pk.InputError(
            "Counting contexts needs a corpus here, such as {use: text, path: ...}."
        )
    if counted.decoder and not counted.target:
        raise pk.InputError(
            "This table is in the decoder, so its contexts are those of the answers. Name their "
            "column with `target`."
        )
    predicts = counted.decoder or (model.traits.causal and not model.traits.encoder_decoder)
    for batch in split.batches(256):
        ids = _padded_ids(batch, model, counted.target if predicts else None)
        yield ids.clamp(min=0), F.pad(ids[:, 1:], (0, 1), value=-1) if predicts else ids


def _padded_ids(batch: pk.Split, model: pk.Model, target: str | None) -> Tensor:
    """With -1 at padding. Ids may be longer than the model's context, as their last is not fed."""
    if target:
        tokens = model.feed(batch, target).main
        assert tokens is not None and tokens.ids is not None
        return tokens.ids.where(tokens.mask, -1).cpu()
    rows = [torch.as_tensor(row) for row in _rows_of(batch, model)]
    return pad_sequence(rows, batch_first=True, padding_value=-1).long().cpu()


def _rows_of(batch: pk.Split, model: pk.Model) -> list[list[int]]:
    stated = None
    if batch[0].get("input_ids") is not None and isinstance(batch[0].get("text"), str):
        kept = ("input_ids", "attention_mask")
        stated = pk.Examples({key: row.get(key) for key in kept} for row in batch).column("ids")
        if model.tokenizer is None and batch[0].get("ids") is None:
            return stated
    if isinstance(batch[0].get("ids"), list):
        return model.encode(batch.column("ids"))
    rows = model.prompt_ids(batch)
    if rows is None:
        raise pk.InputError("Contexts are made of tokens, and this data has none.")
    if stated is not None and stated != rows:
        raise pk.InputError(
            'The data\'s "text" and "input_ids" are different tokens, so it is unclear which to '
            "count. Keep only the column that the model is trained on."
        )
    return rows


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
