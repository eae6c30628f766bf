"""Decoding rows that start together, with the cache that the model makes for itself, or with none.

A row that ends leaves, unless the cache or someone else counts on its place. Then it is fed padding.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch

from probekit.adapters.caches import take_cached
from probekit.hooks.call import Donors
from probekit.hooks.states import States, by_row, joined
from probekit.runner.reports import numbers_in
from probekit.runner.rows import Row, Sheet
from probekit.runner.writing import Writer
from probekit.tokens.feed import Feed
from probekit.tokens.mirrors import on_device, on_host

_TOKENS_A_PICTURE = 256  # or a sound


def write_in_cohorts(writer: Writer, rows: Sequence[Row]) -> None:
    whole = object()
    for cohort in _cohorts(writer, rows):
        _write(writer, sorted(cohort, key=lambda row: (row.cell, row)), whole)


def _cohorts(writer: Writer, rows: Sequence[Row]) -> Iterator[list[Row]]:
    """Rows that fit in one batch, and do not change each other's outputs there."""
    sheet, runner = writer.sheet, writer.sheet.runner
    alone = len(rows) > 1 and runner.adapter.batch_mates_matter
    switches = _switches(sheet) if sheet.captured else []
    pads = lru_cache(sheet.pads_left)
    cohort: list[Row] = []
    cost = 0.0
    for row in sorted(rows, key=lambda row: (len(sheet.prompts[row.input]), row)):
        length = len(sheet.prompts[row.input])
        longest = length + writer.settings.max_new_tokens
        own = max(longest * sheet.token_cost, writer.row_cost)
        own += 0 if sheet.reads_tokens else _TOKENS_A_PICTURE
        if cohort:
            padded = length > len(sheet.prompts[cohort[0].input])
            full = alone or (len(cohort) + 1) * own > sheet.budget
            # Reading the sequences anew replaces a capture, also that of a row which has ended.
            apart = any(length <= switch < longest for switch in switches)
            if full or apart or (padded and not pads(longest)):
                sheet.note(len(cohort), cost)
                yield cohort
                cohort = []
        cohort.append(row)
        cost = len(cohort) * own
    sheet.note(len(cohort), cost)
    yield cohort


def _switches(sheet: Sheet) -> list[int]:
    """The lengths of a sequence after which what is cached of it no longer holds."""
    return [switch - sheet.prefix_length for switch in sheet.runner.adapter.length_limits.switches]


def _write(writer: Writer, rows: list[Row], whole: object) -> None:
    sheet, adapter = writer.sheet, writer.sheet.runner.adapter
    feed = sheet.whole_prompts(rows)
    feed.whole, feed.cohort = whole, feed.place
    prompts = zip(on_host(feed.ids), on_host(feed.mask), strict=True)
    drafts = writer.start(rows, (ids[mask].tolist() for ids, mask in prompts))
    cache: dict[str, Any] | None = {} if writer.settings.cache else None
    donors, switches = Donors(), _switches(sheet)
    logits, states, cached = _read_prompts(sheet, rows, feed, cache, donors)
    while True:
        chosen = writer.write(drafts, logits, partial(numbers_in, states, len(rows)))
        if not any(live := [not draft.ended for draft in drafts]):
            return
        assert feed.main is not None
        if cache and feed.main.mask.shape[1] in switches:
            cache, cached = {}, False
        feed = replace(feed, main=feed.main.followed_by(chosen, live, cached))
        states = states.onward() if cached else States()
        if not all(live) and _may_leave(sheet, cached):
            staying = [index for index, is_live in enumerate(live) if is_live]
            own_states, kept = by_row(states, len(rows)), torch.tensor(staying)
            states = joined([own_states[index] for index in staying])
            drafts = [drafts[index] for index in staying]
            rows, feed = [draft.row for draft in drafts], feed.take(kept)
            take_cached(cache or {}, on_device(kept, logits.device))
        del logits
        logits, output = sheet.logits(rows, feed, cache, donors, states)
        cached = cache is not None and adapter.keep(output, cache)
        del output


def _may_leave(sheet: Sheet, cached: bool) -> bool:
    if not cached and sheet.captured:  # a capture holds the last pass, which must have every row
        return False
    return not sheet.fixed and (not cached or sheet.runner.caching.takes_rows)


def _read_prompts(
    sheet: Sheet, rows: list[Row], feed: Feed, cache: dict[str, Any] | None, donors: Donors
) -> tuple[torch.Tensor, States, bool]:
    """Every row's logits and state, and whether the model has cached. Of rows that have the same
    prompt and do not edit it, only the first is read."""
    unedited = {cell: sheet.pass_over_prompts(cell) for cell in {row.cell for row in rows}}
    firsts: dict[object, int] = {}
    sources = []
    for index, row in enumerate(rows):
        shares = unedited[row.cell] and sheet.reads_tokens
        sources.append(
            firsts.setdefault(tuple(sheet.prompts[row.input]) if shares else index, index)
        )
    runner, states, read = sheet.runner, States(), list(firsts.values())
    if (
        len(read) == len(rows)
        or sheet.fixed
        or (cache is not None and not runner.caching.takes_rows)
    ):
        logits, output = sheet.logits(rows, feed, cache, donors, states, of_prompts=True)
        return logits, states, cache is not None and runner.adapter.keep(output, cache)
    fed, some = feed.take(torch.tensor(read)), [rows[index] for index in read]
    logits, output = sheet.logits(some, fed, cache, donors, states, of_prompts=True)
    cached = cache is not None and runner.adapter.keep(output, cache)
    numbers = {index: number for number, index in enumerate(read)}
    copies = [numbers[source] for source in sources]
    own_states, on_its_device = by_row(states, len(read)), torch.tensor(copies).to(logits.device)
    take_cached(cache or {}, on_its_device)
    sheet.seat(rows)
    return logits[on_its_device], joined([own_states[number] for number in copies]), cached
