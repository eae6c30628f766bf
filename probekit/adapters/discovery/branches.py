"""What a block adds to the stream.

Noise at every innermost module makes the outputs differ, also where weights are zero, and a search
finds those that sum to the block's change. That is then verified with random values in their place.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from probekit.adapters.discovery.blocks import Block, is_leaf
from probekit.adapters.discovery.trial import KEPT, Edits, Trace, Trial
from probekit.adapters.taps import SOFTMAXES, Output, Residual

NAMES = "hook_attn_out", "hook_cross_attn_out", "hook_mlp_out"
MIDDLES = "hook_resid_mid", "hook_resid_mid2"
_MOST_CANDIDATES = 20
_Outputs = dict[nn.Module, Tensor]


@dataclass(frozen=True)
class Sum:
    block: Block
    branches: Sequence[nn.Module]
    norms: Sequence[nn.Module] = ()
    """In a post-norm block, the one that follows each branch."""

    def holds(self, trial: Trial, trace: Trace) -> bool:
        block, stream = self.block, self.block.x(trace)
        for index, branch in enumerate(self.branches):
            if stream is None or (added := block.y(trace, branch)) is None:
                return False
            stream = stream + added
            if self.norms:
                if not trial.close(stream, block.x(trace, self.norms[index])):
                    return False
                stream = block.y(trace, self.norms[index])
        return trial.close(stream, block.y(trace))

    def window(self, trace: Trace, branch: nn.Module) -> list[nn.Module]:
        """The modules that run wholly between the branch before and this one's end."""
        index, until = self.branches.index(branch), trace[branch].end
        since = trace[self.branches[index - 1]].end if index else -1
        inner = self.block.inner(trace)
        return [m for m in inner if since < trace[m].start and trace[m].end <= until]

    def randomised(self, trial: Trial, clean: Trace) -> Edits:
        noise = partial(trial.noise, size=self.block.size)
        taps = (self.block.tap(Output, branch, clean) for branch in self.branches)
        return [self.block.pinned(), *((tap, noise) for tap in taps)]


def offer_branches(
    trial: Trial, clean: Trace, blocks: Sequence[Block], declared: Mapping[str, str]
) -> list[Block]:
    """Returns the blocks whose branches add up. `declared` has paths within a block, by name."""
    noisy = trial.run([edit for block in blocks for edit in _noisy(trial, clean, block, declared)])
    sums = list(filter(None, (_search(trial, noisy, block, declared) for block in blocks)))
    tried = trial.run([edit for total in sums for edit in total.randomised(trial, clean)])
    sums = [total for total in sums if total.holds(trial, tried)]
    _offer_by_role(trial, clean, sums)
    _offer_middles(trial, clean, tried, sums)
    for block in blocks:
        reason = "no outputs of its modules add up to what the block does to the stream"
        block.deny(reason, *NAMES, *MIDDLES)
    return [total.block for total in sums]


def _outputs(block: Block, trace: Trace) -> _Outputs:
    """Those that are shaped like the stream."""
    outputs = {module: block.y(trace, module) for module in block.inner(trace)}
    width = block.entering.shape[2]
    return {module: y for module, y in outputs.items() if y is not None and y.shape[2] == width}


def _noisy(trial: Trial, clean: Trace, block: Block, declared: Mapping[str, str]) -> Edits:
    def passes_on(module: nn.Module, y: Tensor) -> bool:
        """A declared branch, as a dropout after it does."""
        stated = clean.once(map(block.module.get_submodule, declared.values()))
        earlier = (branch for branch in stated if clean[branch].end < clean[module].start)
        return any(trial.close(block.y(clean, branch), y) for branch in earlier)

    edits = [block.pinned()]
    for module, y in _outputs(block, clean).items():
        innermost = not any(part in clean.seen for part in list(module.modules())[1:])
        if innermost and not passes_on(module, y):
            size = float(y.square().mean(-1).sqrt().median()) or block.size
            edits.append((Output(module), partial(trial.disturbed, size=size)))
    return edits


def _search(trial: Trial, trace: Trace, block: Block, declared: Mapping[str, str]) -> Sum | None:
    pre, post, outputs = block.x(trace), block.y(trace), _outputs(block, trace)
    assert pre is not None and post is not None
    stated = [block.module.get_submodule(path) for path in declared.values()]
    # Of modules that pass one value on, the last is the one whose output is really added.
    order = sorted(outputs, key=lambda m: (m not in stated, trace[m].y.flat, -trace[m].end))
    distinct: _Outputs = {}
    for module in order:
        if not any(torch.equal(outputs[module], other) for other in distinct.values()):
            distinct[module] = outputs[module]
    candidates = sorted(list(distinct)[:_MOST_CANDIDATES], key=lambda module: trace[module].end)
    if not candidates:
        return None
    outputs = {module: outputs[module] for module in candidates}
    scale = post.norm(dim=-1, keepdim=True).clamp(min=1e-20)
    vectors = torch.stack([*outputs.values(), pre - post]) / scale
    products = (vectors.flatten(1).double() @ vectors.flatten(1).double().T).numpy()

    def cost(chosen: tuple[int, ...]) -> float:
        error = abs(products[[*chosen, -1]][:, [*chosen, -1]].sum() / scale.numel()) ** 0.5
        return float((error + 1e-6) * 1.3 ** len(chosen))

    indices = range(len(candidates))
    subsets = (subset for size in (1, 2, 3) for subset in combinations(indices, size))
    best = Sum(block, [candidates[index] for index in min(subsets, key=cost)])
    return best if best.holds(trial, trace) else _post_norm(trial, trace, block, outputs)


def _post_norm(trial: Trial, trace: Trace, block: Block, outputs: _Outputs) -> Sum | None:
    stream, branches, norms = block.x(trace), list[nn.Module](), list[nn.Module]()
    for norm in filter(is_leaf, block.inner(trace)):
        entering, since = block.x(trace, norm), trace[norms[-1]].end if norms else -1
        for branch, added in outputs.items():
            timely = since < trace[branch].end < trace[norm].start
            if timely and stream is not None and trial.close(stream + added, entering):
                stream = block.y(trace, norm)
                branches.append(branch)
                norms.append(norm)
                break
    return Sum(block, branches, norms) if branches else None


def _offer_by_role(trial: Trial, clean: Trace, sums: Sequence[Sum]) -> None:
    """Attention is the branch that carries one token's change to others, and the MLP the one that
    heeds neither other tokens nor the encoder."""
    mixing, crossing = _responding(trial, clean, sums, other_source=False), set()
    if trial.subject.stream("encoder") == "source":
        decoder = [total for total in sums if total.block.stream == "main"]
        crossing = _responding(trial, clean, decoder, other_source=True)
    attending = _attending(trial, [total.block for total in sums if len(total.branches) == 1])
    for total in sums:
        block, branches = total.block, set(total.branches)
        block.post_norm = bool(total.norms)
        mixers = (branches & mixing) - crossing
        roles = mixers, branches & crossing, branches - mixing - crossing
        for name, role in zip(NAMES, roles, strict=True):
            certain = len(branches) > 1 or name == "hook_mlp_out" or block in attending
            if len(role) == 1 and certain:
                block.offer(name, block.tap(Output, next(iter(role)), clean))
        if site := block.sites.get("hook_attn_out"):
            block.attention = total.window(clean, site.module)
        if site := block.sites.get("hook_mlp_out"):
            block.mlp = total.window(clean, site.module)
        added = f"it adds {len(branches)} branch(es) to the stream"
        block.deny(f"{added}, of which {len(mixers)} mix tokens", *NAMES)


def _attending(trial: Trial, blocks: Sequence[Block]) -> set[Block]:
    """Those that take a softmax. A block with one branch may instead be a state-space layer."""
    attending, trace = set[Block](), Trace()

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func in (*SOFTMAXES, F.scaled_dot_product_attention):
                attending.update(block for block in blocks if block.module in trace.running)
            return func(*args, **(kwargs or {}))

    if blocks:
        with Watcher():
            trial.run(trace=trace)
    return attending


def _responding(
    trial: Trial, clean: Trace, sums: Sequence[Sum], other_source: bool
) -> set[nn.Module]:
    """The branches in which something changes beyond the first token, when that token changes or
    else the encoder's input. Each is made to add nothing, so that it passes no change on."""
    raw: dict[nn.Module, list[Tensor]] = {}

    def silenced(branch: nn.Module, y: Tensor) -> Tensor:
        raw.setdefault(branch, []).append(y[:, 1:KEPT].clone())
        return torch.zeros_like(y)

    def first_token_changed(size: float, x: Tensor) -> Tensor:
        return torch.cat([trial.disturbed(x[:, :1], 3 * size), x[:, 1:]], 1)

    taps = {branch: s.block.tap(Output, branch, clean) for s in sums for branch in s.branches}
    edits = [(tap, partial(silenced, branch)) for branch, tap in taps.items()]
    pins = [total.block.pinned() for total in sums]
    before = trial.run([*pins, *edits])
    if not other_source:
        pins = [s.block.pinned(partial(first_token_changed, s.block.size)) for s in sums]
    after = trial.run([*pins, *edits], other_source=other_source)

    def differs(total: Sum, branch: nn.Module) -> bool:
        block, outputs, window = total.block, raw[branch], total.window(clean, branch)
        if not trial.close(*outputs):
            return True
        if outputs[0].any():  # experts get their tokens sorted, so only this can be compared
            return False
        for module in after.once(before.once(window)):  # its last weights may be zero
            old, new = block.x(before, module), block.x(after, module)
            if old is None or new is None or old.shape[1] == 1:
                continue
            if not trial.close(old[:, 1:], new[:, 1:]):
                return True
        return False

    return {branch for total in sums for branch in total.branches if differs(total, branch)}


def _offer_middles(trial: Trial, clean: Trace, tried: Trace, sums: Sequence[Sum]) -> None:
    """The stream between two branches is an input that must also be the skip connection."""
    for index, name in enumerate(MIDDLES):
        readers: dict[Block, tuple[Sum, nn.Module]] = {}
        for total in sums:
            if len(total.branches) <= index + 1:
                continue
            if total.norms:
                total.block.offer(name, total.block.tap(Output, total.norms[index], clean))
            elif (reader := _reader(trial, tried, total, index)) is not None:
                readers[total.block] = total, reader
        edits = [edit for total, _ in readers.values() for edit in total.randomised(trial, clean)]
        taps = {block: block.tap(Residual, reader, clean) for block, (_, reader) in readers.items()}
        edits += [(tap, partial(trial.noise, size=block.size)) for block, tap in taps.items()]
        trace = trial.run(edits) if readers else clean
        for block, (total, reader) in readers.items():
            later = (block.y(trace, branch) for branch in total.branches[index + 1 :])
            parts: list[Any] = [block.x(trace, reader), *later]
            if trial.close(sum(parts[1:], parts[0]), block.y(trace)):
                block.offer(name, taps[block])
        for total in sums:
            total.block.deny("no module reads the stream between its branches", name)


def _reader(trial: Trial, trace: Trace, total: Sum, index: int) -> nn.Module | None:
    block, done = total.block, total.branches[: index + 1]
    parts: list[Any] = [block.x(trace), *(block.y(trace, branch) for branch in done)]
    middle: Any = sum(parts)
    later = (module for module in block.inner(trace) if trace[module].start > trace[done[-1]].end)
    return next((module for module in later if trial.close(block.x(trace, module), middle)), None)
