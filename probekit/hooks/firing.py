"""One rule's meeting with one tensor: whose it is, in which call, and at which tokens."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from probekit.data.splits import Split
from probekit.ground.errors import InputError
from probekit.hooks.call import Call
from probekit.hooks.scope import Scope
from probekit.hooks.state_view import StateView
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
    rule: Hashable = None
    replaying: bool = False
    """Gradient checkpointing is repeating it."""
    with_grad: bool = field(default_factory=torch.is_grad_enabled)
    state: StateView | None = None
    """None until the plugin asks for it."""
    whole: "Firing | None" = None
    row: int | None = None
    slots: Tensor | slice | None = None
    """With `row`, the piece of the `whole` tensor that a random edit is given."""
    generator: torch.Generator | None = None

    @property
    def known(self) -> Tokens:
        self.require_followed()
        if self.tokens is None:
            raise InputError(f"{self.scope.name} needs tokens, and this call has none.")
        return self.tokens

    @property
    def examples(self) -> Split | None:
        examples = self.call.examples_of(self.scope.rows)
        return examples if examples is None or self.row is None else examples.take([self.row])

    def open_state(self) -> StateView:
        if self.whole is not None and self.row is not None:
            return self.whole.open_state().of_row(self.row)
        if self.state is not None:
            return self.state
        scope, call, states = self.scope, self.call, self.call.states
        self.require_followed()
        if call.rows is None:
            raise InputError(
                f"{scope.name} keeps state for each sequence, so it needs a call of the whole "
                "model on a batch, and not of one of its modules."
            )
        if self.replaying and call.firings[self.rule] > 1:
            raise InputError(
                f'State cannot be used under gradient checkpointing at "{self.site.name}", whose '
                "module runs several times in a pass. Turn checkpointing off."
            )
        rows = scope.rows.stop - scope.rows.start if scope.rows else call.rows
        found = states.found.get(self.rule, {}) if self.replaying else states.values.get(scope, {})
        self.state = StateView(scope, call, self.rule, self.site.name, rows, found, self.with_grad)
        if not self.replaying:
            states.values[scope] = self.state.own
            if call.with_grad:
                states.found[self.rule] = found
        return self.state

    def require_followed(self) -> None:
        if self.call.lost:
            raise self.call.lost.refuse(self.scope.name)

    def positioned(self, x: Tensor) -> Tokens:
        """The tokens along the position axis of `x`, which must have one."""
        self.require_followed()
        if self.call.unread_mask:
            raise InputError(
                f"Positions cannot be chosen or pooled: `{self.call.unread_mask}` may mark padding, and "
                "probekit cannot tell where. To use `positions` or pooling, give forward() an "
                "`attention_mask`, which is 1 at real tokens."
            )
        if not self.aligned:
            raise InputError(
                f'No positions can be chosen or pooled at "{self.site.name}": its shape {list(x.shape)} '
                "is not clearly [batch, position, ...] for this call. Choose a site that has a vector "
                "for each token."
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
        host = self.tokens.host if self.tokens and self.aligned else None
        parts = [host.select(p) for p in (["prefix", "prompt"], ["generated"])] if host else []
        for row in range(rows):
            tokens = self.tokens.rows(slice(row, row + 1)) if self.tokens else None
            piece = replace(self, tokens=tokens, whole=self, row=row, generator=None)
            if not parts:
                yield piece
                continue
            first, later = (part[row].nonzero()[:, 0].tolist() for part in parts)
            # transformers feeds a decoder its forced tokens one at a time.
            opening = [[slot] for slot in first] if in_decoder else [first]
            for slots in filter(None, (*opening, *([slot] for slot in later))):
                span = slice(slots[0], slots[-1] + 1)  # which need not be copied to the device
                unbroken = span.stop - span.start == len(slots)
                yield replace(piece, slots=span if unbroken else torch.tensor(slots))

    @property
    def first_position(self) -> int | None:
        """The number of the first token of the tensor's first row."""
        if self.tokens is None:
            return None
        host = self.known.host
        numbers = host.visible(host.numbers, -1)[0]
        return int((numbers if self.slots is None else numbers[self.slots])[0])
