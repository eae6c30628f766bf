"""The arguments of a call with a prefix before its prompts."""

import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from probekit.adapters.adapter import ABOUT_STATE, Adapter
from probekit.adapters.discovery.entrance import Splice
from probekit.adapters.discovery.padding import as_tensor
from probekit.adapters.placement import layer_devices
from probekit.ground.errors import InputError
from probekit.hooks.call import Prefix
from probekit.hooks.tracking import Arguments
from probekit.tokens.containers import tensors_in
from probekit.tokens.mirrors import on_host
from probekit.tokens.positions import Tokens

_ABOUT_TOKENS = re.compile("mask|pad|len|pos")


def require_room(adapter: Adapter, prefix: Prefix, tokens: Tokens) -> None:
    total, limit = prefix.length + int(on_host(tokens.mask).sum(1).max()), adapter.context_length
    if limit and total > limit:
        raise InputError(f"Prefix and prompt have {total} tokens, and the model reads {limit}.")


def require_start(named: Arguments) -> None:
    """A call that is taken to start its sequences must not bring a state of earlier ones."""
    for name, value in named.items():
        held = any(x.any() for x in tensors_in(value)) if ABOUT_STATE.search(name) else False
        if held or (hasattr(value, "get_seq_length") and value.get_seq_length()):
            raise InputError(
                f"This call continues from `{name}`, so a prefix would stand in the middle of its "
                "sequences. Give whole sequences, or decode with the wrapper's own `generate`."
            )


def lengthened(
    adapter: Adapter, named: Arguments, tokens: Tokens, length: int, fills: Mapping[str, int]
) -> Arguments:
    """`named`, which lacks the ids, with room for `length` more tokens at the start of each row.

    `fills` says what a prefix has in the arguments that hold a value for each token.
    """
    if not on_host(tokens.mask)[:, 0].all():
        raise InputError(
            "Padding would stand between the prefix and its prompt. Pad on the right, or run "
            "prompts of one length together."
        )
    shape, changed = tuple(tokens.mask.shape), dict[str, Any]()
    for name, argument in named.items():
        if (value := as_tensor(argument)) is None or ABOUT_STATE.search(name):
            continue
        turned = adapter.time_first.ids and name != "src_key_padding_mask"
        if name in fills and value.shape == (shape[::-1] if turned else shape):
            changed[name] = filled(value, length, fills[name], 0 if turned else 1)
            continue
        must_grow = value.shape[:2] in (shape, shape[::-1] if turned else shape)
        must_grow |= bool(value.ndim and _ABOUT_TOKENS.search(name))
        like_lengths = value.ndim == 1 and value.tolist() == on_host(tokens.mask).sum(1).tolist()
        padding = adapter.padding(name, like_lengths) if must_grow or like_lengths else None
        if padding and padding.mask(value, tokens.mask) is not None:
            longer = padding.argument(filled(tokens.mask, length, 1, 1)).to(value)
            changed[name] = longer if value is argument else longer.tolist()
        elif padding or must_grow:
            raise InputError(
                f"probekit does not know what `{name}` should hold for the tokens of a prefix. "
                "Call the model without it. A loss can be computed from the logits."
            )
    return named | changed


def filled(x: Tensor, length: int, fill: int, axis: int) -> Tensor:
    """`x` of two axes, after `length` times `fill` along one of them."""
    shape = (len(x), length) if axis else (length, x.shape[1])
    return torch.cat([x.new_full(shape, fill), x], axis)


def with_stand_ins(
    adapter: Adapter, ids: Tensor, prefix: Prefix, stack: ExitStack
) -> tuple[Tensor, Callable[[], None]]:
    """`ids` after stand-ins that become the soft tokens until `stack` closes, and a check, for the
    end of the call, that they did."""
    assert prefix.embeddings is not None
    entrance, axis = adapter.entrance, 0 if adapter.time_first.ids else 1
    ids = filled(ids, prefix.length, entrance.stand_in, axis)
    soft = prefix.embeddings().expand(ids.shape[1 - axis], -1, -1)
    splice = Splice(entrance, soft, ids.shape[axis])
    stack.callback(splice.install())

    def require_done() -> None:
        if not splice.done:
            raise InputError(
                "The model did not embed all the ids of this call at once, so the prefix did not "
                "reach it. It may crop inputs that are longer than its context: shorten them."
            )

    return ids, require_done


def fill_cache(
    cache: Any, prefix: Prefix, rows: int, dtype: torch.dtype, model: torch.nn.Module
) -> None:
    """Put the prefix's keys and values into an empty cache of transformers."""
    assert prefix.cache is not None
    devices = layer_devices(model)
    for layer, pair in enumerate(prefix.cache()):
        keys, values = (x.to(devices.get(layer), dtype).expand(rows, -1, -1, -1) for x in pair)
        cache.update(keys, values, layer)
