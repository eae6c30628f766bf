"""What is known about the call of the model that is under way."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from probekit.data.splits import Split
from probekit.ground.errors import InputError
from probekit.hooks.packing import Packing
from probekit.hooks.states import States
from probekit.tokens.feed import Feed
from probekit.tokens.positions import Tokens
from probekit.tokens.sites import Site


@dataclass(frozen=True)
class Prefix:
    """What stands before every prompt. Give one of the two; it is called at each pass."""

    length: int
    """How many positions it takes."""
    embeddings: Callable[[], Tensor] | None = None
    """Soft tokens, `[length, width]`."""
    cache: Callable[[], Sequence[tuple[Tensor, Tensor]]] | None = None
    """Keys and values of each layer, `[1, key/value heads, length, head width]`."""


@dataclass(eq=False)
class Donors:
    """Activations of other inputs, kept while one batch of examples is worked on."""

    sites: Sequence[Site] = ()
    """Sites that other cells will ask for, captured in the same pass."""
    kept: dict[Hashable, Any] = field(default_factory=dict)
    passes: list[tuple[Any, Mapping[Any, int]]] = field(default_factory=list)
    """In decoding: the key of each pass, and which of its rows each input had."""
    latest: dict[Hashable, tuple[Hashable, Any]] = field(default_factory=dict)
    """By scope and site, the rows that were last taken from one of those passes."""


@dataclass(eq=False)
class Lost:
    """A way of calling the model in which the tokens cannot be followed."""

    mode: str
    refusal: InputError | None = None

    def refuse(self, name: str) -> InputError:
        self.refusal = InputError(
            f"{name} needs to know the tokens, and probekit cannot follow them through "
            f"{self.mode}. Decode in another way, such as with the wrapper's own `generate`."
        )
        return self.refusal


@dataclass(eq=False)
class Call:
    streams: dict[str, Tokens] = field(default_factory=dict)
    feed: Feed = field(default_factory=Feed)
    """Empty unless the runner made the call."""
    inputs: Mapping[str, Any] = field(default_factory=dict)
    donors: Donors = field(default_factory=Donors)
    tensors: Sequence[Tensor | None] = ()
    """What the runner's own changes to the model will read, beside the arguments."""
    place: tuple[Sequence[int], int] | None = None
    """Which of the caller's inputs each row is, and how many there were."""
    states: States = field(default_factory=States)
    rows: int | None = None
    ends_unseen: bool = False
    """Some rows of a decoding may have ended, and the tokens do not show which."""
    lost: Lost | None = None
    unread_mask: str | None = None
    """The argument that may tell of padding and was not understood, so that there are no `streams`."""
    tentative: str | None = None
    """The mode of decoding, if it may reorder or take back the tokens that it generates."""
    step: int = 0
    firings: Counter[object] = field(default_factory=Counter)
    given: Tensor | None = None
    """The first tensor among the arguments."""
    names: list[str] | None = None
    """Of its rows, by their contents. Found when an edit first draws for rows without tokens."""
    with_grad: bool = False
    recomputes: bool = False
    """An edit ran under gradient checkpointing, so the backward pass will need it again."""
    packing: Packing | None = None
    """Set if the model's rows hold several sequences. Then `streams` has a row for each of those."""

    def examples_of(self, rows: slice | None) -> Split | None:
        """Those of a cell that has these rows."""
        examples = self.feed.examples
        if examples is None or rows is None or not self.feed.by_row:
            return examples
        return examples.take(range(rows.start, rows.stop))

    def place_of(self, rows: slice | None) -> tuple[Sequence[int], int] | None:
        """The `place` of a cell that has these rows."""
        if self.place is None or rows is None or not self.feed.by_row:
            return self.place
        return self.place[0][rows], self.place[1]

    def tokens(self, site: Site, x: Tensor, batch_first: bool) -> Tokens | None:
        """The tokens along the site's position axis; None unless it clearly has one."""
        tokens, axis = self.streams.get(site.layout.stream), site.layout.position_axis
        if tokens is None and site.frames and self.rows == len(x):
            mask = x.new_ones(len(x), x.shape[axis], dtype=torch.bool)
            tokens = self.streams[site.layout.stream] = Tokens(None, mask, mask.sum(1))
        if tokens is None or x.ndim <= axis or len(x) != self.rows:
            return None
        width = x.shape[axis]
        if tokens.prefix and width == tokens.width - tokens.prefix:
            tokens = replace(tokens, prefix=0)  # the embedding table never sees soft tokens
        if width != tokens.width:
            return None
        if not site.known and not site.pattern and width > 1:
            heads_first = x.ndim > 3 and x.shape[2] == width
            if heads_first or (len(x) == width and not batch_first):
                return None
        return tokens
