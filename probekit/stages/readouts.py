"""One forward pass for all the readouts that can use it, and for many cells at once. It computes no
more logits than they want."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor

from probekit.components.cell import Cell
from probekit.components.probes import Combined, Reading, Readout, Request, Row
from probekit.data.splits import Split
from probekit.ground.errors import InputError, ProbekitError
from probekit.model import Model, runner_of
from probekit.runner import passes
from probekit.runner.capturing import reading_at
from probekit.stages.record import checked_row
from probekit.stages.shared_batch import Batch, Member
from probekit.tokens.feed import IGNORED, Feed
from probekit.tokens.mirrors import on_host
from probekit.tokens.positions import Tokens, compact, take

_LOGITS_A_TOKEN = 8192  # this many logits take about the memory of one token's activations

_Part = tuple[str, int | None]
"""A probe's name in the stage, with the number of one of its parts, or None for the probe itself."""
_Group = dict[_Part, tuple[Readout, Request]]
"""Readouts that feed the same tokens."""
_Tables = dict[str, dict[Member, Tensor]]
"""Each combined probe's `[example, part]`."""


class Want:
    """One readout's request, worked out for one batch of examples."""

    def __init__(
        self, model: Model, feed: Feed, name: str, readout: Readout, request: Request
    ) -> None:
        assert feed.examples is not None
        self.name, self.request = name, request
        self.model, self._feed, self._examples, self._readout = model, feed, feed.examples, readout
        candidates = readout.candidates(model, feed.examples)
        self.candidates = None if candidates is None else candidates.to(model.device)
        if feed.main is None or feed.labels is None:
            self.slots = torch.zeros(len(feed), 1, dtype=torch.long, device=model.device)
            self.valid, self._labels = self.slots == 0, self.slots + IGNORED
        else:
            self.slots, self.valid = self._find_slots(feed.main)
            self._labels = take(feed.labels, self.slots).where(self.valid, IGNORED)

    def _find_slots(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        model, request = self.model, self.request
        runner_of(model).checked_opening()
        if request.token is None:
            slots, valid = tokens.gather(request.positions)
            if request.positions == (-1,) and not request.sites:
                _require_no_other_mask(model, self._feed.ids, slots, self.name)
        else:
            slots, valid = compact(tokens.mask & (tokens.ids == request.token))
        if request.predicted:
            slots, valid = (slots - 1).clamp(min=0), valid & (slots > 0)
        if not (present := valid.any(1)).all():
            example = self._examples.describe(int(present.int().argmin()))
            token = "token" if request.token is None else model.decode([request.token])
            raise InputError(f"{example} has no {token} where {self.name} reads.")
        return slots, valid

    def capturing(self, cells: int = 1) -> AbstractContextManager[dict[str, Tensor]]:
        """The requested sites' activations, in one pass with the rows of so many cells."""
        runner, slots = runner_of(self.model), self.slots.repeat(cells, 1)
        return reading_at(runner, self.request.sites, self._feed, slots, self.name)

    def read(
        self, logits: Tensor, activations: Mapping[str, Tensor], baseline: Tensor | None
    ) -> Iterable[Row]:
        """What the readout makes of one cell's rows."""
        tensors = logits, self.valid, self._labels, self.candidates, activations, baseline
        return self._readout.read(Reading(self.model, self._examples, *tensors))


def _require_no_other_mask(model: Model, ids: Tensor, slots: Tensor, name: str) -> None:
    mask = getattr(model.tokenizer, "mask_token_id", None)
    traits = model.traits
    if mask is None or traits.causal or traits.encoder_decoder or traits.classes is not None:
        return
    masked = on_host(ids) == mask
    if (masked.any(1) & ~masked.gather(1, on_host(slots))[:, 0]).any():
        raise InputError(
            f"{name} reads the logits at the text's last token, and not at {model.decode([mask])}. "
            "To read there, give its `positions`, or in a readout of your own the request's `token`. "
            'To read the last token all the same, give the positions "-1:".'
        )


def wanted_logits(
    feed: Feed, inputs: Mapping[str, Any], wants: Sequence[Want], cells: int = 1, **options: Any
) -> list[Tensor]:
    """Each readout's own positions and columns, out of one pass."""
    slots = torch.cat([want.slots for want in wants], 1).repeat(cells, 1)
    named = [want.candidates.repeat(cells, 1) for want in wants if want.candidates is not None]
    columns = torch.cat(named, 1) if len(named) == len(wants) else None
    runner, positions = runner_of(wants[0].model), slots if feed.main else None
    head = passes.private_head(runner)
    logits, _ = passes.logits_at(
        runner, head, feed, inputs, positions, columns, precise=True, **options
    )
    if logits.shape[1] == 1:  # also a classifier, which has one answer wherever it is asked
        logits = logits.expand(-1, slots.shape[1], -1)
    valid = torch.cat([want.valid for want in wants], 1).repeat(cells, 1)
    if not (logits.detach().amax(2) < torch.inf)[valid].all():
        raise ProbekitError(
            "The logits are NaN or infinite. An edit may be too strong for the dtype."
        )
    parts = list(logits.split([want.slots.shape[1] for want in wants], 1))
    if columns is not None:
        widths = [ids.shape[1] for ids in named]
        return [part.split(widths, 2)[index] for index, part in enumerate(parts)]
    for index, want in enumerate(wants):
        if want.candidates is not None:
            ids = want.candidates.repeat(cells, 1)[:, None].expand(-1, want.slots.shape[1], -1)
            parts[index] = parts[index].gather(2, ids)
    return parts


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
    journal, planned = batch.journal, (cut for cut, _ in batch.examples(split, weight, extra))
    for indices in journal.batches(str([*group]), planned, 1 / len(split) / rounds):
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
    return [
        {**row, "example": example["id"], "value": value}
        for example, value in zip(examples, values.tolist(), strict=True)
    ]


def _cost(cell: Cell, group: _Group) -> tuple[float, int]:
    """What the logits add to the price of each token, and of each row."""
    head = cell.model.traits.unembedding
    if head is None:
        return 1 + (cell.data.vocab_size or 0) / _LOGITS_A_TOKEN, 0
    price, first = head.out_features / _LOGITS_A_TOKEN, cell.examples.take([0])
    positions = [p for _, request in group.values() for p in request.positions]
    if not all(isinstance(p, int) or getattr(p, "take", None) for p in positions):
        return 1 + price, 0
    if all(readout.candidates(cell.model, first) is not None for readout, _ in group.values()):
        return 1, 0
    return 1, int(price * len(positions))


def _at_start(cell: Cell, feed: Feed, wants: Sequence[Want]) -> dict[Want, Tensor]:
    """The logits before any training, for the readouts that compare with those."""
    asking = [want for want in wants if want.request.baseline == "start"]
    if not asking:
        return {}
    with runner_of(cell.model).at_start():
        return dict(zip(asking, wanted_logits(feed, cell.inputs, asking), strict=True))


def _rows(
    cell: Cell, batch: Batch, feed: Feed, by_part: Mapping[_Part, Want], weight: float, extra: int
) -> Iterator[tuple[Member, _Part, Row]]:
    """What the readouts yield for one batch of examples, in every cell."""
    model, size, wants = cell.model, len(feed), list(by_part.values())
    observed = list(dict.fromkeys(site for want in wants for site in want.request.sites))
    baseline, donors = batch.baseline(feed, model.find_sites(observed)), batch.sharing.donors()
    compares = any(want.request.baseline is True for want in wants)
    unedited: Sequence[Tensor | None] = [None] * len(wants)
    if baseline and compares:
        with baseline.recording():
            unedited = wanted_logits(feed, cell.inputs, wants)
    elif baseline:
        baseline.record(cell.inputs)
    assert feed.place is not None
    for chunk in batch.journal.chunks(feed.place[0], batch.chunks(feed, weight, extra)):
        with batch.attached(chunk, feed) as whole, ExitStack() as stack:
            starts = _at_start(cell, feed, wants)
            if baseline:  # an observer must see every row, so then none joins late
                read = torch.cat([want.slots for want in wants], 1)
                joins = [] if observed else [batch.joins[member] for member in chunk]
                stack.enter_context(baseline.reused(joins, read))
            elif compares:
                with runner_of(model).baseline():  # what declares itself part of the model is on
                    unedited = wanted_logits(feed, cell.inputs, wants)
            captured = [stack.enter_context(want.capturing(len(chunk))) for want in wants]
            logits = wanted_logits(whole, cell.inputs, wants, len(chunk), donors=donors)
        for index, member in enumerate(chunk):
            rows = slice(index * size, (index + 1) * size)
            for n, (part, want) in enumerate(by_part.items()):
                activations = {site: x[rows] for site, x in captured[n].items()}
                for row in want.read(logits[n][rows], activations, starts.get(want, unedited[n])):
                    yield member, part, row
