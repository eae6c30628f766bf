"""One forward pass for all the readouts that can use it, and for many cells at once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from probekit.components.probes import Cell, Reading, Readout, Request, Row
from probekit.data.splits import Split
from probekit.errors import InputError
from probekit.hooks.context import Context
from probekit.hooks.positions import compact, take
from probekit.hooks.scope import Hooks
from probekit.models import passes
from probekit.models.feed import Feed
from probekit.models.model import Model
from probekit.models.reader import IGNORED
from probekit.stages.batching import Batch, Member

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
        found: dict[Member, list[tuple[int, str, Row]]] = {member: [] for member in batch.members}
        weight, extra = _cost(cell, asked)
        for indices, examples in batch.examples(weight, extra):
            feed = cell.model.feed(examples, target=target)
            feed.place = indices, len(cell.examples)
            wants = [_want(cell.model, feed, examples, *each) for each in asked]
            names = [{"example": each["id"], "group": each.get("group")} for each in examples]
            for member, want, reading in _readings(cell, batch, feed, wants, weight, extra):
                for row in want.probe.read(reading):
                    values = torch.as_tensor(row["value"])
                    if values.shape != (len(examples),):
                        raise InputError(f"{want.probe.use} must give one value for each example.")
                    found[member] += [
                        (index, want.probe.use, {**row, **name, "value": value})
                        for index, name, value in zip(indices, names, values.tolist(), strict=True)
                    ]
            batch.done(batch.members, feed, len(by_target))
        for member, rows in found.items():
            for _, use, row in sorted(rows, key=lambda each: each[0]):
                member.record.add(use, row)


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
) -> Iterator[tuple[Member, _Want, Reading]]:
    model, size = cell.model, len(feed)
    assert feed.examples is not None
    observed = list(dict.fromkeys(site for want in wants for site in want.request.sites))
    baseline, donors = batch.baseline(feed, model.find_sites(observed)), batch.donors()
    unedited: Sequence[Tensor | None] = [None] * len(wants)
    if any(want.request.baseline for want in wants):
        with model.unedited(), baseline.recording() if baseline else nullcontext():
            unedited = _logits(model, feed, cell.inputs, wants, 1)
    elif baseline:
        baseline.record(cell.inputs)
    for chunk in batch.chunks(feed, weight, extra):
        with ExitStack() as stack:
            whole = stack.enter_context(batch.attached(chunk, feed))
            if baseline:  # an observer must see every row, so then none joins late
                stack.enter_context(baseline.reused(() if observed else batch.joins(chunk)))
            seen = [_observe(model, stack, feed, want, len(chunk)) for want in wants]
            logits = _logits(model, whole, cell.inputs, wants, len(chunk), donors=donors)
        for index, member in enumerate(chunk):
            rows = slice(index * size, (index + 1) * size)
            for want, values, sites, before in zip(wants, logits, seen, unedited, strict=True):
                own = {name: x[rows] for name, x in sites.items()}
                parts = values[rows], want.valid, want.labels, want.candidates, own, before
                yield member, want, Reading(model, feed.examples, *parts)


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
    logits, _ = passes.logits_at(
        model, feed, inputs, slots if feed.main else None, columns, **options
    )
    if logits.shape[1] == 1:  # also a classifier, which has one answer wherever it is asked
        logits = logits.expand(-1, slots.shape[1], -1)
    parts = list(logits.split([want.slots.shape[1] for want in wants], 1))
    if columns is not None:
        widths = [each.shape[1] for each in named]
        return [part.split(widths, 2)[index] for index, part in enumerate(parts)]
    for index, want in enumerate(wants):
        if want.candidates is not None:
            own = want.candidates.repeat(cells, 1)[:, None].expand(-1, want.slots.shape[1], -1)
            parts[index] = parts[index].gather(2, own)
    return parts


def _observe(
    model: Model, stack: ExitStack, feed: Feed, want: _Want, cells: int
) -> dict[str, Tensor]:
    seen: dict[str, Tensor] = {}

    def keep(x: Tensor, context: Context) -> None:
        if context.site in seen:
            raise InputError(f'{want.probe.use} cannot read "{context.site}": it fires repeatedly.')
        if feed.main is None:
            seen[context.site] = x[:, None].clone()
        elif context.has_positions:
            soft = x.shape[1] - feed.main.width
            seen[context.site] = take(x, want.slots.repeat(cells, 1) + soft)
        else:
            raise InputError(f'{want.probe.use} cannot read "{context.site}": it has no positions.')

    if want.request.sites:
        sites = model.find_sites(want.request.sites)
        if wrong := [site.name for site in sites if site.pattern or site.stream != "main"]:
            raise InputError(f'The positions of "{wrong[0]}" are not those of the logits.')
        stack.enter_context(Hooks(model._manager)).observe(want.request.sites, keep)
    return seen
