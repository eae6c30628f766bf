"""Whether a model puts time before the batch, as torch's recurrent layers do unless told otherwise."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from probekit.adapters.discovery.mixing import Mixing
from probekit.adapters.discovery.trial import (
    CallArguments,
    Subject,
    Trace,
    Trial,
    isolated,
    other_tokens,
)
from probekit.adapters.taps import Input, Output, Residual, Transposed
from probekit.ground.changes import Hook, assign
from probekit.ground.interrupts import uninterrupted
from probekit.tokens.containers import first_tensor, tensors_in
from probekit.tokens.sites import Site, Tap

Padded = Callable[[Tensor], Tensor | None]
"""From a mask that is laid out as the ids are, to what a model may want to be told of padding."""
_WAYS_TO_PAD: tuple[Padded, ...] = (
    lambda mask: None,
    lambda mask: mask,
    lambda mask: mask.T,
    lambda mask: ~mask,
    lambda mask: ~mask.T,
)
_LENGTHS: tuple[Padded, ...] = (lambda mask: mask.sum(1).cpu(), lambda mask: mask.sum(0).cpu())
"""With the batch first, and with time first."""


@dataclass(frozen=True)
class TimeFirst:
    """Which of a model's tensors are `[position, batch, ...]`."""

    ids: bool = False
    output: bool = False
    flat_output: bool = False
    """Its output is `[position * batch, ...]`, ready for a loss."""
    taps: frozenset[Tap] = frozenset()
    others: frozenset[Tap] = frozenset()
    """The taps that were seen to be `[batch, position, ...]`."""
    rows_mix: bool = False
    """Tokens affect each other along both axes of its ids, so also across the batch."""
    unclear: bool = False
    """And nothing shows which of the two is the batch."""

    def turned(self, site: Site) -> Site:
        """The same site, with the batch first."""
        if _plain_tap(site) not in self.taps:
            return site
        return replace(site, tap=Transposed(site.module, type(site.tap)))

    def shows_batch_first(self, site: Site) -> bool:
        return isinstance(site.tap, Transposed) or _plain_tap(site) in self.others


def _plain_tap(site: Site) -> Tap | None:
    """Trials see only the first tensor that a module takes, and the first that it returns."""
    if site.layout.member:
        return None
    return Input(site.module) if isinstance(site.tap, Residual) else site.tap


def _is_time_first(layer: nn.Module) -> bool:
    """Whether it is a layer of torch's that may be a sign of such a model."""
    if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
        return not layer.batch_first
    return isinstance(layer, nn.RNNCellBase)


@uninterrupted
def find_time_first(
    subject: Subject,
    ids: Tensor,
    call: Callable[[Tensor, Tensor | None], CallArguments],
    needs_padding: bool,
) -> TimeFirst:
    """`ids` has two axes of unlike sizes. `call` takes such ids and what tells of their padding."""
    # The likelier lengths come first, because an index that is out of range halts a GPU.
    lengths = _LENGTHS[::-1] if any(map(_is_time_first, subject.root.modules())) else _LENGTHS
    for padded in (*_WAYS_TO_PAD, *lengths) if needs_padding else _WAYS_TO_PAD[:1]:

        def run(x: Tensor, padded: Padded = padded) -> Trace:
            return _run(subject, call(x, padded(x >= 0)))

        with suppress(Exception):  # a model may raise anything at being called so
            if found := _find(Trial(subject), run, ids):
                return found
    return TimeFirst()


def _run(subject: Subject, arguments: CallArguments) -> Trace:
    """Each pass is isolated by itself, so that dropout and a kept state are the same in all."""
    with isolated(subject) as trial, ExitStack() as stack:
        for table in subject.root.modules():
            if isinstance(table, nn.Embedding | nn.EmbeddingBag):
                stack.callback(assign(table, "max_norm", None))  # it writes into the rows
            if type(table) is nn.Embedding:
                stack.push(table.register_forward_pre_hook(Hook(_require_rows)))
        return trial.run(arguments=arguments)


def _require_rows(table: nn.Embedding, args: tuple[Tensor, ...]) -> None:
    """A table of positions may be shorter than the trial, and a GPU would halt at that."""
    if args and (args[0] >= table.num_embeddings).any():
        raise IndexError("The table has no such row.")


def _find(trial: Trial, run: Callable[[Tensor], Trace], ids: Tensor) -> TimeFirst | None:
    """None if the model cannot be called in this way."""
    larger = torch.cat([ids, ids[:1].roll(1)])[:, :-1]  # so that no other axis passes for these
    small, large = run(ids), run(larger)
    output = first_tensor(large.output)
    if output is not None and output.isnan().all():  # every token was taken for padding
        return None
    mixing = Mixing(trial, run, larger, large)
    mixed = mixing.in_output()
    time = _time_axis(trial.root, mixing, mixed, set(_batch_sizes(large)), larger.shape)
    one, other = _read(small, ids.shape, time == 0), _read(large, larger.shape, time == 0)
    return TimeFirst(
        time == 0,
        one.output and other.output,
        one.flat_output and other.flat_output and _is_in_time_order(trial, ids, run),
        one.taps & other.taps,
        one.others & other.others,
        rows_mix=len(mixed) == 2,
        unclear=time is None,
    )


def _time_axis(
    root: nn.Module, mixing: Mixing, mixed: set[int], batch_sizes: set[int], shape: torch.Size
) -> int | None:
    """Of the ids, which have that `shape`. `mixed` are the axes that the output shows to mix."""
    if len(mixed) == 1:
        return min(mixed)
    if isinstance(stated := getattr(root, "batch_first", None), bool):
        return int(stated)
    for axis in (0, 1):
        if batch_sizes == {shape[1 - axis]}:
            return axis
    if mixed:  # as where experts with a capacity follow attention
        return 1 if mixing.at_first() == {1} or mixing.is_symmetric() else None
    # Weights that are still zero may hide the mixing. With none at all, either layout is right.
    return 0 if (mixing.at_first() or mixing.by_order()) == {0} else 1


def _read(trace: Trace, fed: torch.Size, reads_so: bool) -> TimeFirst:
    positions, rows = shape = tuple(fed) if reads_so else tuple(fed)[::-1]
    shapes: dict[Tap, tuple[int, ...]] = {}
    for module, seen in trace.seen.items():
        shapes |= {Input(module): seen.x.shape[:2], Output(module): seen.y.shape[:2]}
    output = first_tensor(trace.output)
    return TimeFirst(
        reads_so,
        output is not None and output.ndim == 3 and output.shape[1] == rows,
        output is not None and output.ndim == 2 and reads_so and len(output) == positions * rows,
        frozenset(tap for tap, found in shapes.items() if found == shape),
        frozenset(tap for tap, found in shapes.items() if found == shape[::-1]),
    )


def _is_in_time_order(trial: Trial, ids: Tensor, run: Callable[[Tensor], Trace]) -> bool:
    """Whether a flat output lists all rows' first position, then their second, and so on."""
    changed = torch.cat([other_tokens(ids)[:, :1], ids[:, 1:]], 1)
    one, other = (next(tensors_in(run(x).output)) for x in (ids, changed))
    return trial.close(one.unflatten(0, ids.shape)[:, 1:], other.unflatten(0, ids.shape)[:, 1:])


def _batch_sizes(trace: Trace) -> Iterator[int]:
    """As torch's recurrent and attention layers saw them."""
    for layer, seen in trace.seen.items():
        if isinstance(layer, nn.RNNCellBase):
            yield seen.x.shape[0]
        elif isinstance(layer, nn.RNNBase):
            yield seen.returned[-1][1]  # its last state has a batch even if its input was packed
        elif isinstance(layer, nn.MultiheadAttention) and len(seen.x.shape) == 3:
            yield seen.x.shape[0 if layer.batch_first else 1]
