"""One rule's meeting with one tensor: whose it is, in which call, and at which tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from probekit.data.splits import Split
from probekit.ground.errors import InputError
from probekit.hooks.call import Call
from probekit.hooks.scope import Scope
from probekit.tokens.positions import Tokens
from probekit.tokens.sites import Site


@dataclass(eq=False)
class Firing:
    scope: Scope
    call: Call
    site: Site
    """It has no name in an edit of the model's inputs."""
    tokens: Tokens | None
    """Of the scope's own rows."""
    aligned: bool
    """Whether the tensor's position axis is that of `tokens`."""
    index: int = 0
    """How often the site has fired before in this call."""
    row: int | None = None
    slots: Tensor | None = None
    """With `row`, the piece of the tensor that a random edit is given."""
    generator: torch.Generator | None = None

    @property
    def known(self) -> Tokens:
        self.require_followed()
        if self.tokens is None:
            raise InputError(f"{self.scope.name} needs tokens, and this call has none.")
        return self.tokens

    @property
    def examples(self) -> Split | None:
        examples = self.call.feed.examples
        return examples if examples is None or self.row is None else examples.take([self.row])

    def require_followed(self) -> None:
        if self.call.lost:
            raise self.call.lost.refuse(self.scope.name)

    def positioned(self, x: Tensor) -> Tokens:
        """The tokens along the position axis of `x`, which must have one."""
        self.require_followed()
        if not self.aligned:
            raise InputError(
                f'`positions` cannot be used at "{self.site.name}": its shape {list(x.shape)} is not '
                "clearly [batch, position, ...] for this call. Leave it out, or choose another site."
            )
        return self.known

    def stream(self, name: str) -> Tokens:
        tokens = self.call.streams[name].rows(self.scope.rows or slice(None))
        return tokens if self.row is None else tokens.rows(slice(self.row, self.row + 1))

    def align(self, values: Tensor, fill: int) -> Tensor:
        """`[batch, slots]` of the whole sequence, cut to the positions of the tensor."""
        values = self.known.visible(values, fill)
        return values if self.slots is None else values[:, self.slots]

    def pieces(self, rows: int) -> Iterator["Firing"]:
        """Each row's prompt, then each later token: the parts that any way of running shares."""
        in_decoder = "source" in self.call.streams and self.site.layout.stream == "main"
        for row in range(rows):
            tokens = self.tokens.rows(slice(row, row + 1)) if self.tokens else None
            piece = replace(self, tokens=tokens, row=row, generator=None)
            if tokens is None or not self.aligned:
                yield piece
                continue
            first = tokens.select(["prefix", "prompt"])[0].nonzero()[:, 0]
            # transformers feeds a decoder its forced tokens one at a time.
            opening = list(first[:, None]) if in_decoder else [first]
            for slots in (*opening, *tokens.select(["generated"])[0].nonzero()):
                if len(slots):
                    yield replace(piece, slots=slots)
