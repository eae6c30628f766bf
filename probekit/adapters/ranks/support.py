"""Which ways of spreading a model over processes probekit can follow."""

import os
from typing import Any

import torch
from torch import nn

from probekit.adapters.ranks.data_parallel import fsdp_units
from probekit.adapters.ranks.shards import in_process_group, is_shard
from probekit.adapters.ranks.tensor_parallel import is_split
from probekit.ground.errors import InputError
from probekit.internals import fsdp_parameters, is_zero_partitioned, uncompiled

_SUPPORTED = (
    "Use one of DistributedDataParallel, FSDP2 (`fully_shard`), `device_map`, or the tensor "
    "parallelism of transformers 5.17 or newer."
)


def unwrapped(module: nn.Module) -> tuple[nn.Module, nn.Module | None]:
    """The model inside torch's wrappers, and the DistributedDataParallel among those."""
    outer = uncompiled(module)
    if isinstance(outer, nn.parallel.DistributedDataParallel):
        return uncompiled(outer.module), outer
    return outer, None


def require_supported(root: nn.Module) -> None:
    """In any other kind, an edit or capture could reach only a part of what it names."""
    if kind := _unsupported(root):
        raise InputError(f"probekit cannot follow a model under {kind}. {_SUPPORTED}")


def require_one_rank() -> None:
    """Each rank would do all of a recipe's work, and write into the same folder."""
    launched = (os.environ.get(name, "") for name in ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"))
    counts = [int(count) for count in launched if count.isdecimal()]
    if in_process_group():
        counts.append(torch.distributed.get_world_size())
    if max(counts, default=1) > 1:
        raise InputError(
            f"A recipe is started once, and this process is one of {max(counts)} ranks. Start it "
            "without torchrun or accelerate, and spread its cells with Ray (`--ray`). To intervene "
            "in training on several ranks, give your Trainer a `pk.callback`."
        )


def _unsupported(root: nn.Module) -> str | None:
    if isinstance(root, nn.DataParallel) and len(root.device_ids) > 1:
        return "DataParallel, whose threads share its hooks"
    if not in_process_group():
        return None
    for module in root.modules():
        if type(module).__name__ == "FullyShardedDataParallel":
            return "the first FSDP (`FullyShardedDataParallel`)"
        if kind := _unsupported_in_transformers(module):
            return kind
    if any(map(is_zero_partitioned, root.parameters())):
        return "DeepSpeed's ZeRO stage 3"
    units = fsdp_units(root)
    of_fsdp: set[Any] = {shard for unit in units for shard, _ in fsdp_parameters(unit)}
    # Loading replaces the shards, and FSDP learns of that only in the first pass.
    meshes = {shard.device_mesh for shard in of_fsdp}
    shards: list[Any] = list(filter(is_shard, root.parameters()))
    others = [shard for shard in shards if shard.device_mesh not in meshes]
    twice = any(sum(not part.is_replicate() for part in p.placements) > 1 for p in of_fsdp)
    if units and (others or twice or is_split(root)):
        return "FSDP and tensor parallelism at once"
    if others and not is_split(root):
        return "tensor parallelism that transformers did not set up"
    return None


def _unsupported_in_transformers(model: Any) -> str | None:
    if not hasattr(type(model), "tp_size"):
        return None
    settings = getattr(model.config, "distributed_config", None)
    if (getattr(settings, "pp_size", None) or 1) > 1:
        return "pipeline parallelism"
    by_experts = (getattr(settings, "ep_size", None) or 1) > 1
    if by_experts or getattr(settings, "enable_expert_parallel", False):
        return "expert parallelism"
    if (model.tp_size or 1) == 1:
        return None
    if not is_split(model):
        return "the tensor parallelism of this version of transformers"
    return "sequence parallelism" if "sequence_parallel" in model.tp_plan.values() else None
