"""Finding the weights that write to the residual stream, by trying the model.

A layer is a writer if its output reaches the stream as it is, or times a number. So the gradient of
the stream along a random direction, taken at that output, lies along the same direction. A second
pass shows that there are no others: with the writers projected, the stream lacks that direction.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

import probekit as pk
from probekit import kit
from probekit_weights.layers import is_transposed, keep_out, without
from probekit_weights.trials import trial_arguments

_START = "blocks.0.hook_resid_pre"
_ADVICE = "Use `project`, which edits the activations."
_ALIGNED = 0.03  # the share of a gradient that rounding may put beside the direction

Axes = Mapping[str, int]
"""A layer's parameters that write, each with the axis that runs along the stream."""


@dataclass(frozen=True)
class Writers:
    width: int
    layers: Mapping[str, Axes]
    """By path."""


@dataclass(frozen=True)
class _Call:
    path: str
    args: tuple[Any, ...]
    named: dict[str, Any]
    leaf: Tensor
    """Zeros that were added to the output, to take its gradient by."""


def find_writers(model: pk.Model) -> Writers:
    """It is an error if something else writes to the stream too."""
    if model.traits.encoder_decoder:
        raise pk.InputError(
            f"orthogonalise needs one stream, and an encoder and a decoder have two. {_ADVICE}"
        )
    model.find_sites(_START)
    root = model.traits.root
    with (
        torch.inference_mode(False),
        torch.autocast(model.device.type, enabled=False),
        model.trial(),
    ):
        args, named = trial_arguments(model)
        run = partial(model, *args, **named)  # the wrapper adds a stage's `inputs`
        with model.capture(_START) as start:
            run()
        width = start[_START].shape[-1]
        drawn = torch.randn(1, width, generator=torch.Generator().manual_seed(0))
        basis = drawn / drawn.norm()
        calls, called = _writing_calls(model, run, basis)
        layers, tried = dict[str, Axes](), dict[str, Axes]()
        for call in calls:
            if (role := _role(root, call.path)) not in tried:
                tried[role] = _axes(root.get_submodule(call.path), call, basis)
            if tried[role]:
                layers[call.path] = tried[role]
        for path, _ in root.named_modules():  # experts to which no token was sent
            if path not in called and tried.get(_role(root, path)):
                layers[path] = tried[_role(root, path)]
        others = [call.path for call in calls if call.path not in layers]
        _require_all_found(model, run, layers, others, basis)
    return Writers(width, layers)


def _role(root: nn.Module, path: str) -> str:
    """Equal for the like layers of all blocks and experts."""
    layer = root.get_submodule(path)
    shapes = [tuple(parameter.shape) for parameter in layer.parameters(recurse=False)]
    return repr((re.sub(r"\.\d+\.", ".*.", path), type(layer), shapes))


def _writing_calls(
    model: pk.Model, run: Callable[[], Any], basis: Tensor
) -> tuple[list[_Call], set[str]]:
    """The calls whose output goes straight into the stream, and the paths of all that were called."""
    waiting, writing, called = list[_Call](), list[_Call](), set[str]()

    def after(path: str, _: nn.Module, args: Any, named: Any, output: Any) -> Tensor | None:
        called.add(path)
        if not isinstance(output, Tensor) or output.shape[-1:] != basis.shape[1:]:
            return None
        waiting.append(_Call(path, args, named, torch.zeros_like(output, requires_grad=True)))
        return output + waiting[-1].leaf

    def arrive(x: Tensor, _: pk.Context) -> None:
        if waiting and x.requires_grad:
            along, leaves = (x * basis.to(x.device)).sum(), [call.leaf for call in waiting]
            gradients = torch.autograd.grad(along, leaves, retain_graph=True, allow_unused=True)
            for call, gradient in zip(waiting, gradients, strict=True):
                if gradient is not None and _lies_along(gradient, basis):
                    writing.append(call)
        waiting.clear()

    ends = ("hook_attn_out", "hook_mlp_out", "hook_resid_post")
    sites = [_START, *(name for name in model.traits.site_names() if name.endswith(ends))]
    with ExitStack() as stack, model.attaching("orthogonalise") as hooks, torch.enable_grad():
        for path, layer in model.traits.root.named_modules():
            if path and next(layer.parameters(recurse=False), None) is not None:
                stack.push(layer.register_forward_hook(partial(after, path), with_kwargs=True))
        hooks.observe(sites, arrive)
        run()
    return writing, called


def _lies_along(x: Tensor, basis: Tensor, axis: int = -1) -> bool:
    x = x.float()
    return bool(without(x, basis, axis).norm() < _ALIGNED * x.norm())


def _axes(layer: nn.Module, call: _Call, basis: Tensor) -> Axes:
    """Empty if no change of its weights projects its output, as in a norm."""
    own = {name: kit.whole(p) for name, p in layer.named_parameters(recurse=False)}
    for name, parameter in own.items():
        if not parameter.is_floating_point() or parameter.itemsize < 2:
            raise pk.InputError(
                f'"{call.path}.{name}" is quantized, so orthogonalise cannot change it. {_ADVICE}'
            )
    if isinstance(layer, nn.Linear):
        return {name: 0 for name in ("weight", "bias") if name in own}
    if isinstance(layer, nn.Embedding) or is_transposed(layer):
        return {name: -1 for name in ("weight", "bias") if name in own}
    return _axes_by_trial(layer, own, call, basis)


def _axes_by_trial(layer: nn.Module, own: Mapping[str, Tensor], call: _Call, basis: Tensor) -> Axes:
    """For any other layer, such as one that holds all the experts."""
    leaves = {name: parameter.detach().requires_grad_() for name, parameter in own.items()}
    with torch.enable_grad():
        output = functional_call(layer, leaves, call.args, call.named)
        along = (output * basis.to(output.device)).sum()
        gradients = torch.autograd.grad(along, list(leaves.values()), allow_unused=True)
    axes = {}
    for name, gradient in zip(leaves, gradients, strict=True):
        if gradient is None:
            continue
        for axis, size in enumerate(gradient.shape):
            if size == basis.shape[1] and _lies_along(gradient, basis, axis):
                axes[name] = axis
    projected = {name: without(own[name], basis, axis) for name, axis in axes.items()}
    left = functional_call(layer, projected, call.args, call.named)
    return axes if _lacks(left, basis) else {}


def _lacks(x: Tensor, basis: Tensor) -> bool:
    """Whether all that `x` has along the direction is rounding."""
    terms = x.float() * basis.to(x.device)
    return bool(terms.sum(-1).norm() <= max(5e-3, 8 * torch.finfo(x.dtype).eps) * terms.norm())


def _require_all_found(
    model: pk.Model,
    run: Callable[[], Any],
    layers: Mapping[str, Axes],
    others: list[str],
    basis: Tensor,
) -> None:
    """`others` write to the stream, and cannot be projected."""
    root, sites = model.traits.root, [_START, "blocks.*.hook_resid_post"]
    with ExitStack() as stack, model.capture(sites) as stream:
        for path in layers:
            stack.callback(keep_out(root.get_submodule(path), basis))
        run()
    for site, x in stream.items():
        if _lacks(x, basis):
            continue
        culprit = "something other than a linear layer or an embedding"
        if others:
            culprit = f'the {type(root.get_submodule(others[0])).__name__} "{others[0]}"'
        raise pk.InputError(
            f"orthogonalise has no equal form as weights in this model: {culprit} writes to the "
            f'stream, which keeps the direction at "{site}". {_ADVICE}'
        )
