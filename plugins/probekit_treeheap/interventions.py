"""The microscope's two knobs. Both are hooks, so they fit any model that has such a site."""

from typing import Self

import torch
from pydantic import model_validator
from torch import Tensor

import probekit as pk


class _ModelSited(pk.Edit):
    site: pk.Many[str] = ()
    """The site to change. Default: the one that the model names, as a TreeHeap does."""

    def check(self, model: pk.Model, data: pk.Data) -> None:
        self._require_site()
        super().check(model, data)

    def attach(self, hooks: pk.Hooks) -> None:
        self._require_site()
        super().attach(hooks)

    def _require_site(self) -> None:
        if not self.site:
            raise pk.InputError(f"{self.use} needs a `site`: this model names none for it.")


class FoldScale(_ModelSited):
    """Set FOLD's scale s in `s (left + right)`. On any model: multiply a site by `scale / native`."""

    scale: float
    """The scale to set."""
    native: float | str = 1.0
    """The scale that the site already has, or a site whose value it is. A TreeHeap supplies its own."""

    def edit(self, x: Tensor, context: pk.Context) -> Tensor:
        assert not isinstance(self.native, str)
        return x * (self.scale / self.native)

    def attach(self, hooks: pk.Hooks) -> None:
        if not isinstance(self.native, str):
            return super().attach(hooks)
        self._require_site()
        seen: dict[str, Tensor] = {}

        def rescale(x: Tensor, context: pk.Context) -> Tensor:
            if not seen or seen["native"].numel() != 1:
                message = f'"{self.native}" must give one number before "{context.site}".'
                raise pk.InputError(message)
            return x * (self.scale / seen["native"])

        hooks.observe(self.native, lambda x, _: seen.update(native=x.clone()), replayed=True)
        hooks.edit(self.site, rescale, self.positions, self.heads)

    @model_validator(mode="after")
    def _native_divides(self) -> Self:
        if self.native == 0:
            raise ValueError("native cannot be 0, because the site is multiplied by scale / native")
        return self


class KupBypass(_ModelSited):
    """Drop the K_up term, so that the decoder reads FOLD alone. On any model: zero a residual branch."""

    def edit(self, x: Tensor, context: pk.Context) -> Tensor:
        return torch.zeros_like(x)
