"""`ngram_memory`: hashed n-gram tables for a model that has none."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

import probekit as pk
from probekit_ngram.placing import Placer, Table
from probekit_ngram.reads import (
    Reads,
    Search,
    Window,
    in_decoder,
    is_time_first,
    require_clear_axes,
)
from probekit_ngram.tables import TableOptions, intervention_defaults
from probekit_ngram.trials import Way, embeddings


class AddedTables(nn.Module):
    def __init__(self, tables: nn.ModuleDict, site: Table, name: str, hashed: bool) -> None:
        super().__init__()
        self.tables, self.site = tables, site
        path = f"added.{name}.tables"
        self.probekit_defaults = intervention_defaults(path, f"{path}.*", hashed)


class NgramMemory(TableOptions, pk.Intervention):
    """Add hashed n-gram tables to the token embedding of any Hugging Face causal model.

    They become `added.<id>.tables`, and are trained and stored with the model. The freezes, the
    reset, the reseed and the masks that are listed after this find them with no options.
    """

    orders: Annotated[pk.Many[PositiveInt], Field(min_length=1)] = (2, 3)
    """Tokens in a context, with one table for each order."""
    site: str | None = None
    """Where rows are added: a site with one vector for each token. Default: the input embedding."""
    zero_init: bool = False
    """Start the tables at zero, so that a pretrained model starts as it was."""
    sparse: bool = True
    """Sparse gradients, for `table_rmsprop`. Turn it off for torch's Adam in your own loop."""

    def build(self, model: pk.Model, data: pk.Data, generator: torch.Generator) -> AddedTables:
        site = self._site(model)
        table = Table.of(model, partial(_find_reads, site))
        if self.collision_free:
            require_clear_axes(self.use, data, lambda: table.reads.time_first)
        width = table.reads.width
        tables = self.tables(width, data, model, sparse=self.sparse, zero_init=self.zero_init)
        return AddedTables(tables, table, self.id or f"{self.use}*", not self.collision_free)

    def attach(self, hooks: pk.Hooks) -> None:
        hooks.structural = True  # the tables are the model under study, so a baseline has them
        site = hooks.built.site
        hooks.edit(site.reads.site, partial(_add_rows, Placer(hooks, site)))

    def check(self, model: pk.Model, data: pk.Data) -> None:
        self._site(model)

    def _site(self, model: pk.Model) -> str:
        if self.site is None and model.traits.encoder_decoder:
            raise pk.InputError(
                "ngram_memory needs `site` on a model with an encoder and a decoder. Name one in "
                "the encoder."
            )
        if self.site is not None:
            sites = model.find_sites(self.site)
            if len(sites) > 1:
                raise pk.InputError(f'ngram_memory adds to one site, and "{self.site}" is several.')
            return sites[0].name
        module: Any = model.module
        if not hasattr(module, "get_input_embeddings"):
            raise pk.InputError("ngram_memory needs `site` on a model that is not Hugging Face's.")
        embedding = module.get_input_embeddings()
        return next(name for name, part in model.traits.root.named_modules() if part is embedding)


def _find_reads(site: str, model: pk.Model, ways: Sequence[Way]) -> Reads:
    if in_decoder(model, site):
        raise pk.InputError(f'ngram_memory adds to the encoder, and "{site}" is in the decoder.')
    size = min((table.num_embeddings for table in embeddings(model.traits.root)), default=2)
    tokens = torch.arange(min(max(size, 2), 100))
    if ways[0] == "batch first" and is_time_first(model, site, tokens):
        ways = ways[1:]
    found = Search("ngram_memory", site, tokens, 1, checks_order=False).reads(model, ways)
    if [read.windows for read in found.reads] != [(Window(0, 1),)]:
        raise pk.InputError(
            f'ngram_memory adds to a site that holds each token\'s vector once, unlike "{site}".'
        )
    return found


def _add_rows(placer: Placer, x: Tensor, context: pk.Context) -> Tensor:
    place = placer.place(x, context)
    ids = place.ids[:, : place.first + place.count]
    rows = (table(ids, last=place.count) for table in context.built.tables.values())
    return sum((place.spread(vectors[:, :, None], x) for vectors in rows), x)
