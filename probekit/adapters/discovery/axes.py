"""Whether a model puts time before the batch, as torch's recurrent layers do unless told otherwise."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from probekit.adapters.discovery.trial import (
    CallArguments,
    Subject,
    Trace,
    Trial,
    isolated,
    other_tokens,
)
from probekit.adapters.taps import Input, Output, Residual, Transposed
from probekit.ground.interrupts import uninterrupted
from probekit.tokens.containers import first_tensor, tensors_in
from probekit.tokens.sites import Site, Tap

Padded = Callable[[Tensor], Tensor | None]
"""From a mask that is laid out as the ids are, to what a model may want to be told of padding."""
_WAYS_TO_PAD: tuple[Padded, ...] = (
    lambda mask: None,
    lambda mask: mask,
    lambda mask: mask.T,
    lambda mask: mask.sum(0).cpu(),
    lambda mask: mask.sum(1).cpu(),
)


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


def is_time_first(layer: nn.Module) -> bool:
    """Whether it is a layer of torch's that may be a sign of such a model."""
    if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
        return not layer.batch_first
    return isinstance(layer, nn.RNNCellBase)


@uninterrupted
def find_time_first(
    subject: Subject, ids: Tensor, call: Callable[[Tensor, Tensor | None], CallArguments]
) -> TimeFirst:
    """`ids` has two axes of unlike sizes. `call` takes such ids and what tells of their padding."""
    larger = torch.cat([ids, ids[:1]])[:, :-1]  # so that no other axis passes for one of these
    for padded in _WAYS_TO_PAD:

        def called(x: Tensor, padded: Padded = padded) -> CallArguments:
            return call(x, padded(x >= 0))

        # A model may raise anything at being called so.
        with suppress(Exception), isolated(subject) as trial:
            one, other = (_read(trial.run(arguments=called(x)), *x.shape) for x in (ids, larger))
            return TimeFirst(
                one.ids and other.ids,
                one.output and other.output,
                one.flat_output and other.flat_output and _is_in_time_order(trial, ids, called),
                one.taps & other.taps,
                one.others & other.others,
            )
    return TimeFirst()


def _read(trace: Trace, first: int, second: int) -> TimeFirst:
    reads_so = set(_batch_sizes(trace)) == {second}
    shape = (first, second) if reads_so else (second, first)
    shapes: dict[Tap, tuple[int, ...]] = {}
    for module, seen in trace.seen.items():
        shapes |= {Input(module): seen.x.shape[:2], Output(module): seen.y.shape[:2]}
    output = first_tensor(trace.output)
    return TimeFirst(
        reads_so,
        output is not None and output.ndim == 3 and output.shape[:2] == shape,
        output is not None and output.ndim == 2 and reads_so and len(output) == first * second,
        frozenset(tap for tap, found in shapes.items() if found == shape),
        frozenset(tap for tap, found in shapes.items() if found == shape[::-1]),
    )


def _is_in_time_order(trial: Trial, ids: Tensor, call: Callable[[Tensor], CallArguments]) -> bool:
    """Whether a flat output lists all rows' first position, then their second, and so on."""
    changed = torch.cat([other_tokens(ids)[:, :1], ids[:, 1:]], 1)
    one, other = (next(tensors_in(trial.call(arguments=call(x)))) for x in (ids, changed))
    return trial.close(one.unflatten(0, ids.shape)[:, 1:], other.unflatten(0, ids.shape)[:, 1:])


def _batch_sizes(trace: Trace) -> Iterator[int]:
    """As torch's time-first layers saw them."""
    for layer, seen in trace.seen.items():
        if isinstance(layer, nn.RNNCellBase):
            yield seen.x.shape[0]
        elif isinstance(layer, nn.RNNBase) and not layer.batch_first:
            yield seen.returned[-1][1]  # its last state has a batch even if its input was packed
        elif is_time_first(layer):
            yield seen.x.shape[1]
