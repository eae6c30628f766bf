"""From the functions that plugins write, which take a `Context`, to the manager's rules."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from probekit.adapters import lookup
from probekit.ground.errors import InputError
from probekit.hooks.context import Context
from probekit.hooks.firing import Firing
from probekit.hooks.rules import EditRule, Rule, require_heads
from probekit.hooks.scope import Scope
from probekit.hooks.tracking import Arguments
from probekit.runner.runner import Runner
from probekit.tokens.positions import Position
from probekit.tokens.sites import Site


def edit(
    runner: Runner,
    scope: Scope,
    names: str | Sequence[str],
    function: Callable[[Tensor, Context], Tensor],
    positions: Sequence[Position],
    heads: Sequence[int] | None,
    copies: bool,
) -> None:
    def edited(common_name: Callable[[], str], x: Tensor, firing: Firing) -> Tensor:
        context = Context(firing, common_name)
        if (dtype := _narrow_dtype(scope.built)) is None:
            return function(x, context)
        # A plugin may well hand its module float32, and the module has followed the model.
        with torch.autocast(x.device.type, dtype, cache_enabled=False):
            return function(x, context)

    for site in runner.find_sites(names):
        if heads is not None:
            require_heads(site)
        name = cache(partial(lookup.common_name, runner.adapter, runner.added.modules, site))
        rule = EditRule(scope, site, partial(edited, name), True, positions, heads, copies)
        runner.manager.add(rule)


def observe(
    runner: Runner,
    scope: Scope,
    sites: Sequence[Site],
    function: Callable[[Tensor, Context], object],
    replayed: bool = False,
) -> None:
    def show(x: Tensor, firing: Firing) -> None:
        function(x, Context(firing))

    for site in sites:
        runner.manager.add(Rule(scope, site, show, replayed))


def edit_inputs(
    runner: Runner, scope: Scope, function: Callable[[Arguments, Context], Arguments]
) -> None:
    def edited(named: Arguments, firing: Firing) -> Arguments:
        if not isinstance(changed := function(named, Context(firing)), dict):
            raise InputError(
                f"{scope.name} must return the model's arguments as a dict, not "
                f"{type(changed).__name__}."
            )
        return changed

    scope.require_alone()
    runner.manager.edit_inputs(scope, edited)


def _narrow_dtype(built: Any) -> torch.dtype | None:
    first = next(built.parameters(), None) if isinstance(built, nn.Module) else None
    narrow = first is not None and first.dtype in (torch.bfloat16, torch.float16)
    return first.dtype if first is not None and narrow else None
