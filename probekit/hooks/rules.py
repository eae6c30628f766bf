"""A rule is one edit or observer at one site. A `Dispatch` passes a tapped tensor through them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from probekit.ground.errors import InputError, Unshareable
from probekit.hooks.call import Call
from probekit.hooks.firing import Firing
from probekit.hooks.scope import Scope
from probekit.hooks.usage import Usage
from probekit.internals import in_checkpoint
from probekit.tokens.containers import with_tensor
from probekit.tokens.mirrors import on_device
from probekit.tokens.positions import ALL, Position, spread
from probekit.tokens.sites import Site

Function = TypeVar("Function", bound=Callable[..., Tensor])
_MARK = "probekit_tokenwise"


def tokenwise(edit: Function) -> Function:
    """Mark an edit whose result for a token depends only on that token's own value and the site,
    and not on other tokens, the example or state. Prompts can then share the tokens that it edits."""
    setattr(edit, _MARK, True)
    return edit


def is_tokenwise(edit: object) -> bool:
    return hasattr(edit, _MARK)


@dataclass(eq=False)
class Rule:
    """An observer. If it returns a tensor, which must equal the one it saw, the pass goes on with
    that one; this is how a capture gets onto the path of the gradient."""

    scope: Scope
    site: Site
    function: Callable[[Tensor, Firing], Any]
    replayed: bool = False
    """It also runs when gradient checkpointing recomputes."""

    def apply(self, x: Tensor, firing: Firing, counts: bool) -> Tensor:
        if counts:
            self.scope.fires[self.site.name] += 1
        onward = self.function(x, firing)
        return x if onward is None else onward


@dataclass(eq=False)
class EditRule(Rule):
    replayed: bool = True
    positions: Sequence[Position] = ALL
    heads: Sequence[int] | None = None
    copies: bool = True
    draws: bool = False
    """It has used the context's generator."""
    writes_state: bool = False
    """Then it also sees the passes that hold none of its positions."""
    skipped: bool = False
    """It has been left out of such a pass."""
    tokenwise: bool = False
    """Its plugin's function is marked so."""

    def apply(self, x: Tensor, firing: Firing, counts: bool) -> Tensor:
        """The edited tensor, in memory that belongs to neither `x` nor the plugin; or `x` itself,
        if no token is at its positions."""
        chosen, layout = None, self.site.layout
        if tuple(self.positions) != ALL:
            tokens = firing.positioned(x)
            if not (slots := tokens.host.select(self.positions)).any():
                if self.writes_state:
                    self._edited(x, firing)
                else:
                    self.skipped = True
                return x
            slots = slots if tokens.mask.is_cpu else tokens.select(self.positions)
            chosen = spread(slots, x, layout.position_axis)
        if self.heads is not None:
            count = head_count(self.site, x, self.heads)
            heads = on_device(_head_mask(count, tuple(self.heads)), x.device)
            heads = spread(heads[None], x, layout.head_axis or 0)
            chosen = heads if chosen is None else chosen & heads
        if counts:
            self.scope.fires[self.site.name] += 1
        edited = self._edited(x, firing)
        if chosen is not None:
            return torch.where(chosen, edited, x)
        return edited.clone() if self.copies else edited

    def _edited(self, x: Tensor, firing: Firing) -> Tensor:
        if not self.draws:
            edited = self._call(x, firing)
            self.draws = firing.generator is not None
        if self.draws:
            edited = self._row_by_row(x, firing)
        if firing.state is not None and firing.state.written:
            if self.skipped:
                raise InputError(
                    f'{self.scope.name} writes state at "{self.site.name}", but has not seen the '
                    "earlier tokens, as they were not at its `positions`. Write the state in an "
                    "observer, or in an edit without `positions`."
                )
            self.writes_state = True
        return edited

    def _call(self, x: Tensor, firing: Firing) -> Tensor:
        edited = self.function(x.clone() if self.copies else x, firing)
        if not isinstance(edited, Tensor) or edited.shape != x.shape:
            returned = list(edited.shape) if isinstance(edited, Tensor) else type(edited).__name__
            raise InputError(
                f"{self.scope.name} must return a tensor of shape {list(x.shape)} at "
                f'"{self.site.name}", and returned {returned}.'
            )
        if not x.is_floating_point() and edited.is_floating_point() and edited.frac().any():
            raise InputError(
                f'"{self.site.name}" holds whole numbers, such as indices, and {self.scope.name} '
                "makes fractions of them."
            )
        return edited.to(x.dtype)

    def _row_by_row(self, x: Tensor, firing: Firing) -> Tensor:
        if firing.state is not None:  # of the call that showed that the edit is random
            firing.state.take_back()
        if not firing.aligned and (not x.ndim or len(x) != firing.call.rows):
            firing.generator = None
            return self._call(x, firing)
        edited = x.clone()
        for piece in firing.pieces(len(x)):
            assert piece.row is not None
            where: list[slice | Tensor] = [slice(piece.row, piece.row + 1)]
            if piece.slots is not None:
                slots = piece.slots if isinstance(piece.slots, slice) else piece.slots.to(x.device)
                where += [*[slice(None)] * (self.site.layout.position_axis - 1), slots]
            edited[tuple(where)] = self._call(x[tuple(where)], piece)
        if firing.state is not None:
            firing.state.join_rows()
        return edited


@dataclass
class Dispatch:
    call: Call
    replaying: bool
    """Gradient checkpointing is recomputing the call."""
    depth: int
    batch_first: Callable[[Site], bool]
    usage: Usage | None
    _writable: Tensor | None = None
    """A copy in which the cells of a shared batch may write their rows."""

    def run(self, rules: Sequence[Rule], value: Any) -> Any:
        apply = partial(self._traced, self.usage) if self.usage else self._apply
        for rule in rules:
            if (rows := rule.scope.rows) and rows.start == rows.stop:
                continue
            given = rule.site.pick(value)
            changed = apply(rule, given)
            if changed is not given:
                value = with_tensor(value, changed, rule.site.layout.member)
        replayed = any(rule.replayed for rule in rules)
        if replayed and self.call.with_grad and in_checkpoint():
            self.call.recomputes = True
        return value

    def _traced(self, usage: Usage, rule: Rule, given: Tensor) -> Tensor:
        marks, fired = usage.marks(given), rule.scope.fires[rule.site.name]
        with usage.paused():
            changed = self._apply(rule, given)
        if not isinstance(rule, EditRule):  # to be read further on is a use too
            usage.used |= marks - {rule.site.tensor}
        elif rule.scope.fires[rule.site.name] > fired:
            marks |= {rule.site.tensor}
        usage.mark(changed, marks)
        return changed

    def _apply(self, rule: Rule, x: Tensor) -> Tensor:
        if x.is_nested:
            return self._apply_nested(rule, x)
        packing = self.call.packing
        if packing and packing.fits(rule.site, x) and not rule.scope.sees_packed:
            return packing.apart(rule.site, x, partial(self._apply, rule))
        layout, rows = rule.site.layout, rule.scope.rows
        view, counts = layout.view(x), not self.replaying and rule.scope.depth == self.depth
        firing = self._firing(rule, layout.with_heads(x))
        if rows is None or rows == slice(0, len(x)):
            changed = rule.apply(view, firing, counts)
            return x if changed is view else layout.merge(x, changed)
        part = view[rows]
        if (changed := rule.apply(part, firing, counts)) is part:
            return x
        self._writable = x if x is self._writable else x.clone()
        self._writable[rows] = layout.merge(x[rows], changed)
        return self._writable

    def _apply_nested(self, rule: Rule, x: Tensor) -> Tensor:
        """`nn.TransformerEncoder` drops the padding in inference. A rule sees zeros there."""
        parts, tokens = x.unbind(), self.call.streams.get(rule.site.layout.stream)
        lengths = [len(part) for part in parts]
        if tokens is not None and tokens.mask.sum(1).tolist() != lengths:
            del self.call.streams[rule.site.layout.stream]  # its mask goes by an unknown name
            tokens = None
        width = tokens.width if tokens else max(lengths)
        padded = torch.nested.to_padded_tensor(x, 0.0, (len(parts), width, *parts[0].shape[1:]))
        if (changed := self._apply(rule, padded)) is padded:
            return x
        rows = [row[:length] for row, length in zip(changed, lengths, strict=True)]
        return torch.nested.as_nested_tensor(rows, layout=x.layout)

    def _firing(self, rule: Rule, x: Tensor) -> Firing:
        site, rows, call = rule.site, rule.scope.rows, self.call
        square = x.ndim > 1 and x.shape[0] == x.shape[1] and not site.known
        aligned = call.tokens(site, x, not square or self.batch_first(site))
        tokens = aligned or call.streams.get(site.layout.stream)
        if rows is not None:
            if aligned is None:
                alike = re.sub(r"\.\d+\b", ".*", site.name)  # one message for all the layers
                raise Unshareable(f'"{alike}" is not laid out as [batch, position, ...]')
            tokens = aligned.rows(rows)
        if self.replaying and isinstance(rule, EditRule) and rule.draws and call.firings[rule] > 1:
            raise InputError(
                f'A random edit cannot be repeated under gradient checkpointing at "{site.name}", '
                "whose module runs several times in a pass. Turn checkpointing off."
            )
        index = 0
        if not self.replaying:
            index = call.firings[rule]
            call.firings[rule] += 1
        is_aligned = aligned is not None
        return Firing(rule.scope, call, site, tokens, is_aligned, index, rule, self.replaying)


@lru_cache(maxsize=4096)
def _head_mask(count: int, heads: tuple[int, ...]) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor([head in heads or head - count in heads for head in range(count)])


def require_heads(site: Site) -> int:
    """The site's axis of heads."""
    if site.layout.head_axis is None:
        raise InputError(f'"{site.name}" has no heads: use attn.hook_z or hook_pattern.')
    return site.layout.head_axis


def head_count(site: Site, x: Tensor, heads: Sequence[int]) -> int:
    count = x.shape[require_heads(site)]
    if wrong := [head for head in heads if not -count <= head < count]:
        raise InputError(f'"{site.name}" has heads 0 to {count - 1}, so no head {wrong[0]}.')
    return count
