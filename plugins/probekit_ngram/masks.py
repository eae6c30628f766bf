"""Masks: zero a table's vector wherever its context is rare, or frequent, in the training data."""

from functools import partial
from typing import Annotated

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

import probekit as pk
from probekit import kit
from probekit_ngram.contexts import contexts
from probekit_ngram.counts import ContextCounts
from probekit_ngram.tables import NgramTable


class Mask(pk.Intervention):
    threshold: NonNegativeInt
    """The limit on f, the exact count of a context in one pass over the training data."""
    site: Annotated[pk.Many[str], Field(min_length=1)] | None = None
    """The tables' vectors, `[batch, position, width]`. `ngram_gpt` and `ngram_memory` supply them."""
    order: Annotated[pk.Many[PositiveInt], Field(min_length=1)] | None = None
    """Tokens in a context: one for all sites, or one for each. probekit's tables know their order,
    and there it chooses which of them to mask."""

    def masked(self, counts: ContextCounts, ngrams: Tensor) -> Tensor:
        """Which of the contexts `[..., order]` lose their vector."""
        raise NotImplementedError

    def build(
        self, model: pk.Model, data: pk.Data, generator: torch.Generator
    ) -> dict[str, ContextCounts]:
        orders = self._orders(model)
        counts = {order: ContextCounts.of(data, order, model) for order in set(orders.values())}
        return {site: counts[order] for site, order in orders.items()}

    def attach(self, hooks: pk.Hooks) -> None:
        for site, counts in hooks.built.items():
            hooks.edit(site, partial(self._edit, counts))

    def _edit(self, counts: ContextCounts, x: Tensor, context: pk.Context) -> Tensor:
        if not context.has_positions or x.ndim < 3:
            raise pk.InputError(
                f'{self.use} needs vectors [batch, position, width], and "{context.site}" has the '
                f"shape {list(x.shape)}."
            )
        ids, mask = context.history
        zeroed = context.align(self.masked(counts, contexts(ids, counts.order, mask)), False)
        # A product is several times faster than a selection, also in the backward pass.
        return x * (~zeroed).view(*zeroed.shape, *[1] * (x.ndim - 2)).to(x)

    def check(self, model: pk.Model, data: pk.Data) -> None:
        if self.site and kit.not_added(self.site) == list(self.site):
            self._orders(model)

    def _orders(self, model: pk.Model) -> dict[str, int]:
        if self.site is None:
            raise pk.InputError(
                f"{self.use} finds no tables in this model. Name their output with `site` and "
                "`order`, or add tables with ngram_memory."
            )
        sites = model.find_sites(self.site)
        known = {s.name: s.module.order for s in sites if isinstance(s.module, NgramTable)}
        if len(known) == len(sites):
            if missing := set(self.order or ()) - set(known.values()):
                raise pk.InputError(f"{self.use}: there is no table of order {min(missing)}.")
            return {name: n for name, n in known.items() if self.order is None or n in self.order}
        if self.order is None or len(self.order) not in (1, len(sites)):
            raise pk.InputError(
                f"{self.use} needs `order`, the number of tokens in a context: one for all of "
                f"{', '.join(site.name for site in sites)}, or one for each."
            )
        return {site.name: self.order[i % len(self.order)] for i, site in enumerate(sites)}


class MaskLow(Mask):
    """Zero a table's vector where f <= `threshold`, unseen contexts included.

    Nothing is rescaled. A masked position sends the table no gradient, and still counts in the loss.
    """

    def masked(self, counts: ContextCounts, ngrams: Tensor) -> Tensor:
        return ~counts.at_least(ngrams, self.threshold + 1)


class MaskHigh(Mask):
    """Zero a table's vector where f >= `threshold`: exactly where `mask_low` at one less does not.

    Unseen contexts keep their vector unless `threshold` is 0, which masks everything.
    """

    def masked(self, counts: ContextCounts, ngrams: Tensor) -> Tensor:
        return counts.at_least(ngrams, self.threshold)
