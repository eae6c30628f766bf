"""The sites of a model whose blocks are all alike, from a survey of its first block alone.

That is enough to list them. A site that is used is still verified in the whole model.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from typing import Any

import torch.nn.functional as F
from torch import nn

from probekit.adapters.discovery.survey import Survey
from probekit.adapters.huggingface.hf_adapter import HuggingFaceAdapter
from probekit.ground.changes import assign, override
from probekit.ground.interrupts import uninterrupted
from probekit.tokens.sites import Site

_LOGITS = 64


def are_alike(blocks: Sequence[nn.Module]) -> bool:
    def build(block: nn.Module) -> list[Any]:
        kinds = [(path, type(module)) for path, module in block.named_modules()]
        return [*kinds, *(weight.shape for weight in block.parameters())]

    first = build(blocks[0])
    return len(set(blocks)) == len(blocks) and all(build(block) == first for block in blocks[1:])


@uninterrupted
def sites_by_first_block(
    adapter: HuggingFaceAdapter, base: nn.Module, path: str
) -> Mapping[str, Site]:
    """`path` leads from `base` to the list of blocks."""
    blocks = list(base.get_submodule(path).children())
    above, _, name = path.rpartition(".")
    with ExitStack() as stack:
        stack.callback(assign(base.get_submodule(above), name, nn.ModuleList(blocks[:1])))
        if type(head := adapter.head()) is nn.Linear:  # it would cost more than the block
            few = head.weight[:_LOGITS]
            stack.callback(override(head, "forward", lambda _, x: F.linear(x, few)))
        found = Survey(adapter).sites(inner=True)
    return {
        site.name: site
        for number, block in enumerate(blocks)
        for site in _moved(found, blocks[0], block, number)
    }


def _moved(
    sites: Mapping[str, Site], first: nn.Module, block: nn.Module, number: int
) -> Iterator[Site]:
    twins = dict(zip(first.modules(), block.modules(), strict=True))
    for name, site in sites.items():
        if name.startswith("blocks.0."):
            tap: Any = site.tap
            held = {field.name: getattr(tap, field.name) for field in fields(tap)}
            modules = {key: twins[x] for key, x in held.items() if isinstance(x, nn.Module)}
            renamed = name.replace(".0.", f".{number}.", 1)
            yield replace(site, name=renamed, tap=replace(tap, **modules))
