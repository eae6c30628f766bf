"""Reaching one tensor of one module, however the module packs its arguments and results."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from probekit.errors import InputError
from probekit.hooks.changes import Undo, assign
from probekit.hooks.sites import Site

Visit = Callable[[Tensor], Tensor]


def install(site: Site, visit: Visit) -> Undo:
    """Pass the site's tensor through `visit` whenever its module runs."""
    module = site.module

    def through(value: Any, change: Visit = visit) -> Any:
        found = first_tensor(value)
        if found is None:
            raise InputError(f'The site "{site.name}" holds no tensor.')
        changed = change(found)
        return value if changed is found else _swap(value, found, changed)

    def in_place(x: Tensor) -> Tensor:
        # The caller holds this same tensor as its skip connection: only a write into it reaches
        # both paths.
        changed = visit(x)
        return x if changed is x else x.copy_(changed)

    def before(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        change = in_place if site.side == "residual" else visit
        if first_tensor(args) is not None:
            return through(args, change), kwargs
        declared = inspect.signature(module.forward).parameters
        ordered = {name: kwargs[name] for name in (*declared, *kwargs) if name in kwargs}
        return args, through(ordered, change)

    if site.side == "output":
        return module.register_forward_hook(lambda _, args, output: through(output)).remove
    if site.side != "softmax":
        return module.register_forward_pre_hook(before, with_kwargs=True).remove
    forward = module.forward

    def watched(*args: Any, **kwargs: Any) -> Any:
        with _Softmax(visit):
            return forward(*args, **kwargs)

    return assign(module, "forward", watched)


def first_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value
    parts = value.values() if isinstance(value, dict) else value
    if isinstance(value, dict | tuple | list):
        return next((found for found in map(first_tensor, parts) if found is not None), None)
    return None


def _swap(value: Any, old: Tensor, new: Tensor) -> Any:
    """A copy of `value`, of the same type, with its first tensor replaced."""
    if value is old:
        return new
    keys = value if isinstance(value, dict) else range(len(value))
    key = next(key for key in keys if first_tensor(value[key]) is old)
    changed = list(value) if isinstance(value, tuple) else copy.copy(value)
    changed[key] = _swap(value[key], old, new)
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(changed)  # `_make` is a namedtuple's
    return changed


class _Softmax(TorchFunctionMode):
    """Eager attention has no module for its pattern: it is the result of its one softmax."""

    def __init__(self, visit: Visit) -> None:
        super().__init__()
        self.visit = visit

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return self.visit(result) if func in (F.softmax, torch.softmax, Tensor.softmax) else result
