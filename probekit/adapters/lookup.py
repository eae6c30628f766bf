"""From the names and patterns that users write to sites and parameters."""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

from torch import nn

from probekit.adapters.adapter import Adapter
from probekit.adapters.discovery.survey import ALL, FINER, OF_THE_STREAM
from probekit.adapters.taps import TAPS, Output
from probekit.ground.errors import InputError, suggest
from probekit.ground.patterns import WINDOW, covers, is_pattern, matches
from probekit.tokens.sites import Layout, Site

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_SUFFIX = re.compile(r"(.+):(input|softmax|\d+)")
_UNITS = re.compile(r"(.+)\[( *\d+ *(?:, *\d+ *)*)\]")


def module_paths(adapter: Adapter, added: nn.Module) -> dict[str, nn.Module]:
    paths = dict(adapter.root.named_modules(remove_duplicate=False))
    paths |= added.named_modules(prefix="added", remove_duplicate=False)
    return {
        path: each for path, each in paths.items() if path and not isinstance(each, _CONTAINERS)
    }


def find_sites(adapter: Adapter, added: nn.Module, names: str | Sequence[str]) -> list[Site]:
    """Each tensor once, even if several names or patterns reach it."""
    found: dict[Hashable, Site] = {}
    discovered = cache(adapter.discovered)  # each asking checks that the model is as it was

    def whole(name: str) -> list[Site]:
        given = list(_given(adapter, name)) or list(_by_path(adapter, added, name))
        return given or list(_discovered(adapter, discovered, name))

    for name in [names] if isinstance(names, str) else names:
        sites = whole(name)
        if not sites and (parts := _UNITS.fullmatch(name)):
            sites = [_with_units(site, parts[2]) for site in whole(parts[1])]
            name = parts[1]
        if not sites:
            raise InputError(f'The model has no site "{name}". {_hint(adapter, added, name)}')
        for site in sites:
            found.setdefault((site.tensor, site.layout.units), site)
    return list(found.values())


def common_name(adapter: Adapter, added: nn.Module, site: Site) -> str:
    """One name for a site, under whichever it was found. The model is not run for it."""

    def names() -> Iterator[str]:
        yield from (n for n in adapter.given_sites() if adapter.site(n).tensor == site.tensor)
        for path, module in module_paths(adapter, added).items():
            if module is site.module:
                suffixes = (*filter(None, TAPS), site.layout.member or 0)
                for name in (path, *(f"{path}:{suffix}" for suffix in suffixes)):
                    if any(s.tensor == site.tensor for s in _by_path(adapter, added, name)):
                        yield name

    if (name := next(names(), None)) is None:
        return site.name
    units = site.layout.units
    return name if units is None else f"{name}[{','.join(map(str, units))}]"


def _hint(adapter: Adapter, added: nn.Module, name: str) -> str:
    surveyed = adapter.stand_in() if adapter.weightless else adapter
    anatomical = "hook_" in name and bool(adapter.discovered(False) or not adapter.given_sites())
    first = re.sub(rf"{WINDOW.pattern}|\*", "0", name)
    if anatomical and surveyed and (reason := surveyed.survey.why_not(first)):
        return reason
    named = [*adapter.given_sites(), *((anatomical and adapter.discovered(inner=True)) or ())]
    known = list(dict.fromkeys([*named, *module_paths(adapter, added)]))
    alike = [k for k in known if matches(k, re.sub(rf"{WINDOW.pattern}|\b\d+\b", "*", name))]
    return f'They run from "{alike[0]}" to "{alike[-1]}".' if alike else suggest(name, known)


def _with_units(site: Site, written: str) -> Site:
    if site.pattern:
        raise InputError(f'The last axis of "{site.name}" is its keys, which are no units.')
    units = tuple(dict.fromkeys(map(int, written.split(","))))
    return replace(site, name=f"{site.name}[{written}]", layout=replace(site.layout, units=units))


def _discovered(
    adapter: Adapter, discovered: Callable[[bool], Mapping[str, Site] | None], name: str
) -> Iterator[Site]:
    """A wildcard in the last part matches none of the finer sites."""
    if "hook_" not in name or name.startswith("added."):
        return
    sites = discovered(not name.endswith((*OF_THE_STREAM, "embed")))
    if sites is None:  # it will be looked for once the model has its weights
        if name.endswith((*ALL, "embed", "*")):
            yield Site(name, Output(adapter.root), Layout(head_width=1))
    elif name in sites:
        yield sites[name]
    elif is_pattern(name):
        wild = "*" in name.rpartition(".")[2]
        chosen = (each for each in sites if matches(each, name))
        yield from (sites[each] for each in chosen if not (wild and each.endswith(FINER)))


def _given(adapter: Adapter, name: str) -> Iterator[Site]:
    names = adapter.given_sites()
    if name in names:
        yield adapter.site(name)
    elif is_pattern(name) and "hook_" in name:
        yield from (adapter.site(each) for each in names if matches(each, name))


def _by_path(adapter: Adapter, added: nn.Module, name: str) -> Iterator[Site]:
    """A module whose own name has a colon wins over the colon's meaning."""
    modules, suffix = _modules(adapter, added, name), ""
    if not modules and (parts := _SUFFIX.fullmatch(name)):
        modules, suffix = _modules(adapter, added, parts[1]), parts[2]
    member = int(suffix) if suffix.isdecimal() else None
    tap = TAPS[suffix if member is None else ""]
    for path, module in modules.items():
        layout = Layout(adapter.stream(path), pattern=suffix == "softmax", member=member)
        yield Site(f"{path}:{suffix}" if suffix else path, tap(module), layout)


def _modules(adapter: Adapter, added: nn.Module, pattern: str) -> dict[str, nn.Module]:
    if is_pattern(pattern):
        paths = module_paths(adapter, added)
        if pattern in paths:
            return {pattern: paths[pattern]}
        return {path: each for path, each in paths.items() if matches(path, pattern)}
    ours = pattern.startswith("added.")
    try:
        module = (added if ours else adapter.root).get_submodule(pattern.removeprefix("added."))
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
