"""Keeping the activations that were asked for, and no more."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from probekit.errors import InputError, suggest
from probekit.hooks.context import Context
from probekit.hooks.positions import ALL, Position, compact, spread, take
from probekit.hooks.rules import head_count, positioned

Pool = Literal["mean", "last"]


@dataclass(eq=False, repr=False)
class Activations(Mapping[str, Any]):
    """Site name to tensor, for the latest call of the model.

    The steps of cached decoding are joined along the position axis. A module that runs several
    times in one pass gives a list, with one tensor for each call; so do patterns while decoding.
    Where rows have unequal numbers of the chosen positions, zeros fill the shorter ones.
    """

    positions: Sequence[Position] | None = None
    heads: Sequence[int] | None = None
    pool: Pool | None = None
    grad: bool = False
    _parts: dict[str, list["_Part"]] = field(default_factory=dict)
    _frames: dict[str, object] = field(default_factory=dict)

    def record(self, x: Tensor, context: Context) -> None:
        site, tokens = context._site, context._tokens
        assert site is not None
        continues = tokens is not None and tokens.past > 0
        if self._frames.get(site.name) is not context._frame.calls and not continues:
            self._parts[site.name] = []
        self._frames[site.name] = context._frame.calls
        x = x if self.grad else x.detach()
        if self.heads is not None:
            if site.head_axis is None:
                raise InputError(f'"{site.name}" has no heads: use attn.hook_z or hook_pattern.')
            heads = torch.tensor(self.heads, device=x.device) % head_count(site, x, self.heads)
            x = x.index_select(site.head_axis, heads)
        pooled = x.ndim == 2 and len(x) == context._frame.rows and not context.has_positions
        if self.positions is None and (self.pool is None or pooled):
            part = _Part(x.clone())
        else:
            part = self._choose(x, context, site.position_axis)
        part.step = continues and context.has_positions and not site.pattern and not context._call
        context._hooks._manager.revisit(part.value)
        self._parts.setdefault(site.name, []).append(part)

    def _choose(self, x: Tensor, context: Context, axis: int) -> "_Part":
        assert context._site is not None
        tokens = positioned(context._site, x, context)
        if self.pool is None:
            slots, real = tokens.gather(self.positions or ALL)
            chosen = take(x, slots, axis)
            return _Part(chosen.where(spread(real, chosen, axis), 0))
        slots, real = compact(tokens.select(self.positions or ["prompt", "generated"]))
        count = real.sum(1, keepdim=True)
        if self.pool == "last" and slots.shape[1]:
            slots, real = slots.gather(1, (count - 1).clamp(min=0)), count > 0
            count = real.long()
        chosen = take(x, slots, axis).float()
        total = chosen.where(spread(real, chosen, axis), 0).sum(axis)
        return _Part(total, spread(count, total))

    def __getitem__(self, name: str) -> Any:
        if name not in self._parts:
            raise KeyError(f'Nothing was captured at "{name}". {suggest(name, self._parts)}')
        parts = self._parts[name]
        if not all(part.step for part in parts[1:]):
            return [self._join([part], name) for part in parts]
        return self._join(parts, name)

    def _join(self, parts: list["_Part"], name: str) -> Tensor:
        total, count = parts[0].value, parts[0].count
        if count is None:
            return torch.cat([part.value for part in parts], 1) if parts[1:] else total
        for part in parts[1:]:
            assert part.count is not None
            keep = (part.count == 0) if self.pool == "last" else 1
            total, count = total * keep + part.value, count * keep + part.count
        if not count.all():
            raise InputError(f'A row has no token at the positions pooled at "{name}".')
        return total / count

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def __repr__(self) -> str:
        shapes = {name: list(parts[0].value.shape) for name, parts in self._parts.items()}
        return f"Activations({shapes})"


@dataclass
class _Part:
    value: Tensor
    count: Tensor | None = None
    """When pooling: how many tokens `value` is the sum of."""
    step: bool = False
