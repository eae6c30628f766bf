"""From the functions that plugins write, which take a `Context`, to the manager's rules."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from probekit.adapters import lookup
from probekit.adapters.ranks.tensor_parallel import is_split
from probekit.ground.changes import Undo, assign
from probekit.ground.errors import InputError
from probekit.ground.options import as_places
from probekit.ground.randomness import generator
from probekit.hooks.call import Prefix
from probekit.hooks.context import Context
from probekit.hooks.firing import Firing
from probekit.hooks.rules import EditRule, Rule, is_tokenwise, require_heads
from probekit.hooks.scope import Scope, Standing, WeightForm
from probekit.hooks.tracking import Arguments
from probekit.internals import in_checkpoint
from probekit.runner.runner import Runner
from probekit.tokens.overlapping import each_entry_once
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
        runner, chosen, of_heads = self._runner, as_positions(positions), as_places(heads)
        for reached in each_entry_once(runner.find_sites(site, heads is not None)):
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
        self._scope.changes += 1

    def prepend(self, prefix: Prefix) -> None:
        """Put a prefix before every prompt. Positions and logits still refer to the prompt."""
        self._scope.require_alone()
        self._manager.require_open(self._scope)
        if self._manager.prefix():
            raise InputError(f"{self.name} cannot add a prefix: the model already has one.")
        if prefix.cache and is_split(self._runner.adapter.root):
            raise InputError(
                f"{self.name} cannot add keys and values under tensor parallelism, where each rank "
                "has its own heads. Use soft tokens, or spread the model with `device_map`."
            )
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
        self._scope.overwrites += 1
        ranks = self._runner.adapter.ranks
        if (shard := ranks.shard_of(tensor)) is not None:
            keep, swap_shards = ranks.overwriting(shard, value)
            self.change(keep, lifts=False)
            return self.change(swap_shards)
        held = [value.detach().to(tensor).expand_as(tensor).clone()]

        def swap() -> Undo:
            tensor.data, held[0] = held[0], tensor.data
            return swap

        self.change(swap)

    def set(self, target: object, name: str, value: object, lifts: bool = True) -> None:
        """Set an attribute of any object. `lifts` is as in `change`."""
        ranks = self._runner.adapter.ranks
        if isinstance(target, Tensor) and name == "data" and ranks.shard_of(target) is not None:
            raise InputError(
                f"{self.name} sets the `data` of a weight that is sharded over ranks, which would "
                "not reach the model. Use `hooks.overwrite`."
            )
        self.change(lambda: assign(target, name, value), lifts)

    def change(self, do: Callable[[], Undo], lifts: bool = True) -> None:
        """Any other reversible change: `do` makes it and returns the function that undoes it.

        Without `lifts` it stays in place also where the model runs unedited.
        """
        self._scope.require_alone()
        self._manager.change(self._scope, do, lifts)
        if lifts:
            self._scope.changes += 1

    def as_weights(self, form: WeightForm | None = None) -> None:
        """Say that all this intervention does equals a change of weights, so that it can be exported.

        `form` gets the `state_dict` of `traits.root`, and returns the entries that are to change. Leave
        it out if the `state_dict` shows the change already.
        """
        self._scope.as_weights, self._scope.weight_form = True, form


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
    context, built, given = Context(firing, site_name), firing.scope.built, x
    first = next(built.parameters(), None) if isinstance(built, nn.Module) else None
    if first is not None and first.device != x.device:
        context, given = _OnDevice(firing, site_name, first.device), x.to(first.device)
    if first is None or first.dtype.itemsize != 2:
        edited = function(given, context)
    else:  # a plugin may well hand its module float32, and that has followed the model to 16 bits
        with torch.autocast(first.device.type, first.dtype, cache_enabled=False):
            edited = function(given, context)
    return edited.to(x.device) if isinstance(edited, Tensor) else edited


class _OnDevice(Context):
    """For an edit that runs where its added module is, while `device_map` has its site elsewhere."""

    def __init__(self, firing: Firing, site_name: Callable[[], str], device: torch.device) -> None:
        super().__init__(firing, site_name)
        self._device = device

    def donor(self, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
        values, lengths = super().donor(*args, **options)
        return values.to(self._device), lengths

    def donor_at(self, *args: Any, **options: Any) -> Tensor:
        return super().donor_at(*args, **options).to(self._device)
