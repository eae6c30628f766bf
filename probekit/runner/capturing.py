"""Reading sites: during whatever the user runs, or over any number of examples."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from probekit.data.splits import Split
from probekit.data.written import LEAVE_EMPTY_OUT
from probekit.ground.errors import InputError
from probekit.ground.interrupts import restoring
from probekit.hooks.capture import Pool, Recorder, in_one_batch
from probekit.hooks.firing import Firing
from probekit.hooks.pairing import CAPTURED_MASKS
from probekit.runner import passes
from probekit.runner.batching import batches, in_parts
from probekit.runner.building import require_effect
from probekit.runner.runner import Runner
from probekit.tokens.feed import Feed
from probekit.tokens.positions import ALL, Position, take
from probekit.tokens.sites import Site


def under_each_name(runner: Runner, names: str | Sequence[str]) -> list[Site]:
    """As `find_sites`, but a tensor that was asked for by two names comes under both."""
    written = [names] if isinstance(names, str) else names
    sites = (site for name in written for site in runner.find_sites([name]))
    return list({site.name: site for site in sites}.values())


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
    with runner.manager.observing(sites, recorder.record) as scope:
        yield recorder
        require_effect(scope)


@restoring
def reading_at(
    runner: Runner, names: Sequence[str], feed: Feed, slots: Tensor, reader: str
) -> Iterator[dict[str, Tensor]]:
    """Each site's `[batch, n, ...]` at `slots` of the logits' tokens, for one call of the model."""
    seen: dict[str, Tensor] = {}

    def keep(x: Tensor, firing: Firing) -> None:
        name = firing.site.name
        if name in seen:
            raise InputError(f'{reader} cannot read "{name}": it fires repeatedly.')
        if feed.main is None:
            seen[name] = x[:, None].clone()
        elif firing.aligned:
            seen[name] = take(x, slots + x.shape[1] - feed.main.width)  # after soft tokens
        else:
            raise InputError(f'{reader} cannot read "{name}": it has no positions.')

    sites = under_each_name(runner, names)
    if wrong := [site.name for site in sites if site.pattern or site.layout.stream != "main"]:
        raise InputError(f'The positions of "{wrong[0]}" are not those of the logits.')
    with runner.manager.observing(sites, keep):
        yield seen


def activations(
    runner: Runner,
    split: Split,
    sites: Sequence[Site],
    positions: Sequence[Position] | None,
    pool: Pool | None,
    inputs: Mapping[str, Any],
    batch_tokens: int | None,
) -> dict[str, Tensor]:
    """See `Model.activations`."""
    if patterns := [site.name for site in sites if site.pattern]:
        raise InputError(f'"{patterns[0]}" is a pattern, whose shape differs between examples.')
    if positions and all(position == "generated" for position in positions):
        _require_generated(split, pool)
    parts: dict[str, list[tuple[Tensor, Tensor | None]]] = {site.name: [] for site in sites}
    order: list[int] = []
    whole = object()

    def read(indices: list[int]) -> tuple[list[int], dict[str, tuple[Tensor, Tensor | None]]]:
        indices = sorted(indices)
        feed = runner.feed(split.take(indices))
        feed.place, feed.whole = (indices, len(split)), whole
        pooling = pool if feed.main or all(site.frames for site in sites) else None
        with recording(runner, sites, positions=positions, pool=pooling) as recorder:
            passes.run_for(runner, feed, inputs, sites)
        values = {}
        for name in parts:
            value, real = recorder.read(name)
            if isinstance(value, list):
                raise InputError(f'"{name}" fires {len(value)} times in a pass.')
            values[name] = value.cpu(), None if real is None else real.cpu()
        return indices, values

    cut = partial(batches, runner)
    with runner.evaluating(), runner.budget.limited(batch_tokens):
        for batch in cut(split):
            for indices, values in in_parts(runner, split, batch, cut, read):
                order += indices
                for name, value in values.items():
                    parts[name].append(value)
    joined = {}
    for name in list(parts):
        joined[name], real = in_one_batch(name, parts.pop(name), order)
        if real is not None and tuple(positions or ALL) == ALL:
            CAPTURED_MASKS[joined[name]] = real
    return joined


def _require_generated(split: Split, pool: Pool | None) -> None:
    if (outputs := split.generated_ids()) is None:
        raise InputError('These examples are prompts, so they have no "generated" tokens to read.')
    if pool and [] in outputs:
        empty = split.describe(outputs.index([]))
        raise InputError(f'{empty} has no "generated" tokens to pool. {LEAVE_EMPTY_OUT}')
