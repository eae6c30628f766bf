"""One forward pass for all the readouts that can use it, and for many cells at once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from probekit.components.cell import Cell
from probekit.components.probes import Combined, Reading, Readout, Request, Row
from probekit.data.splits import Split
from probekit.ground.errors import InputError
from probekit.model import runner_of
from probekit.runner.batching import in_parts
from probekit.runner.budget import LOGITS_A_TOKEN
from probekit.stages.record import checked_row
from probekit.stages.shared_batch import Batch, Member
from probekit.stages.wants import Logits, Want, wanted_logits
from probekit.tokens.feed import Feed

_Part = tuple[str, int | None]
"""A probe's name in the stage, with the number of one of its parts, or None for the probe itself."""
_Group = dict[_Part, tuple[Readout, Request]]
"""Readouts that feed the same tokens."""
_Tables = dict[str, dict[Member, Tensor]]
"""Each combined probe's `[example, part]`."""


def read_out(cell: Cell, probes: Mapping[str, Readout], batch: Batch) -> None:
    """`probes` come by their names in the stage."""
    groups: dict[object, _Group] = {}
    tables: _Tables = {}
    for name, probe in probes.items():
        parts = probe.parts(cell.model, cell.examples) if isinstance(probe, Combined) else ()
        if parts:
            shape = len(cell.examples), len(parts)
            tables[name] = {m: torch.zeros(shape, dtype=torch.float64) for m in batch.members}
        for number, readout in enumerate(parts) if parts else [(None, probe)]:
            request = readout.request(cell.model)
            groups.setdefault((request.target, request.text), {})[name, number] = readout, request
    for group in groups.values():
        _read_group(cell, batch, group, tables, len(groups))
    if not batch.journal.whole:
        return
    for name, by_member in tables.items():
        probe = probes[name]
        assert isinstance(probe, Combined)
        for member, table in by_member.items():
            for row in probe.combine(cell.model, cell.examples, table):
                for single in _by_example(name, row, cell.examples):
                    member.record.add(name, single)


def _read_group(cell: Cell, batch: Batch, group: _Group, tables: _Tables, rounds: int) -> None:
    """A part's values go into its probe's table. Other rows are recorded in the examples' order."""
    _, request = next(iter(group.values()))
    split = cell.examples.reading(request.text) if request.text else cell.examples
    weight, extra = _cost(cell, group)
    targets = [request.target] if request.target else []
    cut = partial(batch.cut, weight=weight, extra=extra, targets=targets)
    journal = batch.journal

    def read(indices: list[int]) -> Feed:
        examples = split.take(indices)
        feed = cell.model.feed(examples, target=request.target)
        feed.place = indices, len(split)
        wants = {part: Want(cell.model, feed, part[0], *group[part]) for part in group}
        for member, (name, number), row in _rows(cell, batch, feed, wants, weight, extra):
            if number is None:
                found = [checked_row(name, single) for single in _by_example(name, row, examples)]
            else:
                found = row["value"].cpu().double().expand(len(indices)).tolist()
            for index, single in zip(indices, found, strict=True):
                journal.add(member, index, (name, number, single))
        return feed

    names = " and ".join(dict.fromkeys(name for name, _ in group))
    for indices in journal.batches(str([*group]), cut(split), 1 / len(split) / rounds):
        for feed in in_parts(runner_of(cell.model), split, indices, cut, read, names):
            batch.done(batch.members, feed, rounds)
    for member in batch.members:
        for index, (name, number, single) in journal.entries(member):
            if number is None:
                member.record.rows.append(single)
            else:
                tables[name][member].numpy()[index, number] = single


def _by_example(name: str, row: Row, examples: Split) -> list[Row]:
    values = torch.as_tensor(row["value"])
    if values.shape != (len(examples),):
        raise InputError(f"{name} must give one value for each example.")
    singles = [
        {**row, "example": example["id"], "value": value}
        for example, value in zip(examples, values.tolist(), strict=True)
    ]
    for column, entries in row.items():
        if column != "value" and isinstance(entries, list):
            if len(entries) != len(examples):
                raise InputError(f'{name} must give one "{column}" for each example, or for all.')
            for single, entry in zip(singles, entries, strict=True):
                single[column] = entry
    return [*singles]


def _cost(cell: Cell, group: _Group) -> tuple[float, int]:
    """What the logits add to the price of each token, and of each row."""
    head = cell.model.traits.unembedding
    if head is None:
        return 1 + (cell.data.vocab_size or 0) / LOGITS_A_TOKEN, 0
    price, first = head.out_features / LOGITS_A_TOKEN, cell.examples.take([0])
    positions = [p for _, request in group.values() for p in request.positions]
    if not all(isinstance(p, int) or getattr(p, "take", None) for p in positions):
        return 1 + price, 0
    unembeds = any(request.sites for _, request in group.values())  # as `model.unembed` does
    chosen = (readout.candidates(cell.model, first) is not None for readout, _ in group.values())
    if all(chosen) and not unembeds:
        return 1, 0
    return 1, int(price * len(positions))


def _at_start(cell: Cell, feed: Feed, wants: Sequence[Want]) -> dict[Want, Logits]:
    """The logits before any training, for the readouts that compare with those."""
    asking = [want for want in wants if want.request.baseline == "start"]
    if not asking:
        return {}
    logits = wanted_logits(feed, cell.inputs, asking, under=runner_of(cell.model).at_start)
    return dict(zip(asking, logits, strict=True))


def _rows(
    cell: Cell, batch: Batch, feed: Feed, by_part: Mapping[_Part, Want], weight: float, extra: int
) -> Iterator[tuple[Member, _Part, Row]]:
    """What the readouts yield for one batch of examples, in every cell."""
    model, wants = cell.model, list(by_part.values())
    observed = list(dict.fromkeys(site for want in wants for site in want.request.sites))
    baseline, donors = batch.baseline(feed, model.find_sites(observed)), batch.sharing.donors()
    compares = any(want.request.baseline is True for want in wants)
    unedited: Sequence[Logits | None] = [None] * len(wants)
    if baseline and compares:
        with baseline.recording():
            unedited = wanted_logits(feed, cell.inputs, wants)
    elif baseline:
        baseline.record(cell.inputs)

    def readings(chunk: Sequence[Member]) -> list[list[Reading]]:
        """By cell and readout."""
        plain = unedited
        with batch.attached(chunk, feed) as whole:
            starts = _at_start(cell, feed, wants)
            with ExitStack() as stack:
                if baseline:  # an observer must see every row, so then none joins late
                    read = torch.cat([want.slots for want in wants], 1)
                    joins = [] if observed else [batch.joins[member] for member in chunk]
                    stack.enter_context(baseline.reused(joins, read))
                elif compares:  # what declares itself part of the model is on
                    plain = wanted_logits(feed, cell.inputs, wants, under=runner_of(model).baseline)
                captured = [stack.enter_context(want.capturing(len(chunk))) for want in wants]
                logits = wanted_logits(whole, cell.inputs, wants, len(chunk), donors=donors)
            plain = [starts.get(want, own) for want, own in zip(wants, plain, strict=True)]
            parts = list(zip(wants, logits, captured, plain, strict=True))
            return [
                [w.reading(x, seen, u, n) for w, x, seen, u in parts] for n in range(len(chunk))
            ]

    def rows_of(chunk: Sequence[Member]) -> Iterator[tuple[Member, _Part, Row]]:
        for member, of_cell in zip(chunk, readings(chunk), strict=True):
            for (part, want), reading in zip(by_part.items(), of_cell, strict=True):
                yield from ((member, part, row) for row in want.read(reading))

    assert feed.place is not None
    for chunk in batch.journal.chunks(feed.place[0], batch.chunks(feed, weight, extra)):
        yield from rows_of(chunk)  # one chunk's logits go before the next's come
