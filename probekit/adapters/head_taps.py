"""Taps for tensors that a model never computes: what each head reads, and what it writes.

Each works one out, and adds to the model's own tensor the difference that its edit makes. So with no
edit the model's output is untouched, to the bit.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from probekit.adapters.ranks.shards import whole
from probekit.adapters.ranks.tensor_parallel import on_whole_output, whole_forward, whole_input
from probekit.ground.changes import Hook, Undo, computes_otherwise
from probekit.ground.errors import InputError
from probekit.ground.randomness import random_state
from probekit.tokens.containers import tensors_in, with_tensor
from probekit.tokens.sites import DEPTH, Layout, Tap, Visit


@dataclass(frozen=True)
class HeadResults(Tap):
    """`[batch, position, head, width]`: each head's part of an output projection, without its bias."""

    head_width: int
    reruns = True

    def install(self, visit: Visit) -> Undo:
        def after(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            z = whole_input(module, args[0]).unflatten(-1, (-1, self.head_width))
            results = by_head(module, z)
            edited = visit(results)
            return output if edited is results else _shifted(output, edited, results, 2)

        return self.module.register_forward_hook(Hook(after), prepend=True).remove


def by_head(projection: nn.Module, z: Tensor) -> Tensor:
    """From `z` `[batch, position, head, head width]`. A layer that is not a plain matrix, such as a
    quantized one, is called with one head at a time."""
    heads = z.shape[2]
    if (matrix := _matrix(projection)) is not None:
        return torch.einsum("bphd,hdw->bphw", z.to(matrix.dtype), matrix.unflatten(0, (heads, -1)))
    alone = torch.eye(heads, dtype=z.dtype, device=z.device)[:, :, None]
    parts = [_again(projection, (z * head).flatten(2)) for head in alone]
    return torch.stack(parts, 2) - _again(projection, z.flatten(2) * 0)[:, :, None]


def _matrix(projection: nn.Module) -> Tensor | None:
    """`[inputs, outputs]`, if the layer is a plain matrix."""
    kind = type(projection).__name__
    weight: Any = getattr(projection, "weight", None)
    if (type(projection) is not nn.Linear and kind != "Conv1D") or weight.is_meta:
        return None
    if computes_otherwise(projection, "forward"):  # as under a LoRA
        return None
    return whole(weight) if kind == "Conv1D" else whole(weight).T


@dataclass(frozen=True)
class HeadInputs(Tap):
    """`[batch, position, head, width]`: the stream before `norm`, as each head's columns of a
    projection read it."""

    norm: nn.Module | None
    layout: Layout
    reruns = True

    def install(self, visit: Visit) -> Undo:
        def change(output: Tensor, stream: Tensor, read: Tensor) -> Tensor:
            heads = self.layout.view(output)
            given = _for_each_head(stream, heads.shape[2])
            if (edited := visit(given)) is given:
                return output
            before = _as_it_was_read(self.norm, stream, read)
            order = 2 if edited.stride(2) > edited.stride(0) else 0  # as it lies in memory
            laid = edited.movedim(order, 0)
            after = self._normed(laid.flatten(1, 2)).view(laid.shape).movedim(0, order)
            if (matrices := self._matrices()) is not None:
                # At one token, that nothing but the matrix and the bias has made `heads`.
                first = self._affine(_for_each_head(before[:1, -1:], heads.shape[2]), matrices)
                if torch.allclose(first.to(heads), heads[:1, -1:], 1e-3, 1e-4):
                    return self.layout.merge(output, self._affine(after, matrices).to(heads.dtype))
            by_head = [self._projected(x)[:, :, n] for n, x in enumerate(after.unbind(2))]
            shifted = _shifted(heads, torch.stack(by_head, 2), self._projected(before))
            return self.layout.merge(output, shifted)

        return self._around(change)

    def at_projection(self, with_leaf: Callable[..., Tensor]) -> Undo:
        """For a gradient, without a copy of the stream for each head on the way forward: it is taken
        at the projection's output, and each head's slice is carried back afterwards."""

        def carried_back(stream: Tensor, gradient: Tensor) -> Iterator[Tensor]:
            x, matrices = stream.requires_grad_(), self._matrices()
            normed = self._normed(x)
            projected = self._projected(normed) if matrices is None else normed
            for head, part in enumerate(self.layout.view(gradient).unbind(2)):
                if matrices is None:
                    start, back = projected[:, :, head], part
                else:
                    start, back = normed, part.to(matrices) @ matrices[:, head].T
                yield torch.autograd.grad(start, x, back.to(start), retain_graph=True)[0]

        def change(output: Tensor, stream: Tensor, read: Tensor) -> Tensor:
            _as_it_was_read(self.norm, stream.detach(), read)
            return with_leaf(output, partial(carried_back, stream.detach().clone()))

        return self._around(change)

    def _around(self, change: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Undo:
        """`change` gets the projection's output, the stream, and what the projection read."""
        stack, streams = _remembering(self.module if self.norm is None else self.norm)

        def after(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            stream = streams[DEPTH.get()]
            return on_whole_output(module, output, lambda y: change(y, stream, args[0]))

        stack.enter_context(self.module.register_forward_hook(Hook(after), prepend=True))
        return stack.close

    def _normed(self, x: Tensor) -> Tensor:
        return x if self.norm is None else self.norm.forward(x)

    def _matrices(self) -> Tensor | None:
        """`[width, head, head width]`."""
        matrix = _matrix(self.module)
        return None if matrix is None else self.layout.view(matrix[None])[0]

    def _affine(self, normed: Tensor, matrices: Tensor) -> Tensor:
        y, bias = torch.einsum("bphw,whd->bphd", normed.to(matrices), matrices), self.module.bias
        return y + self.layout.view(whole(bias)[None, None]) if isinstance(bias, Tensor) else y

    def _projected(self, x: Tensor) -> Tensor:
        return self.layout.view(_again(self.module, x.contiguous()))


def _for_each_head(stream: Tensor, heads: int) -> Tensor:
    return stream[:, :, None].expand(-1, -1, heads, -1)


@dataclass(frozen=True)
class NormedAgain(Tap):
    """The stream before a norm that several modules share, as one of them reads it."""

    norm: nn.Module

    def install(self, visit: Visit) -> Undo:
        stack, streams = _remembering(self.norm)

        def before(module: nn.Module, args: Any, kwargs: Any) -> Any:
            stream = streams[DEPTH.get()]
            if (edited := visit(stream)) is stream:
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
        latest[DEPTH.get()] = args[0]

    stack.enter_context(module.register_forward_pre_hook(Hook(keep)))
    return stack, latest


def _as_it_was_read(norm: nn.Module | None, stream: Tensor, read: Tensor) -> Tensor:
    normed = stream if norm is None else norm.forward(stream)
    alike = normed.to(read.dtype), read
    if not torch.equal(*alike) and not torch.allclose(*alike, 0.02, 1e-3, equal_nan=True):
        raise InputError(
            "The input of a head or an MLP cannot be edited together with the output of the norm "
            "that follows it. Edit one of the two."
        )
    return normed


def _again(module: nn.Module, x: Tensor) -> Tensor:
    """Each such call draws the same dropout, which then cancels in their difference."""
    restore = random_state() if module.training else None
    try:
        return whole_forward(module, x)
    finally:
        if restore:
            restore()


def _shifted(x: Tensor, new: Tensor, old: Tensor, summed: int | None = None) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    change = new.to(wide) - old.to(wide)
    return (x + (change if summed is None else change.sum(summed))).to(x.dtype)
