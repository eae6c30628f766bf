"""Patterns that end in a wildcard, which match every kind of site: named, finer, or a module's."""

import re
from collections.abc import Collection

from probekit.adapters.anatomy import Anatomy
from probekit.adapters.discovery.survey import ALL
from probekit.ground.patterns import WINDOW, matches
from probekit.tokens.sites import Site

_STACKS = "blocks", "encoder_blocks", "decoder_blocks"
_NAMES = "hook_embed", "hook_decoder_embed", *(f"{s}.0.{name}" for s in _STACKS for name in ALL)


def ends_wild(name: object) -> bool:
    return isinstance(name, str) and "*" in name.rpartition(".")[2]


def named_sites(anatomy: Anatomy, pattern: str, paths: Collection[str]) -> list[Site]:
    """Those that are no module's path. The model is surveyed only if the pattern could match one."""
    sites = {name: anatomy.stated_site(name) for name in anatomy.stated if matches(name, pattern)}
    in_first_block = re.sub(rf"{WINDOW.pattern}|\b\d+\b", "0", pattern)
    if any(matches(name, in_first_block) for name in _NAMES):
        for name, site in (anatomy.discovered(inner=True) or {}).items():
            if name not in paths and matches(name, pattern):
                sites.setdefault(name, site)
    return list(sites.values())
