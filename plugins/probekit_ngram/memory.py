"""`ngram_memory`: hashed n-gram tables for a model that has none."""

from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

import probekit as pk
from probekit_ngram.tables import TableOptions, intervention_defaults


class AddedTables(nn.Module):
    def __init__(self, tables: nn.ModuleDict, site: str, name: str, hashed: bool) -> None:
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
    """Where rows are added, `[batch, position, width]`. Default: the input embedding."""
    zero_init: bool = False
    """Start the tables at zero, so that a pretrained model starts as it was."""
    sparse: bool = True
    """Sparse gradients, for `table_rmsprop`. Turn it off for torch's Adam in your own loop."""

    def build(self, model: pk.Model, data: pk.Data, generator: torch.Generator) -> AddedTables:
        site = self._site(model)
        with model.capture(site) as seen:
            model([[0, 0, 0]])
        x = seen[site]
        if isinstance(x, list) or x.ndim != 3 or x.shape[:2] != (1, 3):
            raise pk.InputError(
                f'ngram_memory adds to a [batch, position, width] that passes once, unlike "{site}".'
            )
        tables = self.tables(x.shape[2], data, model, sparse=self.sparse, zero_init=self.zero_init)
        return AddedTables(tables, site, self.id or f"{self.use}*", not self.collision_free)

    def attach(self, hooks: pk.Hooks) -> None:
        hooks.structural = True  # the tables are the model under study, so a baseline has them
        hooks.edit(hooks.built.site, _add_rows)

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


def _add_rows(x: Tensor, context: pk.Context) -> Tensor:
    ids, mask = context.history
    return sum((table(ids, mask, x.shape[1]) for table in context.built.tables.values()), x)
