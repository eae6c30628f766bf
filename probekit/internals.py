"""All that probekit knows of other libraries beyond their documentation.

A private name may change in any release, and most of these would then fail silently. So each has a
test in `tests/test_internals.py`, and none is used anywhere else.
"""

import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle
from torch.utils.module_tracker import ModuleTracker

from probekit.ground.interrupts import uninterrupted

# torch

BUFFER_TABLE = "_buffers"
MEMBER_TABLES = "_modules", "_parameters", BUFFER_TABLE
"""The attributes in which a module keeps its members."""
HOOK_ATTRIBUTES = frozenset(name for name in vars(nn.Module()) if "hook" in name)
CALL_WITH_HOOKS = "_call_impl"
"""The method of a module that runs its hooks and its `forward`."""
HookTable = OrderedDict[int, Callable[..., Any]]
_TRACKER = ModuleTracker()


def compiler_is_loaded() -> bool:
    """Nothing was compiled until it is, and loading it takes seconds."""
    return "torch._dynamo" in sys.modules


def uncompiled(module: nn.Module) -> nn.Module:
    """What `torch.compile` wrapped; any other module as it is."""
    return getattr(module, "_orig_mod", module)


def in_backward() -> bool:
    return bool(_TRACKER.is_bw)


def after_backward(function: Callable[[], None]) -> None:
    """In a backward pass: call `function` at its end, after those that were asked for earlier."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def backward_accumulates() -> bool:
    """In a backward pass: whether it fills in every `.grad`, which `autograd.grad` does not."""
    return bool(torch.autograd._is_checkpoint_valid())


def ddp_is_joined(ddp: Any) -> bool:
    """Under `Join`, a rank that has run out of data answers only DDP's own collectives."""
    return bool(ddp._join_config.enable)


def fsdp_notice_thawed(unit: Any) -> None:
    """FSDP notes once in which dtype a module's gradients are kept, and not if it is frozen then."""
    for group in _fsdp_groups(unit):
        group._init_mp_dtypes()


def in_checkpoint() -> bool:
    """In a pass with gradients: whether the backward pass will run this code again."""
    if not torch.is_grad_enabled():  # the reentrant kind of checkpointing turns them off
        return True
    frames = traceback.walk_stack(None)
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame, _ in frames)


def hooks_after(module: nn.Module | None) -> HookTable:
    """A module's forward hooks in their order; for None, those that every module gets."""
    if module is None:
        return _table(register_module_forward_hook)
    return _table(module.register_forward_hook)


def hooks_before(module: nn.Module | None) -> HookTable:
    """As `hooks_after`, for pre-hooks."""
    if module is None:
        return _table(register_module_forward_pre_hook)
    return _table(module.register_forward_pre_hook)


@uninterrupted
def _table(register: Callable[..., RemovableHandle]) -> HookTable:
    """torch has no call that lists hooks, but a hook's handle leads to their table."""
    with register(lambda *_: None) as handle:
        table = handle.hooks_dict_ref()
    assert table is not None
    return table


def _fsdp_groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return list(filter(None, [state._fsdp_param_group]))


def fsdp_parameters(unit: nn.Module) -> list[tuple[nn.Parameter, nn.Parameter | None]]:
    """The shards of a module under `fully_shard`, each with its whole copy if it was ever gathered."""
    managed = (parameter for group in _fsdp_groups(unit) for parameter in group.fsdp_params)
    return [(p.sharded_param, getattr(p, "_unsharded_param", None)) for p in managed]


def fsdp_is_gathered(unit: nn.Module) -> bool:
    return any(group.is_unsharded for group in _fsdp_groups(unit))


def fsdp_reshard(unit: nn.Module) -> None:
    """The public `reshard` leaves the outermost module gathered after a pass that has raised."""
    for group in _fsdp_groups(unit):
        group._to_sharded()


def fsdp_precision(unit: Any) -> Any:
    """Its `MixedPrecisionPolicy`."""
    return unit._get_fsdp_state()._mp_policy


def is_fsdp_hook(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")


# transformers

RECORDERS = "transformers.utils.output_capturing"
"""The module of the hooks that transformers leaves behind for `output_hidden_states`."""
HAS_RECORDERS = "_output_capturing_hooks_installed"
"""The attribute by which a model notes that it has them."""
ATTENTION_KIND = "_attn_implementation_internal"
"""The attribute of a configuration that holds `eager` or `sdpa`. The public way to set it,
`set_attn_implementation`, leaves some models as they are and only logs that."""
PACKED_LENGTHS = "cu_seq_lens_q"
"""The keyword of a call whose sequences are packed into one row."""


def float32_names(model: nn.Module, dtype: torch.dtype) -> list[str] | None:
    """Patterns of the tensors that stay in float32 when it is loaded in this 16-bit `dtype`. None
    unless the module is one of transformers' models."""
    if not hasattr(model, "_keep_in_fp32_modules"):
        return None
    names = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ()), "(original_)?inv_freq"]
    if dtype == torch.float16:
        names += getattr(model, "_keep_in_fp32_modules", None) or ()
    return names


def is_split_forward(forward: object) -> bool:
    """Whether it is the `forward` that tensor parallelism gives a layer."""
    return getattr(forward, "__module__", None) == "transformers.distributed.tensor_parallel"


def spoken_languages() -> Mapping[str, str]:
    """The code of each language's English name, as speech models spell it in their tokens."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    return TO_LANGUAGE_CODE


# accelerate


def execution_device(module: nn.Module) -> torch.device | str | int | None:
    """Where accelerate runs the module, if it has placed it."""
    placing = vars(module).get("_hf_hook")
    for hook in getattr(placing, "hooks", [placing]):
        if (device := getattr(hook, "execution_device", None)) is not None:
            return device
    return None


def is_only_placed(module: nn.Module) -> bool:
    """Whether its `forward` is its class's, in accelerate's wrapper that moves weights and inputs."""
    attributes = vars(module)
    inner = getattr(attributes.get("_old_forward"), "__func__", None)
    wrapper = getattr(getattr(attributes.get("forward"), "func", None), "__module__", None)
    makers = {wrapper, type(attributes.get("_hf_hook")).__module__}
    return makers == {"accelerate.hooks"} and inner is type(module).forward


# DeepSpeed


def is_zero_partitioned(parameter: nn.Parameter) -> bool:
    """Whether it is empty but for the moment in which its layer runs."""
    return hasattr(parameter, "ds_id")


# bitsandbytes


def picks_outliers(layer: nn.Module) -> bool:
    """Whether it is an 8-bit layer that chooses columns to compute in 16 bits."""
    return bool(getattr(getattr(layer, "state", None), "threshold", 0))


def may_repack(layer: nn.Module) -> bool:
    """Whether it is a 4-bit layer for which this CPU has a kernel without a backward pass."""
    return getattr(layer, "support_avx512bf16_for_cpu", False)


def is_repacked(layer: nn.Module) -> bool:
    return getattr(getattr(layer.weight, "quant_state", None), "packing_format_for_cpu", False)


# PEFT

UNKNOWN_SETTINGS_WARNING = "Unexpected keyword arguments"
SPARE_WEIGHTS_WARNING = "Found unexpected adapter keys"


def misfit_warning(method: Any) -> str:
    """Matches the warning that a saved adapter lacks weights, or has spare ones of its `method`."""
    from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING

    prefix = PEFT_TYPE_TO_PREFIX_MAPPING.get(method, "prompt_")
    return f"Found (missing adapter keys|unexpected .*{prefix})"


# TransformerLens

BRIDGE_CODE = "transformer_lens.model_bridge."
"""The package of the hooks and methods of which a bridge is made."""
BRIDGED_PART = "._original_component"
"""In a parameter's path, the step from a part of a bridge to the module that it wraps."""
LOST_EDIT_WARNING = "A hook on .* returned a modified tensor, but"

# Ray

NODE_ADDRESS = "_node_ip_address"
"""The keyword of `ray.init` for the address on which a new cluster listens."""
