"""`hash_reseed`: the same weights, reached by other contexts."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

import probekit as pk
from probekit import kit
from probekit_ngram.contexts import draw_seed
from probekit_ngram.tables import NgramTable


class HashReseed(pk.Intervention):
    """Give contexts other rows, and keep the weights. Each further reseed gives yet other rows."""

    site: Annotated[pk.Many[str], Field(min_length=1)] | None = None
    """The tables' modules. `ngram_gpt` and `ngram_memory` supply them."""
    method: Literal["rehash", "permute"] = "permute"
    """`rehash` draws a new hash, and is the default on probekit's hashed tables. `permute` shuffles
    the ids of any `nn.Embedding`: contexts that shared a row still share one."""
    draw: NonNegativeInt = 0
    """Which draw of the seed to use. The same number always gives the same rows, so a loop that
    wants new ones in each epoch passes `draw=epoch`."""

    def attach(self, hooks: pk.Hooks) -> None:
        if self.site is None:
            raise pk.InputError(
                "hash_reseed finds no tables in this model. Name their nn.Embedding with `site`, "
                "or add tables with ngram_memory."
            )
        generator = kit.nth_draw(hooks.generator(), self.draw)
        for site in hooks.model.find_sites(self.site):
            name, module = self._target(site.name.removesuffix(":input"), site.module)
            if isinstance(module, nn.Embedding):
                hooks.edit(f"{name}:input", partial(_permute, _permutation(module, generator)))
            else:
                hooks.change(partial(_salt, module, draw_seed(generator)))

    def check(self, model: pk.Model, data: pk.Data) -> None:
        for site in model.find_sites(kit.not_added(self.site or ())):
            self._target(site.name, site.module)

    def _target(self, name: str, module: nn.Module) -> tuple[str, nn.Embedding | NgramTable]:
        if self.method == "rehash":
            if isinstance(module, NgramTable) and module.counts is None:
                return name, module
            raise pk.InputError(f'"{name}" has no hash to draw again. Use `method: permute`.')
        if isinstance(module, NgramTable):
            return f"{name}.embedding", module.embedding
        if isinstance(module, nn.Embedding):
            return name, module
        raise pk.InputError(
            f'hash_reseed permutes an nn.Embedding, and "{name}" is a {type(module).__name__}.'
        )


def _salt(table: NgramTable, draw: int) -> Callable[[], None]:
    """A sum, so that several reseeds give the same hash in whatever order they are attached."""
    before = table.salt
    table.salt = (before + draw) % (1 << 62)
    return partial(setattr, table, "salt", before)


def _permutation(embedding: nn.Embedding, generator: torch.Generator) -> Tensor:
    """The padding row keeps its place."""
    ids = torch.arange(embedding.num_embeddings)
    moving = ids if embedding.padding_idx is None else ids[ids != embedding.padding_idx]
    ids[moving.clone()] = moving[torch.randperm(len(moving), generator=generator)]
    return ids.to(embedding.weight.device)


def _permute(permutation: Tensor, ids: Tensor, context: pk.Context) -> Tensor:
    return permutation[ids]
