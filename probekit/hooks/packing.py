"""Sequences that are packed into one row, and told apart by their position ids.

A rule never sees such a row. Its tensor is first laid out as an ordinary padded batch, with a row
for each sequence, and the result is packed again. So positions, pooling, random draws and state all
mean what they would for each sequence alone.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from probekit.tokens.positions import Tokens
from probekit.tokens.sites import Site


@dataclass(frozen=True, eq=False)
class Packing:
    shape: tuple[int, int]
    """The rows and slots that the model is fed."""
    rows: Tensor
    """`[sequence]`: the row in which each lies."""
    slots: Tensor
    """`[sequence, position]`: each token's slot there. A sequence is filled up with its last."""
    mask: Tensor

    @classmethod
    def of(cls, shape: tuple[int, int], starts: Tensor, lengths: Tensor) -> "Packing":
        """`starts` count through all the rows' slots."""
        numbers = torch.arange(int(lengths.max()), device=starts.device)
        slots = (starts % shape[1])[:, None] + numbers.minimum(lengths[:, None] - 1)
        return cls(shape, starts // shape[1], slots, numbers < lengths[:, None])

    def tokens(self, given: Tensor) -> Tokens:
        """Of the packed ids or embeddings."""
        ids = given[self.rows[:, None], self.slots] if given.ndim == 2 else None
        return Tokens(ids, self.mask, self.mask.sum(1))

    def fits(self, site: Site, x: Tensor) -> bool:
        """Whether the tensor is clearly laid out as the packed rows are."""
        rows, width = self.shape
        if site.pattern:
            return x.ndim == 4 and (len(x), *x.shape[2:]) == (rows, width, width)
        may_be_heads = not site.known and x.ndim > 3 and x.shape[2] == width
        return x.shape[:2] == self.shape and not may_be_heads

    def apart(self, site: Site, x: Tensor, visit: Callable[[Tensor], Tensor]) -> Tensor:
        """`x` as `visit` changes it, which gets a row for each sequence."""
        rows, slots, real = (part.to(x.device) for part in (self.rows, self.slots, self.mask))
        places: tuple[Tensor, ...] = rows[:, None], slots
        if site.pattern:  # to [row, query, key, head]
            places = rows[:, None, None], slots[:, :, None], slots[:, None, :]
            given = x.movedim(1, 3)[places].where(real[:, None, :, None], 0).movedim(3, 1)
            real = real[:, :, None] & real[:, None, :]
        else:
            given = x[places]
        changed = visit(given)
        if changed is given:
            return x
        kept = real.nonzero(as_tuple=True)
        places = tuple(place.expand_as(real)[kept] for place in places)
        if site.pattern:
            return x.movedim(1, 3).index_put(places, changed.movedim(1, 3)[kept]).movedim(3, 1)
        return x.index_put(places, changed[kept])
