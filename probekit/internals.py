"""What torch is doing at this moment, and which hooks a module carries."""

import traceback
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle
from torch.utils.module_tracker import ModuleTracker

from probekit.ground.interrupts import uninterrupted

HookTable = OrderedDict[int, Callable[..., Any]]
_TRACKER = ModuleTracker()


def in_backward() -> bool:
    return bool(_TRACKER.is_bw)


def in_checkpoint() -> bool:
    """In a pass with gradients: whether the backward pass will run this code again."""
    if not torch.is_grad_enabled():  # the reentrant kind of checkpointing turns them off
        return True
    frames = traceback.walk_stack(None)
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame, _ in frames)


def hooks_after(module: nn.Module | None) -> HookTable:
    """A module's forward hooks in their order; for None, those that every module gets."""
    return _table(
        module.register_forward_hook if module is not None else register_module_forward_hook
    )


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
