"""What is known about the call of the model that is under way."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from probekit.data.splits import Split
from probekit.hooks.positions import Tokens
from probekit.hooks.sites import Site


@dataclass(eq=False)
class Donors:
    """Activations of other inputs, kept while one batch of examples is worked on."""

    sites: Sequence[Site] = ()
    """Sites that other cells will ask for, captured in the same pass."""
    found: dict[Hashable, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Frame:
    streams: dict[str, Tokens] = field(default_factory=dict)
    rows: int | None = None
    examples: Split | None = None
    """Those of one cell: in a shared batch every cell has the same."""
    inputs: Mapping[str, Any] = field(default_factory=dict)
    donors: Donors = field(default_factory=Donors)
    place: tuple[Sequence[int], int] | None = None
    step: int = 0
    calls: Counter[object] = field(default_factory=Counter)
    with_grad: bool = False
    recomputes: bool = False
    """An edit ran under gradient checkpointing, so the backward pass will need it again."""

    def tokens(self, site: Site, x: Tensor, batch_first: bool) -> Tokens | None:
        """The tokens along the site's position axis; None unless it clearly has one."""
        tokens = self.streams.get(site.stream)
        if tokens is None or x.ndim <= site.position_axis or len(x) != self.rows:
            return None
        width = x.shape[site.position_axis]
        if tokens.prefix and width == tokens.width - tokens.prefix:
            tokens = replace(tokens, prefix=0)  # the embedding table never sees soft tokens
        if width != tokens.width:
            return None
        if not site.known and not site.pattern and width > 1:
            heads_first = x.ndim > 3 and x.shape[2] == width
            if heads_first or (len(x) == width and not batch_first):
                return None
        return tokens
