"""Lining up activations from another run with the tokens of this one."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from probekit.errors import InputError
from probekit.hooks.firing import Firing
from probekit.tokens.positions import Tokens, compact, spread, take

CAPTURED_MASKS = WeakIdKeyDictionary()
"""For each capture of whole sequences that is still alive, `[batch, position]`: false at padding."""


def donated(
    firing: Firing, inputs: Sequence[Any] | Tensor, align: Literal["start", "end"]
) -> tuple[Tensor, Tensor]:
    """See `Context.donor`."""
    site, scope = firing.site, firing.scope
    assert site is not None and scope.donor is not None
    firing.require_followed()
    donor, layout = scope.donor(scope, firing.call, site, inputs, firing.examples), site.layout
    if firing.index >= len(donor.values):
        raise InputError(f'"{site.name}" fires less often on the paired input than on this one.')
    value, theirs = donor.values[firing.index], donor.streams.get(layout.stream)
    if not firing.aligned or theirs is None:
        if any(t is not None and not t.mask.all() for t in (theirs, firing.tokens)):
            raise InputError(f'"{site.name}" has no position axis: inputs need equal lengths.')
        return value.clone(), torch.zeros(len(value), dtype=torch.long)
    shift = (theirs.prompt - firing.known.prompt)[:, None] if align == "end" else 0
    numbers = firing.align(firing.known.numbers, -1) + shift
    value = _at(value, theirs, numbers, layout.position_axis)
    if layout.pattern:
        ours = firing.stream(layout.keys) if layout.keys else firing.known
        keys = donor.streams[layout.keys or layout.stream]
        if not torch.equal(ours.prompt, keys.prompt):
            raise InputError(f'"{site.name}" is a pattern, so paired inputs need equal lengths.')
        value = _at(value, keys, ours.numbers, 3)
        value = value.where(spread(ours.mask & (ours.numbers < ours.prompt[:, None]), value, 3), 0)
    return value, theirs.prompt


def lined_up(firing: Firing, captured: Tensor, rows: list[int], x: Tensor) -> Tensor | None:
    """See `Context.line_up`. `rows` says which row of the capture goes with each row of `x`."""
    mask = CAPTURED_MASKS.get(captured)
    if mask is None or not firing.aligned or captured.shape[1] == 1:
        return None
    tokens, mask = firing.known, mask[rows].to(x.device)
    lengths = mask.sum(1)
    fits = (lengths == tokens.prompt) | (lengths == tokens.mask.sum(1))
    if not (fits | (tokens.growing & (lengths > tokens.prompt))).all():
        row = int(fits.int().argmin())
        raise InputError(
            f"{firing.scope.name}: input {rows[row]} has {int(tokens.prompt[row])} tokens, and its "
            f"row of the capture has {int(lengths[row])}."
        )
    if captured.shape[2:] != x.shape[2:]:
        return None
    numbers = firing.align(tokens.numbers, -1)
    slots = compact(mask)[0].gather(1, numbers.clamp(min=0).minimum(lengths[:, None] - 1))
    held = (numbers >= 0) & (numbers < lengths[:, None])
    return take(captured[rows].to(x), slots).where(spread(held, x), x)


def _at(value: Tensor, tokens: Tokens, numbers: Tensor, axis: int) -> Tensor:
    """A right-padded `value` at each row's token `numbers`, or at the nearest that it has."""
    prefix = value.shape[axis] - tokens.mask.shape[1]
    return take(value, numbers.clamp(min=0).minimum(tokens.prompt[:, None] - 1) + prefix, axis)
