"""What each readout wants of a forward pass, and computing no more logits than that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from probekit.components.probes import Readout, Request
from probekit.data.splits import Split
from probekit.ground.errors import InputError, ProbekitError
from probekit.model import Model, runner_of
from probekit.runner import passes
from probekit.tokens.feed import IGNORED, Feed
from probekit.tokens.mirrors import on_host
from probekit.tokens.positions import compact, take


@dataclass
class Asked:
    name: str
    part: int | None
    """Its number, if it is a part of the probe of that name."""
    probe: Readout
    request: Request


@dataclass
class Want:
    """One readout's share of a pass over one batch of examples."""

    asked: Asked
    slots: Tensor
    valid: Tensor
    labels: Tensor
    candidates: Tensor | None


def want_of(model: Model, feed: Feed, examples: Split, asked: Asked) -> Want:
    request, candidates = asked.request, asked.probe.candidates(model, examples)
    candidates = None if candidates is None else candidates.to(model.device)
    if feed.main is None or feed.labels is None:
        slots = torch.zeros(len(feed), 1, dtype=torch.long, device=model.device)
        return Want(asked, slots, slots == 0, slots + IGNORED, candidates)
    runner_of(model).checked_opening()
    if request.token is None:
        slots, valid = feed.main.gather(request.positions)
        if request.positions == (-1,) and not request.sites:
            _require_no_other_mask(model, feed.ids, slots, asked.name)
    else:
        slots, valid = compact(feed.main.mask & (feed.main.ids == request.token))
    if request.predicted:
        slots, valid = (slots - 1).clamp(min=0), valid & (slots > 0)
    if not (present := valid.any(1)).all():
        name = examples.describe(int(present.int().argmin()))
        token = "token" if request.token is None else model.decode([request.token])
        raise InputError(f"{name} has no {token} where {asked.name} reads.")
    return Want(asked, slots, valid, take(feed.labels, slots).where(valid, IGNORED), candidates)


def _require_no_other_mask(model: Model, ids: Tensor, slots: Tensor, name: str) -> None:
    mask = getattr(model.tokenizer, "mask_token_id", None)
    if mask is None or model.traits.causal or runner_of(model).adapter.decoder_start is not None:
        return
    if runner_of(model).adapter.classes() is not None:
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
    cells: int,
    **options: Any,
) -> list[Tensor]:
    """Each readout's own positions and columns, out of one pass."""
    slots = torch.cat([want.slots for want in wants], 1).repeat(cells, 1)
    named = [want.candidates.repeat(cells, 1) for want in wants if want.candidates is not None]
    columns = torch.cat(named, 1) if len(named) == len(wants) else None
    head = passes.private_head(runner_of(model))
    logits, _ = passes.logits_at(
        runner_of(model),
        head,
        feed,
        inputs,
        slots if feed.main else None,
        columns,
        precise=True,
        **options,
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
        widths = [each.shape[1] for each in named]
        return [part.split(widths, 2)[index] for index, part in enumerate(parts)]
    for index, want in enumerate(wants):
        if want.candidates is not None:
            own = want.candidates.repeat(cells, 1)[:, None].expand(-1, want.slots.shape[1], -1)
            parts[index] = parts[index].gather(2, own)
    return parts
