"""Token ids in `.bin` files, read in place."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

import probekit as pk
from probekit_basics.corpora.corpus import Corpus, windows

_HEADER_BYTES = 1024
_HEADERS = {20240520: "uint16", 20240801: "uint32"}
"""llm.c and modded-nanogpt start a shard with 256 int32: one of these, a version, the token count."""


class TokenShards(Corpus):
    """Memory-mapped `.bin` files of token ids, as nanoGPT, modded-nanogpt and llm.c write them.

    Files named like `val.bin` or `fineweb_val_000.bin` are the validation side, and files named
    like `test.bin` are left out. Without validation files, `held_out` of the rows are held out.
    """

    path: Path
    """One file, or a folder of them."""
    dtype: Literal["uint16", "uint32"] = "uint16"
    """Of files that have no header."""
    vocabulary: PositiveInt | None = None
    """Default: the tokenizer's size, or without one the largest id plus one."""

    def load(self, tokenizer: Any, cache: pk.Cache) -> pk.Data:
        tokenizer = self.choose_tokenizer(tokenizer)
        sides: dict[str, list[np.ndarray]] = {"train": [], "validation": []}
        folder = self.path.is_dir()
        for file in sorted(self.path.glob("[!.]*.bin")) if folder else [self.path]:
            if (side := _side(file) if folder else "train") in sides:
                sides[side].append(self._open(file))
        if not sides["train"]:
            raise pk.InputError(f"{self.path} holds no .bin file of training tokens.")
        shards = sides["train"] + sides["validation"]
        largest = max(int(shard.max()) for shard in shards)
        size = self.vocabulary or (
            largest + 1 if tokenizer is None else pk.Codec.of(tokenizer).size
        )
        if largest >= size:
            raise pk.InputError(
                f"{self.path} holds the token id {largest:,}, and the vocabulary has {size:,}. "
                "Check `dtype`, and that this is the tokenizer that wrote the files."
            )
        train = pk.TokenRows(_Rows(sides["train"], self.length))
        if sides["validation"]:
            validation = pk.TokenRows(_Rows(sides["validation"], self.length))
        else:
            order, held = self.shuffled(len(train), "rows"), round(self.held_out * len(train))
            train, validation = train.take(order[held:]), train.take(order[:held])
        note = f"{self.path.name}: {sum(map(len, shards)):,} tokens in {len(shards)} files."
        return pk.Data(self.pools(train, validation), tokenizer, size, note)

    def _open(self, file: Path) -> np.ndarray:
        head = np.fromfile(file, "<i4", 3).tolist()
        headed = len(head) == 3 and head[0] in _HEADERS
        dtype = np.dtype(_HEADERS[head[0]] if headed else self.dtype)
        offset = _HEADER_BYTES * headed
        count, rest = divmod(file.stat().st_size - offset, dtype.itemsize)
        if count <= 0 or rest or (headed and count != head[2]):
            raise pk.InputError(f"{file} is empty, cut short, or not a file of {dtype} token ids.")
        tokens = np.asarray(np.memmap(file, dtype, "r", offset))
        start = tokens[:4096]
        if dtype == np.uint16 and not headed and start[1::2].max(initial=0) <= 3 < start.max():
            raise pk.InputError(f"{file} looks like 32-bit ids. Set `dtype: uint32`.")
        return tokens


def _side(file: Path) -> str:
    words = set("".join(c if c.isalpha() else " " for c in file.stem.lower()).split())
    if "train" in words:
        return "train"
    if words & {"val", "valid", "validation", "dev"}:
        return "validation"
    return "test" if "test" in words else "train"


class _Rows:
    """The rows of several shards as one array, as far as `TokenRows` needs one."""

    def __init__(self, shards: Sequence[np.ndarray], length: int) -> None:
        self._parts = [windows(shard, length) for shard in shards]
        self._starts = np.cumsum([0, *map(len, self._parts)])
        self.shape = int(self._starts[-1]), length + 1

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        found = np.empty((len(rows), self.shape[1]), np.uint32)
        parts = np.searchsorted(self._starts, rows, side="right") - 1
        for part in np.unique(parts):
            found[parts == part] = self._parts[part][rows[parts == part] - self._starts[part]]
        return found
