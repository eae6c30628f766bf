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
from probekit.tokens.containers import first_tensor, with_tensor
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
    parts = [projection.forward((z * each).flatten(2)) for each in alone]
    return torch.stack(parts, 2) - projection.forward(z.flatten(2) * 0)[:, :, None]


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
            own, stream = self.layout.view(output), streams[0]
            given = stream[:, :, None].expand(-1, -1, own.shape[2], -1)
            if (edited := visit(given)) is given:
                return output
            before = self._projected(stream)
            after = torch.stack(
                [self._projected(x.contiguous())[:, :, n] for n, x in enumerate(edited.unbind(2))],
                2,
            )
            return self.layout.merge(output, _shifted(own, after, before))

        stack.enter_context(self.module.register_forward_hook(Hook(after), prepend=True))
        return stack.close

    def _projected(self, stream: Tensor) -> Tensor:
        normed = stream if self.norm is None else self.norm.forward(stream)
        return self.layout.view(self.module.forward(normed))


@dataclass(frozen=True)
class NormedAgain(Tap):
    """The stream before a norm that several modules share, as one of them reads it."""

    norm: nn.Module

    def install(self, visit: Visit) -> Undo:
        stack, streams = _remembering(self.norm)

        def before(module: nn.Module, args: Any, kwargs: Any) -> Any:
            if (edited := visit(streams[0])) is streams[0]:
                return None
            normed, old = first_tensor((args, kwargs)), self.norm.forward(streams[0])
            assert normed is not None
            return with_tensor((args, kwargs), _shifted(normed, self.norm.forward(edited), old))

        hook = self.module.register_forward_pre_hook(Hook(before), prepend=True, with_kwargs=True)
        stack.enter_context(hook)
        return stack.close


def _remembering(module: nn.Module) -> tuple[ExitStack, list[Tensor]]:
    """A list that holds the module's latest input."""
    stack, latest = ExitStack(), [torch.empty(0)]

    def keep(_: nn.Module, args: Any) -> None:
        latest[0] = args[0]

    stack.enter_context(module.register_forward_pre_hook(Hook(keep)))
    return stack, latest


def _shifted(x: Tensor, new: Tensor, old: Tensor, summed: int | None = None) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    change = new.to(wide) - old.to(wide)
    return (x + (change if summed is None else change.sum(summed))).to(x.dtype)
