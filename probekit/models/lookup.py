"""From the names and patterns that users write to sites and parameters."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from probekit.errors import InputError, suggest
from probekit.hooks.sites import Site
from probekit.models.adapter import Adapter
from probekit.patterns import covers, matches

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def module_paths(adapter: Adapter, added: nn.Module) -> dict[str, nn.Module]:
    paths = dict(adapter.root.named_modules(remove_duplicate=False))
    paths |= added.named_modules(prefix="added", remove_duplicate=False)
    return {
        path: each for path, each in paths.items() if path and not isinstance(each, _CONTAINERS)
    }


def find_sites(adapter: Adapter, added: nn.Module, names: str | Sequence[str]) -> list[Site]:
    """Each tensor once, even if several names or patterns reach it."""
    found: dict[tuple[nn.Module, str], Site] = {}
    for name in [names] if isinstance(names, str) else names:
        sites = list(_named(adapter, name)) or list(_by_path(adapter, added, name))
        if not sites:
            known = [*adapter.site_names(), *module_paths(adapter, added)]
            alike = [k for k in known if matches(k, re.sub(r"\b\d+\b", "*", name))]
            hint = (
                f'They run from "{alike[0]}" to "{alike[-1]}".' if alike else suggest(name, known)
            )
            raise InputError(f'The model has no site "{name}". {hint}')
        for site in sites:
            found.setdefault((site.module, site.side), site)
    return list(found.values())


def _named(adapter: Adapter, name: str) -> Iterator[Site]:
    names = adapter.site_names()
    if name in names:
        yield adapter.site(name)
    elif "*" in name and "hook_" in name:
        yield from (adapter.site(each) for each in names if matches(each, name))


def _by_path(adapter: Adapter, added: nn.Module, name: str) -> Iterator[Site]:
    pattern = name.removesuffix(":input").removesuffix(":softmax")
    suffix = name[len(pattern) :]
    side: Any = suffix[1:] or "output"
    if "*" in pattern:
        paths = module_paths(adapter, added)
        modules = {path: each for path, each in paths.items() if matches(path, pattern)}
    else:
        ours = pattern.startswith("added.")
        try:
            module = (added if ours else adapter.root).get_submodule(pattern.removeprefix("added."))
        except AttributeError:
            return
        if isinstance(module, _CONTAINERS):
            raise InputError(
                f'"{pattern}" is a {type(module).__name__}, which is never called, so it would '
                f'never fire. Name its members: "{pattern}.*".'
            )
        modules = {pattern: module}
    for path, module in modules.items():
        yield Site(path + suffix, module, side, adapter.stream(path), pattern=side == "softmax")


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
