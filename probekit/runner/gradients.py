"""The gradient of a metric at sites.

A zero leaf is added to each site's tensor, after all edits. The weights are frozen for the pass, so
nothing is kept for their gradients, and no `.grad` is touched.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from probekit.adapters.head_taps import HeadInputs
from probekit.ground.errors import InputError, ProbekitError
from probekit.ground.interrupts import restoring
from probekit.hooks.rules import Rule
from probekit.runner.building import require_fired
from probekit.runner.runner import Runner
from probekit.tokens.mirrors import on_host
from probekit.tokens.sites import Site

ByHead = Callable[[Tensor], Iterator[Tensor]]
"""From the gradient at a projection to those at its heads' inputs."""
Show = Callable[[str, Tensor, int | None], object]
"""Gets a site's name and gradient. That of a head's input may come for one head, with its number."""


def gradients(runner: Runner, sites: Sequence[Site], run: Callable[[], Tensor]) -> dict[str, Any]:
    """`run` makes one pass, and returns the metric. See `Model.gradients`."""
    firings: dict[str, list[Any]] = {site.name: [] for site in sites}

    def keep(name: str, x: Tensor, head: int | None) -> None:
        if head is None:  # tensors that are added to each other get one gradient, hence the copy
            firings[name].append(x.clone())
        elif head == 0:
            firings[name].append([x])
        else:
            firings[name][-1].append(x)

    each_gradient(runner, sites, run, keep)
    for values in firings.values():
        values[:] = [torch.stack(x, 2) if isinstance(x, list) else x for x in values]
    return {name: values if len(values) > 1 else values[0] for name, values in firings.items()}


def each_gradient(
    runner: Runner, sites: Sequence[Site], run: Callable[[], Tensor], show: Show
) -> None:
    manager = runner.manager
    leaves: list[tuple[str, Tensor, ByHead | None]] = []

    def with_leaf(site: Site, x: Tensor, by_head: ByHead | None = None) -> Tensor:
        if not x.is_floating_point() or not torch.is_grad_enabled():
            reason = "runs under no_grad" if x.is_floating_point() else "holds whole numbers"
            raise InputError(f'"{site.name}" has no gradient: it {reason}.')
        leaves.append((site.name, x.new_zeros(()).expand_as(x).requires_grad_(), by_head))
        return x + leaves[-1][1]

    with runner.adapter.ranks.apart(), _differentiating(runner), manager.opened() as scope:
        for site in sites:
            plain = site.layout.is_whole and not manager.edits(site)
            if isinstance(tap := site.tap, HeadInputs) and plain:
                manager.change(scope, partial(tap.at_projection, partial(with_leaf, site)))
            else:
                manager.add(Rule(scope, site, lambda x, firing: with_leaf(firing.site, x)))
        values = run()
        if values.numel() > 1 and (reason := runner.adapter.batch_mates_matter):
            raise InputError(f"Take this model's gradients one input at a time: {reason}.")
        fired = [name for name, _, _ in leaves]
        require_fired("gradients", {site.name: fired.count(site.name) for site in sites})
        if not values.requires_grad:
            raise InputError(
                "The metric has no gradient at these sites. It must be computed from the logits by "
                "differentiable torch operations: no argmax, comparison, .item() or .detach()."
            )
        raw = torch.autograd.grad(values.sum(), [x for _, x, _ in leaves], materialize_grads=True)
        sums = torch.stack([x.sum(dtype=torch.float32).cpu() for x in (values, *raw)])
        if not sums.isfinite().all():
            raise ProbekitError("The metric or its gradient is NaN or infinite.")
        for (name, _, by_head), gradient in zip(leaves, raw, strict=True):
            if by_head is None:
                show(name, gradient, None)
                continue
            for head, of_head in enumerate(by_head(gradient)):
                show(name, of_head, head)


def of_logits(
    runner: Runner, metric: Callable[[Tensor], Tensor], output: Any, mask: Tensor | None
) -> Tensor:
    """A user's metric of a pass's output, as each row has it alone. `mask` is false at padding."""
    logits = runner.adapter.logits(output)
    values = metric(logits)
    if not isinstance(values, Tensor) or values.shape not in ((len(logits),), ()):
        returned = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise InputError(
            f"The metric must return one value for each of {len(logits)} rows, not {returned}."
        )
    if mask is None or logits.shape[:-1] != mask.shape or on_host(mask).all():
        return values
    mask = mask.to(logits.device)
    if not _minds_padding(metric, logits.detach(), mask, values.detach()):
        return values
    if not values.ndim or not mask[:, 0].all():
        raise InputError(
            "The metric depends on the padding, for the rows differ in length. Use a pk.Metric, or "
            "pad on the right and return one value for each row."
        )
    lengths = mask.sum(1).to(values.device)
    alone = torch.zeros_like(values)
    for length in lengths.unique().tolist():  # all rows each time, as it may hold a value for each
        alone = metric(logits[:, :length]).where(lengths == length, alone)
    return alone


def _minds_padding(
    metric: Callable[[Tensor], Tensor], logits: Tensor, mask: Tensor, values: Tensor
) -> bool:
    """Whether its values change with what the padding holds, or with how much there is."""
    other = logits.where(mask[..., None], logits.roll(1, -1) + 1)
    others = [metric(other)]
    if mask[:, 0].all():
        with suppress(RuntimeError, IndexError):  # one that holds the mask fits only this width
            others.append(metric(torch.cat([logits, logits[:, -1:].roll(1, -1) + 1], 1)))
    return not all(torch.allclose(changed, values, atol=1e-5) for changed in others)


@restoring
def _differentiating(runner: Runner) -> Iterator[None]:
    """By name, since offloading replaces a parameter each time that it is used."""
    trained = {name for name, parameter in runner.named_parameters() if parameter.requires_grad}

    def train(on: bool) -> None:
        for name, parameter in runner.named_parameters():
            if name in trained:
                parameter.requires_grad = on

    with runner.in_mode(training=False), torch.inference_mode(False), torch.enable_grad():
        try:
            train(False)
            yield
        finally:
            train(True)
