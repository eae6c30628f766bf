"""Which tokens each of a site's vectors belongs to, found by changing tokens and watching it.

A trial changes each sequence, and then each position, of a small batch. A layout is right if, under
it, each vector answers only to its own sequence, and to the same few tokens before its slot.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import probekit as pk
from probekit_ngram.layouts import Layout, is_stepwise, layouts
from probekit_ngram.trials import (
    LENGTH,
    Calling,
    NeverRead,
    Pass,
    Trial,
    Way,
    differs,
    trying,
    with_others,
)


class Window(NamedTuple):
    """The `order` tokens that end `lag` positions before a slot."""

    lag: int
    order: int


@dataclass(frozen=True)
class Read:
    """One call of the site's module in a pass."""

    layout: Layout
    windows: tuple[Window, ...]
    """For each head."""
    leads: bool
    """The tensor's first two axes are sequence and slot."""


@dataclass(frozen=True)
class Reads:
    site: str
    calling: Calling
    reads: tuple[Read, ...]
    stepwise: bool
    """The module is called once for each slot, and the one read stands for all those calls."""
    width: int
    """Of a vector."""
    time_first: bool
    """The model takes `[time, batch]` ids, whether or not the wrapper knows it."""

    @property
    def orders(self) -> set[int]:
        return {window.order for read in self.reads for window in read.windows}

    @property
    def plain(self) -> bool:
        """Whether the site is `[batch, position, ...]`, so that cells can share a batch at it."""
        usual = all(read.leads and not read.layout.extra for read in self.reads)
        return usual and self.calling.way == "batch first"


class _Unfit(pk.InputError):
    """The options do not fit the site, in whichever way the model is called."""


class _Effects(NamedTuple):
    """On one read, whose vectors have this `shape`."""

    shape: torch.Size
    by_row: Tensor
    """`[sequence, look-up]`: which changed with each sequence."""
    by_column: Tensor
    """`[position, look-up]`"""


@dataclass(frozen=True, eq=False)
class Search:
    owner: str
    """Who an error speaks for."""
    site: str
    tokens: Tensor
    """Ids that the model can read, in order."""
    order: int | None
    """Without one, each look-up gets its own."""
    decoder: bool = False
    lengths: Sequence[int] = ()
    """Of sequences, in case the model takes only these."""
    checks_order: bool = True

    def reads(self, model: pk.Model, ways: Sequence[Way]) -> Reads:
        """Under the first of the `ways` to call the model in which they line up with its tokens."""
        reasons, length = [], max(LENGTH, 2 * (self.order or 0) + 1)
        for way in ways[:1] if model.traits.encoder_decoder else ways:
            try:
                with trying(model, self.site, Calling(way, self.decoder)) as trial:
                    first = trial.settle(self.tokens, (length, *self.lengths))
                    trial.require_read(first)
                    return _Evidence(trial, self.tokens, first).reads(self.order, self.checks_order)
            except (NeverRead, _Unfit) as error:
                raise pk.InputError(f"{self.owner} {error}") from None
            except pk.InputError as error:
                reasons.append(error)
        raise pk.InputError(
            f'{self.owner} cannot tell which tokens the vectors at "{self.site}" belong to: '
            f"{reasons[0]}. Name the output of a table that is looked up with the last few tokens "
            "of each sequence."
        )


def in_decoder(model: pk.Model, site: str) -> bool:
    """Whether an edit at the site is told of the tokens of a decoder that follows an encoder."""
    if not model.traits.encoder_decoder:
        return False
    try:
        with trying(model, site, Calling(decoder=True), scramble=False) as trial:
            first = trial.settle(torch.zeros(1, dtype=torch.long))
            trial.require_read(first)
            return first.width == trial.calling.length
    except (NeverRead, pk.InputError):  # the search for its reads says why
        return False


def is_time_first(model: pk.Model, site: str, tokens: Tensor) -> bool:
    """Whether the model's output shows that it reads along the first axis of the ids that it is
    fed. A site whose vectors each belong to one token cannot show that."""
    with suppress(NeverRead, pk.InputError), trying(model, site, Calling()) as trial:
        first = trial.settle(tokens)
        trial.require_read(first)
        ids = trial.draw(tokens)
        other = trial.run(with_others(ids, tokens, (0, 0))).output
        if first.output is not None and other is not None and other.shape[:2] == ids.shape:
            changed = differs(first.output, other).reshape(*ids.shape, -1).any(-1)
            return bool(changed[1:, 0].any() and not changed[:, 1:].any())
    return False


def require_clear_axes(owner: str, data: pk.Data, time_first: Callable[[], bool]) -> None:
    """Whoever feeds a model `[time, batch]` ids may keep their data that way too."""
    if data.bare_tensor and time_first():
        raise pk.InputError(
            f"{owner} cannot tell which axis of `data` is time, because the model reads [time, "
            "batch] ids. Give a list of sequences, or `pk.Data({'train': ids})` with ids of the "
            "shape [sequences, length + 1]."
        )


class _Evidence:
    def __init__(self, trial: Trial, tokens: Tensor, first: Pass) -> None:
        self._trial, self._site, self._first = trial, trial.site, first
        self._rows, self._length = trial.calling.rows, trial.calling.length
        if not all(x.is_floating_point() and x.ndim for x in first.values):
            shape = list(first.values[0].shape)
            raise _Unfit(f'needs vectors, and "{self._site}" holds whole numbers, {shape}.')
        ids = trial.draw(tokens)
        places = [*range(self._rows), *((slice(None), n) for n in range(self._length))]
        variants = [ids, *(with_others(ids, tokens, place) for place in places)]
        self._passes = [trial.run(variant, len(first.values)) for variant in variants]

    def reads(self, order: int | None, checks_order: bool) -> Reads:
        stepwise, effects = self._effects(lambda seen: seen.values)
        if checks_order and order is None:
            self._require_one_context_per_bag()
        inside = set(self._trial.module.modules()) - {self._trial.module}
        inner = self._orders_of([table for table in self._first.looked_up if table in inside])
        if self._first.takes_ids and not inner and checks_order:
            reads = self._of_table(effects, order)
        else:
            if checks_order:
                order = self._checked(effects, inner, order)
            assert order is not None
            reads = [self._by_slot(read, order) for read in effects]
        if stepwise and not (reads[0].layout.slots_first and reads[0].layout.before == 1):
            raise pk.InputError("it is read many times in a pass, but not once for each position")
        width = self._first.values[0].shape[-1]
        time_first = self._first.fed == (self._length, self._rows)
        return Reads(self._site, self._trial.calling, tuple(reads), stepwise, width, time_first)

    def _require_one_context_per_bag(self) -> None:
        """A bag's sum alone looks like one look-up of its longest context."""
        for bag in self._trial.module.modules():
            if not isinstance(bag, nn.EmbeddingBag) or bag not in self._first.looked_up:
                continue
            with suppress(pk.InputError):
                reads = self._of_table(self._effects(partial(_ids_of, bag))[1], None)
                if all(len(set(read.windows)) == 1 for read in reads):
                    continue
            raise _Unfit(
                f'cannot mask each look-up at "{self._site}" by its own count: an nn.EmbeddingBag '
                "there pools the rows of different contexts. Use an nn.Embedding and pool its "
                "vectors yourself, or give `order` to mask whole bags by contexts of that length."
            )

    def _effects(self, pick: Callable[[Pass], list[Tensor]]) -> tuple[bool, list[_Effects]]:
        """For each read. `pick` gives a pass's vectors, `[..., width]`."""
        seen = [pick(one) for one in self._passes]
        if len({tuple(x.shape for x in reads) for reads in seen}) > 1:
            raise pk.InputError("their number depends on which tokens the model is given")
        stepwise = is_stepwise(seen[0], self._length)
        if stepwise:
            seen = [[torch.stack(reads)] for reads in seen]
        effects = []
        for clean, *others in zip(*seen, strict=True):
            changed = torch.stack([differs(clean, other).any(-1).flatten() for other in others])
            if not changed.any():
                raise pk.InputError("a read of it does not change with the tokens")
            effects.append(_Effects(clean.shape[:-1], *changed.split([self._rows, self._length])))
        return stepwise, effects

    def _fitting(self, effects: _Effects) -> dict[Layout, list[list[int]]]:
        """The layouts that keep sequences apart, with the lags to which each head answers."""
        fitting = {}
        others = ~torch.eye(self._rows, dtype=torch.bool)
        for layout in layouts(effects.shape, self._rows, self._length):
            if not layout.grid(effects.by_row, self._rows)[others].any():
                changed = layout.grid(effects.by_column, self._rows).any(1)
                lags = torch.arange(changed.shape[1]) - torch.arange(self._length)[:, None]
                fitting[layout] = [lags[head].unique().tolist() for head in changed.unbind(-1)]
        if not fitting:
            raise pk.InputError(
                f"its {effects.shape.numel()} vectors for {self._rows} sequences of {self._length} "
                "tokens do not each belong to one position of one sequence"
            )
        return fitting

    def _as_table(self, effects: _Effects) -> Read | None:
        """None unless each head answers to a few neighbouring tokens, none beyond the sequence."""
        reads = []
        for layout, heads in self._fitting(effects).items():
            if all(self._is_window(lags, layout) for lags in heads):
                windows = tuple(Window(lags[0], len(lags)) for lags in heads)
                reads.append(Read(layout, windows, self._leads(effects, layout)))
        return min(reads, key=lambda read: max(w.order for w in read.windows), default=None)

    def _is_window(self, lags: list[int], layout: Layout) -> bool:
        if not lags or lags[-1] - lags[0] >= len(lags) or lags[0] < layout.extra:
            return False
        return len(lags) < self._length + layout.extra - max(0, lags[0])

    def _leads(self, effects: _Effects, layout: Layout) -> bool:
        shape = self._rows, self._length + layout.extra
        return (
            effects.shape[:2] == shape and layout.heads == layout.after and not layout.slots_first
        )

    def _of_table(self, effects: list[_Effects], order: int | None) -> list[Read]:
        reads = [read for read in map(self._as_table, effects) if read]
        if len(reads) < len(effects):
            raise pk.InputError(
                "a look-up depends on tokens that are far apart or lie beyond its sequence, as "
                "after `torch.roll`"
            )
        found = {window.order for read in reads for window in read.windows}
        if order is not None and found != {order}:
            raise self._wrong(order, found)
        return reads

    def _orders_of(self, tables: Sequence[nn.Module]) -> set[int]:
        """Of those tables that are looked up with n-grams."""
        orders: set[int] = set()
        for table in tables:
            try:
                _, effects = self._effects(partial(_ids_of, table))
                reads = self._of_table(effects, None)
            except pk.InputError:
                continue
            orders.update(window.order for read in reads for window in read.windows)
        return orders

    def _checked(self, effects: list[_Effects], inner: set[int], order: int | None) -> int:
        """The order at a site that is no table itself. It may hold tables, or follow one. At any
        other site, such as a block's output, the order only says what to count."""
        reads = [self._as_table(read) for read in effects]
        own = {window.order for read in reads if read for window in read.windows}
        if not inner and all(reads) and own <= self._orders_of(list(self._first.looked_up)):
            inner = own
        if order is None and len(inner) == 1:
            [order] = inner
        if order is None:
            raise _Unfit(
                f'needs `order`, the number of tokens in a context, because "{self._site}" is not '
                "one table."
            )
        if inner and (order not in (max(inner), *own) or order > min(own, default=order)):
            raise self._wrong(order, inner)
        return order

    def _by_slot(self, effects: _Effects, order: int) -> Read:
        """A vector belongs to the last token that it depends on, or, if it looks ahead, to its slot."""
        if read := self._as_table(effects):
            return replace(read, windows=tuple(Window(w.lag, order) for w in read.windows))
        for layout, heads in self._fitting(effects).items():
            lag = min(lags[0] for lags in heads if lags)
            sizes = self._rows, self._length + layout.extra
            has_axes = effects.shape[:2] == (sizes[::-1] if layout.slots_first else sizes)
            if layout.heads > layout.after or not (has_axes or layout.heads == 1):
                continue
            if lag >= layout.extra or (has_axes and not layout.extra):
                windows = (Window(max(lag, layout.extra), order),) * layout.heads
                return Read(layout, windows, self._leads(effects, layout))
        raise pk.InputError("its vectors do not each belong to one position")

    def _wrong(self, order: int, found: set[int]) -> _Unfit:
        sizes = " and ".join(map(str, sorted(found)))
        fix = f"Give `order: {sizes}`, or leave it out."
        if len(found) > 1:
            fix = "Name the tables themselves and leave `order` out, so that each look-up has its own."
        return _Unfit(
            f'was given `order: {order}`, and "{self._site}" is looked up with contexts of order '
            f"{sizes}. {fix}"
        )


def _ids_of(table: nn.Module, seen: Pass) -> list[Tensor]:
    return [ids[..., None] for ids in seen.looked_up[table]]
