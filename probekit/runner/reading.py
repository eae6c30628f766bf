"""Reading many prompts into a key/value cache, and what they have in common only once.

The prompts form a tree. Two rows go along one branch for as long as their tokens are the same and
are edited in the same way. Each stretch of the tree is read when the first row needs it, after a
copy of the keys and values of the stretch before, and is let go when the last row has had it.

    reader = PromptReader(sheet, rows)       # if sheet.reads_in_parts()
    for some in batched(reader.order, 64):
        logits = [read.logits for read in reader.read(some)]
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from probekit.adapters.huggingface.key_values import KeyValues, Past
from probekit.hooks.call import Donors
from probekit.hooks.states import RowState, States, by_row
from probekit.runner.reports import Numbers, numbers_in
from probekit.runner.rows import CACHED_A_TOKEN, Row, Sheet
from probekit.tokens.feed import common_length
from probekit.tokens.mirrors import sent

_SHORTEST, _LEAST_SAVED = 4, 32  # a stretch of its own may cost one more pass
_PADDING, _SHARE_OF_PADDING = 256, 0.15

_Key = tuple[int, ...]
"""A number for each token of a prompt, which also says how it is edited."""


class Read(NamedTuple):
    """A row after its prompt."""

    logits: Tensor
    """`[vocabulary]`, of the token that follows."""
    past: Past
    state: RowState
    numbers: Numbers


@dataclass(eq=False)
class _Stretch:
    row: Row
    """One of those that go through it."""
    start: int
    stop: int
    before: "_Stretch | None"
    whole: bool = False
    """A plugin is to see it as in any decoding: all of the prompt, padded on the left."""
    read: Read | None = None

    def path(self) -> list["_Stretch"]:
        stretches = [self]
        while stretches[-1].before:
            stretches.append(stretches[-1].before)
        return stretches[::-1]


class PromptReader:
    def __init__(self, sheet: Sheet, rows: Sequence[Row]) -> None:
        windows = sheet.runner.caching.windows
        assert windows is not None
        self._sheet, self._windows = sheet, windows
        self._most = max(1, int(sheet.budget / sheet.token_cost))
        plain = {row: tuple(sheet.prompts[row.input]) for row in rows}
        ranks = _ranks(_tree({key: row for row, key in plain.items()}))
        self.order = sorted(rows, key=lambda row: (ranks[plain[row]], row))
        """The order in which to ask for the rows: those that have most in common are neighbours,
        and the longest come first."""
        keys = dict(_keys(sheet, plain))
        shared = _tree({keys[row]: row for row in rows if row in keys}, self._most)
        self._ends = {row: shared[key] for row, key in keys.items()}
        for row in plain.keys() - keys.keys():
            self._ends[row] = _Stretch(row, 0, len(plain[row]), None, whole=True)

    def read(self, rows: Sequence[Row], donors: Donors | None = None) -> list[Read]:
        """Each row can be asked for once."""
        ends = [self._ends.pop(row) for row in rows]
        unread = dict.fromkeys(s for end in ends for s in end.path() if not s.read)
        while unread:
            ready = [s for s in unread if s.before is None or s.before.read]
            for _, alike in groupby(sorted(ready, key=_kind), _kind):
                # The longest go first, so that an edit meets its positions in its first pass.
                for stretches in reversed(list(self._passes(list(alike)))):
                    self._read(stretches, donors or Donors())
            for stretch in ready:
                del unread[stretch]
                stretch.before = None
        return [end.read for end in ends if end.read]

    def _passes(self, stretches: list[_Stretch]) -> Iterator[list[_Stretch]]:
        sheet, together, real, past = self._sheet, list[_Stretch](), 0, 0
        context = sheet.runner.adapter.context_length or torch.inf
        for stretch in sorted(stretches, key=lambda s: (s.stop - s.start, s.row)):
            count, new = len(together) + 1, stretch.stop - stretch.start
            width = max(past, stretch.start) + new
            fits = count * new <= self._most and count * width <= CACHED_A_TOKEN * sheet.budget
            dense = (count - 1) * new - real <= max(_PADDING, _SHARE_OF_PADDING * real)
            if together and not (fits and dense and width <= context):
                yield together
                together, real, past = [], 0, 0
            together.append(stretch)
            real, past = real + new, max(past, stretch.start)
        if together:
            yield together

    def _read(self, stretches: list[_Stretch], donors: Donors) -> None:
        sheet, stretches = self._sheet, sorted(stretches, key=lambda s: s.row.cell)
        rows, lengths = [s.row for s in stretches], [s.stop - s.start for s in stretches]
        width = max(lengths)
        if stretches[0].whole:
            feed, ends = sheet.whole_prompts(rows), [width] * len(rows)
        else:
            sequences = [sheet.prompts[s.row.input][: s.stop] for s in stretches]
            feed, ends = sheet.continuing(rows, sequences, [s.start for s in stretches]), lengths
        pasts = [s.before.read.past for s in stretches if s.before and s.before.read]
        cache, states = KeyValues(self._windows, pasts, width), States()
        [slots] = sent([torch.tensor(ends) - 1], sheet.runner.device)
        logits, _ = sheet.logits(
            rows, feed, cache.arguments, donors, states, slots, of_prompts=True
        )
        own_states, numbers = by_row(states, len(rows)), numbers_in(states, len(rows))
        for index, stretch in enumerate(stretches):
            past = Past(cache, index, stretch.stop, width - ends[index])
            stretch.read = Read(logits[index], past, own_states[index], numbers[index])


def _kind(stretch: _Stretch) -> tuple[bool, bool]:
    """Only those of one kind can be read in one pass."""
    return stretch.whole, stretch.start > 0


def _keys(sheet: Sheet, prompts: dict[Row, _Key]) -> Iterator[tuple[Row, _Key]]:
    """Of the rows that can share a stretch."""
    for cell, rows in groupby(sorted(prompts, key=lambda row: row.cell), lambda row: row.cell):
        if (edited := sheet.edited_tokens(cell)) is None:
            continue
        for row in rows:
            key = prompts[row]
            for number, chosen in enumerate(edited):
                mark = (cell << 32) | (1 << (64 + number))  # above the bits of any token
                marks = zip(key, chosen[row.input].tolist(), strict=False)
                key = tuple(token | mark if is_edited else token for token, is_edited in marks)
            yield row, key


def _tree(rows: dict[_Key, Row], most: int | None = None) -> dict[_Key, _Stretch]:
    """The last stretch of each key. None is longer than `most`."""

    def stretch(key: _Key, stop: int, before: _Stretch | None) -> _Stretch:
        for start in range(before.stop if before else 0, stop, most or stop):
            before = _Stretch(rows[key], start, min(stop, start + (most or stop)), before)
        assert before is not None
        return before

    ends: dict[_Key, _Stretch] = {}
    branches: list[tuple[list[_Key], _Stretch | None]] = [(sorted(rows), None)] if rows else []
    while branches:
        keys, before = branches.pop()
        common = common_length([keys[0], keys[-1]])
        new = common - (before.stop if before else 0)
        if len(keys) > 1 and new >= _SHORTEST and new * (len(keys) - 1) >= _LEAST_SAVED:
            before = stretch(keys[0], common, before)
        if len(keys[0]) == common:
            ends[keys[0]] = stretch(keys[0], common, before)
            keys = keys[1:]
        branches += [(list(own), before) for _, own in groupby(keys, itemgetter(common))]
    return ends


def _ranks(ends: dict[_Key, _Stretch]) -> dict[_Key, int]:
    def place(key: _Key) -> list[tuple[int, Row]]:
        return [(-stretch.stop, stretch.row) for stretch in ends[key].path()]

    return {key: rank for rank, key in enumerate(sorted(ends, key=place))}
