"""Which tensors of a tensor-parallel model are split over its ranks, and along which axis.

One pass runs as the model is, and one as a single process would. A site is given whole if each
rank's tensor is that of the second pass, or its consecutive part of it. Any other is refused.
"""

from contextlib import ExitStack
from functools import partial
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor, nn

from probekit.adapters.discovery.trial import Subject, Trial, isolated
from probekit.adapters.head_taps import HeadInputs, HeadResults, NormedAgain
from probekit.adapters.ranks.shards import on_any_rank
from probekit.adapters.ranks.tensor_parallel import Split, is_split, mesh_of, split_again
from probekit.adapters.taps import ByToken, Input, Output, Residual, Softmax
from probekit.ground.errors import InputError
from probekit.ground.interrupts import uninterrupted
from probekit.tokens.containers import mapped, tensors_in
from probekit.tokens.sites import Site, Tap, Visit

_MOST_ERROR = 0.4
"""Far above rounding. If the ranks hold terms of a sum, one of them is off by a half or more."""
_Place = tuple[Tap, int]
"""One of the tensors that a tap finds, by its number."""


class Splits:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._tried: set[nn.Module] = set()
        self._found: dict[_Place, Split | None] = {}
        """None for a tensor that every rank has whole."""

    def gathering(self, site: Site, visit: Visit) -> Visit:
        """A visit at the site's tap that gathers, calls `visit`, and shards again."""
        root = self._subject.root
        if not is_split(root) or isinstance(site.tap, NormedAgain):
            return visit
        if site.module not in self._tried:
            if site.module not in root.modules():  # an added module
                return visit
            self._find()
        tap, member = _plain(site.tap), site.layout.member
        if (tap, member or 0) not in self._found:
            raise InputError(
                f'Under tensor parallelism, a trial could not put "{site.name}" together from the '
                "ranks' parts. Choose a site such as `hook_z` or `hook_mlp_out`, or spread the "
                "model with `device_map`."
            )
        if site.tap.reruns:  # it gathers by itself
            return visit
        splits = {n: split for (other, n), split in self._found.items() if split and other == tap}
        return partial(_gathered, splits, visit) if splits else visit

    @uninterrupted
    def _find(self) -> None:
        mesh = mesh_of(self._subject.root)
        with isolated(self._subject) as trial, ExitStack() as stack:
            stack.callback(self._subject.show_attention())
            wholes = _tensors(trial)
            with split_again():
                parts = _tensors(trial)
        found, doubts = {}, []
        for place, x in wholes.items():
            part = parts.get(place, x.new_empty(0))
            axes = [a for a in range(-x.ndim, 0) if part.ndim == x.ndim and _differ(part, x, a)]
            found[place] = split = Split(mesh, axes[0], x.shape[axes[0]]) if axes else None
            doubts.append(not _alike(part, x if split is None else split.shard(x)))
        agreed = zip(found.items(), on_any_rank(doubts, mesh), strict=True)
        self._found = dict(entry for entry, doubt in agreed if not doubt)
        self._tried = set(trial.paths)


def _plain(tap: Tap) -> Tap:
    """The tap, among those that are tried, that finds what this one works on."""
    kind = tap.kind if isinstance(tap, ByToken) else type(tap)
    if kind in (Residual, HeadResults):
        return Input(tap.module)
    return Output(tap.module) if kind is HeadInputs else kind(tap.module)


def _tensors(trial: Trial) -> dict[_Place, Tensor]:
    """What each tap first finds in one pass. Only an output has sites beyond its first tensor."""
    seen: dict[_Place, Tensor] = {}

    def note(tap: Tap, value: Any) -> Any:
        for number, x in enumerate(islice(tensors_in(value), None if type(tap) is Output else 1)):
            seen.setdefault((tap, number), x.clone())
        return value

    with ExitStack() as stack:
        for module in trial.paths:
            for tap in (Input(module), Output(module), Softmax(module)):
                stack.callback(tap.install(partial(note, tap)))
        trial.call()
    return seen


def _differ(one: Tensor, other: Tensor, axis: int) -> bool:
    return one.shape[axis] != other.shape[axis]


def _alike(part: Tensor, expected: Tensor) -> bool:
    if part.shape != expected.shape:
        return False
    part, expected = (x.float().nan_to_num(0, 0, 0) for x in (part, expected))
    return bool(torch.dist(part, expected) <= _MOST_ERROR * expected.norm())


def _gathered(splits: dict[int, Split], visit: Visit, value: Any) -> Any:
    parts = list(tensors_in(value))
    wholes = [splits[n].gather(x) if n in splits else x for n, x in enumerate(parts)]
    given = iter(wholes)
    visited, numbers = visit(mapped(value, lambda *_: next(given))), count()

    def sharded(_: object, x: Tensor) -> Tensor:
        number = next(numbers)
        if x is wholes[number]:
            return parts[number]
        return x if wholes[number] is parts[number] else splits[number].shard(x)

    return mapped(visited, sharded)
