"""A moment of the user's own training loop, to which it can return any number of times."""

import copy
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from probekit.adapters.module_state import read, write
from probekit.ground.errors import InputError
from probekit.ground.interrupts import uninterrupted
from probekit.ground.randomness import random_state
from probekit.runner.runner import Runner

Restore = Callable[[], object]


class Fork:
    """Made by `Model.fork`. It shares no tensor with the model, and keeps its copies on the CPU."""

    def __init__(self, runner: Runner, others: Sequence[Any]) -> None:
        self._runner = runner
        runner.adapter.ranks.drop_copies()
        parameters = {parameter for _, parameter in runner.named_parameters()}
        for other in others:
            if isinstance(other, torch.optim.Optimizer):
                parameters.update(p for group in other.param_groups for p in group["params"])
        with runner.bare():  # an overwrite is not the weights
            self._restores: list[Restore] = [
                runner.added.snapshot(),
                runner.state().restore,
                *map(_own_tensors, dict.fromkeys(runner.modules())),
                *map(_tensor, parameters),
                *map(_other, others),
                partial(setattr, runner.manager.calls, "counted", runner.manager.calls.counted),
                random_state(),
            ]

    @uninterrupted
    def restore(self) -> None:
        """Put everything back in place, so that the same model and optimizer go on from there."""
        self._runner.adapter.ranks.drop_copies()
        with self._runner.bare():
            for restore in self._restores:
                restore()


def _held(tensor: Tensor) -> Callable[[], Tensor]:
    """A function that gives a new copy of the tensor as it is now."""
    return partial(tensor.detach().to("cpu", copy=True).to, tensor.device, copy=True)


def _tensor(tensor: Tensor) -> Restore:
    value = _held(tensor)
    gradient = _held(tensor.grad) if tensor.is_leaf and tensor.grad is not None else None

    def restore() -> None:
        held = value()
        if held.shape != tensor.shape:  # a buffer that grows
            tensor.data = held
        elif tensor.is_contiguous() or not torch.equal(tensor, held.to(tensor)):
            tensor.detach().copy_(held)  # an expanded constant cannot be written into
        if tensor.is_leaf:
            tensor.grad = gradient().to(tensor) if gradient else None

    return restore


def _own_tensors(module: nn.Module) -> Restore:
    """A module's mode and buffers. It may assign a new tensor to one, as well as write into it."""
    buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
    training, values = module.training, [_tensor(buffer) for buffer in buffers.values()]

    def restore() -> None:
        module.training = training
        for (name, buffer), value in zip(buffers.items(), values, strict=True):
            value()
            setattr(module, name, buffer)

    return restore


def _other(thing: Any) -> Restore:
    if isinstance(thing, torch.optim.Optimizer):
        return _optimizer(thing)
    if isinstance(thing, Tensor):
        return _tensor(thing)
    if isinstance(thing, torch.Generator | np.random.Generator | random.Random):
        return partial(write, thing, read(thing))
    if not hasattr(thing, "state_dict") or not hasattr(thing, "load_state_dict"):
        raise InputError(
            f"A {type(thing).__name__} cannot be forked. Give optimizers, tensors, generators, or "
            "anything with state_dict and load_state_dict, such as a scheduler."
        )
    state = copy.deepcopy(thing.state_dict())
    return lambda: thing.load_state_dict(copy.deepcopy(state))


def _optimizer(optimizer: torch.optim.Optimizer) -> Restore:
    """Not by `load_state_dict`, which refuses once a branch has added a group of parameters."""
    parameters = {id(p): p for group in optimizer.param_groups for p in group["params"]}

    def copied(value: Any) -> Any:
        return copy.deepcopy(value, dict(parameters))

    groups = list(optimizer.param_groups)
    settings = copied(groups)
    states = {
        parameter: {
            key: _held(value) if isinstance(value, Tensor) else partial(copied, copied(value))
            for key, value in state.items()
        }
        for parameter, state in optimizer.state.items()
    }

    def restore() -> None:
        for group, saved in zip(groups, copied(settings), strict=True):
            group.clear()
            group.update(saved)
        optimizer.param_groups[:] = groups
        optimizer.state.clear()
        for parameter, state in states.items():
            optimizer.state[parameter] = {key: make() for key, make in state.items()}

    return restore
