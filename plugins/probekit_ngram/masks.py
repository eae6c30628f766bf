"""Masks: zero a table's vector wherever its context is rare, or frequent, in the training data."""

from collections.abc import Callable
from functools import cache, partial
from typing import Annotated, NamedTuple

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

import probekit as pk
from probekit import kit
from probekit_ngram.contexts import START, contexts
from probekit_ngram.counts import ContextCounts, Counted, token_batches
from probekit_ngram.memory import AddedTables
from probekit_ngram.placing import Placer, Table
from probekit_ngram.reads import Search, Window, in_decoder, is_time_first, require_clear_axes
from probekit_ngram.tables import NgramTable
from probekit_ngram.trials import path_of

_LONGEST_TRIAL = 256


class _Masked(NamedTuple):
    counts: dict[int, ContextCounts]
    """By order."""
    table: Table | None = None
    """None for probekit's own, which are given the tokens themselves."""


class Mask(pk.Intervention):
    threshold: NonNegativeInt
    """The limit on f, the exact count of a context in one pass over the training data."""
    site: Annotated[pk.Many[str], Field(min_length=1)] | None = None
    """The tables' outputs. `ngram_gpt` and `ngram_memory` supply them."""
    order: Annotated[pk.Many[PositiveInt], Field(min_length=1)] | None = None
    """Tokens in a context: one for all sites, or one for each. On your own tables it is found by
    trial, and checked if you give it. On probekit's it chooses which of them to mask."""
    target: str | None = None
    """The column of answers that training feeds after each prompt, or to a decoder. They are counted too."""

    def masked(self, at_least: Callable[[int], Tensor]) -> Tensor:
        """Which contexts lose their vector. `at_least(f)` says which were seen `f` times or more."""
        raise NotImplementedError

    def build(
        self, model: pk.Model, data: pk.Data, generator: torch.Generator
    ) -> dict[str, _Masked]:
        count, built = cache(partial(ContextCounts.of, data)), {}
        for site, order in self._orders(model).items():
            module = model.find_sites(site)[0].module
            if isinstance(module, NgramTable):
                require_clear_axes(self.use, data, partial(_added_time_first, model))
                counts = count(module.order, model, Counted(self.target))
                built[site] = _Masked({module.order: counts})
                continue
            counted = Counted(self.target, in_decoder(model, site))
            ids, following = next(token_batches(data.split("train"), model, counted))
            tokens = torch.cat([ids[following >= 0], following[following >= 0]]).unique()
            lengths = [n for n in (ids.shape[1], ids.shape[1] + 1) if n <= _LONGEST_TRIAL]
            search = Search(self.use, site, tokens, order, counted.decoder, lengths)
            table = Table.of(model, search.reads)
            require_clear_axes(self.use, data, partial(_time_first, model, table, tokens))
            built[site] = _Masked({n: count(n, model, counted) for n in table.reads.orders}, table)
        return built

    def attach(self, hooks: pk.Hooks) -> None:
        for site, (counts, table) in hooks.built.items():
            if table is not None:
                hooks.edit(site, partial(self._edit, counts, Placer(hooks, table)))
                continue
            given: dict[str, Tensor] = {}
            path = path_of(hooks.model, hooks.model.find_sites(site)[0].module)
            hooks.observe(f"{path}:input", partial(_keep, given), replayed=True)
            [of_its_order] = counts.values()
            hooks.edit(site, partial(self._edit_ours, of_its_order, given))

    def _edit(
        self, counts: dict[int, ContextCounts], placer: Placer, x: Tensor, context: pk.Context
    ) -> Tensor:
        place = placer.place(x, context)
        zeroed = {
            window: self.masked(
                partial(_at_least, counts[window.order], window, place.contexts(window))
            )
            for window in set(place.read.windows)
        }
        by_head = torch.stack([zeroed[window] for window in place.read.windows], -1)
        return x * (~place.spread(by_head[..., None], x)).to(x)

    def _edit_ours(
        self, counts: ContextCounts, given: dict[str, Tensor], x: Tensor, context: pk.Context
    ) -> Tensor:
        if x.ndim != 3:
            raise pk.InputError(f'{self.use} needs vectors, and "{context.site}" holds ids.')
        ngrams = contexts(given["ids"], counts.order)[:, -x.shape[1] :]
        # A product is several times faster than a selection, also in the backward pass.
        return x * (~self.masked(partial(counts.at_least, ngrams)))[..., None].to(x)

    def check(self, model: pk.Model, data: pk.Data) -> None:
        if self.site and kit.not_added(self.site) == list(self.site):
            self._orders(model)

    def _orders(self, model: pk.Model) -> dict[str, int | None]:
        """The sites to mask, each with the order that was given for it."""
        if self.site is None:
            raise pk.InputError(
                f"{self.use} finds no tables in this model. Name their output with `site`, or add "
                "tables with ngram_memory."
            )
        sites = model.find_sites(self.site)
        if patterns := [site.name for site in sites if site.pattern]:
            raise pk.InputError(f'{self.use} needs vectors, and "{patterns[0]}" is a pattern.')
        known = {s.name: s.module.order for s in sites if isinstance(s.module, NgramTable)}
        if len(known) == len(sites):
            if missing := set(self.order or ()) - set(known.values()):
                raise pk.InputError(f"{self.use}: there is no table of order {min(missing)}.")
            return {name: n for name, n in known.items() if self.order is None or n in self.order}
        if self.order is None:
            return dict.fromkeys(site.name for site in sites)
        if len(self.order) not in (1, len(sites)):
            raise pk.InputError(
                f"{self.use} needs one `order` for all of {', '.join(site.name for site in sites)}, "
                "or one for each. Leave it out to have each table's own."
            )
        orders = {site.name: self.order[i % len(self.order)] for i, site in enumerate(sites)}
        if wrong := [name for name, n in known.items() if orders[name] != n]:
            raise pk.InputError(f'{self.use}: "{wrong[0]}" has the order {known[wrong[0]]}.')
        return dict(orders)


class MaskLow(Mask):
    """Zero a table's vector where f <= `threshold`, unseen contexts included.

    Nothing is rescaled. A masked position sends the table no gradient, and still counts in the loss.
    """

    def masked(self, at_least: Callable[[int], Tensor]) -> Tensor:
        return ~at_least(self.threshold + 1)


class MaskHigh(Mask):
    """Zero a table's vector where f >= `threshold`: exactly where `mask_low` at one less does not.

    Unseen contexts keep their vector unless `threshold` is 0, which masks everything.
    """

    def masked(self, at_least: Callable[[int], Tensor]) -> Tensor:
        return at_least(self.threshold)


def _time_first(model: pk.Model, table: Table, tokens: Tensor) -> bool:
    reads = table.reads
    return reads.time_first or (reads.orders == {1} and is_time_first(model, reads.site, tokens))


def _added_time_first(model: pk.Model) -> bool:
    return any(m.site.reads.time_first for m in model.added.modules() if isinstance(m, AddedTables))


def _at_least(counts: ContextCounts, window: Window, ngrams: Tensor, f: int) -> Tensor:
    """A model that shifts its ids to the right starts each sequence with look-ups of no token."""
    frequent = counts.at_least(ngrams, f)
    if window.lag <= 0:
        return frequent
    return frequent.masked_fill(ngrams[..., -1] == START, counts.sequences * window.lag >= f)


def _keep(given: dict[str, Tensor], ids: Tensor, context: pk.Context) -> None:
    given["ids"] = ids
