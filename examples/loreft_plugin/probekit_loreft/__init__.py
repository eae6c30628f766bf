"""LoReFT (Wu et al., arXiv:2404.03592): an edit with weights of its own, on a frozen model."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

import probekit as pk


class LowRank(nn.Module):
    """`Rᵀ(Wh + b - Rh)`, where the `rank` rows of R are orthonormal."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.span = nn.Parameter(nn.init.orthogonal_(torch.empty(width, rank)))
        self.source = nn.Linear(width, rank)

    def forward(self, h: Tensor) -> Tensor:
        q, r = torch.linalg.qr(self.span.float())  # QR has no 16-bit form
        basis = (q * r.diagonal().sign()).to(h.dtype)  # Rᵀ. Else a column may flip in mid-training.
        return (self.source(h) - h @ basis) @ basis.T


class Loreft(pk.Edit):
    """Set a learned subspace of a site to a learned function of the site's value."""

    knobs = ("strength",)

    rank: PositiveInt = 4
    """How many dimensions the subspace has."""
    strength: float = 1
    """The share of the learned change that is made."""

    def build(self, model: pk.Model, data: pk.Data, generator: torch.Generator) -> LowRank:
        [h, *others] = model.activations([[0]], self.site).values()
        if others or self.rank > h.shape[-1]:
            raise pk.InputError(f"loreft needs one site, and a `rank` of at most {h.shape[-1]}.")
        return LowRank(h.shape[-1], self.rank)

    def attach(self, hooks: pk.Hooks) -> None:
        super().attach(hooks)
        if hooks.training:
            hooks.freeze(hooks.model.module.parameters())

    def edit(self, x: Tensor, context: pk.Context) -> Tensor:
        return x + self.strength * context.built(x)
