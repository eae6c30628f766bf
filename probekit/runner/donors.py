"""A site's value when the unedited model reads other inputs."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from probekit.data.splits import Split
from probekit.hooks.call import Call
from probekit.hooks.firing import Firing
from probekit.hooks.scope import Donor, Scope
from probekit.runner import passes
from probekit.runner.runner import Runner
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
    key = asking if asking.structural else None, *whose, *map(_identity, inputs)
    if (site.name, key) not in kept:
        wanted = {other.name: other for other in (site, *call.donors.sites, *manager.sites())}
        values: dict[str, list[Tensor]] = {name: [] for name in wanted}

        def keep(x: Tensor, firing: Firing) -> None:
            values[firing.site.name].append(_copy(x))

        lifted = manager.suspended(lambda scope: scope.structural and scope is not asking)
        with lifted, runner.evaluating():
            encoder = runner.encoder.trimming() if call.feed.trimmed else runner.encoder
            feed = encoder.feed(inputs, runner.device, examples=examples)
            feed.place = call.place if call.place and len(call.place[0]) == len(feed) else None
            runner.require_blind_to_pads(feed, call.inputs)
            with manager.observing(wanted.values(), keep):
                passes.run_for(runner, feed, call.inputs, list(wanted.values()))
        for name in wanted:
            # `inputs` is held so that no other object can take the identity of one of them.
            kept[name, key] = Donor(values[name], feed.streams), inputs
    return kept[site.name, key][0]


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
