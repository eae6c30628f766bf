"""Reading sites: during whatever the user runs, or over any number of examples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from probekit.data.splits import Split
from probekit.errors import InputError
from probekit.hooks.capture import Pool, Recorder
from probekit.hooks.context import Context
from probekit.hooks.pairing import CAPTURED_MASKS
from probekit.hooks.rules import Rule
from probekit.interrupts import restoring
from probekit.runner import attaching, passes
from probekit.runner.batching import batches
from probekit.runner.building import require_fired
from probekit.runner.runner import Runner
from probekit.tokens.feed import Feed
from probekit.tokens.positions import ALL, Position, compact, spread, take
from probekit.tokens.sites import Site


def under_each_name(runner: Runner, names: str | Sequence[str]) -> list[Site]:
    """As `find_sites`, but a tensor that was asked for by two names comes under both."""
    written = [names] if isinstance(names, str) else names
    return list({s.name: s for name in written for s in runner.find_sites(name)}.values())


@restoring
def recording(
    runner: Runner,
    sites: Sequence[Site],
    positions: Sequence[Position] | None,
    pool: Pool | None,
    heads: Sequence[int] | None = None,
    grad: bool = False,
) -> Iterator[Recorder]:
    """See `Model.capture`."""
    if pool not in (None, "mean", "last"):
        raise InputError(f'pool must be "mean" or "last", not {pool!r}.')
    recorder = Recorder(positions, heads, pool, grad, runner.manager.revisit)
    with runner.manager.opened() as scope:
        for site in sites:
            runner.manager.add(Rule(scope, site, recorder.record))
        yield recorder
        if scope.passes:
            require_fired(scope.name, scope.counts())


@restoring
def observing(
    runner: Runner, sites: Sequence[Site], function: Callable[[Tensor, Context], object]
) -> Iterator[None]:
    with runner.manager.opened() as scope:
        attaching.observe(runner, scope, sites, function)
        yield


@restoring
def reading_at(
    runner: Runner, names: Sequence[str], feed: Feed, slots: Tensor, reader: str
) -> Iterator[dict[str, Tensor]]:
    """Each site's `[batch, n, ...]` at `slots` of the logits' tokens, for one call of the model."""
    seen: dict[str, Tensor] = {}

    def keep(x: Tensor, context: Context) -> None:
        if context.site in seen:
            raise InputError(f'{reader} cannot read "{context.site}": it fires repeatedly.')
        if feed.main is None:
            seen[context.site] = x[:, None].clone()
        elif context.has_positions:
            seen[context.site] = take(x, slots + x.shape[1] - feed.main.width)  # after soft tokens
        else:
            raise InputError(f'{reader} cannot read "{context.site}": it has no positions.')

    sites = under_each_name(runner, names)
    if wrong := [site.name for site in sites if site.pattern or site.layout.stream != "main"]:
        raise InputError(f'The positions of "{wrong[0]}" are not those of the logits.')
    with observing(runner, sites, keep):
        yield seen


def activations(
    runner: Runner,
    split: Split,
    sites: Sequence[Site],
    positions: Sequence[Position] | None,
    pool: Pool | None,
    inputs: Mapping[str, Any],
    batch_tokens: int,
) -> dict[str, Tensor]:
    """See `Model.activations`."""
    if patterns := [site.name for site in sites if site.pattern]:
        raise InputError(f'"{patterns[0]}" is a pattern, whose shape differs between examples.')
    parts: dict[str, list[tuple[Tensor, Tensor | None]]] = {site.name: [] for site in sites}
    order: list[int] = []
    with runner.evaluating():
        for indices in batches(runner, split, batch_tokens):
            feed = runner.feed(split.take(indices))
            feed.place = indices, len(split)
            pooling = pool if feed.main or all(site.frames for site in sites) else None
            with recording(runner, sites, positions=positions, pool=pooling) as recorder:
                passes.run_for(runner, feed, inputs, sites)
            for name, own in parts.items():
                if isinstance(value := recorder.value(name), list):
                    raise InputError(f'"{name}" fires {len(value)} times in a pass.')
                own.append(_packed(value, recorder.real(name)))
            order += indices
    back, whole = torch.tensor(order).argsort(), tuple(positions or ALL) == ALL
    return {name: _joined(name, parts.pop(name), back, whole) for name in list(parts)}


def _packed(value: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """On the CPU, with each row's tokens first and zeros after them."""
    if real is not None and not real.all():
        slots, real = compact(real)
        value = take(value, slots).where(spread(real, value), 0)
    return value.cpu(), None if real is None else real.cpu()


def _joined(
    name: str, parts: list[tuple[Tensor, Tensor | None]], order: Tensor, whole: bool
) -> Tensor:
    masks = [real for _, real in parts if real is not None]
    if len(masks) < len(parts):
        if len({value.shape[1:] for value, _ in parts}) > 1:
            raise InputError(f'The shape of "{name}" differs between examples. Capture it instead.')
        return torch.cat([value for value, _ in parts])[order]
    width = max(real.shape[1] for real in masks)

    def widened(x: Tensor) -> Tensor:
        return F.pad(x, (0, 0) * (x.ndim - 2) + (0, width - x.shape[1]))

    joined = torch.cat([widened(value) for value, _ in parts])[order]
    if whole:
        CAPTURED_MASKS[joined] = torch.cat([widened(real) for real in masks])[order]
    return joined
