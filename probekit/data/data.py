"""What a data set loads: named splits, and the tokenizer that goes with them."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch

from probekit.data.codec import Codec
from probekit.data.frames import as_rows, batch_rows
from probekit.data.splits import Examples, Split, TokenRows, is_loaded
from probekit.ground.digests import digest
from probekit.ground.errors import InputError, suggest

T = TypeVar("T")
_HELD_OUT = ("test", "validation", "dev", "val", "valid", "eval")


@dataclass(eq=False)
class Data:
    """Splits by name: `train`, `validation` and `test` by convention, or the single split `all`."""

    splits: Mapping[str, Any]
    """Each becomes a `Split`; it may be given as texts, mappings, a DataFrame or token rows."""
    tokenizer: Any = None
    """The tokenizer that goes with the data, for a model that is made from it."""
    vocab_size: int | None = None
    """How many token ids there are. It is taken from the tokenizer when there is one."""
    note: str = ""
    """What a reader of the report should know: origin, credit, who wrote and labelled it."""
    bare_tensor: bool = field(default=False, init=False, repr=False)
    """Whether `intervene` was given token rows as a plain tensor, which does not name its axes."""
    _remembered: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        self.splits = {name: _split(part) for name, part in self.splits.items()}
        if self.vocab_size is None and self.tokenizer is not None:
            self.vocab_size = Codec.of(self.tokenizer).size

    @classmethod
    def of(cls, value: Any) -> "Data":
        """Data from texts, mappings, a DataFrame, a tensor of token rows, or a dict of those."""
        if isinstance(value, Data):
            return value
        divided = isinstance(value, Mapping) and not _is_batch(value)
        return cls(value if divided else {"all": value})

    def split(self, name: str | None = None) -> Split:
        """One split. The default is the held-out one; undivided data also serves as `train`."""
        if name is None:
            name = self._held_out()
        elif name == "train" and list(self.splits) == ["all"]:
            name = "all"
            whole = self.splits[name]
            if whole.has("split") and len({example.get("split") for example in whole}) > 1:
                raise InputError(
                    'The data has a column "split", and is not divided by it, so all of it would '
                    "be trained on. Give a table `split: split`, or give {train: ..., test: ...}."
                )
        if not self.splits:
            raise InputError("This needs data: give `data` in the recipe, or data= in Python.")
        if name not in self.splits:
            raise InputError(f'The data has no split "{name}". {suggest(name, self.splits)}')
        if not len(self.splits[name]):
            raise InputError(f'The split "{name}" has no examples. Does a `limit` leave none?')
        return self.splits[name]

    def _held_out(self) -> str:
        spelt = {name.casefold(): name for name in self.splits}
        if known := [spelt[name] for name in _HELD_OUT if name in spelt]:
            return known[0]
        others = [name for name in self.splits if name.casefold() != "train"]
        if "train" in spelt and len(others) > 1:
            raise InputError(
                f"It is unclear which split is held out: {', '.join(others)}. Name it in the "
                "stage's `split`, or `eval_split` in training."
            )
        return next(iter(others or self.splits), "all")

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        """Compute something of the data alone, such as counts, once in each process."""
        if key not in self._remembered:
            self._remembered[key] = make()
        return self._remembered[key]

    @cached_property
    def digest(self) -> str:
        """A hash of all its examples, by which stored work notices a change."""
        splits = {name: split.digest() for name, split in self.splits.items()}
        return digest(splits, self.vocab_size)


def loaded_splits(data: Data) -> dict[str, Split]:
    """Without those that nothing has used yet, and that would have to be downloaded."""
    return {name: split for name, split in data.splits.items() if is_loaded(split)}


class LatestData:
    """Keeps what was computed from the user's data, for as long as they pass the same contents."""

    def __init__(self) -> None:
        self._given: object = None
        self._data = Data({})

    def read(self, given: Any) -> Data:
        if given is None:
            return Data({})
        fresh = as_it_is_now(given)
        if fresh.digest != self._data.digest or given is not self._given:
            self._given, self._data = given, fresh
            parts = (
                given.values() if isinstance(given, Mapping) and not _is_batch(given) else [given]
            )
            fresh.bare_tensor = any(
                isinstance(part, torch.Tensor | np.ndarray) and part.ndim == 2 for part in parts
            )
        return self._data


def as_it_is_now(given: Any) -> Data:
    """Data that remembers nothing, since the user may have changed it in place."""
    return replace(Data.of(given))


def _is_batch(value: Any) -> bool:
    """Whether it is what a tokenizer returns."""
    return isinstance(value, Mapping) and "input_ids" in value


def _split(value: Any) -> Split:
    if isinstance(value, Split):
        return value
    value = batch_rows(value) if _is_batch(value) else as_rows(value)
    if isinstance(value, torch.Tensor | np.ndarray):
        if torch.as_tensor(value[:1]).is_floating_point():
            return Examples({"input": row} for row in value)
        return TokenRows(value)
    if not isinstance(value, list | tuple):
        raise InputError(
            f"A {type(value).__name__} cannot serve as data. "
            "Give a list of texts or mappings, a DataFrame, a Dataset, or a tensor of token rows."
        )
    return Examples(value)
