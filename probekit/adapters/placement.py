"""Where a model computes, and moving it without undoing what its loader arranged."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, product

import torch
from torch import nn

from probekit.adapters.ranks.shards import in_process_group, is_shard
from probekit.ground.errors import InputError
from probekit.internals import execution_device, float32_names


def device_of(module: nn.Module) -> torch.device:
    """Where its inputs go. Weights that are offloaded stand on `meta` until their layer runs."""
    first = next(chain(module.parameters(), module.buffers()), torch.empty(0))
    if not first.is_meta:
        return first.device
    devices = map(execution_device, module.modules())
    return torch.device(next((device for device in devices if device is not None), "meta"))


def layer_devices(model: nn.Module) -> dict[int, torch.device]:
    """Where `device_map` has put each layer of a key/value cache. Empty without one."""
    if not hasattr(model, "hf_device_map"):
        return {}
    numbered = ((getattr(module, "layer_idx", None), module) for module in model.modules())
    return {
        number: device_of(module)
        for number, module in numbered
        if isinstance(number, int) and list(module.parameters())
    }


def is_placed(module: nn.Module) -> bool:
    """Whether its loader has spread it over devices or quantized it, so that it cannot be moved."""
    spread = set(getattr(module, "hf_device_map", {}).values())
    sharded = in_process_group() and any(map(is_shard, module.parameters()))
    return sharded or bool(spread - {"cpu"} or getattr(module, "is_quantized", False))


def move(module: nn.Module, device: torch.device | None, dtype: torch.dtype | None) -> None:
    floats = {parameter.dtype for parameter in module.parameters() if parameter.is_floating_point()}
    casts = dtype is not None and bool(floats - {dtype})
    if is_placed(module):
        moves = device is not None and device.type != device_of(module).type
        if moves or (casts and dtype not in floats):
            raise InputError(
                "This model is quantized or spread over devices, so it cannot be moved or cast. "
                "Choose its device and dtype when it is loaded."
            )
        return
    with keeping_float32(module):
        if casts:
            module.to(dtype)
        if device is not None:
            module.to(device)


@contextmanager
def keeping_float32(module: nn.Module) -> Iterator[None]:
    """A cast to 16 bits in this block spares what transformers would have loaded in float32."""
    kept = []
    for model, dtype in product(module.modules(), (torch.float16, torch.bfloat16)):
        if (names := float32_names(model, dtype)) is None:
            continue
        pattern = re.compile(rf"(^|[._])({'|'.join(names)})($|\.)")
        for path, tensor in chain(model.named_parameters(), model.named_buffers()):
            if tensor.dtype == torch.float32 and pattern.search(path):
                owner, _, name = path.rpartition(".")
                kept.append((dtype, model.get_submodule(owner), name, tensor.data))
    yield
    for dtype, layer, name, data in kept:
        if (tensor := getattr(layer, name)).dtype == dtype:
            tensor.data = data.to(tensor.device)
