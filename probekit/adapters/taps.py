"""The ways into a module: what it returns, what it receives, and the softmax inside it."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from probekit.changes import Hook, Undo, override
from probekit.tokens.containers import first_tensor
from probekit.tokens.sites import Tap, Visit
from probekit.torch_state import hooks_after

RECORDERS = "transformers.utils.output_capturing"
"""The module of the hooks that transformers leaves behind for `output_hidden_states`."""


class Output(Tap):
    def install(self, visit: Visit) -> Undo:
        table = hooks_after(self.module)
        order = list(table)
        handle = self.module.register_forward_hook(Hook(lambda _, args, output: visit(output)))
        recorders = [key for key in order if getattr(table[key], "__module__", None) == RECORDERS]
        for key in recorders:  # so that `hidden_states` shows what the next block receives
            table.move_to_end(key)

        def undo() -> None:
            handle.remove()
            for key in reversed(order) if recorders else ():
                if key in table:
                    table.move_to_end(key, last=False)

        return undo


class Input(Tap):
    """The first tensor among the arguments. Keywords count in the order that `forward` declares."""

    def install(self, visit: Visit) -> Undo:
        def before(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            if first_tensor(args) is not None:
                return visit(args), kwargs
            declared = inspect.signature(module.forward).parameters
            return args, visit({key: kwargs[key] for key in (*declared, *kwargs) if key in kwargs})

        return self.module.register_forward_pre_hook(Hook(before), with_kwargs=True).remove


class Residual(Input):
    """An input that the caller also keeps as a skip connection. Only a write into it reaches both."""

    def install(self, visit: Visit) -> Undo:
        def in_place(arguments: Any) -> Any:
            x, changed = first_tensor(arguments), first_tensor(visit(arguments))
            assert x is not None and changed is not None
            if changed is not x:
                x.copy_(changed)
            return arguments

        return super().install(in_place)


class Softmax(Tap):
    """Eager attention has no module for its pattern: it is the result of its one softmax."""

    def install(self, visit: Visit) -> Undo:
        def watched(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with _AtSoftmax(visit):
                return forward(*args, **kwargs)

        return override(self.module, "forward", watched)


class _AtSoftmax(TorchFunctionMode):
    def __init__(self, visit: Visit) -> None:
        super().__init__()
        self.visit = visit

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return self.visit(result) if func in (F.softmax, torch.softmax, Tensor.softmax) else result


TAPS: dict[str, type[Tap]] = {
    "": Output,
    "input": Input,
    "residual": Residual,
    "softmax": Softmax,
}
"""By the word that follows a module's path and a colon."""
