"""What each readout wants of a forward pass, and computing no more logits than that."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from probekit.components.probes import Reading, Readout, Request, Row
from probekit.ground.errors import InputError, ProbekitError
from probekit.model import Model, runner_of
from probekit.runner import passes
from probekit.runner.capturing import reading_at
from probekit.tokens.feed import IGNORED, Feed
from probekit.tokens.mirrors import on_host
from probekit.tokens.positions import Tokens, compact, take


class Want:
    """One readout's request, worked out for one batch of examples."""

    def __init__(
        self, model: Model, feed: Feed, name: str, readout: Readout, request: Request
    ) -> None:
        assert feed.examples is not None
        self.name, self.request = name, request
        self._model, self._feed, self._examples, self._readout = model, feed, feed.examples, readout
        candidates = readout.candidates(model, feed.examples)
        self.candidates = None if candidates is None else candidates.to(model.device)
        if feed.main is None or feed.labels is None:
            self.slots = torch.zeros(len(feed), 1, dtype=torch.long, device=model.device)
            self.valid, self._labels = self.slots == 0, self.slots + IGNORED
        else:
            self.slots, self.valid = self._find_slots(feed.main)
            self._labels = take(feed.labels, self.slots).where(self.valid, IGNORED)

    def _find_slots(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        model, request = self._model, self.request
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
        runner, slots = runner_of(self._model), self.slots.repeat(cells, 1)
        return reading_at(runner, self.request.sites, self._feed, slots, self.name)

    def read(
        self, logits: Tensor, activations: Mapping[str, Tensor], baseline: Tensor | None
    ) -> Iterable[Row]:
        """What the readout makes of one cell's rows."""
        tensors = logits, self.valid, self._labels, self.candidates, activations, baseline
        return self._readout.read(Reading(self._model, self._examples, *tensors))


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
    model: Model,
    feed: Feed,
    inputs: Mapping[str, Any],
    wants: Sequence[Want],
    cells: int = 1,
    **options: Any,
) -> list[Tensor]:
    """Each readout's own positions and columns, out of one pass."""
    slots = torch.cat([want.slots for want in wants], 1).repeat(cells, 1)
    named = [want.candidates.repeat(cells, 1) for want in wants if want.candidates is not None]
    columns = torch.cat(named, 1) if len(named) == len(wants) else None
    runner, positions = runner_of(model), slots if feed.main else None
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
