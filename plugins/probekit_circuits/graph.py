"""A model's senders, receivers and edges. That its branches add up is verified by running it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

import probekit as pk
from probekit import kit
from probekit_circuits.names import block_count, has_site
from probekit_circuits.pairs import wide

_OF_HEADS = "attn.hook_result", "attn.hook_z", "hook_q_input", "hook_k_input", "hook_v_input"
Shares = Callable[[Tensor], Tensor]
"""From a site's tensor to what each of its senders adds to the stream."""
_KNOWN: WeakKeyDictionary[object, tuple[object, "Graph"]] = WeakKeyDictionary()


def unchanged(x: Tensor) -> Tensor:
    return x


class Senders(NamedTuple):
    rows: slice
    shares: Shares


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

    def add_senders(self, site: str, names: list[str], shares: Shares = unchanged) -> None:
        start = len(self.senders)
        self.sending[site] = Senders(slice(start, start + len(names)), shares)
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
            if not _close(stream, seen[f"{block}.hook_resid_post"]):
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
        shares = _head_shares(model, block, seen)
        heads = range(seen[results].shape[2])
        graph.add_senders(results, [f"a{layer}.h{head}" for head in heads], shares)
    elif (site := f"{block}.hook_attn_branch_in") in seen:
        graph.add_receivers(site, [f"a{layer}"], earlier)
        graph.add_senders(f"{block}.hook_attn_out", [f"a{layer}"])
    if (site := f"{block}.hook_attn_out") in seen:
        stream = stream + seen[site].to(stream.device)
    if (site := f"{block}.hook_mlp_in") in seen:
        parallel = _close(seen[site], entering) and not has_site(model, f"{block}.hook_resid_mid")
        graph.add_receivers(site, [f"m{layer}"], earlier if parallel else len(graph.senders))
        graph.add_senders(f"{block}.hook_mlp_out", [f"m{layer}"])
        stream = stream + seen[f"{block}.hook_mlp_out"].to(stream.device)
    return stream


def _no_edges(reason: str) -> pk.InputError:
    return pk.InputError(
        f"This model has no edges, because {reason} Edges need a stream that is the plain sum of "
        "heads and MLPs, which a post-norm model lacks. The probe `attribution` works at any site."
    )


def _close(one: Tensor, other: Tensor, least: float = 1e-3) -> bool:
    """To rounding, at every token."""
    tolerance = max(least, 8 * torch.finfo(other.dtype).eps)
    one, other = wide(one.to(other.device)), wide(other)
    return bool(((one - other).norm(dim=-1) <= tolerance * other.norm(dim=-1)).all())


def _head_shares(model: pk.Model, block: str, seen: dict[str, Tensor]) -> Shares:
    """A head adds its `hook_result`. Where a norm stands before the addition, as in Gemma 2, it adds
    that through the norm, at the scale of the whole."""
    z, branch = model.find_sites([f"{block}.attn.hook_z", f"{block}.hook_attn_out"])
    results, added = seen[f"{block}.attn.hook_result"], seen[f"{block}.hook_attn_out"]
    inputs = seen[f"{block}.attn.hook_z"].shape[2:].numel()
    bias = z.module.forward(results.new_zeros(1, 1, inputs))
    # A quantized layer may round its input too, so it is linear only to that rounding.
    least = 1e-3 if all(weight.is_floating_point() for weight in z.module.parameters()) else 0.05
    if _close(results.sum(2) + bias, added, least):
        return unchanged
    if next(branch.module.children(), None) is None:
        for centres in (False, True):
            through = _ThroughNorm(branch.module, z.module, inputs, centres)
            constant = through(results, bias_alone=True)
            if _close(through(results).sum(2) + constant, added, least):
                return through
    raise _no_edges(f"the heads of {block} do not add up to its attention's output.")


@dataclass(frozen=True)
class _ThroughNorm:
    """The norm is taken for `gain * centred(x) / scale + shift`, and is asked for each of those."""

    norm: nn.Module
    projection: nn.Module
    inputs: int
    centres: bool

    def __call__(self, results: Tensor, bias_alone: bool = False) -> Tensor:
        """With `bias_alone`, what the biases add."""
        bias = kit.whole_forward(self.projection, results.new_zeros(1, 1, self.inputs))
        total = results.sum(2) + bias
        signs = (-1) ** torch.arange(total.shape[-1], device=total.device).to(total).view(1, 1, -1)
        shift = wide(self.norm.forward(signs * 0))
        gain = (wide(self.norm.forward(signs)) - shift) / self._centred(signs)
        unscaled, scaled = gain * self._centred(total), wide(self.norm.forward(total)) - shift
        factor = (unscaled * scaled).sum(-1) / unscaled.square().sum(-1).clamp(min=1e-30)
        gain = gain * factor[..., None]
        if bias_alone:
            return gain * self._centred(bias) + shift
        return gain[:, :, None] * self._centred(results)

    def _centred(self, x: Tensor) -> Tensor:
        return wide(x) - wide(x).mean(-1, keepdim=True) if self.centres else wide(x)
