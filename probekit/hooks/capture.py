"""Keeping the activations that were asked for, and no more."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from probekit.ground.errors import InputError, suggest
from probekit.ground.words import counted
from probekit.hooks.call import Call
from probekit.hooks.firing import Firing
from probekit.hooks.pairing import CAPTURED_MASKS
from probekit.hooks.rules import head_count, require_heads
from probekit.internals import in_checkpoint
from probekit.tokens.mirrors import on_device
from probekit.tokens.positions import ALL, Position, compact, spread, take

Pool = Literal["mean", "last"]
_Batch = tuple[Tensor, Tensor | None]
"""A value, and `[batch, position]`: where it holds a token."""
_PRINTED = 24


@dataclass
class _Part:
    value: Tensor
    count: Tensor | None = None
    """When pooling: how many tokens `value` is the sum of."""
    real: Tensor | None = None
    """Otherwise, `[batch, position]`: where `value` holds a token."""
    step: bool = False
    """It continues the part before it, as a step of cached decoding does."""


class _Opening(NamedTuple):
    """The first pass of a decoding, in which the prompts are padded on the left."""

    prefix: int
    width: int


@dataclass(eq=False)
class Recorder:
    """The observer behind a capture."""

    positions: Sequence[Position] | None
    heads: Sequence[int] | None
    pool: Pool | None
    grad: bool
    revisit: Callable[[Tensor], None]
    parts: dict[str, list[_Part]] = field(default_factory=dict)
    """Those of the latest call."""
    _calls: dict[str, Call] = field(default_factory=dict)
    _patterns: set[str] = field(default_factory=set)
    _earlier: dict[str, list[tuple[Sequence[int], list[_Part]]]] = field(default_factory=dict)
    """Where the caller's inputs are run a few at a time: the other rows' indices and parts."""
    _openings: dict[str, list[_Opening | None]] = field(default_factory=dict)
    """One for each of the earlier batches, and one for the latest."""

    def record(self, x: Tensor, firing: Firing) -> Tensor | None:
        site, tokens = firing.site, firing.tokens
        self._require_settled(firing)
        continues = tokens is not None and tokens.past > 0
        before = self._calls.get(site.name)
        if (before is None or before.firings is not firing.call.firings) and not continues:
            self._begin(site.name, before, firing)
        self._calls[site.name] = firing.call
        if site.pattern:
            self._patterns.add(site.name)
        onward = None
        if self.grad and torch.is_grad_enabled() and x.is_floating_point():
            # Checkpointing must not count on recomputing what a capture saves for its gradient.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                part, onward = self._on_path(x, firing)
        else:
            part = self._part(x.detach(), firing)
        part = _with_all_rows(part, firing.call)
        part.step = continues and firing.aligned and not site.pattern and not firing.index
        self.revisit(part.value)
        self.parts.setdefault(site.name, []).append(part)
        return onward

    def _begin(self, name: str, before: Call | None, firing: Firing) -> None:
        call, tokens, opening = firing.call, firing.tokens, None
        if call.feed.cohort and tokens is not None and tokens.growing:
            opening = _Opening(tokens.prefix, tokens.width)
        if before is None or call.feed.whole is None or call.feed.whole is not before.feed.whole:
            self._earlier[name], self._openings[name] = [], [opening]
        elif (place := _first_place(before)) and place != _first_place(call):
            self._earlier[name].append((place[0], self.parts[name]))
            self._openings[name].append(opening)
        self.parts[name] = []

    def _require_settled(self, firing: Firing) -> None:
        firing.require_followed()
        call, tokens = firing.call, firing.tokens
        if call.tentative:
            mode = f"in {call.tentative}, which takes some of them back"
        elif call.ends_unseen and call.rows != 1:
            mode = "beside `stop_strings` or `stopping_criteria`, which hide where a row has ended"
        else:
            return
        if tokens and (tokens.select(self.positions or ALL) & tokens.select(["generated"])).any():
            raise InputError(
                f'Generated tokens cannot be captured {mode}. Capture `positions="prompt"`, or run '
                "the finished sequences once more."
            )

    def _on_path(self, x: Tensor, firing: Firing) -> tuple[_Part, Tensor | None]:
        """The part, and a tensor equal to `x` whose gradient flows through the part."""
        if self.pool:
            return self._part(x, firing), None
        if not x.requires_grad and not in_checkpoint():  # as under frozen weights
            x = x.detach().requires_grad_()
        part = self._part(x, firing)
        if self.positions is None and self.heads is None:
            return part, part.value.clone()
        nothing = (part.value - self._part(x, firing).value).nan_to_num()
        numbered = torch.arange(1, x.numel() + 1, device=x.device).view(x.shape)
        places = self._part(numbered, firing).value.flatten()  # 0 where a row was filled up
        onward = F.pad(x.flatten(), (1, 0)).index_add(0, places, nothing.flatten())
        return part, onward[1:].view_as(x)

    def _part(self, x: Tensor, firing: Firing) -> _Part:
        site = firing.site
        if self.heads is not None:
            heads = torch.tensor(self.heads, device=x.device) % head_count(site, x, self.heads)
            x = x.index_select(require_heads(site), heads)
        pooled = x.ndim == 2 and len(x) == firing.call.rows and not firing.aligned
        if self.positions is None and (self.pool is None or pooled):
            real = firing.known.select(ALL) if firing.aligned else None
            decodes = real is not None and (firing.known.growing or firing.call.feed.cohort)
            if real is not None and decodes and not torch.is_grad_enabled():
                x = x.where(spread(real, x, site.layout.position_axis), 0)  # a row may have ended
            return _Part(x.clone(), real=real)
        tokens, axis = firing.positioned(x), site.layout.position_axis
        if self.pool is None:
            slots, real = tokens.gather(self.positions or ALL)
            chosen = take(x, slots, axis)
            return _Part(chosen.where(spread(real, chosen, axis), 0), real=real)
        slots, real = compact(tokens.select(self.positions or ["prompt", "generated"]))
        count = real.sum(1, keepdim=True)
        if self.pool == "last" and slots.shape[1]:
            slots, real = slots.gather(1, (count - 1).clamp(min=0)), count > 0
            count = real.long()
        chosen = take(x, slots, axis).float()
        total = chosen.where(spread(real, chosen, axis), 0).sum(axis)
        return _Part(total, spread(count, total))

    def read(self, name: str) -> tuple[Tensor | list[Tensor], Tensor | None]:
        """The value, and `[batch, position]`: where it holds a token. None without a position axis."""
        if name not in self.parts:
            raise KeyError(f'Nothing was captured at "{name}". {suggest(name, self.parts)}')
        place = _first_place(self._calls[name])
        if not self._earlier.get(name) or place is None:
            return self._of_one_call(self.parts[name], name)
        indices: list[int] = []
        batches = []
        for rows, parts in [*self._earlier[name], (place[0], self.parts[name])]:
            value, real = self._of_one_call(parts, name)
            if isinstance(value, list) or name in self._patterns or value.shape[:1] != (len(rows),):
                raise InputError(
                    f'These inputs ran in several batches, and the values of "{name}" cannot be '
                    "joined row by row. Capture one input at a time."
                )
            indices += rows
            batches.append((value, real))
        openings = [opening for opening in self._openings[name] if opening]
        if self.positions is None and len(openings) == len(batches):
            return _joined(name, _aligned(batches, openings), indices)
        return in_one_batch(name, batches, indices)

    def _of_one_call(
        self, parts: list[_Part], name: str
    ) -> tuple[Tensor | list[Tensor], Tensor | None]:
        if not all(part.step for part in parts[1:]):
            return [self._join([part], name) for part in parts], None
        value, masks = self._join(parts, name), [p.real for p in parts if p.real is not None]
        if not masks:
            return value, None
        real = torch.cat(masks, 1)
        decodes = self._calls[name].feed.cohort and name not in self._patterns
        if self.positions and (len(parts) > 1 or decodes):  # rows reach a position at other steps
            return packed(value, real)
        return value, real

    def _join(self, parts: list[_Part], name: str) -> Tensor:
        total, count = parts[0].value, parts[0].count
        if count is None:
            return torch.cat([part.value for part in parts], 1) if len(parts) > 1 else total
        for part in parts[1:]:
            assert part.count is not None
            keep = (part.count == 0) if self.pool == "last" else 1
            total, count = total * keep + part.value, count * keep + part.count
        if not count.all():
            raise InputError(f'A row has no token at the positions pooled at "{name}".')
        return total / count


def _first_place(call: Call) -> tuple[Sequence[int], int] | None:
    return call.feed.cohort or call.place


def _with_all_rows(part: _Part, call: Call) -> _Part:
    """With zeros in the places of the rows that have left a decoding."""
    cohort, place = call.feed.cohort, call.place
    if not cohort or not place or len(place[0]) == len(cohort[0]):
        return part
    if part.value.shape[:1] != (len(place[0]),):
        return part
    numbers = {index: number for number, index in enumerate(cohort[0])}
    rows = _as_tensor(tuple(numbers[index] for index in place[0]))

    def filled(x: Tensor) -> Tensor:
        return x.new_zeros(len(numbers), *x.shape[1:]).index_copy_(0, on_device(rows, x.device), x)

    count, real = (None if x is None else filled(x) for x in (part.count, part.real))
    return _Part(filled(part.value), count, real)


@lru_cache(maxsize=1)
def _as_tensor(rows: tuple[int, ...]) -> Tensor:
    """Kept, so that it goes to the device only when a row has just left."""
    return torch.tensor(rows)


def packed(value: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """`[batch, position, ...]` with each row's tokens first, and zeros after them."""
    if real.all():
        return value, real
    slots, real = compact(real)
    return take(value, slots).where(spread(real, value), 0), real


def _aligned(batches: Sequence[_Batch], openings: Sequence[_Opening]) -> list[_Batch]:
    """As if all had been decoded together: every prompt ends in the same column."""
    widest = max(opening.width for opening in openings)

    def widened(x: Tensor, opening: _Opening) -> Tensor:
        gap = x.new_zeros(len(x), widest - opening.width, *x.shape[2:])
        return torch.cat([x[:, : opening.prefix], gap, x[:, opening.prefix :]], 1)

    return [
        (value, None) if real is None else (widened(value, opening), widened(real, opening))
        for (value, real), opening in zip(batches, openings, strict=True)
    ]


def in_one_batch(name: str, batches: Sequence[_Batch], indices: Sequence[int]) -> _Batch:
    """Several batches' values and masks as one. `indices` says which input each of their rows is."""
    tight = [(value, None) if real is None else packed(value, real) for value, real in batches]
    return _joined(name, tight, indices)


def _joined(name: str, batches: Sequence[_Batch], indices: Sequence[int]) -> _Batch:
    order = torch.tensor(indices).argsort()
    rows = [(value, real) for value, real in batches if real is not None]
    if len(rows) < len(batches):
        if len({value.shape[1:] for value, _ in batches}) > 1:
            raise InputError(
                f'The shape of "{name}" differs between examples. Capture one input at a time.'
            )
        return torch.cat([value for value, _ in batches])[order], None
    width = max(real.shape[1] for _, real in rows)

    def joined(parts: Sequence[Tensor]) -> Tensor:
        wide = [F.pad(x, (0, 0) * (x.ndim - 2) + (0, width - x.shape[1])) for x in parts]
        return torch.cat(wide)[order]

    return joined([value for value, _ in rows]), joined([real for _, real in rows])


class Activations(Mapping[str, Any]):
    """Site name to tensor, for the latest call of the model.

    The steps of cached decoding are joined along the position axis. A module that runs several
    times in one pass gives a list, with one tensor for each call; so do patterns while decoding.
    Where rows have unequal numbers of the chosen positions, zeros fill the shorter ones.
    """

    def __init__(self, recorder: Recorder, whole: Sequence[str]) -> None:
        """`whole` names the sites of which it holds whole sequences, `[batch, position, ...]`."""
        self.positions, self.heads = recorder.positions, recorder.heads
        self.pool, self.grad = recorder.pool, recorder.grad
        self._recorder, self._whole = recorder, whole

    def __getitem__(self, name: str) -> Any:
        value, real = self._recorder.read(name)
        if name in self._whole and real is not None:
            CAPTURED_MASKS[value] = real
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(self._recorder.parts)

    def __len__(self) -> int:
        return len(self._recorder.parts)

    def __repr__(self) -> str:
        if not self:
            return "Activations(nothing yet: call the model inside the block)"
        shown = [f"  {name}: {self._outline(name)}" for name in list(self)[:_PRINTED]]
        if len(self) > _PRINTED:
            shown.append(f"  and {len(self) - _PRINTED} more")
        return "\n".join([f"Activations({counted(len(self), 'site')})", *shown])

    def _outline(self, name: str) -> str:
        try:
            value, _ = self._recorder.read(name)
        except InputError as error:
            return str(error)
        if isinstance(value, list):
            return f"a list of {len(value)}, the first {list(value[0].shape)}"
        return f"{list(value.shape)} {str(value.dtype).removeprefix('torch.')}"
