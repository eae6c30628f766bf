"""Layers that transformers has split over ranks, which all read the same batch.

Between a layer that is split by its outputs and one that is split by its inputs, each rank has only
some of the heads or units. Everything else is the same on all ranks, and so is its gradient.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from probekit.adapters.ranks.shards import in_process_group, is_shard, whole
from probekit.ground.changes import Override, override_innermost
from probekit.ground.errors import InputError
from probekit.ground.interrupts import restoring
from probekit.internals import is_split_forward
from probekit.tokens.containers import tensors_in

_UNSPLIT = ContextVar("unsplit", default=False)


@dataclass(frozen=True)
class Split:
    """An axis of which each rank has a consecutive part."""

    mesh: Any
    axis: int
    """Counted from the end."""
    size: int
    """Of the whole axis."""

    def gather(self, x: Tensor) -> Tensor:
        """A tensor that is whole already stays as it is."""
        from torch.distributed.tensor import DTensor, Shard

        if x.shape[self.axis] == self.size:
            return x
        shape = list(x.shape)
        shape[self.axis] = self.size
        like, parts = torch.empty(shape, device="meta"), [Shard(self.axis % x.ndim)]
        layout: dict[str, Any] = {"shape": like.shape, "stride": like.stride()}
        return whole(DTensor.from_local(x.contiguous(), self.mesh, parts, **layout))

    def shard(self, x: Tensor) -> Tensor:
        """This rank's part. On the way back, the gradients of all parts are gathered."""
        from torch.distributed.tensor import DTensor, Replicate, Shard

        everywhere = DTensor.from_local(x.contiguous(), self.mesh, [Replicate()])
        return everywhere.redistribute(placements=[Shard(self.axis % x.ndim)]).to_local()


def is_split(module: nn.Module) -> bool:
    """Whether it or a layer inside it is."""
    return in_process_group() and any(map(_has_split_forward, module.modules()))


def mesh_of(module: nn.Module) -> Any:
    shard: Any = next(filter(is_shard, module.parameters()))
    return shard.device_mesh


def require_same_batch(mesh: Any, module: nn.Module, args: Any, named: Any) -> None:
    """A hook before the model's call. The ranks add up their parts, whatever each has read."""
    ids = next((x for x in tensors_in((args, named)) if not x.is_floating_point()), torch.zeros(0))
    ids = ids.flatten().to(mesh.device_type, torch.int64)
    weights = torch.arange(1, len(ids) + 1, device=ids.device) * 2654435761 % (2**31 - 1)
    own = ((ids + 1) * weights).sum()
    extremes = torch.stack([own, -own])
    for group in mesh.get_all_groups():
        torch.distributed.all_reduce(extremes, torch.distributed.ReduceOp.MAX, group)
    if extremes.sum():
        raise InputError(
            "Under tensor parallelism every rank must read the same batch, and these read different "
            "tokens. Give all ranks the same inputs, or use DistributedDataParallel or FSDP2."
        )


def whole_input(layer: Any, x: Tensor) -> Tensor:
    """What a linear layer has read, with the parts of the other ranks."""
    return Split(mesh_of(layer), -1, layer.in_features).gather(x) if is_split(layer) else x


def on_whole_output(layer: Any, y: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """This rank's part of what `change` makes of a linear layer's whole output."""
    if not is_split(layer) or y.shape[-1] == layer.out_features:
        return change(y)
    split = Split(mesh_of(layer), -1, layer.out_features)
    given = split.gather(y)
    changed = change(given)
    return y if changed is given else split.shard(changed)


def with_update(
    layer: nn.Module, x: Tensor, y: Tensor, update: Callable[[Tensor], Tensor]
) -> Tensor:
    """`y + update(x)`, for a linear layer that has made `y` of `x`. Under tensor parallelism those
    may be parts, and `update` still gets a whole input and returns a whole output."""
    change = update(whole_input(layer, x))
    return on_whole_output(layer, y, lambda output: (output + change).to(output.dtype))


def whole_forward(layer: nn.Module, x: Tensor) -> Tensor:
    """`layer.forward(x)`, from a whole input to a whole output also under tensor parallelism."""
    with unsplit(layer):
        y: Tensor = layer.forward(x)
    return y


def unsplit(module: nn.Module) -> AbstractContextManager[None]:
    """In this block every rank computes what one process would. Each layer gathers its weights
    while it runs, so all ranks see the same tensors, and draw the same conclusions from them."""
    return _unsplit(module) if not _UNSPLIT.get() and is_split(module) else nullcontext()


@restoring
def split_again() -> Iterator[None]:
    """Undo `unsplit` for a block."""
    outer = _UNSPLIT.set(False)
    try:
        yield
    finally:
        _UNSPLIT.reset(outer)


@restoring
def _unsplit(module: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(_UNSPLIT.reset, _UNSPLIT.set(True))
        for layer in module.modules():
            if _has_split_forward(layer) or any(map(is_shard, layer.parameters(recurse=False))):
                as_one = partial(_as_one_process, layer)
                stack.callback(override_innermost(layer, "forward", as_one))
        yield


def _as_one_process(layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _UNSPLIT.get():
        return forward(*args, **kwargs)
    own = layer.named_parameters(recurse=False)
    weights = {name: whole(parameter) for name, parameter in own if is_shard(parameter)}
    vars(layer).update(weights)  # an attribute hides the parameter of its name
    try:
        return type(layer).forward(layer, *args, **kwargs)
    finally:
        for name in weights:
            del vars(layer)[name]


def _has_split_forward(layer: nn.Module) -> bool:
    forward = vars(layer).get("forward")
    while isinstance(forward, Override):
        forward = forward.original
    return is_split_forward(forward)
