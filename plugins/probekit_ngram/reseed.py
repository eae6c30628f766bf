"""`hash_reseed`: the same weights, reached by other contexts."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

import probekit as pk
from probekit import kit
from probekit_ngram.contexts import SEEDS, draw_seed
from probekit_ngram.heads import BITS, Heads, find_heads
from probekit_ngram.reads import in_decoder
from probekit_ngram.saving import keep, require_not_built_in
from probekit_ngram.tables import NgramTable
from probekit_ngram.trials import (
    Calling,
    Embedding,
    NeverRead,
    differs,
    embeddings,
    noise_like,
    path_of,
    trying,
)


class _Permuted(NamedTuple):
    ids: str
    """The site of the ids."""
    heads: Heads
    obstacle: str | None
    """Why its rows cannot be saved in another order."""


class HashReseed(pk.Intervention):
    """Give contexts other rows, and keep the weights. Each further reseed gives yet other rows.

    Weights that are saved under it have the new hash built in.
    """

    site: Annotated[pk.Many[str], Field(min_length=1)] | None = None
    """The tables' modules. `ngram_gpt` and `ngram_memory` supply them."""
    method: Literal["rehash", "permute"] = "permute"
    """`rehash` draws a new hash, and is the default on probekit's hashed tables. `permute` shuffles
    the ids of any `nn.Embedding` or `nn.EmbeddingBag`: contexts that shared a row still share one."""
    draw: NonNegativeInt = 0
    """Which draw of the seed to use. The same number always gives the same rows, so a loop that
    wants new ones in each epoch passes `draw=epoch`."""
    head_rows: Annotated[pk.Many[PositiveInt], Field(min_length=1)] | None = None
    """For `permute`: how many rows each hash head has in the table, in order. Each head keeps its
    own. Default: they are found by trial."""

    def build(
        self, model: pk.Model, data: pk.Data, generator: torch.Generator
    ) -> dict[str, _Permuted]:
        built = {}
        for name, module, table in self._targets(model, self.site):
            if isinstance(module, NgramTable) and isinstance(table, Embedding):
                built[name] = _Permuted(f"{name}.embedding:input", self._stated(table), None)
            elif isinstance(table, Embedding):
                if module is not table:
                    _require_passed_on(model, name, table)
                heads = self._heads(model, data, name, table)
                built[name] = _Permuted(f"{name}:input", heads, _obstacle(model, module, table))
        return built

    def attach(self, hooks: pk.Hooks) -> None:
        generator = kit.nth_draw(hooks.generator(), self.draw)
        unsaved: dict[object, Tensor] = {}
        for name, _, table in self._targets(hooks.model, self.site):
            saves = hooks.training or not hooks.stage
            if isinstance(table, NgramTable):
                draw = draw_seed(generator)
                require_not_built_in(hooks, table.rehash, draw)
                hooks.change(partial(_salt, table, draw))
                if saves:
                    keep(hooks, table, "rehash", draw, None)
                continue
            ids, heads, obstacle = hooks.built[name]
            permutation, unknown = _permutation(table, heads, generator)
            require_not_built_in(hooks, table.weight, permutation)
            hooks.edit(ids, partial(_permute, permutation, unknown))
            if saves:
                keep(hooks, table, "weight", permutation, obstacle)
            if obstacle or not saves:
                unsaved[table] = permutation
        hooks.as_weights(partial(_permuted_tables, hooks.model.traits.root, unsaved))

    def check(self, model: pk.Model, data: pk.Data) -> None:
        for _, _, table in self._targets(model, kit.not_added(self.site or ())):
            if isinstance(table, Embedding):
                self._stated(table)

    def _targets(
        self, model: pk.Model, sites: tuple[str, ...] | list[str] | None
    ) -> list[tuple[str, nn.Module, Embedding | NgramTable]]:
        """Each site's name and module, and the table in it."""
        if sites is None:
            raise pk.InputError(
                "hash_reseed finds no tables in this model. Name their nn.Embedding with `site`, "
                "or add tables with ngram_memory."
            )
        found = {site.module: site.name.removesuffix(":input") for site in model.find_sites(sites)}
        return [(path_of(model, m), m, self._table(model, name, m)) for m, name in found.items()]

    def _table(self, model: pk.Model, name: str, module: nn.Module) -> Embedding | NgramTable:
        if self.method == "rehash":
            if isinstance(module, NgramTable) and module.counts is None:
                return module
            raise pk.InputError(f'"{name}" has no hash to draw again. Use `method: permute`.')
        tables = embeddings(module)
        if len(tables) != 1:
            # A library may hold a table under a private name, inside the module that users know.
            known = tables or embeddings(model.traits.root)
            paths = [f'"{path_of(model, table).partition("._")[0]}"' for table in known]
            choice = f", such as {' or '.join(paths[:4])}" if paths else ""
            raise pk.InputError(
                f'hash_reseed permutes an nn.Embedding, and "{name}" is a {type(module).__name__}. '
                f"Give the path of the table's own module as `site`{choice}."
            )
        return tables[0]

    def _stated(self, table: Embedding) -> Heads:
        if self.head_rows is None:
            return Heads()
        if sum(self.head_rows) != table.num_embeddings:
            raise pk.InputError(
                f"`head_rows` adds up to {sum(self.head_rows)}, and the table has "
                f"{table.num_embeddings} rows."
            )
        ends = accumulate(self.head_rows, initial=0)
        return Heads(tuple(range(start, stop) for start, stop in pairwise(ends)))

    def _heads(self, model: pk.Model, data: pk.Data, name: str, table: Embedding) -> Heads:
        if self.head_rows is not None:
            return self._stated(table)
        try:
            return find_heads(model, f"{name}:input", model.traits.vocabulary or data.vocab_size)
        except NeverRead as error:
            raise pk.InputError(f"hash_reseed {error}") from None
        except pk.InputError as error:
            raise pk.InputError(
                f'hash_reseed cannot tell whether "{name}" holds several hash heads: {error}. '
                f"Give `head_rows`, which for one head is {table.num_embeddings}."
            ) from None


def _require_passed_on(model: pk.Model, name: str, table: Embedding) -> None:
    """A module around a table may stand for it if it hands it the ids that it is given."""
    site = f"{name}:input"
    calling = Calling(decoder=in_decoder(model, site))
    with suppress(pk.InputError, NeverRead), trying(model, site, calling) as trial:
        seen = trial.settle(BITS)
        trial.require_read(seen)
        inner = seen.looked_up[table]
        if len(inner) == len(seen.values) and all(map(torch.equal, inner, seen.values)):
            return
    kind = type(model.find_sites(name)[0].module).__name__
    raise pk.InputError(
        f'hash_reseed permutes an nn.Embedding, and "{name}" is a {kind}. Name the one in it, '
        f'"{path_of(model, table)}".'
    )


def _obstacle(model: pk.Model, module: nn.Module, table: Embedding) -> str | None:
    """Whether anything but the table's look-ups goes by the order of its rows."""
    name = path_of(model, module)
    if any(weight is not table.weight for weight in module.parameters()):
        return f'"{name}" has further weights beside its table'
    if hasattr(model.module, "peft_config") and not table.weight.requires_grad:
        return f'a PEFT adapter is saved without "{name}"'
    for path, other in model.traits.root.named_modules():
        holds_it = any(weight is table.weight for weight in other.parameters(recurse=False))
        if holds_it and other is not table:
            return f'"{name}" is tied to "{path}"'
    with suppress(pk.InputError, NeverRead), trying(model, name, Calling()) as trial:
        trial.require_read(trial.settle(BITS))
        with model.attaching() as hooks:
            hooks.edit(name, lambda x, _: noise_like(x, 0))
            one = trial.run(trial.draw(BITS)).output
            hooks.set(table.weight, "data", noise_like(table.weight, -1))
            other = trial.run(trial.draw(BITS)).output
        if one is not None and other is not None and differs(one, other).any():
            return f'the model also uses the weight of "{name}" without looking it up'
    return None


def _salt(table: NgramTable, draw: int) -> Callable[[], None]:
    """A sum, so that several reseeds give the same hash in whatever order they are attached."""
    before = table.salt
    table.salt = (before + draw) % SEEDS
    return partial(setattr, table, "salt", before)


def _permutation(
    table: Embedding, heads: Heads, generator: torch.Generator
) -> tuple[Tensor, Tensor | None]:
    """Rows change places only with those of the same heads, and the padding row keeps its place.

    Second comes which rows no head was seen to read, if they are more than a sample would miss.
    """
    ids = torch.arange(table.num_embeddings)
    owners = torch.zeros_like(ids) if heads.rows else torch.ones_like(ids)
    for number, rows in enumerate(heads.rows):
        mark = draw_seed(torch.Generator().manual_seed(number))  # sums of marks name sets of heads
        owners[rows.start : rows.stop : rows.step] += mark
    unknown = (owners == 0).index_fill(0, heads.seen.long(), False)
    if table.padding_idx is not None:
        owners[table.padding_idx], unknown[table.padding_idx] = 0, False
    for owner in owners[owners != 0].unique():
        moving = (owners == owner).nonzero()[:, 0]
        ids[moving] = moving[torch.randperm(len(moving), generator=generator)]
    device = table.weight.device
    return ids.to(device), unknown.to(device) if unknown.sum() > len(ids) / 50 else None


def _permute(
    permutation: Tensor, unknown: Tensor | None, ids: Tensor, context: pk.Context
) -> Tensor:
    if unknown is not None:
        read = unknown[ids.unique()]
        if read.sum() > max(4, len(read) / 20):
            raise pk.InputError(
                f'hash_reseed: "{context.site}" holds rows that no hash head read in a trial, so '
                "their head is not known. Give `head_rows`, the number of rows of each head."
            )
    return permutation[ids]


def _permuted_tables(
    root: nn.Module, permutations: dict[object, Tensor], weights: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The form as weights of the reseeds that `state_dict` does not show."""
    tables = ((path, table) for path, table in root.named_modules() if table in permutations)
    return {f"{p}.weight": weights[f"{p}.weight"][permutations[t].cpu()] for p, t in tables}
