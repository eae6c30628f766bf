"""Which files of token ids belong to which split, and how wide their ids are."""

import re
from pathlib import Path

import numpy as np

import probekit as pk

_HEADER_BYTES = 1024
_HEADERS = {20240520: "uint16", 20240801: "uint32"}
"""llm.c and modded-nanogpt start a shard with 256 int32: one of these, a version, the token count."""
_SIDES = {
    "train": "train|training|pretrain|pretraining",
    "validation": "val|valid|validate|validation|dev|eval|evaluation|held ?out|hold ?out",
    "test": "test|testing",
}
_SAMPLE = 4096


def files_by_side(path: Path) -> dict[str, list[Path]]:
    """The files of `train` and of `validation`. Beside `.bin` files, a `.npy` is not a shard."""
    if not path.is_dir():
        return {"train": [path], "validation": []}
    files: dict[str | None, list[Path]] = {side: [] for side in (*_SIDES, None)}
    for file in sorted(path.glob("[!.]*.bin")) or sorted(path.glob("[!.]*.npy")):
        files[_side(file)].append(file)
    if files["train"] and files[None]:
        raise pk.InputError(
            f"The name of {files[None][0]} does not say its split, as that of "
            f"{files['train'][0].name} does. Put train, val or test into it, or move the file away."
        )
    if not files["train"] and not files[None]:
        raise pk.InputError(f"{path} holds no .bin or .npy file of training tokens.")
    return {"train": files["train"] or files[None], "validation": files["validation"]}


def _side(file: Path) -> str | None:
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+", file.stem)).lower()
    sides = [side for side in _SIDES if re.search(rf"\b({_SIDES[side]})(s|set|data)?\b", words)]
    if "train" in sides and len(sides) > 1:
        raise pk.InputError(f"The name of {file} says both train and {sides[1]}. Rename it.")
    return sides[0] if sides else None


def open_shard(file: Path, stated: str | None) -> np.ndarray:
    """Its ids, memory-mapped. `stated` is the dtype that the user gave."""
    with file.open("rb") as stream:
        start = stream.read(12)
    if start.startswith(b"\x93NUMPY"):
        tokens = _saved_array(file)
    elif start.startswith(b"PK\x03\x04"):
        raise pk.InputError(
            f"{file} is an archive, as from torch.save or np.savez. Save the ids with np.save."
        )
    elif (magic := int.from_bytes(start[:4], "little")) in _HEADERS:
        tokens = _mapped(file, _HEADERS[magic], _HEADER_BYTES)
        if len(tokens) != int.from_bytes(start[8:], "little"):
            raise pk.InputError(f"{file} does not hold as many tokens as its header says.")
    else:
        tokens = _mapped(file, stated or "uint16", 0)
        _require_width(file, tokens)
    if stated and tokens.dtype != stated:
        raise pk.InputError(
            f"The header of {file} says {tokens.dtype}, and `dtype` is {stated}. Leave `dtype` out."
        )
    if tokens.dtype.kind == "i" and tokens.min() < 0:
        raise pk.InputError(f"{file} holds {tokens.min()}, which is no token id. Check `dtype`.")
    return tokens


def _saved_array(file: Path) -> np.ndarray:
    try:
        tokens = np.asarray(np.load(file, mmap_mode="r"))
    except ValueError as error:
        raise pk.InputError(f"{file} is cut short, or not an array of numbers: {error}") from None
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu" or not len(tokens):
        raise pk.InputError(
            f"{file} holds {tokens.dtype} of shape {list(tokens.shape)}. Save the token ids as "
            "one flat array of integers."
        )
    return tokens


def _mapped(file: Path, dtype: str, offset: int) -> np.ndarray:
    count, rest = divmod(file.stat().st_size - offset, np.dtype(dtype).itemsize)
    if count <= 0 or rest:
        raise pk.InputError(f"{file} is empty, cut short, or not a file of {dtype} token ids.")
    return np.asarray(np.memmap(file, dtype, "r", offset))


def _require_width(file: Path, tokens: np.ndarray) -> None:
    """Refuse ids that are wider than they were read: no vocabulary fills their upper bytes."""
    sample = tokens[:_SAMPLE].view(np.uint8)
    for wider in ("int64", "uint32"):
        size = np.dtype(wider).itemsize
        if size <= tokens.itemsize or tokens.nbytes % size or len(sample) < 4 * size:
            continue
        # Where all ids are small, the upper bytes must be zero: a true small id is no upper half.
        largest = 1 << 20 if tokens[:_SAMPLE].max() > 255 else 1 << 8
        if 0 < sample.view(f"<u{size}").max() < largest:
            raise pk.InputError(f"{file} looks like {8 * size}-bit ids. Set `dtype: {wider}`.")
    if tokens.itemsize > 2 and tokens[:_SAMPLE].max() >= 1 << 24:
        raise pk.InputError(
            f"Read as {tokens.dtype}, {file} holds the id {tokens[:_SAMPLE].max():,}, which no "
            "vocabulary has. Give `dtype` the type that it was written with."
        )
