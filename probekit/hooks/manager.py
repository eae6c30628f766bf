"""The hook manager: one torch hook for each tapped tensor, shared by every scope.

A hook on the model itself opens a `Frame` for each call, so edits know the tokens also when the
user calls their own module. At a site, edits run in the order attached, and observers after them.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn

from probekit.errors import InputError
from probekit.hooks import taps
from probekit.hooks.changes import Changes, Undo
from probekit.hooks.context import Context
from probekit.hooks.frame import Frame
from probekit.hooks.positions import Tokens
from probekit.hooks.rules import Rule, Unshareable
from probekit.hooks.scope import Hooks, Prefix
from probekit.hooks.sites import Site

if TYPE_CHECKING:
    from probekit.models.adapter import Adapter


class Host(Protocol):
    """What the manager asks of the wrapped model."""

    adapter: "Adapter"

    def find_sites(self, names: str | Sequence[str]) -> list[Site]: ...

    def find_parameters(self, patterns: str | Sequence[str]) -> dict[str, nn.Parameter]: ...

    def _donor(
        self, frame: Frame, site: Site, inputs: Sequence[Any] | Tensor
    ) -> tuple[list[Tensor], dict[str, Tokens]]: ...


class Manager:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.changes = Changes()
        self.frame: Frame | None = None
        self.announced: Frame | None = None
        """Set by callers that know more than the arguments of the call would show."""
        self.step: int | None = None
        """Set by the trainer. Without it, calls in training mode are counted."""
        self.compiled: list[nn.Module] = []
        """Modules that the trainer compiled, having no site inside."""
        self._scopes: list[Hooks] = []
        self._rules: dict[tuple[nn.Module, str], list[Rule]] = {}
        self._taps: dict[tuple[nn.Module, str], Undo] = {}
        self._watch = ExitStack()
        self._entered: nn.Module | None = None
        self._previous: Frame | None = None
        self._level = self._steps = 0

    def open(self, hooks: Hooks) -> None:
        if not self._scopes:
            self._watch_calls()
        hooks._level = self._level
        self._scopes.append(hooks)

    def add(self, rule: Rule) -> None:
        site = rule.site
        if any(site.module in list(module.modules())[1:] for module in self.compiled):
            raise InputError(f'"{site.name}" lies in a compiled module. Take it out of `compile`.')
        if site.side == "softmax":
            self.changes.add(rule.hooks, self.host.adapter.eager_attention, lifts=False)
        if site.pattern and rule.edits:
            self.changes.add(rule.hooks, self.host.adapter.editable_attention, lifts=False)
        key = site.module, site.side
        if key not in self._rules:
            self._rules[key] = []
            self._taps[key] = taps.install(site, partial(self._visit, self._rules[key]))
        self._rules[key].append(rule)

    def close(self, hooks: Hooks) -> None:
        self._scopes.remove(hooks)
        for key in {(rule.site.module, rule.site.side) for rule in hooks._rules} & set(self._rules):
            self._rules[key][:] = [rule for rule in self._rules[key] if rule.hooks is not hooks]
            if not self._rules[key]:
                del self._rules[key]
                self._taps.pop(key)()
        self.changes.remove(hooks)
        if not self._scopes:
            self._watch.close()
            self.frame = self._previous = self._entered = None
            self._steps = 0

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Run the model as if no intervention were attached, even from inside an edit."""
        saved = self.frame, self.announced, self._entered, self._previous
        self.frame = self.announced = self._entered = self._previous = None
        self._level += 1
        try:
            with self.changes.lifted():
                yield
        finally:
            self._level -= 1
            self.frame, self.announced, self._entered, self._previous = saved

    @property
    def counting(self) -> bool:
        return not self._level and not _in_backward()

    def scopes(self) -> list[Hooks]:
        return [hooks for hooks in self._scopes if self._acts(hooks)]

    def sites(self) -> list[Site]:
        return [rule.site for hooks in self.scopes() for rule in hooks._rules]

    def prefix(self) -> Prefix | None:
        return next((hooks._prefix for hooks in self.scopes() if hooks._prefix), None)

    def revisit(self, tensor: Tensor | None) -> None:
        """Have the backward pass through `tensor` bring back this call's frame, for recomputation."""
        frame, scopes = self.frame, [hooks for hooks in self.scopes() if hooks.name != "capture"]
        if frame is None or tensor is None or tensor.grad_fn is None:
            return

        def restore(_: Tensor) -> None:
            if frame.recomputes and any(hooks not in self._scopes for hooks in scopes):
                raise InputError(
                    "Gradient checkpointing would recompute this pass without its interventions. "
                    "Call backward() inside the `with model.intervene(...)` block."
                )
            self.frame = frame if frame.recomputes else None

        tensor.register_hook(restore)

    def _acts(self, hooks: Hooks) -> bool:
        return hooks.structural or hooks._level == self._level

    def _watch_calls(self) -> None:
        for module in self.host.adapter.entries():
            before = module.register_forward_pre_hook(self._enter, with_kwargs=True)
            after = module.register_forward_hook(self._leave, always_call=True)
            self._watch.callback(before.remove)
            self._watch.callback(after.remove)
        if "torch._dynamo" in sys.modules and not self.compiled:
            # Compiled code ignores hooks that were added after it was traced.
            self._watch.push(torch.compiler.set_stance("force_eager"))

    def _enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        adapter = self.host.adapter
        if module is not adapter.root and self._entered is not None:
            return None
        self._entered, scopes, prefix = module, self.scopes(), self.prefix()
        for hooks in scopes:
            hooks._passes += not self._level
        self._steps += module.training and torch.is_grad_enabled()
        counted = self._steps if module.training else 0
        read: Callable[..., dict[str, Tokens]] = partial(
            adapter.read_call, module, previous=self._previous, prefix=prefix
        )
        known = self.announced or Frame(read(args, kwargs))
        first = taps.first_tensor((args, kwargs))
        self.frame = frame = replace(
            known,
            streams=dict(known.streams),
            rows=len(first) if first is not None and first.ndim else None,
            step=counted if self.step is None else self.step,
            calls=Counter(),
            with_grad=torch.is_grad_enabled(),
        )
        for tokens in frame.streams.values():
            frame.rows = len(tokens.mask)
        edits = [(hooks, edit) for hooks in scopes for edit in hooks._input_edits]
        if not edits and not prefix:
            return None
        named = adapter.name_arguments(module, args, kwargs)
        for hooks, edit in edits:
            main = frame.streams.get("main")
            named = edit(dict(named), Context(hooks, frame, None, main, main is not None))
            frame.streams = _after_edit(frame.streams, read((), named))
        if prefix:
            named, frame.streams["main"] = adapter.prepend(named, prefix, frame.streams["main"])
        return (), named

    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        frame = self.frame
        if module is not self._entered or frame is None:
            return None
        main = frame.streams.get("main")
        if output is not None and main and main.prefix:
            output = self.host.adapter.drop_prefix(output, main)
        if frame.with_grad:
            self.revisit(taps.first_tensor(output))
            if isinstance(output, dict):
                self.revisit(output.get("logits"))
        self._previous, self.frame, self._entered = frame, None, None
        return output

    def _visit(self, rules: list[Rule], given: Tensor) -> Tensor:
        replaying = _in_backward()
        frame = self.frame if self.frame and (self._entered or replaying) else Frame()
        x = given
        for rule in sorted(rules, key=lambda rule: not rule.edits):
            if not self._acts(rule.hooks) or (replaying and not rule.replayed):
                continue
            rows = rule.hooks._rows
            view = rule.site.view(x)
            context = self._context(rule, frame, view, replaying)
            if not rule.edits:
                rule.fired += not replaying
                rule.function(view if rows is None else view[rows], context)
            elif rows is None:
                edited = rule.apply(view, context)
                x = x if edited is view else edited.reshape(x.shape)
            else:
                x = x.clone() if x is given else x
                x[rows] = rule.apply(view[rows], context).reshape(x[rows].shape)
            if rule.edits and frame.with_grad and _checkpointed():
                frame.recomputes = True
        return x

    def _context(self, rule: Rule, frame: Frame, x: Tensor, replaying: bool) -> Context:
        site, rows = rule.site, rule.hooks._rows
        square = x.ndim > 1 and x.shape[0] == x.shape[1] and not site.known
        aligned = frame.tokens(site, x, not square or self.host.adapter.batch_first())
        tokens = aligned or frame.streams.get(site.stream)
        if rows is not None:
            if aligned is None:
                raise Unshareable(f'"{site.name}" is not laid out as [batch, position, ...].')
            tokens = aligned.rows(rows)
        if replaying and rule.draws and frame.calls[rule] > 1:
            raise InputError(
                f'A random edit cannot be repeated under gradient checkpointing at "{site.name}", '
                "whose module runs several times in a pass. Turn checkpointing off."
            )
        call = 0 if replaying else frame.calls[rule]
        frame.calls[rule] += not replaying
        return Context(rule.hooks, frame, site, tokens, aligned is not None, call)


def _after_edit(before: dict[str, Tokens], read: dict[str, Tokens]) -> dict[str, Tokens]:
    """Follow an edit of the inputs, keeping what the caller knew of prompts and cached tokens."""
    streams = read | before
    for name, new in read.items():
        old = streams[name]
        if old.width != new.width:
            streams[name] = new
        elif old.ids is not None and new.ids is not None:
            ids = torch.cat([old.ids[:, : old.past], new.ids[:, new.past :]], 1)
            streams[name] = replace(old, ids=ids)
    return streams


def _in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _checkpointed() -> bool:
    """Reentrant checkpointing turns gradients off, and the other kind intercepts saved tensors."""
    intercept = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return not torch.is_grad_enabled() or (
        intercept is not None and intercept[0].__module__ == "torch.utils.checkpoint"
    )
