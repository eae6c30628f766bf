"""The ways into a module: what it returns, what it receives, and the softmax inside it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from probekit.ground.changes import Hook, Undo, override
from probekit.internals import RECORDERS, hooks_after
from probekit.tokens.containers import first_tensor, tensors_in, with_tensor
from probekit.tokens.sites import DEPTH, Tap, Visit

SOFTMAXES = F.softmax, torch.softmax, Tensor.softmax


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
            if not recorders:
                return
            for key in reversed(order):
                if key in table:
                    table.move_to_end(key, last=False)

        return undo


class Input(Tap):
    """The first tensor among the arguments. Keywords count in the order that `forward` declares."""

    first: ClassVar[bool] = False

    def install(self, visit: Visit) -> Undo:
        def before(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            if first_tensor(args) is not None:
                return visit(args), kwargs
            declared = inspect.signature(module.forward).parameters
            return args, visit({key: kwargs[key] for key in (*declared, *kwargs) if key in kwargs})

        register = self.module.register_forward_pre_hook
        return register(Hook(before), prepend=self.first, with_kwargs=True).remove


class Residual(Input):
    """An input that the caller also keeps as a skip connection. Only a write into it reaches both."""

    first = True  # another edit of this input would leave a copy in its place

    def install(self, visit: Visit) -> Undo:
        def in_place(arguments: Any) -> Any:
            x, changed = next(tensors_in(arguments)), next(tensors_in(visit(arguments)))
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


@dataclass(frozen=True)
class ByToken(Tap):
    """Another kind of tap, in a block that joins rows and positions into one axis for a while."""

    kind: type[Tap]
    block: nn.Module

    def install(self, visit: Visit) -> Undo:
        shapes: dict[int, torch.Size] = {}

        def entering(value: Any) -> Any:
            shapes[DEPTH.get()] = next(tensors_in(value)).shape[:2]
            return value

        def unflattened(value: Any) -> Any:
            x = next(tensors_in(value)).unflatten(0, shapes[DEPTH.get()])
            changed = visit(x)
            return value if changed is x else with_tensor(value, changed.flatten(0, 1))

        undos = Input(self.block).install(entering), self.kind(self.module).install(unflattened)
        return lambda: [undo() for undo in undos]


@dataclass(frozen=True)
class Transposed(Tap):
    """Another kind of tap, at a tensor that the model keeps as `[position, batch, ...]`."""

    kind: type[Tap]

    def install(self, visit: Visit) -> Undo:
        def turned(value: Any) -> Any:
            x = first_tensor(value)
            if x is None or x.ndim < 2:  # a call on one sequence without a batch
                return visit(value)
            view = x.transpose(0, 1)
            changed = next(tensors_in(visit(with_tensor(value, view))))
            if changed is view:
                return value
            return with_tensor(value, changed.transpose(0, 1).contiguous())

        return self.kind(self.module).install(turned)


class _AtSoftmax(TorchFunctionMode):
    def __init__(self, visit: Visit) -> None:
        super().__init__()
        self.visit, self.depth = visit, DEPTH.get()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return self.visit(result) if func in SOFTMAXES and DEPTH.get() == self.depth else result


TAPS: dict[str, type[Tap]] = {"": Output, "input": Input, "residual": Residual, "softmax": Softmax}
"""By the word that follows a module's path and a colon."""
