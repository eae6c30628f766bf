"""What the MLP and each head read, and the MLP's hidden layer.

Each is verified as a bottleneck: with it held at its unedited value, another stream changes nothing.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor, nn

from probekit.adapters.discovery.attention import projections
from probekit.adapters.discovery.blocks import Block, is_leaf
from probekit.adapters.discovery.trial import KEPT, Edit, Trace, Trial
from probekit.adapters.head_taps import HeadInputs, NormedAgain
from probekit.adapters.taps import Input
from probekit.tokens.sites import Layout, Site, Tap

_ROLES, _WHOLE = ("q", "k", "v"), "hook_attn_branch_in"
FINER = *(f"hook_{role}_input" for role in _ROLES), _WHOLE, "hook_mlp_in"


def offer_inputs(trial: Trial, clean: Trace, blocks: Sequence[Block]) -> None:
    for name, find in (("mlp.hook_post", _hidden), ("hook_mlp_in", _mlp_input)):
        taps = {block: find(trial, clean, block) for block in blocks if block.mlp}
        tried = [(b, name, tap, b.sites["hook_mlp_out"]) for b, tap in taps.items() if tap]
        _offer_bottlenecks(trial, tried)
    _offer_bottlenecks(trial, [entry for block in blocks for entry in _heads(trial, clean, block)])
    taps = {block: _attention_input(trial, clean, block) for block in blocks if block.attention}
    wholes = [(b, _WHOLE, tap, b.sites["hook_attn_out"]) for b, tap in taps.items() if tap]
    _offer_bottlenecks(trial, wholes)
    for block in blocks:
        block.deny("no single tensor of that kind decides its MLP", "mlp.hook_post", "hook_mlp_in")
        block.deny("no module reads the stream for its attention alone", _WHOLE)
        reason = "no projection of its heads reads the stream, directly or through one norm"
        block.deny(reason, *(f"hook_{role}_input" for role in _ROLES))


def _hidden(trial: Trial, trace: Trace, block: Block) -> Tap | None:
    layers = [layer for layer in projections(block.mlp) if block.x(trace, layer) is not None]
    return block.tap(Input, layers[-1], trace) if len(layers) > 1 else None


def _mlp_input(trial: Trial, trace: Trace, block: Block) -> Tap | None:
    middles = (block.sites.get(name) for name in ("hook_resid_mid2", "hook_resid_mid"))
    middle, stream = next(filter(None, middles), None), block.x(trace)
    if middle is not None:
        side = block.y if block.post_norm else block.x
        stream = side(trace, middle.module)
    if (tap := _reading(trial, trace, block, block.mlp, stream)) or block.post_norm:
        return tap
    norm = _norm_before(trial, trace, block, block.mlp[0])  # shared with attention
    return None if norm is None else NormedAgain(block.mlp[0], norm)


def _attention_input(trial: Trial, trace: Trace, block: Block) -> Tap | None:
    """Not in a parallel block, whose MLP may share the norm."""
    in_turn = "hook_resid_mid" in block.sites or not block.mlp
    return _reading(trial, trace, block, block.attention, block.x(trace)) if in_turn else None


def _reading(
    trial: Trial, trace: Trace, block: Block, branch: Sequence[nn.Module], stream: Tensor | None
) -> Tap | None:
    """The branch's norm, if it has one, since a module around that may keep a skip connection."""
    readers = [module for module in branch if trial.close(block.x(trace, module), stream)]
    norms = [m for m in readers if is_leaf(m) and not projections([m])]
    if norms and not block.post_norm:
        readers = norms
    return block.tap(Input, readers[0], trace) if readers else None


def _heads(trial: Trial, trace: Trace, block: Block) -> Iterator[tuple[Block, str, Tap, Site]]:
    for role in _ROLES:
        if (site := block.sites.get(f"attn.hook_{role}")) and trace[site.module].simple:
            norm = _norm_before(trial, trace, block, site.module)
            if norm is not None or trial.close(block.x(trace, site.module), block.x(trace)):
                gated = block.query_and_gate if role == "q" else None
                layout = gated or site.layout
                yield block, f"hook_{role}_input", HeadInputs(site.module, norm, layout), site


def _norm_before(trial: Trial, trace: Trace, block: Block, module: nn.Module) -> nn.Module | None:
    for norm in block.inner(trace):
        before = trace[norm].simple and trace[norm].end < trace[module].start
        reads = before and trial.close(block.x(trace, norm), block.x(trace))
        if reads and trial.close(block.y(trace, norm), block.x(trace, module)):
            return norm
    return None


def _offer_bottlenecks(trial: Trial, tried: Sequence[tuple[Block, str, Tap, Site]]) -> None:
    """Each entry has a block, a name, its tap, and the site that it must decide."""
    held: dict[Tap, Tensor] = {}
    effects: dict[Tap, list[Tensor]] = {tap: [] for _, _, tap, _ in tried}

    def hold(tap: Tap, x: Tensor) -> Tensor:
        return held.setdefault(tap, x.clone()).clone()

    def watch(tap: Tap, layout: Layout, y: Tensor) -> Tensor:
        effects[tap].append(layout.view(y)[:, :KEPT].clone().flatten(2))
        return y

    edits: list[tuple[Tap, Edit]] = [(tap, partial(hold, tap)) for tap in effects]
    edits += [(site.tap, partial(watch, tap, site.layout)) for _, _, tap, site in tried]
    blocks = dict.fromkeys(block for block, *_ in tried)
    if not blocks:
        return
    trial.run([*(block.pinned() for block in blocks), *edits])
    trial.run([*(b.pinned(partial(trial.disturbed, size=b.size)) for b in blocks), *edits])
    for block, name, tap, _ in tried:
        if trial.close(*effects[tap]):
            width = block.entering.shape[2] if isinstance(tap, HeadInputs) else None
            block.offer(name, tap, Layout(block.stream, width))
