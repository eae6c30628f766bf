"""Passing one tapped tensor through the rules at its sites."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from probekit.ground.errors import InputError, Unshareable
from probekit.hooks.call import Call
from probekit.hooks.firing import Firing
from probekit.hooks.rules import EditRule, Rule
from probekit.hooks.usage import Usage
from probekit.internals import in_checkpoint
from probekit.tokens.containers import with_tensor


@dataclass
class Dispatch:
    call: Call
    replaying: bool
    """Gradient checkpointing is recomputing the call."""
    depth: int
    batch_first: Callable[[], bool]
    usage: Usage | None
    _writable: Tensor | None = None
    """A copy in which the cells of a shared batch may write their rows."""

    def run(self, rules: Sequence[Rule], value: Any) -> Any:
        apply = partial(self._traced, self.usage) if self.usage else self._apply
        for rule in rules:
            given = rule.site.pick(value)
            changed = apply(rule, given)
            if changed is not given:
                value = with_tensor(value, changed, rule.site.layout.member)
        edited = any(isinstance(rule, EditRule) for rule in rules)
        if edited and self.call.with_grad and in_checkpoint():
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
        aligned = call.tokens(site, x, not square or self.batch_first())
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
        return Firing(rule.scope, call, site, tokens, aligned is not None, index)
