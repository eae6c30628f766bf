"""Forward passes that compute no more than is read from them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from probekit.data.splits import Split, TokenRows
from probekit.errors import InputError
from probekit.hooks.context import Context
from probekit.hooks.frame import Donors, Frame
from probekit.hooks.positions import Tokens, take
from probekit.hooks.scope import Hooks
from probekit.hooks.sites import Site
from probekit.models.feed import Feed

if TYPE_CHECKING:
    from probekit.models.model import Model

BATCH_TOKENS = 4096
_ROWS_WITHOUT_TOKENS = 64


def run(
    model: "Model",
    feed: Feed,
    inputs: Mapping[str, Any],
    cache: dict[str, Any] | None = None,
    donors: Donors | None = None,
) -> Any:
    """Call the model, having told the hooks what its arguments do not show."""
    args, named = model.adapter.call(feed, inputs, cache)
    manager, before = model._manager, model._manager.announced
    donors = donors or Donors()
    manager.announced = Frame(feed.streams, None, feed.examples, inputs, donors, feed.place)
    try:
        return model.module(*args, **named)
    finally:
        manager.announced = before


def logits_at(
    model: "Model",
    feed: Feed,
    inputs: Mapping[str, Any],
    slots: Tensor | None,
    columns: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Any]:
    """Float32 logits `[batch, n, k]` at `slots` `[batch, n]` for the ids `columns` `[batch, k]`.

    Where the unembedding is known and carries no hook, only those are computed. A model with one
    vector of logits for each input gives n = 1. The model's whole output comes second.
    """
    head, done = model.adapter.head(), set[str]()
    with Hooks(model._manager) as hooks:
        if head is not None and slots is not None and not _hooked(model, head):
            whole, narrow = head.forward, model.adapter.elementwise_after_head

            def forward(x: Tensor) -> Tensor:
                assert feed.main is not None and slots is not None
                x = take(x, slots + x.shape[1] - feed.main.width)  # after any soft tokens
                done.add("slots")
                if columns is None or not narrow or type(head) is not torch.nn.Linear:
                    return whole(x)
                done.add("columns")
                logits = x @ head.weight[columns].mT
                return logits if head.bias is None else logits + head.bias[columns][:, None]

            hooks.set(head, "forward", forward)
        output = run(model, feed, inputs, **options)
    logits = model.adapter.logits(output)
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
    return logits.float(), output


def _hooked(model: "Model", head: torch.nn.Module) -> bool:
    """Whether some site holds the logits: the head's output, or that of a module around it."""
    outputs = {site.module for site in model._manager.sites() if site.side == "output"}
    return any(head in module.modules() for module in outputs)


class _Enough(Exception):
    """Everything wanted has been seen, so the rest of the pass is skipped."""


def run_for(model: "Model", feed: Feed, inputs: Mapping[str, Any], sites: Sequence[Site]) -> None:
    """A pass for the sake of observers at `sites`: no logits, and no layers above the last site."""
    waiting = {site.name for site in sites}

    def seen(_: Tensor, context: Context) -> None:
        waiting.discard(context.site)
        if not waiting:
            raise _Enough

    with Hooks(model._manager) as hooks, suppress(_Enough):
        edited = any(rule.edits for scope in model._manager.scopes() for rule in scope._rules)
        if not edited and all(site.known for site in sites):
            hooks.observe(list(waiting), seen)
        head = model.adapter.head()
        if head is not None and not _hooked(model, head):
            hooks.set(head, "forward", lambda x: F.linear(x, head.weight[:1]))
        run(model, feed, inputs)


def donor(
    model: "Model", frame: Frame, site: Site, inputs: Sequence[Any] | Tensor
) -> tuple[list[Tensor], dict[str, Tokens]]:
    """The unedited model's value at each call of `site` on `inputs`, and their tokens."""
    key = tuple(each if isinstance(each, str) else _identity(each) for each in inputs)
    if (site.name, key) not in frame.donors.found:
        wanted = {each.name: each for each in (site, *frame.donors.sites, *model._manager.sites())}
        calls: dict[str, list[Tensor]] = {name: [] for name in wanted}
        with model.unedited(), model.evaluating(), Hooks(model._manager) as hooks:
            feed = model.feed(inputs)
            model._require_blind_to_pads(feed, frame.inputs)
            for name in wanted:
                hooks.observe(name, lambda x, context: calls[context.site].append(x.clone()))
            run_for(model, feed, frame.inputs, list(wanted.values()))
        for name in wanted:
            # `inputs` is held so that no other object can take the identity of one of them.
            frame.donors.found[name, key] = calls[name], feed.streams, inputs
    return frame.donors.found[site.name, key][:2]


def _identity(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.data_ptr(), value.shape
    return repr(value) if isinstance(value, list) else id(value)


def batches(
    model: "Model", examples: Split, tokens: int, same_length: bool = False, extra: int = 0
) -> Iterator[list[int]]:
    """Indices of examples of like length, in batches of at most `tokens` padded tokens.

    Each row counts for `extra` more. A model that takes no mask gets no padding.
    """
    if isinstance(examples, TokenRows):
        lengths = [examples.length] * len(examples)
    elif (rows := model.reader.prompts(examples)) is not None:
        lengths = [len(row) for row in rows]
    else:
        lengths = [BATCH_TOKENS // _ROWS_WITHOUT_TOKENS] * len(examples)
    same_length |= not model.adapter.takes_mask
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        full = (len(batch) + 1) * (lengths[index] + extra) > tokens
        if batch and (full or (same_length and lengths[index] != lengths[batch[0]])):
            yield batch
            batch = []
        batch.append(index)
    yield batch
