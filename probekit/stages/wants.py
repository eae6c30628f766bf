"""What readouts want of one batch, and the pass that computes no more logits than that."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from probekit.components.probes import Reading, Readout, Request, Row
from probekit.data.splits import are_outputs
from probekit.data.written import LEAVE_EMPTY_OUT
from probekit.ground.errors import InputError, ProbekitError
from probekit.model import Model, runner_of
from probekit.runner import passes
from probekit.runner.capturing import reading_at
from probekit.runner.sliced_logits import SlicedLogits, positions_at_once
from probekit.tokens.feed import IGNORED, Feed
from probekit.tokens.mirrors import on_host
from probekit.tokens.positions import Tokens, compact, take

_EVERY = slice(None)


@dataclass(frozen=True)
class Logits:
    """One readout's logits out of a pass."""

    at: Callable[[slice, slice], Tensor]
    """`[rows, positions, k]`. A long prompt's are computed only now."""
    at_once: int
    """How many positions to take at a time."""

    @classmethod
    def of(cls, whole: Tensor) -> "Logits":
        return cls(lambda rows, positions: whole[rows, positions], whole.shape[1])


class Want:
    """One readout's request, worked out for one batch of examples."""

    def __init__(
        self, model: Model, feed: Feed, name: str, readout: Readout, request: Request
    ) -> None:
        assert feed.examples is not None
        self.name, self.request = name, request
        self.model, self._feed, self._examples, self._readout = model, feed, feed.examples, readout
        self.scores_tokens = type(readout).score_tokens is not Readout.score_tokens
        candidates = readout.candidates(model, feed.examples)
        self.candidates = None if candidates is None else candidates.to(model.device)
        if feed.main is None or feed.labels is None:
            self.slots = torch.zeros(len(feed), 1, dtype=torch.long, device=model.device)
            self.valid, self._labels = self.slots == 0, self.slots + IGNORED
        else:
            self.slots, self.valid = self._find_slots(feed.main)
            labels = feed.labels
            if request.predicted and are_outputs(feed.examples):  # it may name tokens of the prompt
                assert feed.main.ids is not None
                labels = feed.main.ids.roll(-1, 1)
            self._labels = take(labels, self.slots).where(self.valid, IGNORED)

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
            hint = f" {LEAVE_EMPTY_OUT}" if [] in (self._examples.generated_ids() or ()) else ""
            raise InputError(f"{example} has no {token} where {self.name} reads.{hint}")
        return slots, valid

    def capturing(self, cells: int = 1) -> AbstractContextManager[dict[str, Tensor]]:
        """The requested sites' activations, in one pass with the rows of so many cells."""
        runner, slots = runner_of(self.model), self.slots.repeat(cells, 1)
        return reading_at(runner, self.request.sites, self._feed, slots, self.name)

    def reading(
        self,
        logits: Logits,
        activations: Mapping[str, Tensor],
        baseline: Logits | None,
        cell: int = 0,
    ) -> Reading:
        """One cell's part of the pass. Take it while the pass's interventions are attached."""
        size, count = self.slots.shape
        rows = slice(cell * size, (cell + 1) * size)
        baseline = baseline if self.request.baseline else None

        def at(positions: slice) -> Reading:
            return Reading(
                self.model,
                self._examples,
                logits.at(rows, positions),
                self.valid[:, positions],
                self._labels[:, positions],
                self.candidates,
                {site: x[rows, positions] for site, x in activations.items()},
                baseline.at(_EVERY, positions) if baseline else None,
            )

        step = min(logits.at_once, baseline.at_once if baseline else count)
        slices = [slice(start, start + step) for start in range(0, count, step)]
        if self.scores_tokens:
            scores = _joined(lambda positions: self._scores(at(positions)), slices)
            own = {site: x[rows] for site, x in activations.items()}
            tensors = scores.new_empty(size, count, 0), self.valid, self._labels, self.candidates
            return Reading(self.model, self._examples, *tensors, own, None, scores)
        if self.candidates is None or len(slices) == 1:
            return at(_EVERY)
        logits = Logits.of(_joined(partial(logits.at, rows), slices))
        baseline = baseline and Logits.of(_joined(partial(baseline.at, _EVERY), slices))
        activations, rows = {site: x[rows] for site, x in activations.items()}, _EVERY
        return at(_EVERY)

    def _scores(self, reading: Reading) -> Tensor:
        scores = self._readout.score_tokens(reading)
        if not isinstance(scores, Tensor) or scores.shape[:2] != reading.valid.shape:
            raise InputError(f"score_tokens of {self.name} must return a tensor [batch, n, ...].")
        return scores

    def read(self, reading: Reading) -> Iterable[Row]:
        return self._readout.read(reading)


def _joined(compute: Callable[[slice], Tensor], slices: Sequence[slice]) -> Tensor:
    """Along the positions. No slice's logits outlive it, in a view or for a gradient."""
    if len(slices) == 1:
        return compute(slices[0])
    if torch.is_grad_enabled():
        compute = partial(checkpoint, compute, use_reentrant=False)
    return torch.cat([compute(positions).clone() for positions in slices], 1)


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
    feed: Feed,
    inputs: Mapping[str, Any],
    wants: Sequence[Want],
    cells: int = 1,
    under: Callable[[], AbstractContextManager[Any]] = nullcontext,
    **options: Any,
) -> list[Logits]:
    """Each readout's own positions and columns, out of one pass.

    `under` opens a block for the pass, and for each slice that is taken later.
    """
    slots = torch.cat([want.slots for want in wants], 1).repeat(cells, 1)
    named = [want.candidates.repeat(cells, 1) for want in wants if want.candidates is not None]
    columns = torch.cat(named, 1) if len(named) == len(wants) else None
    runner, positions = runner_of(wants[0].model), slots if feed.main else None
    # Lifting interventions between a pass and its backward pass could change what that needs.
    compares = torch.is_grad_enabled() and any(want.request.baseline for want in wants)
    keeps_less = any(want.scores_tokens or want.candidates is not None for want in wants)
    with under():
        head = passes.private_head(runner)
        narrow = head is None or (columns is not None and head.by_columns)
        if head and feed.main and keeps_less and not narrow and not compares:
            at_once = positions_at_once(runner, head, slots)
            if at_once < slots.shape[1]:
                sliced = SlicedLogits(runner, head, feed, inputs, slots, **options)
                return _each_in_slices(sliced, wants, cells, under, at_once)
        logits, _ = passes.logits_at(
            runner, head, feed, inputs, positions, columns, precise=True, **options
        )
    if logits.shape[1] == 1:  # also a classifier, which has one answer wherever it is asked
        logits = logits.expand(-1, slots.shape[1], -1)
    _require_finite(logits, torch.cat([want.valid for want in wants], 1).repeat(cells, 1))
    parts = list(logits.split([want.slots.shape[1] for want in wants], 1))
    if columns is not None:
        widths = [ids.shape[1] for ids in named]
        return [Logits.of(part.split(widths, 2)[index]) for index, part in enumerate(parts)]
    for index, want in enumerate(wants):
        if want.candidates is not None:
            parts[index] = _chosen(parts[index], want.candidates.repeat(cells, 1))
    return [Logits.of(part) for part in parts]


def _each_in_slices(
    sliced: SlicedLogits,
    wants: Sequence[Want],
    cells: int,
    under: Callable[[], AbstractContextManager[Any]],
    at_once: int,
) -> list[Logits]:
    def at(want: Want, first: int, rows: slice, positions: slice) -> Tensor:
        start, stop, _ = positions.indices(want.slots.shape[1])
        with under():
            logits = sliced.at(rows, slice(first + start, first + stop))
        _require_finite(logits, want.valid.repeat(cells, 1)[rows, positions])
        if want.candidates is None:
            return logits
        return _chosen(logits, want.candidates.repeat(cells, 1)[rows])

    firsts = accumulate((want.slots.shape[1] for want in wants), initial=0)
    return [Logits(partial(at, *pair), at_once) for pair in zip(wants, firsts, strict=False)]


def _chosen(logits: Tensor, ids: Tensor) -> Tensor:
    return logits.gather(2, ids[:, None].expand(-1, logits.shape[1], -1))


def _require_finite(logits: Tensor, valid: Tensor) -> None:
    if not (logits.detach().amax(2) < torch.inf)[valid].all():
        raise ProbekitError(
            "The logits are NaN or infinite. An edit may be too strong for the dtype."
        )
