"""One forward pass for all the readouts that can use it, and for many cells at once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from probekit.components.cell import Cell
from probekit.components.probes import Combined, Readout, Request, Row
from probekit.data.splits import Split
from probekit.ground.errors import InputError
from probekit.model import runner_of
from probekit.stages.shared_batch import Batch, Member
from probekit.stages.wants import Want, wanted_logits
from probekit.tokens.feed import Feed

_LOGITS_A_TOKEN = 8192  # this many logits take about the memory of one token's activations

_Part = tuple[str, int | None]
"""A probe's name in the stage, with the number of one of its parts, or None for the probe itself."""
_Group = dict[_Part, tuple[Readout, Request]]
"""Readouts that feed the same tokens."""


def read_out(cell: Cell, probes: Mapping[str, Readout], batch: Batch) -> None:
    """`probes` come by their names in the stage."""
    groups: dict[object, _Group] = {}
    tables: dict[str, dict[Member, Tensor]] = {}  # each combined probe's `[example, part]`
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
    for name, by_member in tables.items():
        probe = probes[name]
        assert isinstance(probe, Combined)
        for member, table in by_member.items():
            for row in probe.combine(cell.model, cell.examples, table):
                for single in _by_example(name, row, cell.examples):
                    member.record.add(name, single)


def _read_group(
    cell: Cell,
    batch: Batch,
    group: _Group,
    tables: Mapping[str, Mapping[Member, Tensor]],
    rounds: int,
) -> None:
    """A part's values go into its probe's table. Other rows are recorded in the examples' order."""
    _, request = next(iter(group.values()))
    split = cell.examples.reading(request.text) if request.text else cell.examples
    weight, extra = _cost(cell, group)
    rows: dict[Member, list[tuple[int, str, Row]]] = {member: [] for member in batch.members}
    for indices, examples in batch.examples(weight, extra, split=split):
        feed = cell.model.feed(examples, target=request.target)
        feed.place = indices, len(split)
        wants = {part: Want(cell.model, feed, part[0], *group[part]) for part in group}
        for member, (name, number), row in _rows(cell, batch, feed, wants, weight, extra):
            if number is None:
                singles = zip(indices, _by_example(name, row, examples), strict=True)
                rows[member] += [(index, name, single) for index, single in singles]
            else:
                tables[name][member][indices, number] = row["value"].cpu().double()
        batch.done(batch.members, feed, rounds)
    for member, unordered in rows.items():
        for _, name, row in sorted(unordered, key=lambda entry: entry[0]):
            member.record.add(name, row)


def _by_example(name: str, row: Row, examples: Split) -> list[Row]:
    values = torch.as_tensor(row["value"])
    if values.shape != (len(examples),):
        raise InputError(f"{name} must give one value for each example.")
    return [
        {**row, "example": example["id"], "value": value}
        for example, value in zip(examples, values.tolist(), strict=True)
    ]


def _cost(cell: Cell, group: _Group) -> tuple[float, int]:
    """What the logits add to the price of each token, and of each row."""
    head = runner_of(cell.model).adapter.head()
    if head is None:
        return 1 + (cell.data.vocab_size or 0) / _LOGITS_A_TOKEN, 0
    price, first = head.out_features / _LOGITS_A_TOKEN, cell.examples.take([0])
    positions = [p for _, request in group.values() for p in request.positions]
    if not all(isinstance(p, int) or getattr(p, "take", None) for p in positions):
        return 1 + price, 0
    if all(readout.candidates(cell.model, first) is not None for readout, _ in group.values()):
        return 1, 0
    return 1, int(price * len(positions))


def _rows(
    cell: Cell, batch: Batch, feed: Feed, by_part: Mapping[_Part, Want], weight: float, extra: int
) -> Iterator[tuple[Member, _Part, Row]]:
    """What the readouts yield for one batch of examples, in every cell."""
    model, size, wants = cell.model, len(feed), list(by_part.values())
    observed = list(dict.fromkeys(site for want in wants for site in want.request.sites))
    baseline, donors = batch.baseline(feed, model.find_sites(observed)), batch.sharing.donors()
    compares = any(want.request.baseline for want in wants)
    unedited: Sequence[Tensor | None] = [None] * len(wants)
    if baseline and compares:
        with baseline.recording():
            unedited = wanted_logits(model, feed, cell.inputs, wants)
    elif baseline:
        baseline.record(cell.inputs)
    for chunk in batch.chunks(feed, weight, extra):
        with batch.attached(chunk, feed) as whole, ExitStack() as stack:
            if baseline:  # an observer must see every row, so then none joins late
                read = torch.cat([want.slots for want in wants], 1)
                stack.enter_context(baseline.reused(() if observed else batch.joins(chunk), read))
            elif compares:
                with runner_of(model).baseline():  # what declares itself part of the model is on
                    unedited = wanted_logits(model, feed, cell.inputs, wants)
            captured = [stack.enter_context(want.capturing(len(chunk))) for want in wants]
            logits = wanted_logits(model, whole, cell.inputs, wants, len(chunk), donors=donors)
        for index, member in enumerate(chunk):
            rows = slice(index * size, (index + 1) * size)
            for n, (part, want) in enumerate(by_part.items()):
                activations = {site: x[rows] for site, x in captured[n].items()}
                for row in want.read(logits[n][rows], activations, unedited[n]):
                    yield member, part, row
