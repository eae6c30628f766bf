"""What a block adds to the stream.

Noise at every innermost module makes the outputs differ, also where weights are zero, and a search
finds those that sum to the block's change. That is then verified with random values in their place.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from probekit.adapters.discovery.blocks import Block
from probekit.adapters.discovery.trial import KEPT, Edit, Trace, Trial
from probekit.adapters.taps import SOFTMAXES, Output, Residual
from probekit.tokens.sites import Tap

NAMES = "hook_attn_out", "hook_cross_attn_out", "hook_mlp_out"
_MIDDLES = "hook_resid_mid", "hook_resid_mid2"
_MOST_CANDIDATES = 20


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

    def randomised(self, trial: Trial, clean: Trace) -> list[tuple[Tap, Edit]]:
        noise = partial(trial.noise, size=self.block.size)
        taps = (self.block.tap(Output, each, clean) for each in self.branches)
        return [self.block.pinned(), *((tap, noise) for tap in taps)]


def offer_branches(
    trial: Trial, clean: Trace, blocks: Sequence[Block], declared: Mapping[str, str]
) -> list[Block]:
    """Returns the blocks whose branches add up. `declared` has paths within a block, by name."""
    noisy = trial.run([edit for block in blocks for edit in _noisy(trial, clean, block, declared)])
    sums = [found for block in blocks if (found := _search(trial, noisy, block, declared))]
    tried = trial.run([edit for each in sums for edit in each.randomised(trial, clean)])
    sums = [each for each in sums if each.holds(trial, tried)]
    _offer_by_role(trial, clean, sums)
    _offer_middles(trial, clean, tried, sums)
    for block in blocks:
        reason = "no outputs of its modules add up to what the block does to the stream"
        block.deny(reason, *(name for name in (*NAMES, *_MIDDLES) if name not in block.lacks))
    return [each.block for each in sums]


def _outputs(block: Block, trace: Trace) -> dict[nn.Module, Tensor]:
    """Those that are shaped like the stream."""
    found = {module: block.y(trace, module) for module in block.inner(trace)}
    width = block.entering.shape[2]
    return {module: y for module, y in found.items() if y is not None and y.shape[2] == width}


def _noisy(
    trial: Trial, clean: Trace, block: Block, declared: Mapping[str, str]
) -> list[tuple[Tap, Edit]]:
    def disturbed(size: float, y: Tensor) -> Tensor:
        return y + trial.noise(y, size)

    def passes_on(module: nn.Module, y: Tensor) -> bool:
        """A declared branch, as a dropout after it does."""
        stated = clean.once(map(block.module.get_submodule, declared.values()))
        earlier = (each for each in stated if clean[each].end < clean[module].start)
        return any(trial.close(block.y(clean, each), y) for each in earlier)

    edits = [block.pinned()]
    for module, y in _outputs(block, clean).items():
        innermost = not any(each in clean.seen for each in list(module.modules())[1:])
        if innermost and not passes_on(module, y):
            size = float(y.square().mean(-1).sqrt().median()) or block.size
            edits.append((Output(module), partial(disturbed, size)))
    return edits


def _search(trial: Trial, trace: Trace, block: Block, declared: Mapping[str, str]) -> Sum | None:
    pre, post, outputs = block.x(trace), block.y(trace), _outputs(block, trace)
    assert pre is not None and post is not None
    stated = [block.module.get_submodule(path) for path in declared.values()]
    # Of modules that pass one value on, the last is the one whose output is really added.
    order = sorted(outputs, key=lambda m: (m not in stated, trace[m].y.flat, -trace[m].end))
    distinct: dict[nn.Module, Tensor] = {}
    for module in order:
        if not any(torch.equal(outputs[module], other) for other in distinct.values()):
            distinct[module] = outputs[module]
    candidates = sorted(list(distinct)[:_MOST_CANDIDATES], key=lambda each: trace[each].end)
    if not candidates:
        return None
    scale = post.norm(dim=-1, keepdim=True).clamp(min=1e-20)
    vectors = torch.stack([*(outputs[each] for each in candidates), pre - post]) / scale
    products = (vectors.flatten(1).double() @ vectors.flatten(1).double().T).numpy()

    def cost(chosen: tuple[int, ...]) -> float:
        error = abs(products[[*chosen, -1]][:, [*chosen, -1]].sum() / scale.numel()) ** 0.5
        return float((error + 1e-6) * 1.3 ** len(chosen))

    subsets = (each for size in (1, 2, 3) for each in combinations(range(len(candidates)), size))
    found = Sum(block, [candidates[index] for index in min(subsets, key=cost)])
    return found if found.holds(trial, trace) else _post_norm(trial, trace, block, candidates)


def _post_norm(trial: Trial, trace: Trace, block: Block, candidates: list[nn.Module]) -> Sum | None:
    stream, branches, norms = block.x(trace), list[nn.Module](), list[nn.Module]()
    for module in block.inner(trace):
        entering, since = block.x(trace, module), trace[norms[-1]].end if norms else -1
        for each in candidates if next(module.children(), None) is None else ():
            added = block.y(trace, each)
            assert added is not None
            timely = since < trace[each].end < trace[module].start
            if timely and stream is not None and trial.close(stream + added, entering):
                stream = block.y(trace, module)
                branches.append(each)
                norms.append(module)
                break
    return Sum(block, branches, norms) if branches else None


def _offer_by_role(trial: Trial, clean: Trace, sums: Sequence[Sum]) -> None:
    """Attention is the branch that carries one token's change to others, and the MLP the one that
    heeds neither other tokens nor the encoder."""

    def first_token_changed(size: float, x: Tensor) -> Tensor:
        return torch.cat([x[:, :1] + trial.noise(x[:, :1], 3 * size), x[:, 1:]], 1)

    windows = {branch: window for each in sums for branch, window in _windows(each, clean)}
    pins = [each.block.pinned(partial(first_token_changed, each.block.size)) for each in sums]
    mixing = _responding(trial, clean, sums, windows, pins)
    crossing = set()
    if trial.subject.stream("encoder") == "source":
        pins = [each.block.pinned() for each in sums if each.block.stream == "main"]
        decoder = [each for each in sums if each.block.stream == "main"]
        crossing = _responding(trial, clean, decoder, windows, pins, other_source=True)
    attending = _attending(trial, [each.block for each in sums if not each.branches[1:]])
    for each in sums:
        block, branches = each.block, set(each.branches)
        block.post_norm = bool(each.norms)
        roles = (branches & mixing) - crossing, branches & crossing, branches - mixing - crossing
        for name, role in zip(NAMES, roles, strict=True):
            if len(role) == 1 and (
                len(branches) > 1 or name == "hook_mlp_out" or block in attending
            ):
                block.offer(name, block.tap(Output, next(iter(role)), clean))
        for name, part in (("hook_attn_out", "attention"), ("hook_mlp_out", "mlp")):
            if name in block.sites:
                setattr(block, part, windows[block.sites[name].module])
        count, mixers = len(branches), len(roles[0])
        block.deny(
            f"it adds {count} branch(es) to the stream, of which {mixers} mix tokens", *NAMES
        )


def _attending(trial: Trial, blocks: Sequence[Block]) -> set[Block]:
    """Those that take a softmax. A block with one branch may instead be a state-space layer."""
    found, trace = set[Block](), Trace()

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func in (*SOFTMAXES, F.scaled_dot_product_attention):
                found.update(block for block in blocks if block.module in trace.running)
            return func(*args, **(kwargs or {}))

    if blocks:
        with Watcher():
            trial.run(trace=trace)
    return found


def _windows(found: Sum, trace: Trace) -> list[tuple[nn.Module, list[nn.Module]]]:
    """Each branch, with the modules that run wholly between the branch before and its own end."""
    ends = [-1, *(trace[each].end for each in found.branches)]
    inner = found.block.inner(trace)
    return [
        (branch, [m for m in inner if since < trace[m].start and trace[m].end <= until])
        for branch, (since, until) in zip(found.branches, pairwise(ends), strict=True)
    ]


def _responding(
    trial: Trial,
    clean: Trace,
    sums: Sequence[Sum],
    windows: Mapping[nn.Module, Sequence[nn.Module]],
    pins: Sequence[tuple[Tap, Edit]],
    other_source: bool = False,
) -> set[nn.Module]:
    """The branches in which something changes beyond the first token. Each is made to add nothing,
    so that it passes no change on to the next."""
    raw: dict[nn.Module, list[Tensor]] = {}

    def silenced(branch: nn.Module, y: Tensor) -> Tensor:
        raw.setdefault(branch, []).append(y[:, 1:KEPT].clone())
        return torch.zeros_like(y)

    taps = {branch: s.block.tap(Output, branch, clean) for s in sums for branch in s.branches}
    edits = [(tap, partial(silenced, branch)) for branch, tap in taps.items()]
    before = trial.run([*(each.block.pinned() for each in sums), *edits])
    after = trial.run([*pins, *edits], other_source=other_source)

    def differs(block: Block, branch: nn.Module) -> bool:
        ran = after.once(before.once(windows[branch]))
        pairs = [(block.x(before, each), block.x(after, each)) for each in ran]
        known = [(a[:, 1:], b[:, 1:]) for a, b in pairs if a is not None and b is not None]
        by_token = [(a, b) for a, b in known if a.shape[1]]
        # Experts get their tokens sorted, so only the branch's own output can be compared there.
        zeros = not raw[branch][0].any()
        return not all(trial.close(*pair) for pair in [raw[branch], *by_token * zeros])

    return {branch for each in sums for branch in each.branches if differs(each.block, branch)}


def _offer_middles(trial: Trial, clean: Trace, tried: Trace, sums: Sequence[Sum]) -> None:
    """The stream between two branches is an input that must also be the skip connection."""
    for index, name in enumerate(_MIDDLES):
        readers: dict[Block, tuple[Sum, nn.Module]] = {}
        for each in (each for each in sums if len(each.branches) > index + 1):
            block = each.block
            if each.norms:
                block.offer(name, block.tap(Output, each.norms[index], clean))
            elif (reader := _reader(trial, tried, each, index)) is not None:
                readers[block] = each, reader
        edits = [edit for each, _ in readers.values() for edit in each.randomised(trial, clean)]
        taps = {block: block.tap(Residual, reader, clean) for block, (_, reader) in readers.items()}
        edits += [(tap, partial(trial.noise, size=block.size)) for block, tap in taps.items()]
        trace = trial.run(edits) if readers else clean
        for block, (each, reader) in readers.items():
            parts = [
                block.x(trace, reader),
                *(block.y(trace, b) for b in each.branches[index + 1 :]),
            ]
            if trial.close(sum(parts), block.y(trace)):  # type: ignore[arg-type]
                block.offer(name, taps[block])
        for each in sums:
            each.block.deny("no module reads the stream between its branches", name)


def _reader(trial: Trial, trace: Trace, found: Sum, index: int) -> nn.Module | None:
    block, done = found.block, found.branches[: index + 1]
    parts: list[Any] = [block.x(trace), *(block.y(trace, each) for each in done)]
    middle: Any = sum(parts)
    later = (each for each in block.inner(trace) if trace[each].start > trace[done[-1]].end)
    return next((each for each in later if trial.close(block.x(trace, each), middle)), None)
