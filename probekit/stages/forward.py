"""One forward pass for all the readouts that can use it, and for many cells at once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from probekit.components.cell import Cell
from probekit.components.probes import Combined, Reading, Readout, Request, Row
from probekit.data.splits import Split
from probekit.errors import InputError, ProbekitError
from probekit.model import Model
from probekit.runner import passes
from probekit.runner.capturing import reading_at
from probekit.stages.batching import Batch, CellRun
from probekit.tokens.feed import IGNORED, Feed
from probekit.tokens.positions import compact, take

_LOGITS_A_TOKEN = 8192  # this many logits take about the memory of one token's activations


@dataclass
class _Asked:
    name: str
    part: int | None
    """Its number, if it is a part of the probe of that name."""
    probe: Readout
    request: Request


@dataclass
class _Want:
    """One readout's share of a pass over one batch of examples."""

    asked: _Asked
    slots: Tensor
    valid: Tensor
    labels: Tensor
    candidates: Tensor | None


def read_out(cell: Cell, probes: Mapping[str, Readout], batch: Batch) -> None:
    """`probes` come by their names in the stage."""
    parts = {
        name: probe.parts(cell.model, cell.examples) if isinstance(probe, Combined) else ()
        for name, probe in probes.items()
    }
    by_input: dict[tuple[Any, Any], list[_Asked]] = {}
    for name, probe in probes.items():
        for number, part in enumerate(parts[name] or [probe]):
            request = part.request(cell.model)
            asked = _Asked(name, number if parts[name] else None, part, request)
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
    cell: Cell, batch: Batch, group: Sequence[_Asked], rounds: int
) -> Iterator[tuple[CellRun, _Asked, list[int], Split, Row]]:
    """What the readouts that feed the same tokens yield, batch by batch."""
    target, text = group[0].request.target, group[0].request.text
    split = cell.examples.reading(text) if text else cell.examples
    weight, extra = _cost(cell, group)
    for indices, examples in batch.examples(weight, extra, split=split):
        feed = cell.model.feed(examples, target=target)
        feed.place = indices, len(split)
        wants = [_want(cell.model, feed, examples, asked) for asked in group]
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
        {**row, "example": example["id"], "group": example.get("group"), "value": value}
        for example, value in zip(examples, values.tolist(), strict=True)
    ]


def _cost(cell: Cell, group: Sequence[_Asked]) -> tuple[float, int]:
    """What the logits add to the price of each token, and of each row."""
    model, first = cell.model, cell.examples.take([0])
    head, positions = model.adapter.head(), [p for each in group for p in each.request.positions]
    price = (cell.data.vocab_size or 0 if head is None else head.out_features) / _LOGITS_A_TOKEN
    few = [p for p in positions if isinstance(p, int) or getattr(p, "take", None)]
    if head is None or len(few) < len(positions):
        return 1 + price, 0
    if all(each.probe.candidates(model, first) is not None for each in group):
        return 1, 0
    return 1, int(price * len(positions))


def _want(model: Model, feed: Feed, examples: Split, asked: _Asked) -> _Want:
    request, candidates = asked.request, asked.probe.candidates(model, examples)
    candidates = None if candidates is None else candidates.to(model.device)
    if feed.main is None or feed.labels is None:
        slots = torch.zeros(len(feed), 1, dtype=torch.long, device=model.device)
        return _Want(asked, slots, slots == 0, slots + IGNORED, candidates)
    if request.token is None:
        slots, valid = feed.main.gather(request.positions)
    else:
        slots, valid = compact(feed.main.mask & (feed.main.ids == request.token))
    if request.predicted:
        slots, valid = (slots - 1).clamp(min=0), valid & (slots > 0)
    if not (present := valid.any(1)).all():
        name = examples.describe(int(present.int().argmin()))
        token = "token" if request.token is None else model.decode([request.token])
        raise InputError(f"{name} has no {token} where {asked.name} reads.")
    return _Want(asked, slots, valid, take(feed.labels, slots).where(valid, IGNORED), candidates)


def _readings(
    cell: Cell, batch: Batch, feed: Feed, wants: Sequence[_Want], weight: float, extra: int
) -> Iterator[tuple[CellRun, _Want, Reading]]:
    model, size = cell.model, len(feed)
    assert feed.examples is not None
    observed = list(dict.fromkeys(site for want in wants for site in want.asked.request.sites))
    baseline, donors = batch.baseline(feed, model.find_sites(observed)), batch.sharing.donors()
    unedited: Sequence[Tensor | None] = [None] * len(wants)
    if any(want.asked.request.baseline for want in wants) and baseline:
        with baseline.recording():
            unedited = _logits(model, feed, cell.inputs, wants, 1)
    elif baseline:
        baseline.record(cell.inputs)
    for chunk in batch.chunks(feed, weight, extra):
        with ExitStack() as stack:
            whole = stack.enter_context(batch.attached(chunk, feed))
            if not baseline and any(want.asked.request.baseline for want in wants):
                with model.runner.baseline():  # what declares itself part of the model is on now
                    unedited = _logits(model, feed, cell.inputs, wants, 1)
            if baseline:  # an observer must see every row, so then none joins late
                stack.enter_context(baseline.reused(() if observed else batch.joins(chunk)))
            seen = [
                stack.enter_context(
                    reading_at(
                        model.runner,
                        want.asked.request.sites,
                        feed,
                        want.slots.repeat(len(chunk), 1),
                        want.asked.name,
                    )
                )
                for want in wants
            ]
            logits = _logits(model, whole, cell.inputs, wants, len(chunk), donors=donors)
        for index, run in enumerate(chunk):
            rows = slice(index * size, (index + 1) * size)
            for want, values, sites, before in zip(wants, logits, seen, unedited, strict=True):
                own = {name: x[rows] for name, x in sites.items()}
                parts = values[rows], want.valid, want.labels, want.candidates, own, before
                yield run, want, Reading(model, feed.examples, *parts)


def _logits(
    model: Model,
    feed: Feed,
    inputs: Mapping[str, Any],
    wants: Sequence[_Want],
    cells: int,
    **options: Any,
) -> list[Tensor]:
    """Each readout's own positions and columns, out of one pass."""
    slots = torch.cat([want.slots for want in wants], 1).repeat(cells, 1)
    named = [want.candidates.repeat(cells, 1) for want in wants if want.candidates is not None]
    columns = torch.cat(named, 1) if len(named) == len(wants) else None
    head = passes.private_head(model.runner)
    logits, _ = passes.logits_at(
        model.runner, head, feed, inputs, slots if feed.main else None, columns, **options
    )
    if logits.shape[1] == 1:  # also a classifier, which has one answer wherever it is asked
        logits = logits.expand(-1, slots.shape[1], -1)
    valid = torch.cat([want.valid for want in wants], 1).repeat(cells, 1)
    if not (logits.amax(2) < torch.inf)[valid].all():
        raise ProbekitError(
            "The logits are NaN or infinite. An edit may be too strong for the dtype."
        )
    parts = list(logits.split([want.slots.shape[1] for want in wants], 1))
    if columns is not None:
        widths = [each.shape[1] for each in named]
        return [part.split(widths, 2)[index] for index, part in enumerate(parts)]
    for index, want in enumerate(wants):
        if want.candidates is not None:
            own = want.candidates.repeat(cells, 1)[:, None].expand(-1, want.slots.shape[1], -1)
            parts[index] = parts[index].gather(2, own)
    return parts
