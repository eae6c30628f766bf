"""A model whose family has a table, which states what trials would otherwise have to find.

A table describes a library's own code. So each shortcut is checked against the model as it is now,
and withdrawn if any of that code was replaced.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import lru_cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from probekit.adapters.anatomy import Anatomy
from probekit.adapters.discovery.survey import Declared
from probekit.adapters.families import FAMILIES, Stack
from probekit.adapters.generation import LengthLimits
from probekit.adapters.huggingface.conduct import Conduct
from probekit.adapters.huggingface.hf_adapter import HuggingFaceAdapter
from probekit.adapters.huggingface.one_block import are_alike, sites_by_first_block
from probekit.adapters.ranks.shards import in_process_group
from probekit.adapters.shortcuts import Shortcuts, first_replaced
from probekit.adapters.taps import TAPS
from probekit.tokens.feed import Feed
from probekit.tokens.mirrors import on_host
from probekit.tokens.sites import Layout, Site


class TabledAdapter(HuggingFaceAdapter):
    def __init__(self, root: Any, declared: Declared | None = None) -> None:
        super().__init__(root, declared)
        self._stacks = FAMILIES[self.config.model_type]
        if len(self._stacks) == 2 and not self.two_sided:  # the encoder alone
            self._stacks = (replace(self._stacks[0], stream="main"),)
        self.anatomy = _TabledAnatomy(self, self._stacks)

    def _find_conduct(self) -> Conduct:
        if first_replaced(self.root.modules()) is None:
            return self._usual_conduct
        return super()._find_conduct()

    @property
    def vocabulary(self) -> int:
        return int(self.config.vocab_size)

    @property
    def length_limits(self) -> LengthLimits:
        return replace(super().length_limits, complete=True)

    def for_training(
        self, feed: Feed, named: dict[str, Any], inputs: Mapping[str, Any]
    ) -> dict[str, Any]:
        """No real token of a causal model sees padding on its right. Told of it, transformers waits
        for the device a second time, and cannot use the fastest attention."""
        both_ways = getattr(self.config, "use_bidirectional_attention", False)
        if both_ways or self._stacks[0].looks_ahead or not self.pads_left or inputs:
            return named
        main = feed.main
        if main is None or main.mask.is_cpu or main.past or not on_host(main.mask)[:, 0].all():
            return named
        return named | {"attention_mask": torch.ones_like(named["attention_mask"])}


class _TabledAnatomy(Anatomy):
    def __init__(self, adapter: HuggingFaceAdapter, stacks: tuple[Stack, ...]) -> None:
        super().__init__(adapter)
        self._adapter, self._stacks = adapter, stacks
        model, config = adapter.model, adapter.config
        outermost = stacks[0].blocks.partition(".")[0]
        self._base = model.base_model if hasattr(model.base_model, outermost) else model
        self._head_width = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        self._parallel = bool(getattr(config, stacks[0].parallel_if or "", False))

    @property
    def stated(self) -> Collection[str]:
        return self._places.keys()

    def stated_site(self, name: str) -> Site:
        stack, where = self._places[name]
        path, _, tap = where.partition(":")
        head_width = self._head_width if name.endswith("hook_z") else None
        keys = "source" if "cross_attn" in name else None
        layout = Layout(stack.stream, head_width, pattern=tap == "softmax", keys=keys)
        blocks = self._blocks(stack)
        module = self._base.get_submodule(path.rstrip("."))
        return Site(name, TAPS[tap](module), layout, known=len(set(blocks)) == len(blocks))

    def listed(self) -> Mapping[str, Site]:
        adapter, stack = self._adapter, self._stacks[0]
        as_shipped = first_replaced(adapter.root.modules()) is None and not in_process_group()
        plain = as_shipped and stack.name == "blocks" and not adapter.weightless
        if not plain or not are_alike(self._blocks(stack)):
            return super().listed()
        return sites_by_first_block(adapter, self._base, stack.blocks) or super().listed()

    def shortcuts(self) -> Shortcuts:
        if (other := first_replaced(self._adapter.root.modules())) is not None:
            return Shortcuts(withdrawn=f"a {type(other).__name__} runs code of its own")
        blocks, tokenwise = list[nn.Module](), list[nn.Module]()
        for stack in self._stacks:
            for block in self._blocks(stack):
                blocks.append(block)
                tokenwise += map(block.get_submodule, stack.tokenwise)
        if len({*blocks, *tokenwise}) < len(blocks) + len(tokenwise):
            return Shortcuts(withdrawn="the model runs one layer several times")
        if not all(stack.skippable for stack in self._stacks):
            return Shortcuts((), tokenwise)
        closing = [part for module in tokenwise[-2:] for part in module.modules()]
        return Shortcuts(blocks, tokenwise, closing=closing)

    def unembed(self, hidden: Tensor) -> Tensor:
        head, norm = self._adapter.head(), self._stacks[0].final_norm
        if head is None or norm is None:
            return super().unembed(hidden)
        logits: Tensor = head(self._base.get_submodule(norm)(hidden))
        cap = getattr(self._adapter.config, "final_logit_softcapping", None)
        return logits if cap is None else cap * torch.tanh(logits / cap)

    def _blocks(self, stack: Stack) -> list[nn.Module]:
        return list(attrgetter(stack.blocks)(self._base))

    @property
    def _places(self) -> Mapping[str, tuple[Stack, str]]:
        counts = tuple(len(attrgetter(stack.blocks)(self._base)) for stack in self._stacks)
        return _places(self._stacks, counts, self._parallel)


@lru_cache(maxsize=64)
def _places(
    stacks: tuple[Stack, ...], counts: tuple[int, ...], parallel: bool
) -> dict[str, tuple[Stack, str]]:
    """Each site's name, with its stack and its path from the base model."""
    places: dict[str, tuple[Stack, str]] = {}
    for stack, count in zip(stacks, counts, strict=True):
        places["hook_embed" if stack is stacks[0] else "hook_decoder_embed"] = stack, stack.embed
        for index in range(count):
            for name, path in stack.sites.items():
                if not (parallel and name == "hook_resid_mid"):
                    places[f"{stack.name}.{index}.{name}"] = stack, f"{stack.blocks}.{index}.{path}"
    return places
