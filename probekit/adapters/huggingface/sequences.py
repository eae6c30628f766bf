"""The whole sequence so far, from the arguments of a call that may continue a cache."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from probekit.adapters.convention import tokens_of
from probekit.ground.errors import InputError
from probekit.tokens.positions import Tokens


def first_given(named: Mapping[str, Any], *names: str) -> Any:
    return next((named[name] for name in names if named.get(name) is not None), None)


def cached_length(cache: Any) -> int:
    return 0 if cache is None else int(cache.get_seq_length())


def continued(
    given: Tensor, mask: Any, cache: Any, earlier: Tokens | None, hidden: int = 0
) -> Tokens:
    """`earlier` is the sequence of the call before. The cache's first `hidden` are a prefix."""
    cached, width = cached_length(cache), given.shape[1]
    if not cached:
        return replace(tokens_of(given, flat_mask(mask, 0, given)), growing=cache is not None)
    past = cached - hidden
    if earlier is not None and earlier.mask.shape != (len(given), past):
        earlier = None
    if earlier is None and hidden:
        raise InputError("This cache was not filled with the prefix in place. Start a new one.")
    flat = flat_mask(mask, past, given)
    if flat is None or flat.shape != (len(given), past + width):
        if earlier:
            flat = F.pad(earlier.mask, (0, width), value=True)
        else:
            flat = given.new_ones(len(given), past + width, dtype=torch.bool)
    elif earlier and flat is not mask:  # a sliding window hides real tokens too
        flat = torch.cat([earlier.mask, flat[:, past:]], 1)
    flat = flat.bool()
    prompt = earlier.prompt if earlier else flat.sum(1)
    return Tokens(extended(earlier, given), flat, prompt, past, growing=True)


def extended(earlier: Tokens | None, given: Tensor) -> Tensor | None:
    if earlier is None or earlier.ids is None or given.ndim != 2:
        return None
    return torch.cat([earlier.ids, given], 1)


def flat_mask(mask: Any, past: int, given: Tensor) -> Tensor | None:
    """`[batch, slots]` from a mask that may be `[batch, 1, query, key]`, or one for each kind of
    layer. There a real token is one that attends to itself."""
    if isinstance(mask, dict):
        mask = first_given(mask, "full_attention", *mask)
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        return mask if isinstance(mask, Tensor) else None
    rows, width = given.shape[:2]
    if mask.shape[3] < past + width or mask.shape[2] not in (1, width):
        return None
    seen = (mask == 0 if mask.is_floating_point() else mask.bool())[:, 0].expand(rows, width, -1)
    return torch.cat([seen[:, -1, :past], seen[:, :, past:].diagonal(0, 1, 2)], 1)
