"""Along which axes of its ids a model lets one token affect another."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from probekit.adapters.discovery.trial import Trace, Trial, Value, other_tokens
from probekit.tokens.containers import first_tensor

Read = Callable[[Trace], Tensor | None]


class Mixing:
    """`run` makes one pass on ids of two axes, each time from the same state and seed."""

    def __init__(
        self, trial: Trial, run: Callable[[Tensor], Trace], ids: Tensor, clean: Trace
    ) -> None:
        self._trial, self._run, self._ids, self._clean = trial, run, ids, clean
        self._changed = cache(self._with_other_slice)

    def in_output(self) -> set[int]:
        """Empty also if the output shows nothing, as a loss or an unseeded sample does not."""
        axes = self._axes(_output)
        if len(axes) == 2 and not self._same(_output(self._run(self._ids)), _output(self._clean)):
            return set()
        return axes

    def at_first(self) -> set[int]:
        """In the earliest tensor of a module that has an entry for each token, and mixes any."""
        reads: dict[int, Read] = {}
        for module, seen in self._clean.seen.items():
            for time, side in ((seen.start, "x"), (seen.end, "y")):
                if sorted(getattr(seen, side).shape[:2]) == sorted(self._ids.shape):
                    reads[time] = _reader(module, side)
        return next(filter(None, (self._axes(reads[time]) for time in sorted(reads))), set())

    def by_order(self) -> set[int]:
        """The axes along which a token's place matters, as with an embedding of positions."""
        clean = _output(self._clean)
        if clean is None or clean.ndim < 2:
            return set()
        flipped = (_output(self._run(self._ids.flip(axis))) for axis in (0, 1))
        return {
            axis
            for axis, output in enumerate(flipped)
            if not any(self._same(output, clean.flip(own)) for own in (0, 1))
        }

    def is_symmetric(self) -> bool:
        """Whether both layouts give the same result, as where tokens meet only in a batch's mean."""
        clean = _output(self._clean)
        if clean is None or clean.shape[:2] != self._ids.shape:
            return False
        return self._same(_output(self._run(self._ids.T.contiguous())), clean.transpose(0, 1))

    def _axes(self, read: Read) -> set[int]:
        clean = read(self._clean)
        if clean is None or clean.ndim == 0 or len(clean.flatten()) == 1:
            return set()
        return {axis for axis in (0, 1) if not self._keeps_apart(read, clean, axis)}

    def _keeps_apart(self, read: Read, clean: Tensor, axis: int) -> bool:
        """Whether each slice of the ids along `axis` affects only its own part of the tensor."""
        count = self._ids.shape[axis]
        for own, size in enumerate(clean.shape[:2]):
            if not size or size % count:
                continue
            entries = torch.arange(size)
            # Where rows and positions share an axis, either may be the one that runs faster.
            for owners in (entries % count, entries // (size // count)):
                if all(
                    self._same(read(self._changed(axis, index)), clean, own, owners != index)
                    for index in range(count)
                ):
                    return True
        return False

    def _with_other_slice(self, axis: int, index: int) -> Trace:
        ids = self._ids.clone()
        ids.select(axis, index).copy_(other_tokens(self._ids).select(axis, index))
        return self._run(ids)

    def _same(
        self, one: Tensor | None, other: Tensor | None, axis: int = 0, kept: Tensor | None = None
    ) -> bool:
        if one is None or other is None or one.shape != other.shape:
            return False
        if kept is not None:
            one, other = (x.movedim(axis, 0)[kept] for x in (one, other))
        return self._trial.close(one, other)


def _output(trace: Trace) -> Tensor | None:
    return _comparable(first_tensor(trace.output))


def _reader(module: torch.nn.Module, side: str) -> Read:
    return lambda trace: _comparable(getattr(trace.seen.get(module), side, Value()).data)


def _comparable(x: Tensor | None) -> Tensor | None:
    """A token that is ruled out has a vast logit, beside which no change would show."""
    if x is None:
        return None
    x = x.to("cpu", torch.float32)
    return x.where(x.isfinite() & (x > -1e4), 0)
