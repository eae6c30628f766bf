"""Reading shards of token ids without the documents that they repeat."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from probekit_basics.data.corpora.corpus import windows

_SCANNED_AT_ONCE = 1 << 24


class Shard:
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


def without_repeats(
    shards: Sequence[np.ndarray], end: int | None, of: Sequence[np.ndarray] | None = None
) -> list[Shard]:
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
        thinned.append(Shard(shard, gaps))
    return thinned


def _documents(shard: np.ndarray, end: int | None) -> Iterator[tuple[int, int, bytes]]:
    """The start, the stop and a digest of each that is not empty."""
    start = 0
    for stop in (*_places_of(end, shard), len(shard)):
        if start < stop:
            digest = hashlib.sha256()
            for at in range(start, stop, _SCANNED_AT_ONCE):
                digest.update(shard[at : min(at + _SCANNED_AT_ONCE, stop)].astype(np.uint32).data)
            yield start, stop, digest.digest()
        start = stop + 1


def _places_of(token: int | None, shard: np.ndarray) -> Iterator[int]:
    if token is None:
        return
    for offset in range(0, len(shard), _SCANNED_AT_ONCE):
        places = np.flatnonzero(shard[offset : offset + _SCANNED_AT_ONCE] == token)
        yield from (places + offset).tolist()
