"""Lining a site's vectors up with the tokens of a real call, by the reads that a trial has shown."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import probekit as pk
from probekit_ngram.contexts import START
from probekit_ngram.reads import Read, Reads, Window
from probekit_ngram.trials import WAYS, Way, path_of, trying


@dataclass(frozen=True)
class Place:
    """Where one tensor of a call lies in its sequences."""

    read: Read
    ids: Tensor
    """`[sequence, position]` of the whole sequences so far, with `START` at padding."""
    first: int
    count: int
    """It holds so many slots from the `first` on,"""
    soft: int = 0
    """after so many soft tokens."""

    def contexts(self, window: Window) -> Tensor:
        """`[sequence, slot, order]`"""
        start = self.first - window.lag - window.order + 1
        padded = F.pad(self.ids, (max(0, -start), 0), value=START)[:, max(0, start) :]
        return padded[:, : self.count + window.order - 1].unfold(1, window.order, 1)

    def spread(self, grid: Tensor, x: Tensor) -> Tensor:
        """`[sequence, slot, head, n]` laid out as `x` is, with zeros at soft tokens."""
        grid = F.pad(grid, (0, 0, 0, 0, self.soft, 0)) if self.soft else grid
        return self.read.layout.flat(grid).reshape(*x.shape[:-1], -1)


@dataclass(frozen=True, eq=False)
class Table:
    """A site, and what trials have shown of it."""

    reads: Reads
    find: Callable[[pk.Model, Sequence[Way]], Reads]
    """Tries the model again, in other ways."""

    @classmethod
    def of(cls, model: pk.Model, find: Callable[[pk.Model, Sequence[Way]], Reads]) -> "Table":
        return cls(find(model, WAYS), find)


_CALLS: WeakKeyDictionary[Table, Counter[object]] = WeakKeyDictionary()
"""How many calls of each kind a table has seen. It is no part of a model's state."""


class Placer:
    """Follows one site for as long as `hooks` last."""

    def __init__(self, hooks: pk.Hooks, table: Table) -> None:
        self._hooks, self._table, self._flat = hooks, table, _FlatIds()
        reads, model = table.reads, hooks.model
        if hooks.training or not hooks.stage or not reads.plain:  # it also keeps other cells out
            hooks.change(partial(self._flat.watch, model.traits.root), lifts=False)
        self._module = model.find_sites(reads.site)[0].module
        self._given: list[Tensor] = []
        self._tells_reads_apart = reads.stepwise or len(set(reads.reads)) > 1
        if isinstance(self._module, nn.Embedding) or self._tells_reads_apart:
            self._input = f"{path_of(model, self._module)}:input"
            hooks.observe(self._input, self._keep)

    @cached_property
    def _flat_reads(self) -> Reads:
        """A model that takes batches may take one flat sequence too."""
        reads = self._table.reads
        return (
            reads if reads.calling.way == "flat" else self._table.find(self._hooks.model, ["flat"])
        )

    def _keep(self, given: Tensor, context: pk.Context) -> None:
        self._given = [given]

    def place(self, x: Tensor, context: pk.Context) -> Place:
        """Of the site's tensor `x`."""
        given, self._given = self._given, []  # there is none when checkpointing recomputes
        if self._tells_reads_apart and not given:
            raise self._error("is read several times under gradient checkpointing. Turn that off")
        reads, ids, fed = self._tokens(context)
        if context.call >= len(reads.reads) and not reads.stepwise:
            raise self._error(f"is read more than the {len(reads.reads)} times that a trial showed")
        read = reads.reads[0 if reads.stepwise else context.call]
        place = _located(read, x, ids, fed, context.call if reads.stepwise else None)
        if place is None:
            raise self._error(
                f"has the shape {list(x.shape)} for {len(ids)} sequences of {fed} tokens, which "
                "does not fit how it was read in a trial. Its look-ups must not depend on the "
                "model's mode or on its other arguments"
            )
        if given and isinstance(self._module, nn.Embedding) and not reads.stepwise:
            kind = reads.calling.way, context.call, self._module.training, place.count == 1
            calls = _CALLS.setdefault(self._table, Counter())
            calls[kind] += 1
            if calls[kind].bit_count() == 1:  # the 1st, 2nd, 4th, 8th, ...
                self._confirm(reads, place, given[0], context)
        return place

    def _tokens(self, context: pk.Context) -> tuple[Reads, Tensor, int]:
        """The ids `[sequence, position]` so far, and how many positions this call was fed."""
        if (flat := self._flat.ids) is not None:
            return self._flat_reads, flat.long()[None], len(flat)
        reads, (ids, mask) = self._table.reads, context.history
        ids = ids.long().where(mask, START)
        way = reads.calling.way
        if way == "batch first":
            return reads, ids, context.mask.shape[1]
        if way == "flat" or context.examples is not None:
            raise self._error(f"needs {way} ids, and this call has [batch, position]")
        return reads, ids.T, len(ids)

    def _confirm(self, reads: Reads, place: Place, given: Tensor, context: pk.Context) -> None:
        """The model must look up the same rows when it is given these tokens afresh."""
        model, layout, rows = self._hooks.model, place.read.layout, len(place.ids)
        if model.traits.encoder_decoder or place.soft or self._hooks.edited(self._input):
            return
        with trying(model, self._input, reads.calling, scramble=False) as trial:
            again = trial.run(place.ids.clamp(min=0), context.call + 1, **context.keywords)
            trial.require_read(again)
        expected = again.values[-1].flatten()
        if len(expected) == rows * layout.heads * (place.ids.shape[1] + layout.extra):
            # After padding, a model may do what it likes.
            real = (place.ids != START).cumprod(1).bool().cpu()
            lag = min(window.lag for window in place.read.windows)
            last = (torch.arange(place.count) + place.first - lag).clamp(min=0)
            grid = layout.grid(expected, rows)[:, place.first :]
            if (grid == layout.grid(given.flatten().cpu(), rows))[real[:, last]].all():
                return
        raise self._error(
            "is looked up with other rows than the tokens of this call lead to, so its contexts "
            "are not known. If the model keeps earlier tokens in a cache, decode with the wrapper's "
            "`generate`. If it changes tokens at random, do that before the call"
        )

    def _error(self, fault: str) -> pk.InputError:
        return pk.InputError(f'{self._hooks.name}: "{self._table.reads.site}" {fault}.')


def _located(read: Read, x: Tensor, ids: Tensor, fed: int, step: int | None) -> Place | None:
    """None if the tensor does not fit the read. `step` counts the calls of a loop over positions."""
    (rows, whole), extra = ids.shape, read.layout.extra
    count, rest = divmod(x.shape[:-1].numel(), rows * read.layout.heads)
    if rest or (read.leads and len(x) != rows):
        return None
    if step is not None:
        fits = count == 1 and fed <= whole and step < fed + extra
        return Place(read, ids, whole - fed + step, 1) if fits else None
    if count == whole + extra:
        return Place(read, ids, 0, count)
    if fed < whole and count == fed:  # the others are in a cache
        return Place(read, ids, whole + extra - count, count)
    if fed > whole and count == fed + extra:
        return Place(read, ids, 0, whole + extra, fed - whole)
    return None


class _FlatIds:
    """The ids of the call under way, if they have one axis. The wrapper follows only batches."""

    def __init__(self) -> None:
        self._calls: list[Tensor | None] = []
        """An edit may call the model again."""

    @property
    def ids(self) -> Tensor | None:
        return self._calls[-1] if self._calls else None

    def watch(self, root: nn.Module) -> Callable[[], None]:
        stack = ExitStack()
        stack.push(root.register_forward_pre_hook(self._enter, with_kwargs=True))
        stack.push(root.register_forward_hook(self._leave, always_call=True))
        return stack.close

    def _enter(self, root: nn.Module, args: Any, kwargs: Any) -> None:
        if not args:
            args = [kwargs.get(name) for name in inspect.signature(root.forward).parameters]
        first = args[0] if args else None
        is_flat = isinstance(first, Tensor) and first.ndim == 1 and not first.is_floating_point()
        self._calls.append(first if is_flat else None)

    def _leave(self, *_: Any) -> None:
        del self._calls[-1:]
