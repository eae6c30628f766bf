"""A site's value when the unedited model reads other inputs."""

from collections.abc import Hashable, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from probekit.data.splits import Split, TokenRows
from probekit.hooks.call import Call, Donors
from probekit.hooks.firing import Firing
from probekit.hooks.scope import Donor, Scope
from probekit.runner import passes
from probekit.runner.runner import Runner
from probekit.tokens.feed import Feed
from probekit.tokens.mirrors import on_device
from probekit.tokens.sites import Site


def donor(
    runner: Runner,
    asking: Scope,
    call: Call,
    site: Site,
    inputs: Sequence[Any] | Tensor | Split,
    examples: Split | None,
) -> Donor:
    """Interventions that own a module stay on, but for the one that asks."""
    manager, kept = runner.manager, call.donors.kept
    if examples is not None and len(examples) != len(inputs):
        examples = None
    whose = () if examples is None else [example["id"] for example in examples]
    # A corpus makes its examples anew each time, so their identities would say nothing.
    given = inputs.column("ids") if isinstance(inputs, TokenRows) else inputs
    identities = list(map(_identity, given))
    key = asking if asking.structural else None, *whose, *identities
    rows: list[Hashable] = list(zip_longest(identities, whose))
    is_new = (site.name, key) not in kept
    if is_new and (earlier := _among_kept(call.donors, asking, site, key, rows)):
        return earlier
    if is_new:
        present = (s for s in manager.scopes() if not s.rows or s.rows.start < s.rows.stop)
        attached = (other for scope in present for other in scope.sites)
        wanted = {other.name: other for other in (site, *call.donors.sites, *attached)}
        values: dict[str, list[Tensor]] = {name: [] for name in wanted}

        def keep(x: Tensor, firing: Firing) -> None:
            values[firing.site.name].append(_copy(x))

        lifted = manager.suspended(lambda scope: scope.structural and scope is not asking)
        with lifted, runner.evaluating():
            encoder = runner.encoder.trimming() if call.feed.trimmed else runner.encoder
            feed = encoder.feed(inputs, runner.device, examples=examples)
            place = call.place_of(asking.rows)
            feed.place = place if place and len(place[0]) == len(feed) else None
            runner.require_blind_to_pads(feed, call.inputs)
            divisible = not call.inputs and all(other.known for other in wanted.values())
            parts = _within(feed, runner.budget.tokens()) if divisible else [feed]
            for part in parts:
                with manager.observing(wanted.values(), keep):
                    passes.run_for(runner, part, call.inputs, list(wanted.values()))
        for name in wanted:
            if len(parts) > 1:  # a known site fires once in each
                by_part = zip(values[name], parts, strict=True)
                values[name] = [torch.cat([x.expand(len(p), *x.shape[1:]) for x, p in by_part])]
            # `inputs` is held so that no other object can take the identity of one of them.
            kept[name, key] = Donor(values[name], feed.streams), inputs
        if call.feed.by_row:
            numbers = {row: number for number, row in enumerate(rows)}
            call.donors.passes.append((key, numbers))
    return kept[site.name, key][0]


def _within(feed: Feed, tokens: int) -> list[Feed]:
    """Its rows in passes of at most so many tokens. A step of decoding has more rows than that."""
    rows = tokens // max((stream.width for stream in feed.streams.values()), default=1)
    if len(feed) <= max(rows, 1):
        return [feed]
    return [feed.take(part) for part in torch.arange(len(feed)).split(max(rows, 1))]


def _among_kept(
    donors: Donors, asking: Scope, site: Site, key: tuple[Any, ...], rows: list[Hashable]
) -> Donor | None:
    """In decoding, rows that have left need no new pass for those that stay."""
    latest = donors.latest.get((asking, site.name))
    if latest and latest[0] == key:
        return latest[1]
    for other, numbers in donors.passes:
        if other[0] is not key[0] or (site.name, other) not in donors.kept:
            continue
        whole: Donor = donors.kept[site.name, other][0]
        if not all(row in numbers for row in rows) or not _has_rows(whole, site):
            continue
        chosen = torch.tensor([numbers[row] for row in rows])
        values = [x[on_device(chosen, x.device)] for x in whole.values]
        part = Donor(values, {name: t.take(chosen) for name, t in whole.streams.items()})
        donors.latest[asking, site.name] = key, part
        return part
    return None


def _has_rows(whole: Donor, site: Site) -> bool:
    """Whether each of its values is clearly `[batch, position, ...]`."""
    tokens, axis = whole.streams.get(site.layout.stream), site.layout.position_axis
    if tokens is None or (len(tokens.mask) == tokens.width and not site.known):
        return False
    size = len(tokens.mask), tokens.width
    return all(x.ndim > axis and (len(x), x.shape[axis]) == size for x in whole.values)


def _copy(x: Tensor) -> Tensor:
    """An axis along which it only repeats itself, as a head's input does, takes no memory."""
    once = x[tuple(slice(None if stride else 1) for stride in x.stride())]
    return once.clone().expand_as(x)


def _identity(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.data_ptr(), value.shape
    if isinstance(value, list):
        return (repr(value),)
    return value if isinstance(value, str) else id(value)
