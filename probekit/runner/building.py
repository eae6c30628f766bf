"""An intervention made ready for one model, and the scope in which it is attached."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from probekit.adapters.ranks.shards import in_process_group
from probekit.data.data import Data
from probekit.ground.contents import contents
from probekit.ground.digests import digest
from probekit.ground.errors import InputError
from probekit.ground.interrupts import interruptibly
from probekit.ground.options import describe, with_defaults
from probekit.ground.randomness import generator, seeded
from probekit.hooks.scope import Scope, Standing
from probekit.runner import donors, ranks
from probekit.runner.added import Option, Origin
from probekit.runner.runner import Runner

SCHEDULE = ("after_passes", "after_steps", "until_passes", "until_steps")
NOT_BUILT_FROM = ("id", "enabled", "during", *SCHEDULE)
SITE_OPTIONS = ("site", "sites")


class Attachable(Protocol):
    """A `pk.Intervention`, as the layers below it know one."""

    id: str | None
    enabled: bool
    during: tuple[str, ...] | None

    @property
    def use(self) -> str: ...

    def build(self, model: Any, data: Data, generator: torch.Generator) -> Any: ...

    def attach(self, hooks: Any) -> None: ...


def with_sites(plugin: Any, model: Any, seed: int) -> Any:
    """With names in the place of a `site` such as `{from: score.attribution, top: 10}`, which is a
    `BestParts` of a layer above. The plugin itself if it has none."""
    options = {key: vars(plugin).get(key) for key in SITE_OPTIONS}
    picks: dict[str, Any] = {key: o for key, o in options.items() if hasattr(o, "site_names")}
    if not picks:
        return plugin
    return plugin.model_copy(update={key: o.site_names(model, seed) for key, o in picks.items()})


def builds(item: Attachable) -> bool:
    """Whether it has a `build` other than the base class's."""
    return sum("build" in vars(cls) for cls in type(item).__mro__) > 1


def scheduled(item: Attachable) -> bool:
    return any(getattr(item, name) is not None for name in SCHEDULE)


def supplied(runner: Runner, item: Any) -> Any:
    """A copy, with what the model and the modules added to it supply for options left unsaid."""
    defaults: dict[str, Any] = {}
    for module in (runner.adapter.root, *runner.added.modules.values()):
        defaults |= getattr(module, "probekit_defaults", {}).get(item.use, {})
    return with_defaults(item, defaults)


def knobs_of(item: Attachable) -> tuple[str, ...]:
    """From the class, since a plugin may have an option of that name."""
    return getattr(type(item), "knobs", ())


def build(runner: Runner, model: Any, item: Any, name: str, data: Data, seed: int) -> Any:
    """Run `build` without the knobs, so that what it makes cannot depend on them."""
    knobs = knobs_of(item)
    builder = item.model_copy() if knobs else item
    for knob in knobs:
        del vars(builder)[knob]
    together = runner.adapter.ranks.together()
    try:
        with runner.unedited(), together, runner.evaluating(), seeded(seed, "build", name):
            built = interruptibly(builder.build, model, data, generator(seed, "build", name))
    except AttributeError as error:
        if error.name not in knobs or not isinstance(error.obj, type(item)):
            raise
        raise InputError(
            f"The `build` of {name} reads `{error.name}`, which the plugin lists in `knobs`. "
            "Read a knob only in `edit` or `attach`, or take it off that list."
        ) from error
    if isinstance(built, nn.Module):
        runner.added.adopt(name, built)
    return built


def origin_of(item: Any, data: Data, seed: int) -> Origin:
    def identity(value: Any) -> object:
        return str(value) if isinstance(value, Path) else id(value)

    def outline(value: Any) -> object:
        return list(value.shape) if hasattr(value, "shape") else identity(value)

    ignored = {*NOT_BUILT_FROM, *knobs_of(item)}
    bare = item.model_copy(update=dict.fromkeys(ignored))
    held = partial(contents, other=lambda _: None)
    ways = [describe(bare, leaf) for leaf in (outline, identity, held)]
    options = {key: Option(*(way[key] for way in ways)) for key in ways[0] if key not in ignored}
    code = hash(getattr(type(item).build, "__code__", None))
    whole = digest(ways[-1], code, item.fingerprint())
    knobs = contents([getattr(item, knob) for knob in knobs_of(item)])
    return Origin(item, options, knobs, seed, whole, data.digest if data.splits else None)


def trained_origin(runner: Runner, item: Any, name: str, beside: Collection[str]) -> Origin | None:
    """See `Added.trained_for`."""
    if not builds(item) or not runner.added.modules:
        return None
    origin = cache(partial(origin_of, supplied(runner, item), Data({}), 0))
    return runner.added.trained_for(name, origin, beside)


@dataclass(frozen=True, eq=False)
class BuiltIntervention:
    name: str
    item: Any
    built: Any
    """What its `build` returned."""
    seed: int
    fill: Callable[[Scope], None]
    """Its `attach`."""
    notes: Sequence[str] = ()
    """What was noted while a run built it."""

    @property
    def adds_module(self) -> bool:
        return isinstance(self.built, nn.Module)

    def attach(self, runner: Runner, stack: ExitStack, **fields: Any) -> Scope:
        """`fields` are those of the scope that the stage decides: `stage`, `rows` and `write`."""
        scope = intervention_scope(runner, self.name, self.built, self.seed, **fields)

        def fill(within: ExitStack) -> None:
            interruptibly(self.fill, within.enter_context(runner.manager.opened(scope)))

        if in_process_group() and not runner.adapter.ranks.is_apart:
            stack.enter_context(ranks.kept_equal(runner.adapter, self.built, fill))
        else:
            fill(stack)
        return scope


def intervention_scope(runner: Runner, name: str, built: Any, seed: int, **fields: Any) -> Scope:
    scope = Scope(name, built, seed, intervenes=True, donor=partial(donors.donor, runner), **fields)
    if isinstance(built, nn.Module):
        scope.standing = Standing.ADDITION
    return scope


def require_effect(scope: Scope) -> None:
    """At the end of a user's block. One in which the model never ran is let pass."""
    if scope.passes:
        require_fired(scope.name, scope.counts())
    scope.require_heeded()


def require_fired(name: str, fires: Mapping[str, int]) -> None:
    """An intervention that did nothing must not pass for one that had no effect."""
    if silent := [site for site, count in fires.items() if site and not count]:
        raise InputError(
            f'{name} never fired at "{silent[0]}": the model did not call that module, or no '
            "token was at the chosen positions. `probekit sites MODEL` lists the sites that fire."
        )


def name_all(items: Sequence[tuple[str | None, str]], taken: Sequence[str] = ()) -> list[str]:
    """Ids for (stated id, plugin name) pairs: the stated one, else the plugin's, then `_2`, `_3`."""
    stated = [name for name, _ in items if name]
    if repeated := [name for name in stated if stated.count(name) > 1]:
        raise InputError(f'Two interventions have the id "{repeated[0]}".')
    names: list[str] = []
    for name, use in items:
        used = {*names, *stated, *taken}
        options = (use if n == 1 else f"{use}_{n}" for n in range(1, len(used) + 2))
        names.append(name or next(option for option in options if option not in used))
    return names
