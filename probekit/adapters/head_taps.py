"""Taps for tensors that a model never computes: what each head reads, and what it writes.

Each works one out, and adds to the model's own tensor the difference that its edit makes. So with no
edit the model's output is untouched, to the bit.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from probekit.changes import Hook, Undo
from probekit.errors import InputError
from probekit.randomness import random_state
from probekit.tokens.containers import tensors_in, with_tensor
from probekit.tokens.nesting import depth
from probekit.tokens.sites import Layout, Tap, Visit


@dataclass(frozen=True)
class HeadResults(Tap):
    """`[batch, position, head, width]`: each head's part of an output projection, without its bias."""

    head_width: int
    reruns = True

    def install(self, visit: Visit) -> Undo:
        def after(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            results = by_head(module, args[0].unflatten(-1, (-1, self.head_width)))
            edited = visit(results)
            return output if edited is results else _shifted(output, edited, results, 2)

        return self.module.register_forward_hook(Hook(after), prepend=True).remove


def by_head(projection: nn.Module, z: Tensor) -> Tensor:
    """From `z` `[batch, position, head, head width]`. A layer that is not a plain matrix, such as a
    quantized one, is called with one head at a time."""
    heads, kind = z.shape[2], type(projection).__name__
    weight: Any = getattr(projection, "weight", None)
    if (type(projection) is nn.Linear or kind == "Conv1D") and not weight.is_meta:
        matrix = (weight if kind == "Conv1D" else weight.T).unflatten(0, (heads, -1))
        return torch.einsum("bphd,hdw->bphw", z.to(matrix.dtype), matrix)
    alone = torch.eye(heads, dtype=z.dtype, device=z.device)[:, :, None]
    parts = [_again(projection, (z * each).flatten(2)) for each in alone]
    return torch.stack(parts, 2) - _again(projection, z.flatten(2) * 0)[:, :, None]


@dataclass(frozen=True)
class HeadInputs(Tap):
    """`[batch, position, head, width]`: the stream before `norm`, as each head's columns of a
    projection read it."""

    norm: nn.Module | None
    layout: Layout
    reruns = True

    def install(self, visit: Visit) -> Undo:
        stack, streams = _remembering(self.module if self.norm is None else self.norm)

        def after(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            own, stream = self.layout.view(output), streams[depth()]
            given = stream[:, :, None].expand(-1, -1, own.shape[2], -1)
            if (edited := visit(given)) is given:
                return output
            before = self._projected(_as_it_was_read(self.norm, stream, args[0]))
            normed = (x if self.norm is None else self.norm.forward(x) for x in edited.unbind(2))
            after = torch.stack([self._projected(x)[:, :, n] for n, x in enumerate(normed)], 2)
            return self.layout.merge(output, _shifted(own, after, before))

        stack.enter_context(self.module.register_forward_hook(Hook(after), prepend=True))
        return stack.close

    def _projected(self, x: Tensor) -> Tensor:
        return self.layout.view(_again(self.module, x.contiguous()))


@dataclass(frozen=True)
class NormedAgain(Tap):
    """The stream before a norm that several modules share, as one of them reads it."""

    norm: nn.Module

    def install(self, visit: Visit) -> Undo:
        stack, streams = _remembering(self.norm)

        def before(module: nn.Module, args: Any, kwargs: Any) -> Any:
            if (edited := visit(stream := streams[depth()])) is stream:
                return None
            normed = next(tensors_in((args, kwargs)))
            old = _as_it_was_read(self.norm, stream, normed)
            return with_tensor((args, kwargs), _shifted(normed, self.norm.forward(edited), old))

        hook = self.module.register_forward_pre_hook(Hook(before), prepend=True, with_kwargs=True)
        stack.enter_context(hook)
        return stack.close


def _remembering(module: nn.Module) -> tuple[ExitStack, dict[int, Tensor]]:
    """The module's latest input, by the depth of the pass."""
    stack, latest = ExitStack(), dict[int, Tensor]()

    def keep(_: nn.Module, args: Any) -> None:
        latest[depth()] = args[0]

    stack.enter_context(module.register_forward_pre_hook(Hook(keep)))
    return stack, latest


def _as_it_was_read(norm: nn.Module | None, stream: Tensor, read: Tensor) -> Tensor:
    normed = stream if norm is None else norm.forward(stream)
    if not torch.allclose(normed.to(read.dtype), read, rtol=0.02, atol=1e-3, equal_nan=True):
        raise InputError(
            "The input of a head or an MLP cannot be edited together with the output of the norm "
            "that follows it. Edit one of the two."
        )
    return normed


def _again(module: nn.Module, x: Tensor) -> Tensor:
    """Each such call draws the same dropout, which then cancels in their difference."""
    restore = random_state() if module.training else None
    try:
        found: Tensor = module.forward(x)
        return found
    finally:
        if restore:
            restore()


def _shifted(x: Tensor, new: Tensor, old: Tensor, summed: int | None = None) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    change = new.to(wide) - old.to(wide)
    return (x + (change if summed is None else change.sum(summed))).to(x.dtype)
