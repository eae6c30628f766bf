"""The inside of attention, found by watching it multiply queries, keys and values.

Their gradients show which columns of which projection each one came from.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from probekit.adapters.discovery.blocks import Block
from probekit.adapters.discovery.trial import KEPT, Trace, Trial, Value
from probekit.adapters.head_taps import HeadResults, by_head
from probekit.adapters.taps import SOFTMAXES, Input, Output, Softmax
from probekit.tokens.sites import Layout

FINER = tuple(f"attn.hook_{part}" for part in ("q", "k", "v", "result"))
NAMES = "attn.hook_pattern", "attn.hook_z", *FINER
_PRODUCTS = (
    *(torch.matmul, Tensor.matmul, Tensor.__matmul__),
    *(torch.bmm, Tensor.bmm, torch.baddbmm, Tensor.baddbmm),
)


@dataclass
class _Watched:
    block: Block
    projected: dict[nn.Module, Tensor] = field(default_factory=dict)
    scored: bool = False
    softmaxes: list[tuple[nn.Module, Tensor]] = field(default_factory=list)
    crossing: list[tuple[nn.Module, torch.Size]] = field(default_factory=list)
    """The module and shape of each softmax in the branch that reads the encoder."""
    z: list[Tensor] = field(default_factory=list)
    """`[batch, position, head, width]`, for each attention in the branch."""
    weighted: Tensor | None = None
    """The last of those as attention gave it, heads first and with its graph."""
    read: dict[nn.Module, Tensor] = field(default_factory=dict)
    """The projections' inputs, with their graphs."""
    roles: dict[str, tuple[nn.Module, Layout]] = field(default_factory=dict)
    """Where `q`, `k`, `v` and `pattern` were found."""

    def keep(self, module: nn.Module, x: Tensor) -> Tensor:
        self.read[module] = x
        return x

    def leaf(self, module: nn.Module, y: Tensor) -> Tensor:
        self.projected[module] = y.detach().requires_grad_()
        return self.projected[module].clone()


def projections(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """Linear layers of any library. One with an adapter inside counts once."""
    linear = [layer for layer in modules if hasattr(layer, "in_features") or hasattr(layer, "nf")]
    inner = {part for layer in linear for part in list(layer.modules())[1:]}
    return [layer for layer in linear if layer not in inner]


def offer_attention(trial: Trial, blocks: Sequence[Block]) -> None:
    watched, trace = [_Watched(block) for block in blocks if block.attention], Trace()
    edits = [seen.block.pinned() for seen in watched]
    for seen in watched:
        for module in projections(seen.block.attention):
            edits.append((Input(module), partial(seen.keep, module)))
            edits.append((Output(module), partial(seen.leaf, module)))
    undo = trial.subject.show_attention()
    try:
        with torch.enable_grad(), _Watcher(trial, trace, watched):
            trial.run(edits, trace)
    finally:
        undo()
    for seen in watched:
        _offer_crossing(trace, seen, trace[trial.root].x)
        if len(seen.z) == 1:
            _offer(trial, trace, seen)
            seen.block.deny("its attention does not compute that as a tensor of its own", *NAMES)
    for block in blocks:
        reason = "no single attention of one softmax between two products was seen in it"
        block.deny(reason, *NAMES)


def _as_product(args: Any, result: Tensor, weighs_values: bool) -> list[Tensor] | None:
    """An einsum of attention as `[batch, head, m, k] @ [batch, head, k, n]`, and its result."""
    operands = args[1] if isinstance(args[1], list | tuple) else args[1:]
    terms = re.fullmatch(r"(\w{4}),(\w{4})->(\w{4})", str(args[0]).replace(" ", ""))
    if terms is None:
        return None
    summed = set(terms[1]) & set(terms[2]) - set(terms[3])
    if len(summed) != 1:
        return None
    parts, [k] = dict(zip(terms.groups()[:2], operands, strict=True)), summed
    square = next((t for t, x in parts.items() if t[3] == k and x.shape[2] == x.shape[3]), None)
    if (layout := square if weighs_values else terms[3]) is None:
        return None
    left, right = sorted(parts, key=lambda term: layout[2] not in term)
    n = next(axis for axis in terms[3] if axis not in left)
    wanted = layout[:3] + k, layout[:2] + k + n, layout[:3] + n
    given = (left, right, terms[3])
    if any(set(old) != set(new) for old, new in zip(given, wanted, strict=True)):
        return None
    tensors = parts[left], parts[right], result
    return [torch.einsum(f"{a}->{b}", x) for a, b, x in zip(given, wanted, tensors, strict=True)]


class _Watcher(TorchFunctionMode):
    def __init__(self, trial: Trial, trace: Trace, watched: Sequence[_Watched]) -> None:
        super().__init__()
        self.trial, self.trace = trial, trace
        self.blocks = {seen.block.module: seen for seen in watched}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func not in (*SOFTMAXES, *_PRODUCTS, torch.einsum, F.scaled_dot_product_attention):
            return result
        watched = next((self.blocks[m] for m in self.trace.running if m in self.blocks), None)
        if watched is None:
            return result
        branch = self.trace.seen.get(watched.block.sites["hook_attn_out"].module)
        if branch and branch.end > 0:  # attention is over
            cross = watched.block.sites.get("hook_cross_attn_out")
            added = self.trace.seen.get(cross.module) if cross else None
            if func in SOFTMAXES and cross and not (added and added.end > 0):
                watched.crossing.append((self.trace.running[-1], result.shape))
            return result
        rows, length = watched.block.entering.shape[:2]
        given = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        returned = result
        if func is torch.einsum:
            if (product := _as_product(args, result, bool(watched.softmaxes))) is None:
                return result
            *given, result = product
        if func in SOFTMAXES:
            returned = result.roll(1, -1) if result.shape[-2:] == (length, length) else result
            watched.softmaxes.append((self.trace.running[-1], returned))
        elif func is F.scaled_dot_product_attention:
            named = dict(zip(("query", "key", "value"), args, strict=False)) | kwargs
            for role in ("query", "key", "value"):
                self._trace_back(watched, role[0], named[role])
            watched.weighted = result
            watched.z.append(result.detach().transpose(1, 2)[:, :KEPT])
        elif result.ndim > 2 and not watched.scored and result.shape[-2:] == (length, length):
            watched.scored = True
            self._trace_back(watched, "q", given[-2].reshape(rows, -1, *given[-2].shape[-2:]))
            keys = given[-1].mT.reshape(rows, -1, length, given[-2].shape[-1])
            self._trace_back(watched, "k", keys)
        elif watched.softmaxes and result.ndim > 2 and given[-2].shape[-2:] == (length, length):
            self._trace_back(watched, "v", given[-1].reshape(rows, -1, *given[-1].shape[-2:]))
            z = result.detach().reshape(rows, -1, *result.shape[-2:])
            watched.weighted = result
            watched.z.append(z.transpose(1, 2)[:, :KEPT])
            module, pattern = watched.softmaxes[-1]
            used = self.trial.close(given[-2].reshape(-1, length), pattern.flatten(0, -2))
            if used and pattern.shape == (*z.shape[:3], length):
                watched.roles["pattern"] = module, Layout(watched.block.stream, pattern=True)
        return returned

    def _trace_back(self, watched: _Watched, role: str, x: Tensor) -> None:
        """`x` is `[batch, head, position, width]`."""
        if x.ndim != 4 or not x.requires_grad or x.shape[2] != watched.block.entering.shape[1]:
            return
        whole = self._reaching(watched, x)
        if len(whole) != 1:
            return
        [(module, weights)], width = whole.items(), x.shape[3]
        columns = weights.nonzero()[:, 0]
        if len(columns) % width or x.shape[1] % (len(columns) // width):
            return
        for head in (0, -1):  # a norm over all heads lets a little through to the others
            of_head = self._reaching(watched, x[:, head]).get(module, weights * 0)
            if of_head[columns.view(-1, width)[head]].sum() <= 0.5 * of_head.sum():
                return
        part: Sequence[int] | None = None
        if len(columns) < len(weights):
            span = range(int(columns[0]), int(columns[-1]) + 1)
            part = span if len(span) == len(columns) else tuple(columns.tolist())
        watched.roles[role] = module, Layout(watched.block.stream, width, columns=part)

    def _reaching(self, watched: _Watched, x: Tensor) -> dict[nn.Module, Tensor]:
        """How much each column of a projection's output matters to `x`."""
        leaves, direction = list(watched.projected.values()), self.trial.noise(x, 1)
        gradients = torch.autograd.grad(x, leaves, direction, retain_graph=True, allow_unused=True)
        pairs = zip(watched.projected, gradients, strict=True)
        return {m: g.float().abs().flatten(0, -2).sum(0).cpu() for m, g in pairs if g is not None}


def _offer(trial: Trial, trace: Trace, watched: _Watched) -> None:
    block, [z] = watched.block, watched.z
    for role, (module, layout) in watched.roles.items():
        if role != "pattern" and not trace[module].y.flat and trace[module].calls == 1:
            block.offer(f"attn.hook_{role}", Output(module), layout)
        elif role == "pattern" and len(watched.softmaxes) == 1 and module in block.attention:
            block.offer("attn.hook_pattern", Softmax(module), layout)
    for module in reversed(projections(block.attention)):
        if trace[module].x.flat:
            continue
        plain = trial.close(block.x(trace, module), z.flatten(2))
        if not plain and not _reads_gated(trial, watched, module):
            continue
        layout = Layout(block.stream, z.shape[3])
        block.offer("attn.hook_z", Input(module), layout)
        block.query_and_gate = None if plain else _query_and_gate(watched)
        if not plain and block.query_and_gate is None:
            # Edges into the queries, keys and values would then miss the path through the gates.
            block.deny("its heads' gates are not computed with their queries", "attn.hook_result")
        elif trace[module].simple and _is_linear(trial, module, trial.noise(z, 1)):
            block.offer("attn.hook_result", HeadResults(module, z.shape[3]), layout)
        return


def _offer_crossing(trace: Trace, watched: _Watched, source: Value) -> None:
    """The pattern of the one softmax that goes from a decoder's tokens to those of its encoder."""
    if len(watched.crossing) != 1 or source.floats:
        return
    block, [(module, shape)] = watched.block, watched.crossing
    fits = len(shape) == 4 and (shape[0], *shape[2:]) == (
        *block.entering.shape[:2],
        source.shape[1],
    )
    if fits and module in block.inner(trace):
        layout = Layout(block.stream, pattern=True, keys="source")
        block.offer("cross_attn.hook_pattern", Softmax(module), layout)


def _reads_gated(trial: Trial, watched: _Watched, module: nn.Module) -> bool:
    """Whether the module reads each entry of z times a gate. The gradient then holds the gates."""
    x, weighted, [z] = watched.read[module], watched.weighted, watched.z
    if weighted is None or not (x.requires_grad and weighted.requires_grad):
        return False
    if x[:, :KEPT].shape != z.flatten(2).shape:
        return False
    direction = trial.noise(x, 1)
    [gradient] = torch.autograd.grad(x, weighted, direction, retain_graph=True, allow_unused=True)
    if gradient is None:
        return False
    gradient = gradient.reshape(len(x), -1, *weighted.shape[-2:]).transpose(1, 2)[:, :KEPT]
    return trial.close((gradient * z).flatten(2), (direction * x)[:, :KEPT])


def _query_and_gate(watched: _Watched) -> Layout | None:
    """If the queries' projection has an equal part for each head, which begins with its query."""
    if "q" not in watched.roles:
        return None
    (module, layout), heads = watched.roles["q"], watched.z[0].shape[2]
    if any(other is module for role, (other, _) in watched.roles.items() if role in ("k", "v")):
        return None
    part, width = watched.projected[module].shape[-1] // heads, layout.head_width or 0
    queries = [head * part + column for head in range(heads) for column in range(width)]
    return Layout(layout.stream, part) if list(layout.columns or ()) == queries else None


def _is_linear(trial: Trial, module: nn.Module, z: Tensor) -> bool:
    whole, bias = (module.forward(probe.flatten(2)) for probe in (z, z * 0))
    return trial.close(by_head(module, z).sum(2) + bias, whole)
