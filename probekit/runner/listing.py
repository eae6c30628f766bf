"""The sites of a model that really fire, with their shapes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from html import escape
from typing import Any

import torch
from torch import Tensor, nn

from probekit.adapters import lookup
from probekit.adapters.discovery.trial import IN_TRIAL, plainly
from probekit.adapters.huggingface.hf_adapter import media_shape
from probekit.adapters.taps import Output
from probekit.adapters.wildcards import named_sites
from probekit.ground.errors import InputError
from probekit.ground.interrupts import uninterrupted
from probekit.ground.patterns import matches
from probekit.runner.runner import Runner
from probekit.tokens.containers import first_tensor, members
from probekit.tokens.sites import Site


@dataclass(frozen=True)
class SiteInfo:
    """One line of `model.sites()`."""

    name: str
    shape: tuple[int, ...]
    calls: int
    """How often it fires in one pass."""


class SiteList(list[SiteInfo]):
    def __repr__(self) -> str:
        width = max((len(site.name) for site in self), default=0)
        return "\n".join(f"{site.name:{width}}  {_shape(site)}" for site in self)

    def _repr_html_(self) -> str:
        cell = '<td style="text-align:left">'
        rows = (
            f"<tr>{cell}<code>{escape(s.name)}</code></td>{cell}{_shape(s)}</td></tr>" for s in self
        )
        return f"<table><tr><th>Site</th><th>Shape</th></tr>{''.join(rows)}</table>"


def _shape(site: SiteInfo) -> str:
    return f"{list(site.shape)}" + (f"  ({site.calls} calls)" if site.calls > 1 else "")


def matched(runner: Runner, pattern: str) -> list[Site]:
    """What a pattern that ends in a wildcard matches, under each name that `list_sites` gives."""
    sites = {site.name: site for site in runner.find_sites(pattern)}
    modules = lookup.module_paths(runner.adapter, runner.added.modules)
    if named := named_sites(runner.adapter.anatomy, pattern, modules):
        sites |= {site.name: site for site in named}
        twins = [path for path in modules if path not in sites and matches(path, pattern)]
        sites |= {path: runner.find_sites(path)[0] for path in twins}
    return list(sites.values())


def excuse_silent(
    fires: dict[str, int], patterns: Iterable[Sequence[Site]], required: Collection[str]
) -> None:
    """A capture by such a pattern needs only one of its sites to fire. Many a module never runs."""
    for sites in patterns:
        silent = [site.name for site in sites if not fires.get(site.name)]
        if len(silent) < len(sites):
            for name in set(silent).difference(required):
                fires.pop(name, None)


def example_for(runner: Runner) -> Any:
    root = runner.adapter.root
    if hasattr(root, "main_input_name") and (shape := media_shape(root)):
        return [{"input": torch.zeros(shape)}]
    if runner.encoder.tokenizer is not None:
        return ["The cat sat on the"]
    if (declared := runner.adapter.anatomy.survey.declared) and declared.example is not None:
        return torch.as_tensor(declared.example).to(runner.device)
    if any(isinstance(module, nn.Embedding) for module in runner.adapter.modules()):
        return [[1, 2, 3, 4, 5]]
    raise InputError("This model reads no tokens, so give an example input: model.sites(batch).")


@uninterrupted
def list_sites(runner: Runner, run: Callable[[], object]) -> SiteList:
    """Named sites first, then module paths, each in the order of their first firing in `run`."""
    named: dict[str, list[torch.Size]] = defaultdict(list)
    paths: dict[str, list[torch.Size]] = defaultdict(list)

    def returned(path: str, listed: bool, output: Any) -> Any:
        if IN_TRIAL.get():  # the first call may set off a trial, whose input is not the example
            return output
        if (x := first_tensor(output)) is not None:
            paths[path].append(x.shape)
        if not listed:
            return output
        for index, key in enumerate(members(output)):
            if isinstance(output[key], Tensor) and output[key] is not x:
                paths[f"{path}:{index}"].append(output[key].shape)
        return output

    anatomy = runner.adapter.anatomy
    modules = lookup.module_paths(runner.adapter, runner.added.modules)
    sites = [anatomy.stated_site(name) for name in anatomy.stated]
    taken = {*anatomy.stated, *modules}
    sites += [s for name, s in anatomy.listed().items() if name not in taken]
    attention = {site.module for site in sites if site.pattern}  # SDPA returns no second member
    seen = runner.manager.observing(sites, lambda x, at: named[at.site.name].append(x.shape))
    with runner.unedited(), runner.evaluating(), seen, ExitStack() as stack:
        stack.enter_context(plainly(runner.adapter))
        for path, module in modules.items():
            stack.callback(Output(module).install(partial(returned, path, module not in attention)))
        run()
    fired = (named | {k: v for k, v in paths.items() if k not in named}).items()
    return SiteList(SiteInfo(name, tuple(calls[0]), len(calls)) for name, calls in fired)
