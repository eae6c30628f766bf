"""A model's senders, receivers and edges. That its branches add up is verified by running it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

import probekit as pk
from probekit import kit
from probekit_circuits.names import block_count, has_site
from probekit_circuits.shares import close, head_shares, unchanged

_OF_HEADS = "attn.hook_result", "attn.hook_z", "hook_q_input", "hook_k_input", "hook_v_input"
_KNOWN: WeakKeyDictionary[object, tuple[object, "Graph"]] = WeakKeyDictionary()


class Senders(NamedTuple):
    """Those of one site."""

    rows: slice
    shares: Callable[[Tensor], Tensor] = unchanged
    """From the site's tensor to what each sender adds to the stream."""


class Receivers(NamedTuple):
    columns: slice
    feeding: int
    """How many senders come before them."""


@dataclass(eq=False)
class Graph:
    senders: list[str] = field(default_factory=list)
    receivers: list[str] = field(default_factory=list)
    sending: dict[str, Senders] = field(default_factory=dict)
    """By site, in the order of the pass."""
    receiving: dict[str, Receivers] = field(default_factory=dict)

    @classmethod
    def of(cls, model: pk.Model) -> "Graph":
        parts = [(module, type(module)) for module in model.traits.root.modules()][1:]
        if (known := _KNOWN.get(model.traits)) is None or known[0] != parts:
            known = _KNOWN[model.traits] = parts, _discovered(model)
        return known[1]

    @cached_property
    def edges(self) -> Tensor:
        """`[sender, receiver]`, true where there is an edge."""
        edges = torch.zeros(len(self.senders), len(self.receivers), dtype=torch.bool)
        for columns, feeding in self.receiving.values():
            edges[:feeding, columns] = True
        return edges

    @cached_property
    def blocks(self) -> dict[str, range]:
        """For each receiving site, the columns of all the receivers in its block."""
        blocks: dict[str, range] = {}
        for _, group in groupby(self.receiving, lambda site: site.rpartition(".")[0]):
            sites = list(group)
            first, last = self.receiving[sites[0]], self.receiving[sites[-1]]
            blocks |= dict.fromkeys(sites, range(first.columns.start, last.columns.stop))
        return blocks

    def add_senders(self, site: str, names: list[str], *shares: Callable[[Tensor], Tensor]) -> None:
        start = len(self.senders)
        self.sending[site] = Senders(slice(start, start + len(names)), *shares)
        self.senders += names

    def add_receivers(self, site: str, names: list[str], feeding: int) -> None:
        start = len(self.receivers)
        self.receiving[site] = Receivers(slice(start, start + len(names)), feeding)
        self.receivers += names


def check_graph(model: pk.Model) -> None:
    """A model without weights is checked on its stand-in, if it has one."""
    if runnable := kit.stand_in(model):
        Graph.of(runnable)


def _sites(model: pk.Model, block: str) -> Iterator[str]:
    yield from (f"{block}.hook_resid_{end}" for end in ("pre", "post"))
    if has_site(model, f"{block}.hook_attn_out") or not has_site(model, f"{block}.hook_mlp_out"):
        yield f"{block}.hook_attn_out"
        heads = [f"{block}.{name}" for name in _OF_HEADS]
        apart = all(has_site(model, site) for site in heads)
        yield from heads if apart else [f"{block}.hook_attn_branch_in"]
    if has_site(model, f"{block}.hook_mlp_out"):
        yield from (f"{block}.hook_mlp_{end}" for end in ("in", "out"))


def _discovered(model: pk.Model) -> Graph:
    if hasattr(model.traits.root, "hook_dict"):
        raise pk.InputError(
            "Edges need the model's own layers, which TransformerLens hides. Wrap the Hugging Face "
            "model instead: the site names are the same."
        )
    blocks = [f"blocks.{layer}" for layer in range(block_count(model))]
    try:
        sites = [site for block in blocks for site in _sites(model, block)]
        with model.trial() as run, model.capture(sites) as seen:
            run()
    except pk.InputError as error:
        raise _no_edges(f"a site is missing. {error}") from None
    graph, stream = Graph(), seen["blocks.0.hook_resid_pre"]
    graph.add_senders("blocks.0.hook_resid_pre", ["input"])
    with model.trial():
        for layer, block in enumerate(blocks):
            stream = _add_block(graph, model, layer, seen, stream)
            if not close(stream, seen[f"{block}.hook_resid_post"]):
                raise _no_edges(f"the branches of {block} do not add up to the stream.")
            stream = seen[f"{block}.hook_resid_post"]
    graph.add_receivers(f"{blocks[-1]}.hook_resid_post", ["logits"], len(graph.senders))
    return graph


def _add_block(graph: Graph, model: pk.Model, layer: int, seen: Any, entering: Tensor) -> Tensor:
    """Returns the stream with the block's branches added."""
    block, stream, earlier = f"blocks.{layer}", entering, len(graph.senders)
    if (results := f"{block}.attn.hook_result") in seen:
        for role in "qkv":
            site = f"{block}.hook_{role}_input"
            heads = range(seen[site].shape[2])
            graph.add_receivers(site, [f"a{layer}.h{head}<{role}>" for head in heads], earlier)
        if (shares := head_shares(model, block, seen)) is None:
            raise _no_edges(f"the heads of {block} do not add up to its attention's output.")
        heads = range(seen[results].shape[2])
        graph.add_senders(results, [f"a{layer}.h{head}" for head in heads], shares)
    elif (site := f"{block}.hook_attn_branch_in") in seen:
        graph.add_receivers(site, [f"a{layer}"], earlier)
        graph.add_senders(f"{block}.hook_attn_out", [f"a{layer}"])
    if (site := f"{block}.hook_attn_out") in seen:
        stream = stream + seen[site].to(stream.device)
    if (site := f"{block}.hook_mlp_in") in seen:
        parallel = close(seen[site], entering) and not has_site(model, f"{block}.hook_resid_mid")
        graph.add_receivers(site, [f"m{layer}"], earlier if parallel else len(graph.senders))
        graph.add_senders(f"{block}.hook_mlp_out", [f"m{layer}"])
        stream = stream + seen[f"{block}.hook_mlp_out"].to(stream.device)
    return stream


def _no_edges(reason: str) -> pk.InputError:
    return pk.InputError(
        f"This model has no edges, because {reason} Edges need a stream that is the plain sum of "
        "heads and MLPs, which a post-norm model lacks. The probe `attribution` works at any site."
    )
