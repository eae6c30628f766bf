"""Lining up activations from another run with the tokens of this one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from probekit.data.splits import name_of
from probekit.ground.errors import InputError
from probekit.hooks.firing import Firing
from probekit.tokens.mirrors import on_host
from probekit.tokens.positions import Position, Tokens, compact, spread, take
from probekit.tokens.sites import Site

CAPTURED_MASKS = WeakIdKeyDictionary()
"""For each capture of whole sequences that is still alive, `[batch, position]`: false at padding."""


def donated(
    firing: Firing, inputs: Any, pair: Callable[[Tokens], Tensor], source: Site | None = None
) -> tuple[Tensor, Tensor]:
    """See `Context.donor`. From the donor's tokens, `pair` gives the number of the one that goes
    with each position of the tensor."""
    site, scope, own = source or firing.site, firing.scope, firing.site.layout
    if (site.pattern, site.layout.stream, site.layout.keys) != (own.pattern, own.stream, own.keys):
        raise InputError(
            f'The positions of "{site.name}" are not those of "{firing.site.name}". Read a site of '
            "the same kind, in the same stack of blocks."
        )
    assert scope.donor is not None
    firing.require_followed()
    donor, layout = scope.donor(scope, firing.call, site, inputs, firing.examples), site.layout
    if firing.index >= len(donor.values):
        raise InputError(f'"{site.name}" fires less often on the paired input than on this one.')
    value, theirs = donor.values[firing.index], donor.streams.get(layout.stream)
    if site.frames and firing.aligned and theirs is None:  # all have the same positions
        theirs = donor.streams[layout.stream] = firing.known
    if not firing.aligned or theirs is None:
        if any(t is not None and not t.mask.all() for t in (theirs, firing.tokens)):
            raise InputError(f'"{site.name}" has no position axis: inputs need equal lengths.')
        return value.clone(), torch.zeros(len(value), dtype=torch.long)
    value = _at(value, theirs, pair(theirs), layout.position_axis)
    if layout.pattern:
        ours = firing.stream(layout.keys) if layout.keys else firing.known
        keys = donor.streams[layout.keys or layout.stream]
        if not torch.equal(on_host(ours.prompt), on_host(keys.prompt)):
            raise InputError(f'"{site.name}" is a pattern, so paired inputs need equal lengths.')
        value = _at(value, keys, ours.numbers, 3)
        value = value.where(spread(ours.mask & (ours.numbers < ours.prompt[:, None]), value, 3), 0)
    return value, theirs.prompt


def by_number(firing: Firing, from_end: bool, theirs: Tokens) -> Tensor:
    shift = (theirs.prompt - firing.known.prompt)[:, None] if from_end else 0
    return firing.align(firing.known.numbers, -1) + shift


def by_rank(
    firing: Firing,
    positions: Sequence[Position],
    source_positions: Sequence[Position] | None,
    exact: bool,
    theirs: Tokens,
) -> Tensor:
    """The first token of ours goes with their first, and so on: within each position if both sides
    name the same ones, else over all of them. Tokens after the prompt go on from its last one."""
    ours, theirs = firing.known.host.prompts, theirs.host.prompts
    table = torch.arange(ours.width + 1).repeat(len(ours.mask), 1)  # the last column is for waste
    pairs = [(positions, source_positions)] if source_positions else [([p], [p]) for p in positions]
    for here, there in pairs:
        (mine, wanted), (other, offered) = _ranked(ours, here), _ranked(theirs, there)
        wrong = offered != wanted if exact else (offered == 0) & (wanted > 0)
        if wrong.any():
            row = int(wrong.nonzero()[0])
            raise InputError(
                f"{firing.scope.name}: {name_of(firing.examples, row)} has {int(wanted[row])} tokens "
                f"at {', '.join(map(str, here))}, and its source {int(offered[row])}."
            )
        if mine.shape[1]:
            ranks = torch.arange(mine.shape[1], device=mine.device).expand_as(mine)
            sources = other.gather(1, ranks.minimum(offered[:, None] - 1).clamp(min=0))
            table.scatter_(1, mine.where(ranks < wanted[:, None], ours.width), sources)
    numbers = firing.align(firing.known.numbers, -1)
    in_prompt = numbers.minimum(firing.known.prompt[:, None] - 1).clamp(min=0)
    return table.to(numbers.device).gather(1, in_prompt) + numbers - in_prompt


def _ranked(prompts: Tokens, positions: Sequence[Position]) -> tuple[Tensor, Tensor]:
    """Each row's chosen token numbers, to the left, and how many it has."""
    numbers, real = prompts.gather(positions)
    return numbers.gather(1, compact(real)[0]), real.sum(1)


def lined_up(firing: Firing, captured: Tensor, rows: list[int], x: Tensor) -> Tensor | None:
    """See `Context.line_up`. `rows` says which row of the capture goes with each row of `x`."""
    if not firing.aligned or captured.shape[1] == 1:
        return None
    tokens, mask = firing.known, CAPTURED_MASKS[captured][rows].to(x.device)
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
