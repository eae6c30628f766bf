"""Tensors of which each rank holds a part."""

import sys
from typing import Any

import torch
from torch import Tensor


def in_process_group() -> bool:
    """False for most programs, which then pay for nothing else in this package."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_shard(value: object) -> bool:
    """Whether it is a DTensor. There is none until its module is loaded, which is slow."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(value, kind)


def whole(tensor: Tensor) -> Tensor:
    """All of a weight that is sharded over ranks, as a plain tensor. Every rank must ask for it.

    Any other tensor is returned as it is.
    """
    if not is_shard(tensor):
        return tensor
    shard: Any = tensor
    gathered: Tensor = shard.to(shard.device_mesh.device_type).full_tensor()  # it may be offloaded
    return gathered


def on_any_rank(flags: list[bool], mesh: Any) -> list[bool]:
    """For each flag, whether it is true on some rank of the device mesh."""
    votes = torch.tensor(flags, dtype=torch.int32, device=mesh.device_type)
    for group in mesh.get_all_groups():
        torch.distributed.all_reduce(votes, torch.distributed.ReduceOp.MAX, group)
    return [bool(vote) for vote in votes.tolist()]
