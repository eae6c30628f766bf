"""Decoding in which a row leaves the batch when it ends, and waiting rows take the free places.

A row that joins has had its prompt read apart, and brings its keys, values and state. So the rows of
one batch may be at different steps, and each pass feeds one token of each.
"""

from collections import Counter, deque
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from probekit.adapters.huggingface.key_values import KeyValues, Past
from probekit.hooks.call import Donors
from probekit.hooks.states import RowState, by_row, joined, outline
from probekit.runner.reading import PromptReader
from probekit.runner.reports import numbers_in
from probekit.runner.rows import CACHED_A_TOKEN, Row
from probekit.runner.writing import Draft, Writer
from probekit.tokens.feed import Feed

_ROOM = 64  # new tokens between two copies of the cache
_FREE_SHARE = (
    0.25  # joining takes passes of its own and a copy of the cache, so rows join in groups
)


class _Live(NamedTuple):
    draft: Draft
    past: Past
    state: RowState


def write_in_relay(writer: Writer, rows: Sequence[Row]) -> None:
    reader = PromptReader(writer.sheet, rows)
    waiting, donors = deque(reader.order), Donors()
    batches: list[_Batch] = []
    while waiting or batches:
        running = [draft.row for batch in batches for draft in batch.drafts]
        newcomers: list[_Live] = []
        if joining := _joining(writer, running, waiting):
            donors = Donors()
            newcomers = _started(writer, reader, joining, donors)
        if newcomers or len(batches) > 1:
            batches = _regrouped(writer, batches, newcomers)
        for batch in batches:
            batch.step(donors)
        batches = [batch for batch in batches if batch.drafts]


def _joining(writer: Writer, running: Sequence[Row], waiting: deque[Row]) -> list[Row]:
    """Take from the waiting rows as many as fit beside those that run, if that is enough of them."""
    sheet = writer.sheet

    def cost(row: Row) -> float:
        longest = len(sheet.prompts[row.input]) + writer.settings.max_new_tokens
        return max(longest / CACHED_A_TOKEN, writer.row_cost)

    most, count, budget = max(map(cost, running), default=0), len(running), sheet.budget
    for row in waiting:
        if count and (count + 1) * max(most, cost(row)) > budget:
            break
        most, count = max(most, cost(row)), count + 1
    free = count - len(running)
    if free < min(len(waiting), _FREE_SHARE * count):
        return []
    if free:
        fed = sum(len(sheet.prompts[waiting[index].input]) for index in range(free))
        sheet.note(count, max(count * most, min(budget, fed * sheet.token_cost)))
    return [waiting.popleft() for _ in range(free)]


def _started(writer: Writer, reader: PromptReader, rows: list[Row], donors: Donors) -> list[_Live]:
    """Those that go on after their first token."""
    reads = reader.read(rows, donors)
    drafts = writer.start(rows, (list(writer.sheet.prompts[row.input]) for row in rows))
    logits = torch.stack([read.logits for read in reads])
    writer.write(drafts, logits, lambda: [read.numbers for read in reads])
    pairs = zip(drafts, reads, strict=True)
    return [_Live(draft, read.past, read.state) for draft, read in pairs if not draft.ended]


def _regrouped(writer: Writer, batches: list["_Batch"], newcomers: list[_Live]) -> list["_Batch"]:
    """One batch, unless the states of a cell's rows differ in their names or shapes. They may, if a
    plugin first writes one after the prompt. Such rows run apart until their states are alike."""
    groups: list[list[_Live]] = []
    kinds: dict[int, dict[Hashable, int]] = {}
    for live in [*(live for batch in batches for live in batch.apart()), *newcomers]:
        of_cell = kinds.setdefault(live.draft.row.cell, {})
        number = of_cell.setdefault(outline(live.state), len(of_cell))
        if number == len(groups):
            groups.append([])
        groups[number].append(live)
    if not newcomers and len(groups) >= len(batches):
        return batches
    return [_Batch(writer, group) for group in groups]


class _Batch:
    def __init__(self, writer: Writer, members: Sequence[_Live]) -> None:
        members = sorted(members, key=lambda live: live.draft.row.cell)
        self._writer, self.drafts = writer, [live.draft for live in members]
        windows = writer.sheet.runner.caching.windows
        assert windows is not None
        left = writer.settings.max_new_tokens - min(draft.steps for draft in self.drafts)
        self._cache = KeyValues(windows, [live.past for live in members], min(left, _ROOM))
        self._states = joined([live.state for live in members])
        self._feed = self._last_tokens()

    def _last_tokens(self) -> Feed:
        sequences = [draft.output.input_ids + draft.output for draft in self.drafts]
        cached = [len(sequence) - 1 for sequence in sequences]
        return self._writer.sheet.continuing(self._rows, sequences, cached)

    @property
    def _rows(self) -> list[Row]:
        return [draft.row for draft in self.drafts]

    def apart(self) -> list[_Live]:
        self._writer.sheet.seat(self._rows)
        states = by_row(self._states, len(self.drafts))
        return [
            _Live(draft, Past(self._cache, index, _cached(draft)), states[index])
            for index, draft in enumerate(self.drafts)
        ]

    def step(self, donors: Donors) -> None:
        writer, feed, states, count = self._writer, self._feed, self._states, len(self.drafts)
        logits, _ = writer.sheet.logits(self._rows, feed, self._cache.arguments, donors, states)
        chosen = writer.write(self.drafts, logits, partial(numbers_in, states, count))
        if not any(draft.ended for draft in self.drafts):
            assert feed.main is not None
            self._feed = replace(feed, main=feed.main.followed_by(chosen, [True] * count, True))
            self._states = states.onward()
            return
        staying, own_states = _staying(self.drafts), by_row(states, count)
        self.drafts = [self.drafts[index] for index in staying]
        if staying:
            self._cache.keep(staying, max(map(_cached, self.drafts)))
            self._states = joined([own_states[index] for index in staying])
            self._feed = self._last_tokens()


def _cached(draft: Draft) -> int:
    return len(draft.output.input_ids) + len(draft.output) - 1


def _staying(drafts: Sequence[Draft]) -> list[int]:
    """The indices of those that go on, with each cell's together, and as few moved as can be."""
    live = [index for index, draft in enumerate(drafts) if not draft.ended]
    order: list[int] = []
    for count in Counter(drafts[index].row.cell for index in live).values():
        places = range(len(order), len(order) + count)
        own = set(live[places.start : places.stop])
        movers = iter(sorted(own.difference(places)))
        order += [place if place in own else next(movers) for place in places]
    return order
