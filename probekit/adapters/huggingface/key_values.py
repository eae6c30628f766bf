"""A key/value cache whose rows can come from other caches, and leave.

transformers' own cache copies all that it holds at every step. This one has room to spare, and writes
a step's keys and values in place. Every row ends at the same slot, with its padding on the left and
none inside it, so a sliding window covers the same tokens as it does for that row alone.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from probekit.tokens.mirrors import on_device

Windows = Sequence[int | None]
"""For each layer, how many tokens it attends to. None stands for all."""


def windows_of(made: Any) -> Windows | None:
    """From a cache that the model made. None if it holds anything but keys and values."""
    plain = DynamicLayer, DynamicSlidingWindowLayer
    if type(made) is not DynamicCache or any(type(layer) not in plain for layer in made.layers):
        return None
    return [getattr(layer, "sliding_window", None) for layer in made.layers]


class Past(NamedTuple):
    """The keys and values of one sequence, where they lie."""

    cache: "KeyValues"
    row: int
    length: int
    after: int = 0
    """How many slots of padding follow them."""


class KeyValues:
    def __init__(
        self, windows: Windows, pasts: Sequence[Past] = (), room: int = 0, width: int = 0
    ) -> None:
        """It starts with a copy of `pasts`, one for each row and padded to at least `width` slots, and
        makes `room` slots at a time."""
        self.layers = [_Layer(window, room) for window in windows]
        whole = DynamicCache()
        whole.layers = list(self.layers)
        self.arguments: dict[str, Any] = {"past_key_values": whole}
        """The `cache` of `Adapter.call`."""
        if pasts:
            self._fill(pasts, room, max(width, *(past.length for past in pasts)))

    def _fill(self, pasts: Sequence[Past], room: int, width: int) -> None:
        by_source: dict[KeyValues, list[int]] = {}
        for row, past in enumerate(pasts):
            by_source.setdefault(past.cache, []).append(row)
        for source, rows in by_source.items():
            places = cache(partial(_places, [pasts[row] for row in rows], width))
            targets = torch.tensor(rows)
            for layer, theirs in zip(self.layers, source.layers, strict=True):
                layer.copy_from(theirs, places, targets, (len(pasts), width + room))
                layer.end = width

    def keep(self, rows: Sequence[int], length: int) -> None:
        """Only these rows, in this order, and their last `length` slots. A row that stays in its
        place is not copied."""
        moves = torch.tensor([(new, old) for new, old in enumerate(rows) if new != old])
        for layer in self.layers:
            layer.start = layer.end - length
            if not len(moves):
                continue
            for store in layer.stores:
                new, old = on_device(moves, store.device).T
                live = store[:, :, layer.start : layer.end]
                live.index_copy_(0, new, live.index_select(0, old))


def _places(
    pasts: Sequence[Past], width: int, heads: int, slots: int, end: int, device: torch.device
) -> Tensor:
    """Where each of `[row, head, width]` lies in a flattened store. A row's first token also fills
    its padding, which is masked and must only be finite."""
    numbers = torch.tensor([(past.row, past.length, end - past.after) for past in pasts])
    row, length, stop = numbers.to(device).T[:, :, None, None]
    slot = stop + torch.arange(-width, 0, device=device).maximum(-length)
    return (row * heads + torch.arange(heads, device=device)[:, None]) * slots + slot


class _Layer(DynamicLayer):  # type: ignore[misc]
    def __init__(self, window: int | None, room: int) -> None:
        super().__init__()
        self.sliding_window, self.is_sliding, self._room = window, window is not None, room
        self.stores: list[Tensor] = []
        """Keys and values `[row, head, slot, width]`. The slots from `start` to `end` are in use."""
        self.start = self.end = 0

    def copy_from(
        self, other: "_Layer", places: Callable[..., Tensor], rows: Tensor, size: tuple[int, int]
    ) -> None:
        """Into `rows`. `size` has the numbers of rows and slots that this layer is to have."""
        self.stores = self.stores or [_store(like, *size) for like in other.stores]
        self.is_initialized = bool(self.stores)
        for store, theirs in zip(self.stores, other.stores, strict=True):
            wanted = places(*theirs.shape[1:3], other.end, theirs.device)
            found = (
                theirs.flatten(0, 2).index_select(0, wanted.flatten()).unflatten(0, wanted.shape)
            )
            store[:, :, : wanted.shape[2]].index_copy_(0, on_device(rows, store.device), found)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        rows, _, new, _ = key_states.shape
        seen, _ = self.get_mask_sizes(new)
        if not self.stores or self.end + new > self.stores[0].shape[2]:
            self._grow([key_states, value_states])
        self.end += new
        for store, states in zip(self.stores, (key_states, value_states), strict=True):
            store[:rows, :, self.end - new : self.end] = states
        self.keys, self.values = (x[:rows, :, self.end - seen : self.end] for x in self.stores)
        return self.keys, self.values

    def _grow(self, states: Sequence[Tensor]) -> None:
        (rows, _, new, _), length = states[0].shape, self.get_seq_length()
        larger = [_store(like, rows, length + max(new, self._room)) for like in states]
        for store, old in zip(larger, self.stores, strict=False):
            store[:, :, :length] = old[:rows, :, self.start : self.end]
        self.stores, self.start, self.end, self.is_initialized = larger, 0, length, True

    def get_seq_length(self) -> int:
        return self.end - self.start

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """How many keys the next tokens are given, and the slot of the first."""
        length = self.get_seq_length()
        first = max(0, length - self.sliding_window + 1) if self.sliding_window else 0
        return length - first + query_length, first


def _store(like: Tensor, rows: int, slots: int) -> Tensor:
    return like.new_empty(rows, like.shape[1], slots, like.shape[3])
