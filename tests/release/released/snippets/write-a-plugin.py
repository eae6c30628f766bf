# rounding.py
import torch
from pydantic import Field

import probekit as pk


class RoundToBits(pk.Edit):
    """Round each token's vector to signed integers of `bits` bits, with a scale of its own."""

    bits: int = Field(ge=2)

    def edit(self, x, context):
        step = x.abs().amax(dim=-1, keepdim=True).clamp(min=1e-12) / (2 ** (self.bits - 1) - 1)
        return torch.round(x / step) * step


class SameToken(pk.Readout):
    """The share of a text's positions at which the likeliest token is the unedited model's."""

    metrics = ("same_token",)

    def request(self, model):
        return pk.Request(positions=("prompt",), baseline=True)

    def read(self, reading):
        same = reading.logits.argmax(-1) == reading.baseline.argmax(-1)  # [batch, position]
        share = (same & reading.valid).sum(-1) / reading.valid.sum(-1)
        yield {"metric": "same_token", "value": share}


import torch
from rounding import RoundToBits

import probekit as pk


def two_bits(module, inputs, x):  # leaves three values: zero, and plus or minus the largest
    largest = x.abs().amax(dim=-1, keepdim=True)
    return torch.where(x.abs() > largest / 2, x.sign() * largest, 0)


pk.testing.check(
    pk.wrap("distilbert/distilgpt2"),
    ["The cat sat on the", "Hello there"],
    RoundToBits(site="blocks.2.hook_mlp_out", bits=2),
    neutral=RoundToBits(site="blocks.2.hook_mlp_out", bits=32),
    oracle=lambda module: module.transformer.h[2].mlp.register_forward_hook(two_bits),
)
