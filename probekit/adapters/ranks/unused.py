"""Parameters that a backward pass does not reach, as when an edit cuts their layer off.

DDP waits for a gradient of each, unless it was made with `find_unused_parameters`. So when the pass
ends, it is told that those have none. It then fills in zeros, under which weight decay and momentum
would move them, so a gradient that no rank has computed is dropped again.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from probekit.internals import after_backward, backward_accumulates, ddp_is_joined
from probekit.tokens.containers import tensors_in

_AWAITED: WeakKeyDictionary[nn.Module, "_Backward"] = WeakKeyDictionary()


def at_backward(output: Any, function: Callable[[], None]) -> None:
    """Call `function` at the end of each backward pass through `output`, before DDP has its turn."""
    waiting = False

    def ended() -> None:
        nonlocal waiting
        waiting = False
        function()

    def arrived(_: Tensor) -> None:
        nonlocal waiting
        if not waiting:
            waiting = True
            after_backward(ended)

    for tensor in tensors_in(output):
        if tensor.grad_fn is not None:
            tensor.register_hook(arrived)


def allow_unused(ddp: Any, output: Any) -> None:
    """`output` comes from a call of `ddp` that is under way."""
    knows = ddp.find_unused_parameters or ddp.static_graph
    if knows or not ddp.require_backward_grad_sync or ddp_is_joined(ddp):
        return
    if ddp not in _AWAITED:
        _AWAITED[ddp] = _Backward(ddp.process_group)
    _AWAITED[ddp].watch([p for p in ddp.parameters() if p.requires_grad])
    at_backward(output, _AWAITED[ddp].complete)


class _Backward:
    """The next backward pass of one DDP."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._hooks = group, ExitStack()
        self._reached: dict[Tensor, bool] = {}

    def watch(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if parameter not in self._reached:
                node = get_gradient_edge(parameter).node
                self._hooks.push(node.register_hook(partial(self._reach, parameter)))
                self._hooks.callback(id, node)  # a node that nobody holds is made anew
            self._reached[parameter] = False

    def _reach(self, parameter: Tensor, *_: Any) -> None:
        self._reached[parameter] = True

    def complete(self) -> None:
        if not backward_accumulates():
            return
        self._hooks.close()
        reached, self._reached = self._reached, {}
        if not reached:
            return
        computed = [parameter.grad is not None for parameter in reached]
        if unused := [p for p, is_reached in reached.items() if not is_reached and p.requires_grad]:
            with torch.enable_grad():
                _NoGradient.apply(*unused).backward()
        after_backward(partial(self._drop_zeros, list(reached), computed))

    def _drop_zeros(self, parameters: list[Tensor], computed: list[bool]) -> None:
        votes = torch.tensor(computed, dtype=torch.int32, device=parameters[0].device)
        dist.all_reduce(votes, dist.ReduceOp.MAX, self._group)
        if all(computed):
            return
        for parameter, on_some_rank in zip(parameters, votes.tolist(), strict=True):
            if not on_some_rank:
                parameter.grad = None


class _NoGradient(torch.autograd.Function):
    """Its backward pass reaches the parameters, and gives them nothing."""

    @staticmethod
    def forward(context: Any, *parameters: Tensor) -> Tensor:
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[None, ...]:
        return (None,) * len(context.needs_input_grad)
