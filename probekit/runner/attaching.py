"""From the functions that plugins write, which take a `Context`, to the manager's rules."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from probekit.adapters import lookup
from probekit.ground.changes import Undo, assign
from probekit.ground.errors import InputError
from probekit.ground.options import as_tuple
from probekit.ground.randomness import generator
from probekit.hooks.call import Prefix
from probekit.hooks.context import Context
from probekit.hooks.firing import Firing
from probekit.hooks.rules import EditRule, Rule, is_tokenwise, require_heads
from probekit.hooks.scope import Scope, Standing
from probekit.hooks.tracking import Arguments
from probekit.internals import in_checkpoint
from probekit.runner.runner import Runner
from probekit.tokens.positions import ALL, Position, as_positions


class ScopeHooks:
    """All of `pk.Hooks` but its `model`, which lies a layer above."""

    def __init__(self, runner: Runner, scope: Scope) -> None:
        self._runner, self._manager, self._scope = runner, runner.manager, scope
        self.name = scope.name
        """The intervention's id."""
        self.built = scope.built
        """What the intervention's `build` returned."""
        self.seed = scope.seed
        """The cell's seed."""
        self.stage = scope.stage
        """The name of the stage; empty outside a recipe."""
        self.training = scope.write is not None
        """Whether a `train` stage has attached it. There an `overwrite` is for good."""

    @property
    def structural(self) -> bool:
        """It stays on in `model.unedited()`, as an intervention that owns a module does. Setting it
        to True declares it part of the model, which the baseline of a probe keeps too."""
        return self._scope.structural

    @structural.setter
    def structural(self, is_part: bool) -> None:
        self._scope.standing = Standing.PART if is_part else Standing.CHANGE

    def generator(self) -> torch.Generator:
        """A generator of the seed and the intervention's id: the same in every stage and fork."""
        return generator(self.seed, "attach", self.name)

    def edit(
        self,
        site: str | Sequence[str],
        function: Callable[[Tensor, Context], Tensor],
        positions: Position | Sequence[Position] = ALL,
        heads: int | Sequence[int] | None = None,
        copies: bool = True,
    ) -> None:
        """Replace a site's tensor with `function(x, context)`, at every call of its module.

        `function` gets a copy of the whole tensor; only the chosen positions and heads are kept.
        Without `copies` it gets the model's own, must not write into it, and must not keep its result.
        """
        runner, chosen, of_heads = self._runner, as_positions(positions), as_tuple(heads)
        for reached in runner.find_sites(site):
            if heads is not None:
                require_heads(reached)
            name = cache(partial(lookup.common_name, runner.adapter, runner.added.modules, reached))
            edit = partial(_edited, function, name)
            rule = EditRule(self._scope, reached, edit, True, chosen, of_heads, copies)
            rule.tokenwise = is_tokenwise(function)
            self._manager.add(rule)

    def edited(self, sites: str | Sequence[str]) -> list[str]:
        """Those of the sites that an intervention of this cell edits at present."""
        reached = self._runner.find_sites(sites)
        return [site.name for site in reached if self._manager.edits(site, self._scope.rows)]

    def observe(
        self,
        site: str | Sequence[str],
        function: Callable[[Tensor, Context], object],
        replayed: bool = False,
    ) -> None:
        """Show `function` a site's tensor after all edits. What an edit needs of it belongs in
        `context.state`, and anything else that it keeps must be a copy.

        If `replayed`, it is shown the tensor again when gradient checkpointing recomputes.
        """

        def show(x: Tensor, firing: Firing) -> None:
            with nullcontext() if replayed else _outside_checkpoint(firing):
                function(x, Context(firing))

        for reached in self._runner.find_sites(site):
            self._manager.add(Rule(self._scope, reached, show, replayed))

    def edit_inputs(self, function: Callable[[dict[str, Any], Context], dict[str, Any]]) -> None:
        """Replace the arguments of each call of the model, which `function` gets by name."""

        def edited(named: Arguments, firing: Firing) -> Arguments:
            changed = function(named, Context(firing))
            if not isinstance(changed, dict):
                raise InputError(
                    f"{self.name} must return the model's arguments as a dict, not "
                    f"{type(changed).__name__}."
                )
            return changed

        self._scope.require_alone()
        self._manager.edit_inputs(self._scope, edited)

    def prepend(self, prefix: Prefix) -> None:
        """Put a prefix before every prompt. Positions and logits still refer to the prompt."""
        self._scope.require_alone()
        self._manager.require_open(self._scope)
        if self._manager.prefix():
            raise InputError(f"{self.name} cannot add a prefix: the model already has one.")
        self._scope.prefix = prefix
        self._manager.change(self._scope, self._manager.calls.refuse_unseen_calls)

    def freeze(self, parameters: str | Iterable[str | nn.Parameter]) -> None:
        """Take the gradient from parameters, given as patterns or as themselves, so that an
        optimizer skips them. Tied parameters are one parameter, and freeze together."""
        self._scope.require_alone()
        for given in [parameters] if isinstance(parameters, str) else parameters:
            named = self._runner.find_parameters(given) if isinstance(given, str) else {"": given}
            for parameter in named.values():
                self.set(parameter, "requires_grad", False, lifts=False)
                self.set(parameter, "grad", None, lifts=False)

    def overwrite(self, tensor: Tensor, value: Tensor) -> None:
        """Give a parameter or buffer another value, for the block or, in `training`, for good."""
        self._scope.require_alone()
        if self._scope.write:
            return self._scope.write(tensor, value)
        held = [value.detach().to(tensor).expand_as(tensor).clone()]

        def swap() -> Undo:
            tensor.data, held[0] = held[0], tensor.data
            return swap

        self.change(swap)

    def set(self, target: object, name: str, value: object, lifts: bool = True) -> None:
        """Set an attribute of any object. `lifts` is as in `change`."""
        self.change(lambda: assign(target, name, value), lifts)

    def change(self, do: Callable[[], Undo], lifts: bool = True) -> None:
        """Any other reversible change: `do` makes it and returns the function that undoes it.

        Without `lifts` it stays in place also where the model runs unedited.
        """
        self._scope.require_alone()
        self._manager.change(self._scope, do, lifts)


def _outside_checkpoint(firing: Firing) -> AbstractContextManager[object]:
    """What an observer computes is not recomputed, so it saves its own tensors for the backward
    pass. They are copies, because torch does not notice a later change to what a hook has saved."""
    if not (firing.with_grad and in_checkpoint()):
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x)


def _edited(
    function: Callable[[Tensor, Context], Tensor],
    site_name: Callable[[], str],
    x: Tensor,
    firing: Firing,
) -> Tensor:
    context, built = Context(firing, site_name), firing.scope.built
    first = next(built.parameters(), None) if isinstance(built, nn.Module) else None
    if first is None or first.dtype.itemsize != 2:
        return function(x, context)
    # A plugin may well hand its module float32, and the module has followed the model to 16 bits.
    with torch.autocast(x.device.type, first.dtype, cache_enabled=False):
        return function(x, context)
