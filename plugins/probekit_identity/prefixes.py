"""The modules that hold a cache. As `added.<id>` their parts are sites and parameters."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

import probekit as pk


class Held(nn.Module):
    """A fixed tensor behind a call, which makes it a site."""

    tensor: Tensor

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.register_buffer("tensor", tensor.detach().float().clone().contiguous())

    def forward(self) -> Tensor:
        return self.tensor.clone()


class SoftTokens(nn.Module):
    """`content` `[length, width]` through a `projection` that starts as the identity.

    The projection has no bias, so the content is its only input and zeros stay zeros.
    """

    def __init__(self, content: Tensor) -> None:
        super().__init__()
        self.content = Held(content)
        self.projection = nn.Linear(content.shape[1], content.shape[1], bias=False)
        nn.init.eye_(self.projection.weight)

    def forward(self) -> Tensor:
        return self.projection(self.content())

    def prefix(self) -> pk.Prefix:
        return pk.Prefix(len(self.content.tensor), embeddings=self)


class KeysAndValues(nn.Module):
    """`keys.N` and `values.N` of layer N, each `[1, key/value heads, length, head width]`."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        """`tensors` are each layer's keys, then its values."""
        super().__init__()
        self.length = tensors[0].shape[2]
        self.keys = nn.ModuleList(map(Held, tensors[0::2]))
        self.values = nn.ModuleList(map(Held, tensors[1::2]))

    def layers(self) -> list[tuple[Tensor, Tensor]]:
        return [(keys(), values()) for keys, values in zip(self.keys, self.values, strict=True)]

    def prefix(self) -> pk.Prefix:
        return pk.Prefix(self.length, cache=self.layers)
