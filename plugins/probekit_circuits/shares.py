"""Each head's share of what attention adds to the stream.

That is its `hook_result`, unless a norm stands before the addition, as in Gemma 2. Then it is the
result passed through that norm at the scale of the whole.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import probekit as pk
from probekit_circuits.pairs import wide


def unchanged(x: Tensor) -> Tensor:
    return x


def close(one: Tensor, other: Tensor, least: float = 1e-3) -> bool:
    """To rounding, at every token."""
    tolerance = max(least, 8 * torch.finfo(other.dtype).eps)
    one, other = wide(one.to(other.device)), wide(other)
    return bool(((one - other).norm(dim=-1) <= tolerance * other.norm(dim=-1)).all())


def head_shares(
    model: pk.Model, block: str, seen: Mapping[str, Tensor]
) -> Callable[[Tensor], Tensor] | None:
    """From what a trial has `seen`. None if its `hook_result` does not give its `hook_attn_out`."""
    z, branch = model.find_sites([f"{block}.attn.hook_z", f"{block}.hook_attn_out"])
    results, added = seen[f"{block}.attn.hook_result"], seen[f"{block}.hook_attn_out"]
    inputs = seen[f"{block}.attn.hook_z"].shape[2:].numel()
    bias = z.module.forward(results.new_zeros(1, 1, inputs))
    # A quantized layer may round its input too, so it is linear only to that rounding.
    least = 1e-3 if all(weight.is_floating_point() for weight in z.module.parameters()) else 0.05
    if close(results.sum(2) + bias, added, least):
        return unchanged
    if next(branch.module.children(), None) is not None:
        return None
    for centres in (False, True):
        through = _ThroughNorm(branch.module, z.module, inputs, centres)
        constant = through(results, bias_alone=True)
        if close(through(results).sum(2) + constant, added, least):
            return through
    return None


@dataclass(frozen=True)
class _ThroughNorm:
    """The norm is taken for `gain * centred(x) / scale + shift`, and is asked for each of those."""

    norm: nn.Module
    projection: nn.Module
    inputs: int
    centres: bool

    def __call__(self, results: Tensor, bias_alone: bool = False) -> Tensor:
        """With `bias_alone`, what the biases add."""
        bias = self.projection.forward(results.new_zeros(1, 1, self.inputs))
        total = results.sum(2) + bias
        signs = (-1) ** torch.arange(total.shape[-1], device=total.device).to(total).view(1, 1, -1)
        shift = wide(self.norm.forward(signs * 0))
        gain = (wide(self.norm.forward(signs)) - shift) / self._centred(signs)
        unscaled, scaled = gain * self._centred(total), wide(self.norm.forward(total)) - shift
        factor = (unscaled * scaled).sum(-1) / unscaled.square().sum(-1).clamp(min=1e-30)
        gain = gain * factor[..., None]
        if bias_alone:
            return gain * self._centred(bias) + shift
        return gain[:, :, None] * self._centred(results)

    def _centred(self, x: Tensor) -> Tensor:
        return wide(x) - wide(x).mean(-1, keepdim=True) if self.centres else wide(x)
