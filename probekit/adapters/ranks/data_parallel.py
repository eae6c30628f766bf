"""Passes of probekit's own, on a model whose ranks each have their own batch.

Under FSDP every pass is a collective, so all ranks must make the same ones. But how many probekit
makes, to decode or to fetch a donor, depends on the batch. So for such work the ranks gather the
weights once and run apart, with FSDP's hooks out of the way. DDP only needs to be bypassed.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from probekit import internals
from probekit.adapters.ranks.shards import in_process_group, is_shard, on_any_rank, whole
from probekit.adapters.ranks.tensor_parallel import is_split, mesh_of, require_same_batch
from probekit.ground.changes import Hook, Undo, assign, override
from probekit.ground.errors import InputError
from probekit.ground.interrupts import restoring, uninterrupted
from probekit.tokens.containers import mapped


def fsdp_units(root: nn.Module) -> list[Any]:
    """The modules that `fully_shard` was applied to. A trainer does that after `wrap`."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    if kind is None or not in_process_group():
        return []
    return [module for module in root.modules() if isinstance(module, kind)]


def shards_by_copy(root: nn.Module) -> dict[Tensor, nn.Parameter]:
    """The lasting shard behind each whole copy that FSDP computes with, and may leave in place."""
    pairs = (pair for unit in fsdp_units(root) for pair in internals.fsdp_parameters(unit))
    return {copy: shard for shard, copy in pairs if copy is not None}


class Ranks:
    def __init__(self, root: nn.Module, first_trials: Callable[[], None]) -> None:
        """`first_trials` are made when the ranks first go apart. If only one rank made them there,
        the others would later make them as collectives, and wait for it."""
        self._root = root
        self._first_trials: Callable[[], None] | None = first_trials
        self.ddp: nn.Module | None = None
        """The DistributedDataParallel around the model, if that is what was wrapped."""
        self.is_apart = False
        self._block: ExitStack | None = None
        self._overwrites: list[_Overwrite] = []

    @property
    def in_step(self) -> bool:
        """Whether the other ranks wait for a pass that is made now, so that it must not end early."""
        return not self.is_apart and (self.ddp is not None or bool(fsdp_units(self._root)))

    def may_repeat(self) -> bool:
        """Whether this rank may give up a pass and make others instead, as when memory runs out."""
        return not self.in_step and not is_split(self._root)

    def watch(self) -> Undo:
        """Have each call check what the ranks must agree on."""
        if not is_split(self._root):
            return lambda: None
        check = Hook(partial(require_same_batch, mesh_of(self._root)))
        return self._root.register_forward_pre_hook(check, with_kwargs=True).remove

    def together(self) -> AbstractContextManager[None]:
        """A block that every rank enters, and in which each may run the model as often as it likes.
        The weights are gathered only if one of them does."""
        return self._together() if self._block is None and self.in_step else nullcontext()

    def apart(self) -> AbstractContextManager[None]:
        """As `together`, for work that needs the whole weights from its start."""
        return self._apart() if self.in_step else nullcontext()

    def reading_weights(self, x: Tensor) -> AbstractContextManager[None]:
        """For putting `x` through some layers outside a pass."""
        if self.is_apart or not fsdp_units(self._root):
            return nullcontext()
        if x.requires_grad and torch.is_grad_enabled():
            raise InputError(
                "FSDP follows gradients only through calls of the whole model, so `unembed` and "
                "`head_results` cannot be part of a loss. Detach the tensor, or train with DDP."
            )
        return self._without_gradients()

    def stored(
        self, named: Iterator[tuple[str, nn.Parameter]]
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """The parameters that last and are trained, in place of FSDP's passing copies."""
        shards = {} if self.is_apart else shards_by_copy(self._root)
        return ((name, shards.get(p, p)) for name, p in named) if shards else named

    def shard_of(self, tensor: Tensor) -> Tensor | None:
        """Where the tensor's values are kept, if they are sharded."""
        if is_shard(tensor):
            return tensor
        return None if self.is_apart else shards_by_copy(self._root).get(tensor)

    def drop_copies(self) -> None:
        """Have the next pass gather the weights anew. Every rank must do so, or none."""
        for unit in fsdp_units(self._root):
            internals.fsdp_reshard(unit)

    def overwriting(self, shard: Tensor, value: Tensor) -> tuple[Callable[[], Undo], ...]:
        """Two changes: one to keep for the whole block, and one that swaps the value in."""
        overwrite = _Overwrite(shard, value)

        def keep() -> Undo:
            self._overwrites.append(overwrite)
            return partial(self._overwrites.remove, overwrite)

        def swap() -> Undo:
            if self._block is None:
                self.drop_copies()
            else:
                self._gather()
                pairs = shards_by_copy(self._root).items()
                copies: dict[Tensor, Tensor] = {kept: copy for copy, kept in pairs}
                if shard in copies:
                    overwrite.swap_copy(copies[shard])
            overwrite.swap_shard()
            return swap

        return keep, swap

    @restoring
    def _together(self) -> Iterator[None]:
        with ExitStack() as block:
            block.callback(assign(self, "_block", block))
            if (ddp := self.ddp) is not None:
                block.callback(override(ddp, "forward", partial(_bypassed, ddp)))
                block.callback(assign(self, "is_apart", True))
            else:
                block.callback(override(self._root, internals.CALL_WITH_HOOKS, self._gather_first))
            try:
                yield
            finally:
                self._gather(wanted=False)

    @restoring
    def _apart(self) -> Iterator[None]:
        with self.together():
            self._gather()
            yield

    @restoring
    def _without_gradients(self) -> Iterator[None]:
        with self._apart(), torch.no_grad():
            yield

    def _gather_first(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._gather()
        return call(*args, **kwargs)

    @uninterrupted
    def _gather(self, wanted: bool = True) -> None:
        """Each rank votes once in a block: when it wants the weights, or else at the block's end."""
        if self.is_apart:
            return
        block, units = self._block, fsdp_units(self._root)
        shard: Any = next(s for unit in units for s, _ in internals.fsdp_parameters(unit))
        assert block is not None
        with torch.inference_mode(False), torch.no_grad():
            if not on_any_rank([wanted], shard.device_mesh)[0]:
                return
            block.callback(assign(self, "is_apart", True))
            for unit in units:
                if not internals.fsdp_is_gathered(unit):  # else a pass may be under way in it
                    unit.unshard()
                    block.callback(internals.fsdp_reshard, unit)
                _keep_only_casts(unit, block)
                block.callback(override(unit, "reshard", lambda _: None))  # no hook would gather
            for overwrite in self._overwrites:
                block.callback(overwrite.gather())
        trials, self._first_trials = self._first_trials, None
        if trials is not None:
            trials()


class _Overwrite:
    """It holds the value that a sharded tensor does not have at present."""

    def __init__(self, shard: Any, value: Tensor) -> None:
        from torch.distributed.tensor import distribute_tensor

        mesh, self._shard = shard.device_mesh, shard
        value = whole(value.detach()).to(mesh.device_type, shard.dtype).expand(shard.shape)
        self._held = distribute_tensor(value.contiguous().clone(), mesh, shard.placements)
        self._whole: Tensor | None = None

    def gather(self) -> Undo:
        return assign(self, "_whole", whole(self._held))

    def swap_shard(self) -> None:
        """In place, since FSDP reads the shard's memory by another name."""
        with torch.no_grad():
            own, held = self._shard.to_local().data, self._held.to_local()
            before = own.clone()
            own.copy_(held)
            held.copy_(before)

    def swap_copy(self, copy: Tensor) -> None:
        other = whole(self._held) if self._whole is None else self._whole
        copy.data, self._whole = other.to(copy), copy.data


def _bypassed(ddp: Any, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    return ddp.module(*args, **kwargs)


def _keep_only_casts(unit: nn.Module, block: ExitStack) -> None:
    """Replace FSDP's hooks by ones that only follow its mixed precision."""
    policy = internals.fsdp_precision(unit)
    entering = policy.param_dtype if policy.cast_forward_inputs else None
    before = Hook(lambda _, args, kwargs: _cast((args, kwargs), entering))
    after = Hook(lambda _, args, output: _cast(output, policy.output_dtype))
    tables = (internals.hooks_before(unit), before), (internals.hooks_after(unit), after)
    for table, replacement in tables:
        for key, hook in list(table.items()):
            if internals.is_fsdp_hook(hook):
                table[key] = replacement
                block.callback(table.__setitem__, key, hook)


def _cast(value: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return None
    return mapped(value, lambda _, x: x.to(dtype) if x.is_floating_point() else x)
