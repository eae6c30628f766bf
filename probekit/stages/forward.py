"""One forward pass for all the readouts that can use it, and for many cells at once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from probekit.components.cell import Cell
from probekit.components.probes import Reading, Readout, Request, Row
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
class _Want:
    """One readout's part of a pass over one batch of examples."""

    probe: Readout
    request: Request
    slots: Tensor
    valid: Tensor
    labels: Tensor
    candidates: Tensor | None


def read_out(cell: Cell, probes: Sequence[Readout], batch: Batch) -> None:
    by_target: dict[str | None, list[tuple[Readout, Request]]] = {}
    for probe in probes:
        request = probe.request(cell.model)
        by_target.setdefault(request.target, []).append((probe, request))
    for target, asked in by_target.items():
        found: dict[CellRun, list[tuple[int, str, Row]]] = {run: [] for run in batch.runs}
        weight, extra = _cost(cell, asked)
        for indices, examples in batch.examples(weight, extra):
            feed = cell.model.feed(examples, target=target)
            feed.place = indices, len(cell.examples)
            wants = [_want(cell.model, feed, examples, *each) for each in asked]
            names = [{"example": each["id"], "group": each.get("group")} for each in examples]
            for run, want, reading in _readings(cell, batch, feed, wants, weight, extra):
                for row in want.probe.read(reading):
                    values = torch.as_tensor(row["value"])
                    if values.shape != (len(examples),):
                        raise InputError(f"{want.probe.use} must give one value for each example.")
                    found[run] += [
                        (index, want.probe.use, {**row, **name, "value": value})
                        for index, name, value in zip(indices, names, values.tolist(), strict=True)
                    ]
            batch.done(batch.runs, feed, len(by_target))
        for run, rows in found.items():
            for _, use, row in sorted(rows, key=lambda each: each[0]):
                run.record.add(use, row)


def _cost(cell: Cell, asked: Sequence[tuple[Readout, Request]]) -> tuple[float, int]:
    """What the logits add to the price of each token, and of each row."""
    model, first = cell.model, cell.examples.take([0])
    head = model.adapter.head()
    price = (cell.data.vocab_size or 0 if head is None else head.out_features) / _LOGITS_A_TOKEN
    if head is None or any(isinstance(p, str) for _, r in asked for p in r.positions):
        return 1 + price, 0
    if all(probe.candidates(model, first) is not None for probe, _ in asked):
        return 1, 0
    return 1, int(price * sum(len(request.positions) for _, request in asked))


def _want(model: Model, feed: Feed, examples: Split, probe: Readout, request: Request) -> _Want:
    candidates = probe.candidates(model, examples)
    candidates = None if candidates is None else candidates.to(model.device)
    if feed.main is None or feed.labels is None:
        slots = torch.zeros(len(feed), 1, dtype=torch.long, device=model.device)
        return _Want(probe, request, slots, slots == 0, slots + IGNORED, candidates)
    if request.token is None:
        slots, valid = feed.main.gather(request.positions)
    else:
        slots, valid = compact(feed.main.mask & (feed.main.ids == request.token))
    if not (present := valid.any(1)).all():
        name = examples[int(present.int().argmin())]["id"]
        token = "token" if request.token is None else model.decode([request.token])
        raise InputError(f"Example {name} has no {token} where {probe.use} reads.")
    labels = take(feed.labels, slots).where(valid, IGNORED)
    return _Want(probe, request, slots, valid, labels, candidates)


def _readings(
    cell: Cell, batch: Batch, feed: Feed, wants: Sequence[_Want], weight: float, extra: int
) -> Iterator[tuple[CellRun, _Want, Reading]]:
    model, size = cell.model, len(feed)
    assert feed.examples is not None
    observed = list(dict.fromkeys(site for want in wants for site in want.request.sites))
    baseline, donors = batch.baseline(feed, model.find_sites(observed)), batch.sharing.donors()
    unedited: Sequence[Tensor | None] = [None] * len(wants)
    if any(want.request.baseline for want in wants) and baseline:
        with baseline.recording():
            unedited = _logits(model, feed, cell.inputs, wants, 1)
    elif baseline:
        baseline.record(cell.inputs)
    for chunk in batch.chunks(feed, weight, extra):
        with ExitStack() as stack:
            whole = stack.enter_context(batch.attached(chunk, feed))
            if not baseline and any(want.request.baseline for want in wants):
                with model.runner.baseline():  # what declares itself part of the model is on now
                    unedited = _logits(model, feed, cell.inputs, wants, 1)
            if baseline:  # an observer must see every row, so then none joins late
                stack.enter_context(baseline.reused(() if observed else batch.joins(chunk)))
            seen = [
                stack.enter_context(
                    reading_at(
                        model.runner,
                        want.request.sites,
                        feed,
                        want.slots.repeat(len(chunk), 1),
                        want.probe.use,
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
