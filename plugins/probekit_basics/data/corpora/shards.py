"""Token ids in `.bin` or `.npy` files, read in place and without repeated documents."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

import probekit as pk
from probekit import kit
from probekit_basics.data.corpora.corpus import Corpus, windows
from probekit_basics.data.corpora.shard_files import files_by_side, open_shard

_SCANNED_AT_ONCE = 1 << 24


class TokenShards(Corpus):
    """Memory-mapped token ids: `.bin` files as nanoGPT, modded-nanogpt and llm.c write them, or `.npy`.

    Files named like `val.bin`, `eval.bin` or `fineweb_val_000.bin` are the validation side, and files
    named like `test.bin` are left out. Without validation files, `held_out` of the rows are held out.
    """

    path: Path
    """One file, or a folder of them."""
    dtype: Literal["uint8", "uint16", "int16", "uint32", "int32", "uint64", "int64"] = "uint16"
    """The type of the ids in files that have no header."""
    vocabulary: PositiveInt | None = None
    """How many ids there are. Default: the tokenizer's size, or without one the largest id plus one."""

    def load(self, tokenizer: Any, cache: kit.Cache) -> pk.Data:
        tokenizer = self.choose_tokenizer(tokenizer)
        files = files_by_side(self.path)
        if files["validation"] and "held_out" in self.model_fields_set:
            raise pk.InputError(
                f"{files['validation'][0]} is the validation split, so no share of the rows is "
                "held out. Take `held_out` out of `data`."
            )
        stated = self.dtype if "dtype" in self.model_fields_set else None
        sides = {side: [open_shard(file, stated) for file in files[side]] for side in files}
        shards = sides["train"] + sides["validation"]
        largest = max(int(shard.max()) for shard in shards)
        codec = None if tokenizer is None else kit.Codec.of(tokenizer)
        size = self.vocabulary or (largest + 1 if codec is None else codec.size)
        if largest >= size:
            raise pk.InputError(
                f"{self.path} holds the token id {largest:,}, and the vocabulary has {size:,}. "
                "Check `dtype`, and that this is the tokenizer that wrote the files."
            )
        note = f"{self.path.name}: {sum(map(len, shards)):,} tokens in {len(shards)} files."
        end = None if codec is None else codec.eos
        if files["validation"]:
            kept = _without_repeats(sides["validation"], end, of=sides["train"])
            if not any(len(shard) > 1 for shard in kept):
                raise pk.InputError(
                    f"All of {files['validation'][0]} is also in the training files, so nothing "
                    "is held out. Remove the copy."
                )
            train = kit.TokenRows(_Rows([*map(_Shard, sides["train"])], self.length))
            validation = kit.TokenRows(_Rows(kept, self.length))
        else:
            kept = _without_repeats(sides["train"], end)
            rows = kit.TokenRows(_Rows(kept, self.length))
            order, held = self.shuffled(len(rows), "rows"), round(self.held_out * len(rows))
            train, validation = rows.take(order[held:]), rows.take(order[:held])
        if left_out := sum(shard.left_out for shard in kept):
            note += f" Copies of a document that were left out: {left_out:,}."
        return pk.Data(self.pools(train, validation), tokenizer, size, note)


class _Shard:
    """A file's tokens, read in place as if the ranges `gaps` were not there."""

    def __init__(self, tokens: np.ndarray, gaps: Sequence[tuple[int, int]] = ()) -> None:
        self._tokens, self.left_out = tokens, len(gaps)
        starts, stops = np.array(gaps, np.int64).reshape(-1, 2).T
        self._skipped = np.concatenate([[0], np.cumsum(stops - starts)])
        self._seams = starts - self._skipped[:-1]

    def __len__(self) -> int:
        return len(self._tokens) - int(self._skipped[-1])

    def rows(self, numbers: np.ndarray, length: int) -> np.ndarray:
        """`[row, length + 1]`. A row's last token is the first of the next."""
        if not self.left_out:
            return windows(self._tokens, length)[numbers]
        places = numbers[:, None] * length + np.arange(length + 1)
        return self._tokens[places + self._skipped[np.searchsorted(self._seams, places, "right")]]


def _without_repeats(
    shards: Sequence[np.ndarray], end: int | None, of: Sequence[np.ndarray] | None = None
) -> list[_Shard]:
    """The shards, with gaps in the place of repeated documents.

    Those are the documents that came before, or with `of`, those that occur in these other shards.
    The token `end` divides documents. Without one, a shard is one document.
    """
    seen: set[bytes] = set()
    if of is not None:
        ours = {digest for shard in shards for _, _, digest in _documents(shard, end)}
        seen = {digest for shard in of for _, _, digest in _documents(shard, end) if digest in ours}
    thinned = []
    for shard in shards:
        gaps = []
        for start, stop, digest in _documents(shard, end):
            if digest in seen:
                gaps.append((start, min(stop + 1, len(shard))))
            elif of is None:
                seen.add(digest)
        thinned.append(_Shard(shard, gaps))
    return thinned


def _documents(shard: np.ndarray, end: int | None) -> Iterator[tuple[int, int, bytes]]:
    """The start, the stop and a digest of each that is not empty."""
    start, ends = 0, []
    if end is not None:
        for at in range(0, len(shard), _SCANNED_AT_ONCE):
            ends += (at + np.flatnonzero(shard[at : at + _SCANNED_AT_ONCE] == end)).tolist()
    for stop in (*ends, len(shard)):
        if start < stop:
            digest = hashlib.sha256()
            for at in range(start, stop, _SCANNED_AT_ONCE):
                digest.update(shard[at : min(at + _SCANNED_AT_ONCE, stop)].astype(np.uint32).data)
            yield start, stop, digest.digest()
        start = stop + 1


class _Rows:
    """The rows of several shards as one array, as far as `TokenRows` needs one."""

    def __init__(self, shards: Sequence[_Shard], length: int) -> None:
        self._shards, self._length = shards, length
        self._starts = np.cumsum([0, *(max(len(shard) - 1, 0) // length for shard in shards)])
        self.shape = int(self._starts[-1]), length + 1

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        tokens = np.empty((len(rows), self.shape[1]), np.uint32)
        parts = np.searchsorted(self._starts, rows, side="right") - 1
        for part in np.unique(parts):
            numbers = rows[parts == part] - self._starts[part]
            tokens[parts == part] = self._shards[part].rows(numbers, self._length)
        return tokens
