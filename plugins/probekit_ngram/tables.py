"""Hashed n-gram tables, and the options that describe them."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveInt, field_validator
from torch import Tensor, nn

import probekit as pk
from probekit_ngram.contexts import SEEDS, contexts, draw_seed, hash_rows
from probekit_ngram.counts import ContextCounts


class NgramTable(nn.Module):
    """Token ids `[batch, position]` to the rows `[batch, position, width]` of their contexts."""

    def __init__(
        self,
        order: int,
        rows: int | ContextCounts,
        width: int,
        row_width: int | None = None,
        *,
        seed: int = 0,
        sparse: bool = True,
        zero_init: bool = False,
    ) -> None:
        """With counts for `rows`, each counted context has its own row and the unseen share one."""
        super().__init__()
        self.order, self.width = order, width
        self.counts = None if isinstance(rows, int) else rows
        count = rows if isinstance(rows, int) else len(rows) + 1
        self.shape = count, row_width or width
        self.bound = 0 if zero_init else (3 / width) ** 0.5
        self.seed = nn.Buffer(torch.tensor(seed))
        self.salt = 0
        """What the reseeds that are on add to `seed`."""
        self.rehash = nn.Buffer(torch.tensor(0))
        """What those have added under which its weights were saved."""
        self.register_load_state_dict_pre_hook(_with_rehash)
        self.embedding = nn.Embedding.from_pretrained(self.draw(seed), freeze=False, sparse=sparse)

    def draw(self, seed: int) -> Tensor:
        """The initial weights."""
        generator = torch.Generator().manual_seed(seed)
        return torch.empty(self.shape).uniform_(-self.bound, self.bound, generator=generator)

    def rows_of(self, ngrams: Tensor) -> Tensor:
        """The row `[...]` of each context `[..., order]`."""
        if self.counts is not None:
            return self.counts.index(ngrams) + 1
        seed = self.seed + (self.rehash + self.salt) % SEEDS
        return hash_rows(ngrams, self.embedding.num_embeddings, seed)

    def forward(self, ids: Tensor, last: int | None = None) -> Tensor:
        """`ids` hold `START` at padding. `last` keeps only that many positions at the end,
        as cached decoding needs."""
        ngrams = contexts(ids, self.order)
        vectors: Tensor = self.embedding(self.rows_of(ngrams[:, -last:] if last else ngrams))
        missing = self.width - vectors.shape[-1]
        return F.pad(vectors, (0, missing)) if missing else vectors

    def __getstate__(self) -> dict[str, Any]:
        return dict(super().__getstate__(), salt=0)  # a copy has no intervention on


def _with_rehash(table: NgramTable, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Weights of earlier releases have no `rehash`."""
    if f"{prefix}seed" in state:
        state.setdefault(f"{prefix}rehash", torch.zeros_like(table.rehash))


class Gate(nn.Linear):
    """Channels `[..., n]` to one factor for each head, `[..., heads]`. It starts at exactly 1."""

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__(channels, heads, bias=False)
        nn.init.zeros_(self.weight)

    def forward(self, h: Tensor) -> Tensor:
        return 2 * super().forward(h).sigmoid()


class TableOptions(pk.Options):
    orders: pk.Many[PositiveInt] = (2, 3)
    """Tokens in a context, with one table for each order. `[]` gives no tables."""
    rows: PositiveInt = 1 << 18
    """How many rows each table has."""
    row_width: PositiveInt | None = None
    """The width of a row, if less than the model's. Rows are padded with zeros."""
    collision_free: bool = False
    """In place of the hash and `rows`: one row for each training context, and one for all others."""

    @field_validator("orders")
    @classmethod
    def _distinct(cls, orders: tuple[int, ...]) -> tuple[int, ...]:
        if len(set(orders)) < len(orders):
            raise ValueError("each order may be given once")
        return orders

    def tables(
        self, width: int, data: pk.Data, model: pk.Model | None = None, **settings: bool
    ) -> nn.ModuleDict:
        """By order. An order's hash and values do not depend on which other orders there are."""
        if (self.row_width or width) > width:
            raise pk.InputError(f"row_width is {self.row_width}, and the model's width is {width}.")
        seed, tables = draw_seed(), nn.ModuleDict()
        for order in self.orders:
            rows = ContextCounts.of(data, order, model) if self.collision_free else self.rows
            table = NgramTable(order, rows, width, self.row_width, seed=seed + order, **settings)
            tables[str(order)] = table
        return tables


def intervention_defaults(parameters: str, sites: str, hashed: bool) -> Mapping[str, Any]:
    """What the named interventions need to know of a module that holds `NgramTable`s."""
    return {
        "table_freeze": {"parameters": parameters},
        "table_reset": {"parameters": parameters},
        "backbone_freeze": {"parameters": parameters},
        "hash_reseed": {"site": sites, "method": "rehash" if hashed else "permute"},
        "mask_low": {"site": sites},
        "mask_high": {"site": sites},
    }
