"""Keeping the ranks' weights equal when an intervention freezes some or adds its own.

`DistributedDataParallel` and FSDP reduce the gradients of the parameters that they were made with.
They know nothing of an added module, so its gradients are averaged here. And DDP waits for every
gradient that it knew of, so there a frozen parameter gets one, which is dropped when backward ends.
A DDP that is made during a freeze never learns of those parameters, so theirs are averaged here too.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from probekit.adapters.adapter import Adapter
from probekit.adapters.ranks.data_parallel import fsdp_units
from probekit.adapters.ranks.shards import is_shard
from probekit.adapters.ranks.unused import allow_unused, at_backward
from probekit.ground.callers import caller
from probekit.ground.changes import Hook, override
from probekit.ground.interrupts import restoring
from probekit.internals import after_backward, fsdp_notice_thawed

_EQUAL_ON_ALL_RANKS: WeakSet[nn.Module] = WeakSet()
_UNKNOWN_TO: WeakKeyDictionary[nn.Module, set[nn.Parameter]] = WeakKeyDictionary()
"""For a DDP, the parameters that were frozen when it was made."""


def own_part(tensor: Any) -> Tensor:
    part: Tensor = tensor.detach().to_local() if is_shard(tensor) else tensor
    return part


def write(tensor: Any, value: Tensor) -> None:
    """Copy `value` into `tensor`, of which this rank may hold only a shard."""
    if is_shard(tensor) and not is_shard(value):
        from torch.distributed.tensor import distribute_tensor

        whole = value.detach().to(tensor.device, tensor.dtype).expand(tensor.shape).contiguous()
        value = distribute_tensor(whole, tensor.device_mesh, tensor.placements)
    with torch.no_grad():
        tensor.copy_(value)


@restoring
def kept_equal(adapter: Adapter, built: Any, attach: Callable[[ExitStack], None]) -> Iterator[None]:
    """Call `attach`, and for the block look after what that freezes, and after the module `built`."""
    root = adapter.root
    adapter.ranks.drop_copies()  # what is done to FSDP's whole copies is lost
    free = [parameter for parameter in root.parameters() if parameter.requires_grad]
    added = built if isinstance(built, nn.Module) else None
    with ExitStack() as stack:
        after_undoing = stack.enter_context(ExitStack())
        after_undoing.callback(adapter.ranks.drop_copies)
        attach(stack)
        frozen = [parameter for parameter in free if not parameter.requires_grad]
        if frozen:
            for unit in fsdp_units(root):
                after_undoing.callback(fsdp_notice_thawed, unit)
            stack.callback(override(root, "named_modules", partial(_notice_new_ddp, frozen)))
        _Reducer(root, frozen, added).watch(stack)
        yield


def _notice_new_ddp(
    frozen: Sequence[nn.Parameter], walk: Callable[..., Any], /, *args: Any, **named: Any
) -> Any:
    """A DDP that is being made walks the model to find its parameters."""
    if (ddp := caller(DistributedDataParallel, "__init__")) is not None:
        if ddp not in _UNKNOWN_TO:
            ddp.register_forward_hook(Hook(_average_unknown))
        _UNKNOWN_TO.setdefault(ddp, set()).update(frozen)
    return walk(*args, **named)


def _average_unknown(ddp: DistributedDataParallel, _: Any, output: Any) -> None:
    free = [p for p in ddp.parameters() if p.requires_grad and p in _UNKNOWN_TO[ddp]]
    if free:
        _after_reduction(output, partial(_average, free, [ddp.process_group]))


def _after_reduction(output: Any, function: Callable[[], None]) -> None:
    at_backward(output, partial(after_backward, function))


class _Reducer:
    def __init__(
        self, root: nn.Module, frozen: Sequence[nn.Parameter], added: nn.Module | None
    ) -> None:
        self._root, self._frozen, self._added = root, frozen, added
        self._meshes = {p.device_mesh for p in root.parameters() if is_shard(p)}  # type: ignore[attr-defined]
        self._groups: list[dist.ProcessGroup] = []
        """Together they span the ranks that train this model."""
        self._ddp: DistributedDataParallel | None = None
        self._thawed: set[nn.Parameter] = set()

    def watch(self, stack: ExitStack) -> None:
        stack.push(self._root.register_forward_pre_hook(Hook(self._enter)))
        stack.push(self._root.register_forward_hook(Hook(self._leave)))

    def _enter(self, root: nn.Module, _: Any) -> None:
        if not torch.is_grad_enabled():
            return
        self._ddp = caller(DistributedDataParallel, "forward")
        if self._ddp is not None:
            self._groups = [self._ddp.process_group]
            for parameter in self._awaited(self._ddp):
                self._thawed.add(parameter)
                parameter.requires_grad = True
        elif self._meshes:
            self._groups = max(self._meshes, key=lambda mesh: mesh.size()).get_all_groups()
        else:
            self._groups = []
        if self._groups and self._added is not None and self._added not in _EQUAL_ON_ALL_RANKS:
            _EQUAL_ON_ALL_RANKS.add(self._added)
            _broadcast(list(chain(self._added.parameters(), self._added.buffers())), self._groups)

    def _awaited(self, ddp: DistributedDataParallel) -> list[nn.Parameter]:
        """The frozen parameters without whose gradients DDP would not finish. Even one that finds
        unused parameters begins its work only when the first gradient arrives."""
        unknown = _UNKNOWN_TO.get(ddp, set())
        known = [parameter for parameter in self._frozen if parameter not in unknown]
        if ddp.static_graph or not ddp.find_unused_parameters:
            return known
        if not known or any(p.requires_grad and p not in unknown for p in ddp.parameters()):
            return []
        return [cheapest(known)]

    def _leave(self, root: nn.Module, _: Any, output: Any) -> None:
        if not torch.is_grad_enabled():
            return
        if self._ddp is not None:
            allow_unused(self._ddp, output)
        if self._thawed or (self._groups and self._added is not None):
            _after_reduction(output, partial(self._finish, self._groups))

    def _finish(self, groups: Sequence[dist.ProcessGroup]) -> None:
        for parameter in self._thawed:
            parameter.grad = None
        if groups and self._added is not None:
            _average([p for p in self._added.parameters() if p.requires_grad], groups)
            _broadcast([x for x in self._added.buffers() if x.is_floating_point()], groups)


def cheapest(parameters: Sequence[nn.Parameter]) -> nn.Parameter:
    """To compute a gradient for: the last of the smallest."""
    return min(reversed(parameters), key=Tensor.numel)


def _broadcast(tensors: Sequence[Tensor], groups: Sequence[dist.ProcessGroup]) -> None:
    for group in groups:
        for tensor in tensors:
            first = tensor.detach().contiguous().clone()
            dist.broadcast(first, dist.get_global_rank(group, 0), group)
            tensor.data.copy_(first)


@torch.no_grad()
def _average(parameters: Sequence[nn.Parameter], groups: Sequence[dist.ProcessGroup]) -> None:
    """What earlier passes have accumulated is equal on all ranks, so it stays as it is.

    A parameter keeps no gradient only if no rank gave it one.
    """
    if not parameters:
        return
    device, given = parameters[0].device, [p.grad for p in parameters]
    kinds = torch.tensor([(g is not None, g is not None and g.is_sparse) for g in given])
    dense = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
    parts = [kinds.float(), *dense]
    flat = torch.cat([part.flatten().to(device) for part in parts])
    for group in groups:
        dist.all_reduce(flat.div_(group.size()), group=group)
    shares, *means = flat.split([part.numel() for part in parts])
    for p, mean, (used, sparse) in zip(parameters, means, shares.view(-1, 2).tolist(), strict=True):
        if used:
            gradient = mean.view_as(p).to(p)
            p.grad = gradient.to_sparse(1) if sparse else gradient
