"""One forward pass for all the readouts that can use it, and for many cells at once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from probekit.components.cell import Cell
from probekit.components.probes import Combined, Reading, Readout, Row
from probekit.data.splits import Split
from probekit.ground.errors import InputError
from probekit.model import runner_of
from probekit.runner.capturing import reading_at
from probekit.stages.shared_batch import Batch, CellRun
from probekit.stages.wants import Asked, Want, want_of, wanted_logits
from probekit.tokens.feed import Feed

_LOGITS_A_TOKEN = 8192  # this many logits take about the memory of one token's activations


def read_out(cell: Cell, probes: Mapping[str, Readout], batch: Batch) -> None:
    """`probes` come by their names in the stage."""
    parts = {
        name: probe.parts(cell.model, cell.examples) if isinstance(probe, Combined) else ()
        for name, probe in probes.items()
    }
    by_input: dict[tuple[Any, Any], list[Asked]] = {}
    for name, probe in probes.items():
        for number, part in enumerate(parts[name] or [probe]):
            request = part.request(cell.model)
            asked = Asked(name, number if parts[name] else None, part, request)
            by_input.setdefault((request.target, request.text), []).append(asked)
    values = {
        (run, name): torch.zeros(len(cell.examples), len(own), dtype=torch.float64)
        for run in batch.runs
        for name, own in parts.items()
        if own
    }
    for group in by_input.values():
        found: dict[CellRun, list[tuple[int, str, Row]]] = {run: [] for run in batch.runs}
        for run, asked, indices, examples, row in _rows(cell, batch, group, len(by_input)):
            if asked.part is None:
                found[run] += zip(indices, repeat(asked.name), _each(asked.name, row, examples))
            else:
                values[run, asked.name][indices, asked.part] = row["value"].cpu().double()
        for run, rows in found.items():
            for _, name, row in sorted(rows, key=lambda each: each[0]):
                run.record.add(name, row)
    for (run, name), table in values.items():
        probe = probes[name]
        assert isinstance(probe, Combined)
        for row in probe.combine(cell.model, cell.examples, table):
            for each in _each(name, row, cell.examples):
                run.record.add(name, each)


def _rows(
    cell: Cell, batch: Batch, group: Sequence[Asked], rounds: int
) -> Iterator[tuple[CellRun, Asked, list[int], Split, Row]]:
    """What the readouts that feed the same tokens yield, batch by batch."""
    target, text = group[0].request.target, group[0].request.text
    split = cell.examples.reading(text) if text else cell.examples
    weight, extra = _cost(cell, group)
    for indices, examples in batch.examples(weight, extra, split=split):
        feed = cell.model.feed(examples, target=target)
        feed.place = indices, len(split)
        wants = [want_of(cell.model, feed, examples, asked) for asked in group]
        for run, want, reading in _readings(cell, batch, feed, wants, weight, extra):
            for row in want.asked.probe.read(reading):
                yield run, want.asked, indices, examples, row
        batch.done(batch.runs, feed, rounds)


def _each(name: str, row: Row, examples: Split) -> list[Row]:
    """One row for each example."""
    values = torch.as_tensor(row["value"])
    if values.shape != (len(examples),):
        raise InputError(f"{name} must give one value for each example.")
    return [
        {**row, "example": example["id"], "value": value}
        for example, value in zip(examples, values.tolist(), strict=True)
    ]


def _cost(cell: Cell, group: Sequence[Asked]) -> tuple[float, int]:
    """What the logits add to the price of each token, and of each row."""
    model, first = cell.model, cell.examples.take([0])
    head, positions = (
        runner_of(model).adapter.head(),
        [p for each in group for p in each.request.positions],
    )
    price = (cell.data.vocab_size or 0 if head is None else head.out_features) / _LOGITS_A_TOKEN
    few = [p for p in positions if isinstance(p, int) or getattr(p, "take", None)]
    if head is None or len(few) < len(positions):
        return 1 + price, 0
    if all(each.probe.candidates(model, first) is not None for each in group):
        return 1, 0
    return 1, int(price * len(positions))


def _readings(
    cell: Cell, batch: Batch, feed: Feed, wants: Sequence[Want], weight: float, extra: int
) -> Iterator[tuple[CellRun, Want, Reading]]:
    model, size = cell.model, len(feed)
    assert feed.examples is not None
    observed = list(dict.fromkeys(site for want in wants for site in want.asked.request.sites))
    baseline, donors = batch.baseline(feed, model.find_sites(observed)), batch.sharing.donors()
    unedited: Sequence[Tensor | None] = [None] * len(wants)
    if any(want.asked.request.baseline for want in wants) and baseline:
        with baseline.recording():
            unedited = wanted_logits(model, feed, cell.inputs, wants, 1)
    elif baseline:
        baseline.record(cell.inputs)
    for chunk in batch.chunks(feed, weight, extra):
        with ExitStack() as stack:
            whole = stack.enter_context(batch.attached(chunk, feed))
            if not baseline and any(want.asked.request.baseline for want in wants):
                with runner_of(
                    model
                ).baseline():  # what declares itself part of the model is on now
                    unedited = wanted_logits(model, feed, cell.inputs, wants, 1)
            if baseline:  # an observer must see every row, so then none joins late
                read = torch.cat([want.slots for want in wants], 1)
                stack.enter_context(baseline.reused(() if observed else batch.joins(chunk), read))
            seen = [
                stack.enter_context(
                    reading_at(
                        runner_of(model),
                        want.asked.request.sites,
                        feed,
                        want.slots.repeat(len(chunk), 1),
                        want.asked.name,
                    )
                )
                for want in wants
            ]
            logits = wanted_logits(model, whole, cell.inputs, wants, len(chunk), donors=donors)
        for index, run in enumerate(chunk):
            rows = slice(index * size, (index + 1) * size)
            for want, values, sites, before in zip(wants, logits, seen, unedited, strict=True):
                own = {name: x[rows] for name, x in sites.items()}
                parts = values[rows], want.valid, want.labels, want.candidates, own, before
                yield run, want, Reading(model, feed.examples, *parts)
