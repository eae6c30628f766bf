"""The hook manager: it opens and closes scopes, and keeps one tap for each tensor that they reach.

At a tap, edits run in the order attached, and observers after them. Of those, the ones that feed an
edit come last, so that a gradient's leaf lies on the path through them.
"""

from bisect import insort
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from probekit.ground.changes import Changes, Hook, Undo
from probekit.ground.errors import InputError
from probekit.ground.interrupts import restoring, uninterrupted
from probekit.hooks.call import Call, Prefix
from probekit.hooks.firing import Firing
from probekit.hooks.handover import Handover
from probekit.hooks.rules import Dispatch, EditRule, Rule
from probekit.hooks.scope import Scope
from probekit.hooks.tracking import Arguments, CallTracker, Convention, Locate
from probekit.hooks.usage import Usage
from probekit.internals import compiler_is_loaded, in_backward
from probekit.tokens.containers import tensors_in
from probekit.tokens.positions import ALL
from probekit.tokens.sites import DEPTH, Site, Tap

InputEdit = Callable[[Arguments, Firing], Arguments]


def _turn(rule: Rule) -> tuple[bool, bool]:
    return not isinstance(rule, EditRule), rule.replayed


def _is_met_by_all(rule: Rule) -> bool:
    """Whether it is an edit whose tap every rank reaches equally often, unlike one of an expert."""
    return isinstance(rule, EditRule) and (rule.site.known or tuple(rule.positions) != ALL)


class Manager:
    def __init__(self, convention: Convention, locate: Locate) -> None:
        self.calls, self._locate = CallTracker(convention, locate), locate
        self.compiled: list[nn.Module] = []
        """Modules that the trainer compiled, having no site inside."""
        self._convention, self._changes = convention, Changes()
        self._scopes: dict[Scope, list[InputEdit]] = {}
        self._taps: dict[Tap, tuple[list[Rule], Undo]] = {}
        self._lifted: frozenset[Scope] = frozenset()
        self._depth = 0
        self._in_step = False
        """Whether other ranks take part in the call that is under way."""
        self._handover = Handover()
        self._watch, self._tracing = ExitStack(), ExitStack()
        self._usage: Usage | None = None
        self._heeded: set[Hashable] = set()
        """Tensors that the model is known to use, so that no call is traced for them again."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Manager, (self._convention, self._locate)  # a copy of the model has nothing attached

    @restoring
    def opened(self, scope: Scope | None = None) -> Iterator[Scope]:
        """Closing a scope undoes what was added to it, and leaves other scopes alone."""
        scope = scope or Scope()
        scope.depth = self._depth
        first, self._scopes[scope] = not self._scopes, []
        try:
            if first:
                self._watch_calls()
            yield scope
        finally:
            self._close(scope)

    @restoring
    def observing(
        self, sites: Iterable[Site], function: Callable[[Tensor, Firing], Any]
    ) -> Iterator[Scope]:
        """A scope that starts with an observer at each site."""
        with self.opened() as scope:
            for site in sites:
                self.add(Rule(scope, site, function))
            yield scope

    @uninterrupted
    def add(self, rule: Rule) -> None:
        site, scope, edits = rule.site, rule.scope, isinstance(rule, EditRule)
        self.require_open(scope)
        if any(site.module in list(module.modules())[1:] for module in self.compiled):
            raise InputError(f'"{site.name}" lies in a compiled module. Take it out of `compile`.')
        rules: list[Rule] = []
        visit = self._convention.gathering(site, partial(self._visit, rules))  # it may refuse
        for preparation in self._convention.preparations(site, edits):
            self._changes.add(scope, preparation, lifts=False)
        scope.sites.append(site)
        scope.fires.setdefault(site.name, 0)
        scope.edits |= edits
        if site.tap not in self._taps:
            self._taps[site.tap] = rules, site.tap.install(visit)
        insort(self._taps[site.tap][0], rule, key=_turn)

    def edit_inputs(self, scope: Scope, edit: InputEdit) -> None:
        self.require_open(scope)
        self._scopes[scope].append(edit)

    def change(self, scope: Scope, do: Callable[[], Undo], lifts: bool = True) -> None:
        self.require_open(scope)
        self._changes.add(scope, do, lifts)

    def require_open(self, scope: Scope) -> None:
        """What is added to a closed scope would never be undone."""
        if scope not in self._scopes:
            raise InputError(f"The block of {scope.name} has ended, so its hooks cannot be used.")

    @restoring
    def suspended(self, stays: Callable[[Scope], bool]) -> Iterator[None]:
        """Run the model without the open scopes but those that stay, even from inside an edit."""
        apart = nullcontext() if self.calls.entered is None else self._convention.ranks.apart()
        saved = self._lifted, self._usage, self._tracing
        self._lifted |= {scope for scope in self._scopes if not stays(scope)}
        self._usage, self._tracing = None, ExitStack()
        self._depth += 1
        outer = DEPTH.set(DEPTH.get() + 1)
        try:
            with apart, self.calls.aside(), self._changes.lifted(self._lifted):
                yield
        finally:
            DEPTH.reset(outer)
            self._tracing.close()
            self._depth -= 1
            self._lifted, self._usage, self._tracing = saved

    def scopes(self) -> list[Scope]:
        """Those that act now."""
        return [scope for scope in self._scopes if scope not in self._lifted]

    def sites(self) -> list[Site]:
        return [site for scope in self.scopes() for site in scope.sites]

    def rules(self) -> list[Rule]:
        """Those that act now."""
        return [r for rules, _ in self._taps.values() for r in rules if r.scope not in self._lifted]

    def edits(self, site: Site, rows: slice | None = None) -> bool:
        """Whether an edit acts now at the site's tap, on `rows` of a shared batch."""
        rules = self._taps[site.tap][0] if site.tap in self._taps else []
        acting = (r.scope for r in rules if isinstance(r, EditRule) and r.scope not in self._lifted)
        return any(scope.rows in (None, rows) for scope in acting)

    @property
    def reads_inputs(self) -> bool:
        """Whether an intervention is shown the arguments of each call."""
        return any(scope.prefix or self._scopes[scope] for scope in self.scopes())

    def prefix(self) -> Prefix | None:
        return next((scope.prefix for scope in self.scopes() if scope.prefix), None)

    def revisit(self, tensor: Tensor | None) -> None:
        """Have the backward pass through `tensor` bring back this call, for recomputation."""
        call = self.calls.call
        if call is None or tensor is None or tensor.grad_fn is None:
            return
        scopes = self._interventions()

        def restore(_: Tensor) -> None:
            if call.recomputes and any(scope not in self._scopes for scope in scopes):
                raise InputError(
                    "Gradient checkpointing would recompute this pass without its interventions. "
                    "Call backward() inside the `with model.intervene(...)` block."
                )
            self.calls.call = call if call.recomputes else None

        tensor.register_hook(restore)

    def _interventions(self) -> list[Scope]:
        return [scope for scope in self.scopes() if scope.intervenes]

    def _close(self, scope: Scope) -> None:
        del self._scopes[scope]
        for tap in {site.tap for site in scope.sites} & self._taps.keys():
            rules, undo = self._taps[tap]
            rules[:] = [rule for rule in rules if rule.scope is not scope]
            if not rules:
                del self._taps[tap]
                undo()
        self._changes.remove(scope)
        if scope.edits or not self._scopes:
            self._tracing.close()  # after Ctrl-C, torch calls no hook at the end of a pass
        if not self._scopes:
            self._watch.close()
            self.calls.reset()
            self._handover = Handover()

    def _watch_calls(self) -> None:
        self._watch.callback(self._convention.ranks.watch())
        for module in self._convention.entries():
            self._watch.push(module.register_forward_pre_hook(Hook(self._enter), with_kwargs=True))
            self._watch.push(module.register_forward_hook(Hook(self._leave), always_call=True))
        self._watch.callback(self._convention.follow())
        if compiler_is_loaded() and not self.compiled:
            # Compiled code ignores hooks that were added after it was traced.
            self._watch.push(torch.compiler.set_stance("force_eager"))

    def _enter(self, module: nn.Module, args: Any, kwargs: Arguments) -> Any:
        prefix = self.prefix()
        if (call := self.calls.begin(module, args, kwargs, prefix)) is None:
            return None
        scopes, changed = self.scopes(), None
        if not self._depth:
            self._in_step = self._convention.ranks.in_step
        for scope in scopes:
            if scope.depth == self._depth:
                scope.passes += 1
        self._handover.begin(call, self._interventions(), args, kwargs)
        edits = [(scope, edit) for scope in scopes for edit in self._scopes[scope]]
        if edits or prefix:
            named = self._convention.name_arguments(module, args, kwargs)
            for scope, edit in edits:
                main, site = call.streams.get("main"), Site("", Tap(module))
                named = edit(dict(named), Firing(scope, call, site, main, main is not None))
                self.calls.reread(named, prefix)
            if prefix:
                named = self.calls.prepend(named, prefix)
            changed = (), named
        self._trace((changed or (args, kwargs), call.tensors))
        return changed

    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        if module is not self.calls.entered:
            return None
        if self._usage and output is not None:
            self._conclude(self._usage, output)
        self._tracing.close()
        call = self.calls.call or Call()
        if output is not None:
            output = self.calls.without_prefix(output)
        if call.with_grad:
            for tensor in tensors_in(output):  # a trainer may make its loss of any
                self.revisit(tensor)
        self._handover.end(call, self._interventions(), output)
        self.calls.end()
        return output

    def _visit(self, rules: list[Rule], value: Any) -> Any:
        replaying = in_backward()
        acting = [r for r in rules if r.scope not in self._lifted and (r.replayed or not replaying)]
        call, batch_first = self.calls.current(replaying), self._convention.batch_first
        dispatch = Dispatch(call, replaying, self._depth, batch_first, self._usage)
        if self._in_step and not replaying and any(map(_is_met_by_all, acting)):
            with self._convention.ranks.together():  # an edit may run the model on some ranks only
                return dispatch.run(acting, value)
        return dispatch.run(acting, value)

    def _doubtful(self) -> list[Rule]:
        """The edits of tensors that the model may ignore."""
        return [
            rule
            for rules, _ in self._taps.values()
            for rule in rules
            if not rule.site.known and isinstance(rule, EditRule)
            if rule.site.tensor not in self._heeded and rule.scope.depth == self._depth
        ]

    @uninterrupted
    def _trace(self, arguments: Any) -> None:
        self._tracing.close()
        if self.compiled or not (doubtful := self._doubtful()):
            return
        if not self._convention.traceable():
            return self._heeded.update(rule.site.tensor for rule in doubtful)
        given = chain(tensors_in(arguments), self._convention.root.buffers())
        self._usage = self._tracing.enter_context(Usage(given))
        self._tracing.callback(setattr, self, "_usage", None)

    def _conclude(self, usage: Usage, output: Any) -> None:
        usage.finish(output)
        for rule in self._doubtful():
            tensor, ignored = rule.site.tensor, rule.scope.ignored
            if tensor in usage.used or (tensor in usage.unclear and rule.site.name not in ignored):
                ignored[rule.site.name] = False
                self._heeded.add(tensor)
            elif tensor in usage.edited:
                ignored[rule.site.name] = True
