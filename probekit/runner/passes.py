"""Forward passes that compute no more than is read from them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from probekit.adapters.shortcuts import Head, first_replaced
from probekit.adapters.taps import Output
from probekit.ground.changes import override
from probekit.ground.errors import InputError
from probekit.hooks.firing import Firing
from probekit.hooks.scope import Scope
from probekit.runner.foreign import is_replaced, output_is_watched
from probekit.runner.runner import Runner
from probekit.tokens.feed import Feed
from probekit.tokens.positions import take
from probekit.tokens.sites import Site

_ROWS_AT_ONCE = 8192  # of a head's weight, so that no float32 copy of the whole is made
_COARSEST = 0.25


def private_head(runner: Runner) -> Head | None:
    """The unembedding, if nothing sees its output but the pass itself, so that it may compute less."""
    if (head := runner.adapter.narrowable_head()) is None:
        return None
    around = _down_to(runner.adapter.root, head.module)
    if not around or first_replaced(around) is not None:
        return None
    tapped = {site.module for site in runner.manager.sites() if isinstance(site.tap, Output)}
    if tapped.intersection(around) or output_is_watched({runner.module, *around}):
        return None
    return head


def _down_to(root: nn.Module, module: nn.Module) -> list[nn.Module]:
    """`module` and those that hold it. The search goes by depth, as a head lies near the top."""
    paths = [[root]]
    for path in paths:
        if path[-1] is module:
            return path
        paths += [[*path, child] for child in path[-1].children()]
    return []


def logits_at(
    runner: Runner,
    head: Head | None,
    feed: Feed,
    inputs: Mapping[str, Any],
    slots: Tensor | None,
    columns: Tensor | None = None,
    precise: bool = False,
    **options: Any,
) -> tuple[Tensor, Any]:
    """Float32 logits `[batch, n, k]` at `slots` `[batch, n]` for the ids `columns` `[batch, k]`.

    With a `head`, only those are computed. A model with one vector of logits for each input gives
    n = 1. The model's whole output comes second. `precise` spares them a 16-bit dtype's rounding.
    """
    done = set[str]()

    def narrowed(whole: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        assert feed.main is not None and slots is not None and head is not None
        x = take(x, slots + x.shape[1] - feed.main.width)  # after any soft tokens
        done.add("slots")
        if columns is None or not head.by_columns:
            return whole(x)
        done.add("columns")
        weight, bias = head.module.weight[columns], head.module.bias
        logits = x.float() @ weight.float().mT if _is_coarse(x) else x @ weight.mT
        return logits if bias is None else logits + bias[columns][:, None]

    with runner.manager.opened() as scope:
        if precise:
            unembed_precisely(runner, scope)
        if head is not None and slots is not None:
            runner.manager.change(scope, partial(override, head.module, "forward", narrowed))
        output = runner.run(feed, inputs, tensors=[slots, columns], **options)
    logits = runner.adapter.logits(output)
    if logits.ndim == 2:
        logits = logits[:, None]
    elif slots is not None and "slots" not in done:
        assert feed.main is not None
        if logits.shape[1] != feed.main.width:  # some models return only the last position's
            slots = slots + logits.shape[1] - feed.main.width
            if (slots < 0).any():
                raise InputError("The model returns no logits at the positions asked for.")
        logits = take(logits, slots)
    if columns is not None and "columns" not in done:
        logits = logits.gather(2, columns[:, None].expand(-1, logits.shape[1], -1))
    if precise:
        require_fine_enough(runner, logits)
    return logits.float(), output


def unembed_precisely(runner: Runner, scope: Scope) -> None:
    """Have a 16-bit head give float32 logits. Near 100, bfloat16 has only every half."""
    head = runner.adapter.head()
    if head is not None and has_coarse_weights(head) and not is_replaced(head):
        precisely = partial(override, head, "forward", lambda _, x: in_float32(head, x))
        runner.manager.change(scope, precisely)


def has_coarse_weights(head: nn.Linear) -> bool:
    return type(head) is nn.Linear and _is_coarse(head.weight) and not head.weight.is_meta


def in_float32(head: nn.Linear, x: Tensor) -> Tensor:
    x = x.to(head.weight.device, torch.float32)
    parts = [F.linear(x, rows.float()) for rows in head.weight.split(_ROWS_AT_ONCE)]
    return torch.cat(parts, -1) if head.bias is None else torch.cat(parts, -1) + head.bias


def _is_coarse(x: Tensor) -> bool:
    return x.dtype.itemsize == 2


def require_fine_enough(runner: Runner, logits: Tensor) -> None:
    """For a head that could not be run in float32. Training may round as it likes."""
    if not _is_coarse(logits) or runner.manager.calls.step:
        return
    largest = float(logits.detach().amax(2).nan_to_num(0, 0, 0).abs().max())
    if largest * torch.finfo(logits.dtype).eps >= _COARSEST:
        raise InputError(
            f"This model's logits reach {largest:.0f} in {logits.dtype}, where they are rounded to "
            f"steps of {_COARSEST} or more. Load it with `dtype: float32`, or have it compute its "
            "logits in float32."
        )


class _Enough(Exception):
    """Everything wanted has been seen, so the rest of the pass is skipped."""


def run_for(runner: Runner, feed: Feed, inputs: Mapping[str, Any], sites: Sequence[Site]) -> None:
    """A pass for the sake of observers at `sites`: no logits, and no layers above the last site."""
    manager, waiting = runner.manager, set(sites)
    runner.require_blind_to_pads(feed, inputs)

    def seen(_: Tensor, firing: Firing) -> None:
        waiting.discard(firing.site)
        if not waiting:
            raise _Enough

    as_known = runner.adapter.anatomy.holds_under({**runner.inputs, **inputs})
    once = as_known and all(site.known for site in sites) and not runner.adapter.ranks.in_step
    ends_early = once and not any(other.edits for other in manager.scopes())
    with manager.observing(sites if ends_early else (), seen) as scope, suppress(_Enough):
        if head := private_head(runner):
            manager.change(scope, partial(override, head.module, "forward", partial(_least, head)))
        runner.run(feed, inputs)


def _least(head: Head, whole: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """As little as a head may compute: one logit of each token, or else those of one token."""
    return F.linear(x, head.module.weight[:1]) if head.by_columns else whole(x[:, :1])
