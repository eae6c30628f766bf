"""From the names and patterns that users write to sites and parameters."""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

from torch import nn

from probekit.adapters.adapter import Adapter
from probekit.adapters.discovery.survey import ALL, OF_THE_STREAM
from probekit.adapters.taps import TAPS, Output
from probekit.adapters.wildcards import ends_wild, named_sites
from probekit.ground.errors import InputError, suggest
from probekit.ground.patterns import ADDED, WINDOW, covers, is_pattern, matches
from probekit.tokens.site_names import HEAD, UNITS, head_name, in_every_head, long_name
from probekit.tokens.sites import Layout, Site

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_SUFFIX = re.compile(r"(.+):(input|softmax|\d+)")
_LAST = re.compile(r"(.+)\.last\b(.*)")


def module_paths(adapter: Adapter, added: nn.Module) -> dict[str, nn.Module]:
    paths = dict(adapter.root.named_modules(remove_duplicate=False))
    paths |= added.named_modules(prefix="added", remove_duplicate=False)
    return {path: m for path, m in paths.items() if path and not isinstance(m, _CONTAINERS)}


def find_sites(
    adapter: Adapter, added: nn.Module, names: str | Sequence[str], heads_given: bool = False
) -> list[Site]:
    """Each tensor once, even if several names or patterns reach it. `heads_given` says that the
    caller chooses among the heads, so that an index can only mean units."""
    by_tensor: dict[Hashable, Site] = {}
    anatomy = adapter.anatomy
    discovered = cache(anatomy.discovered)  # each asking checks the model for changes

    def whole(name: str) -> list[Site]:
        stated, sites = anatomy.stated, []
        if name in stated:
            return [anatomy.stated_site(name)]
        if ends_wild(name) and (sites := named_sites(anatomy, name, module_paths(adapter, added))):
            return [*sites, *_by_path(adapter, added, name)]
        if is_pattern(name) and "hook_" in name:
            sites = [anatomy.stated_site(known) for known in stated if matches(known, name)]
        without_running = sites or list(_by_path(adapter, added, name))
        return without_running or in_last(name) or list(_discovered(adapter, discovered, name))

    def in_last(name: str) -> list[Site]:
        """The last block is found by its stream, since it may lack the site that is asked for."""
        if (parts := _LAST.fullmatch(name)) is None:
            return []
        stack = f"{parts[1]}."
        members = whole(f"{stack}*.hook_resid_post" if "hook_" in name else f"{stack}*")
        number = members[-1].name.removeprefix(stack).partition(".")[0] if members else ""
        if not number.isdecimal() and number != "*":  # an outline may not know its blocks
            return []
        block = stack + number
        return [
            replace(site, name=site.name.replace(block, f"{stack}last", 1), stands_for=site.name)
            for site in whole(block + parts[2])
        ]

    def with_heads(name: str) -> list[Site]:
        parts = HEAD.fullmatch(name)
        of_a_hook = parts and parts[1].rpartition(".")[2].startswith("hook_")  # it needs no search
        if not of_a_hook and (sites := whole(name)):
            return sites
        if long := long_name(name):
            return [
                replace(site, name=name, stands_for=site.long_name) for site in with_heads(long)
            ]
        return [_with_head(site, parts[2]) for site in whole(parts[1])] if parts else []

    for name in [names] if isinstance(names, str) else names:
        if not isinstance(name, str):
            raise InputError(f"A site is named by a text, such as a4.h7, and not by {name!r:.60}.")
        sites = with_heads(name)
        if not sites and (parts := UNITS.fullmatch(name)):
            name, sites = parts[1], with_heads(parts[1])
            if not heads_given and not HEAD.fullmatch(name):
                _refuse_bare_index(adapter, sites, parts[2])
            sites = [_with_units(site, parts[2]) for site in sites]
        if not sites:
            raise InputError(f'The model has no site "{name}". {_hint(adapter, added, name)}')
        for site in sites:
            by_tensor.setdefault((site.tensor, site.head, site.units), site)
    return list(by_tensor.values())


def common_name(adapter: Adapter, added: nn.Module, site: Site) -> str:
    """One name for a site, under whichever it was found. The model is not run for it."""

    def names() -> Iterator[str]:
        anatomy = adapter.anatomy
        yield from (n for n in anatomy.stated if anatomy.stated_site(n).tensor == site.tensor)
        for path, module in module_paths(adapter, added).items():
            if module is site.module:
                suffixes = (*filter(None, TAPS), site.layout.member or 0)
                for name in (path, *(f"{path}:{suffix}" for suffix in suffixes)):
                    if any(s.tensor == site.tensor for s in _by_path(adapter, added, name)):
                        yield name

    if (name := next(names(), None)) is None:
        return site.long_name.replace(".h*", "")
    name, units = (name if site.head is None else f"{name}.h{site.head}"), site.units
    return name if units is None else f"{name}[{','.join(map(str, units))}]"


def _hint(adapter: Adapter, added: nn.Module, name: str) -> str:
    anatomy = adapter.anatomy
    if long := long_name(name):
        return f'That is short for "{long}". {_hint(adapter, added, long)}'
    if "hook_" in name and (parts := HEAD.fullmatch(name)):
        name = parts[1]
    named, name = list(anatomy.stated), _LAST.sub(r"\1.0\2", name)
    if "hook_" in name:
        if reason := anatomy.why_not(re.sub(rf"{WINDOW.pattern}|\*", "0", name)):
            return reason
        named += anatomy.discovered(inner=True) or ()
    known = list(dict.fromkeys([*named, *module_paths(adapter, added)]))
    alike = [k for k in known if matches(k, re.sub(rf"{WINDOW.pattern}|\b\d+\b", "*", name))]
    return f'They run from "{alike[0]}" to "{alike[-1]}".' if alike else suggest(name, known)


def _with_head(site: Site, written: str) -> Site:
    if not site.has_heads:
        raise InputError(f'"{site.name}" has no heads: use attn.hook_z or hook_pattern.')
    layout = replace(site.layout, head=None if written == "*" else int(written))
    name, long = f"{site.name}.h{written}", f"{site.long_name}.h{written}"
    return replace(site, name=name, stands_for=long, layout=layout)


def _refuse_bare_index(adapter: Adapter, sites: Sequence[Site], written: str) -> None:
    """It would pick units of every head, where most who write it mean a head."""
    for site in sites:
        is_guess = adapter.weightless and not site.known  # see `_discovered`
        if site.has_heads and not is_guess:
            name, first = f"{site.name}[{written}]", int(written.split(",")[0])
            message = (
                f'"{name}" could mean heads or units. For head {first}, write '
                f'"{head_name(site.long_name, first)}", or "{site.name}" with `heads: {first}`.'
            )
            if not site.pattern:
                message += (
                    f' For unit {first} of every head, write "{in_every_head(name)}", or give '
                    "`heads` beside the index."
                )
            raise InputError(message)


def _with_units(site: Site, written: str) -> Site:
    if site.pattern:
        raise InputError(f'The last axis of "{site.name}" is its keys, which are no units.')
    units = tuple(dict.fromkeys(map(int, written.split(","))))
    name, long = f"{site.name}[{written}]", f"{site.long_name}[{written}]"
    return replace(site, name=name, stands_for=long, layout=replace(site.layout, units=units))


def _discovered(
    adapter: Adapter, discovered: Callable[[bool], Mapping[str, Site] | None], name: str
) -> Iterator[Site]:
    if "hook_" not in name or name.startswith(ADDED):
        return
    sites = discovered(not name.endswith((*OF_THE_STREAM, "embed")))
    if sites is None:  # it will be looked for once the model has its weights
        if name.endswith((*ALL, "embed", "*")):
            yield Site(name, Output(adapter.root), Layout(head_width=1))
    elif name in sites:
        yield sites[name]
    elif is_pattern(name):
        yield from (site for site in sites.values() if matches(site.name, name))


def _by_path(adapter: Adapter, added: nn.Module, name: str) -> Iterator[Site]:
    """A module whose own name has a colon wins over the colon's meaning."""
    modules, suffix = _modules(adapter, added, name), ""
    if not modules and (parts := _SUFFIX.fullmatch(name)):
        modules, suffix = _modules(adapter, added, parts[1]), parts[2]
    member = int(suffix) if suffix.isdecimal() else None
    tap = TAPS[suffix if member is None else ""]
    for path, module in modules.items():
        layout = Layout(adapter.stream(path), pattern=suffix == "softmax", member=member)
        site = Site(f"{path}:{suffix}" if suffix else path, tap(module), layout)
        yield adapter.time_first.turned(site)


def _modules(adapter: Adapter, added: nn.Module, pattern: str) -> dict[str, nn.Module]:
    if is_pattern(pattern):
        paths = module_paths(adapter, added)
        if pattern in paths:
            return {pattern: paths[pattern]}
        return {path: module for path, module in paths.items() if matches(path, pattern)}
    root = added if pattern.startswith(ADDED) else adapter.root
    try:
        module = root.get_submodule(pattern.removeprefix(ADDED))
    except AttributeError:
        return {}
    if isinstance(module, _CONTAINERS):
        raise InputError(
            f'"{pattern}" is a {type(module).__name__}, which is never called, so it would '
            f'never fire. Name its members: "{pattern}.*".'
        )
    return {pattern: module}


def find_parameters(
    named: Sequence[tuple[str, nn.Parameter]], patterns: str | Sequence[str], required: bool
) -> dict[str, nn.Parameter]:
    """The parameters that patterns cover. A tied one answers to any name and comes by its first."""
    chosen: set[nn.Parameter] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        covered = {parameter for name, parameter in named if covers(name, [pattern])}
        if required and not covered:
            known = [name for name, _ in named] + [name.rpartition(".")[0] for name, _ in named]
            raise InputError(f'No parameter matches "{pattern}". {suggest(pattern, known)}')
        chosen |= covered
    first = {parameter: name for name, parameter in reversed(named)}
    return {name: p for name, p in named if p in chosen and first[p] == name}
