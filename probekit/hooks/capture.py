"""Keeping the activations that were asked for, and no more."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from probekit.errors import InputError, suggest
from probekit.hooks.firing import Firing
from probekit.hooks.pairing import CAPTURED_MASKS
from probekit.hooks.rules import head_count, require_heads
from probekit.tokens.positions import ALL, Position, compact, spread, take
from probekit.torch_state import in_checkpoint

Pool = Literal["mean", "last"]


@dataclass
class _Part:
    value: Tensor
    count: Tensor | None = None
    """When pooling: how many tokens `value` is the sum of."""
    real: Tensor | None = None
    """Otherwise, `[batch, position]`: where `value` holds a token."""
    step: bool = False
    """It continues the part before it, as a step of cached decoding does."""


@dataclass(eq=False)
class Recorder:
    """The observer behind a capture."""

    positions: Sequence[Position] | None
    heads: Sequence[int] | None
    pool: Pool | None
    grad: bool
    revisit: Callable[[Tensor], None]
    parts: dict[str, list[_Part]] = field(default_factory=dict)
    _calls: dict[str, object] = field(default_factory=dict)

    def record(self, x: Tensor, firing: Firing) -> Tensor | None:
        site, tokens = firing.site, firing.tokens
        assert site is not None
        self._require_settled(firing)
        continues = tokens is not None and tokens.past > 0
        if self._calls.get(site.name) is not firing.call.firings and not continues:
            self.parts[site.name] = []
        self._calls[site.name] = firing.call.firings
        onward = None
        if self.grad and torch.is_grad_enabled() and x.is_floating_point():
            # Checkpointing must not count on recomputing what a capture saves for its gradient.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                part, onward = self._on_path(x, firing)
        else:
            part = self._part(x.detach(), firing)
        part.step = continues and firing.aligned and not site.pattern and not firing.index
        self.revisit(part.value)
        self.parts.setdefault(site.name, []).append(part)
        return onward

    def _require_settled(self, firing: Firing) -> None:
        firing.require_followed()
        if (mode := firing.call.tentative) and (tokens := firing.tokens):
            chosen = tokens.select(self.positions or ALL)
            if (chosen & tokens.select(["generated"])).any():
                raise InputError(
                    f"Generated tokens cannot be captured in {mode}, which takes some of them "
                    'back. Capture `positions="prompt"`, or run the finished sequences once more.'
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
        return part, F.pad(x.flatten(), (1, 0)).index_add(0, places, nothing.flatten())[1:].view_as(
            x
        )

    def _part(self, x: Tensor, firing: Firing) -> _Part:
        site = firing.site
        assert site is not None
        if self.heads is not None:
            heads = torch.tensor(self.heads, device=x.device) % head_count(site, x, self.heads)
            x = x.index_select(require_heads(site), heads)
        pooled = x.ndim == 2 and len(x) == firing.call.rows and not firing.aligned
        if self.positions is None and (self.pool is None or pooled):
            real = firing.known.select(ALL) if firing.aligned else None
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

    def value(self, name: str) -> Tensor | list[Tensor]:
        if name not in self.parts:
            raise KeyError(f'Nothing was captured at "{name}". {suggest(name, self.parts)}')
        parts = self.parts[name]
        if not all(part.step for part in parts[1:]):
            return [self._join([part], name) for part in parts]
        return self._join(parts, name)

    def real(self, name: str) -> Tensor | None:
        """`[batch, position]`: where `value(name)` holds a token. None without a position axis."""
        masks = [part.real for part in self.parts[name] if part.real is not None]
        return torch.cat(masks, 1) if masks else None

    def _join(self, parts: list[_Part], name: str) -> Tensor:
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
        value = self._recorder.value(name)
        whole = name in self._whole and isinstance(value, Tensor)
        if whole and (real := self._recorder.real(name)) is not None:
            CAPTURED_MASKS[value] = real
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(self._recorder.parts)

    def __len__(self) -> int:
        return len(self._recorder.parts)

    def __repr__(self) -> str:
        shapes = {name: list(parts[0].value.shape) for name, parts in self._recorder.parts.items()}
        return f"Activations({shapes})"
