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
