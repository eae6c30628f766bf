"""Reading a call whose rows each hold several sequences, as TRL and padding-free collators make it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from probekit.adapters.convention import tokens_of
from probekit.adapters.huggingface.following import first_given
from probekit.hooks.call import Call, Lost
from probekit.hooks.packing import Packing
from probekit.internals import PACKED_LENGTHS
from probekit.tokens.feed import IGNORED


def packed_call(named: Mapping[str, Any], config: Any) -> Call | None:
    """None for a call that has one sequence in each row."""
    given, stated = first_given(named, "input_ids", "inputs_embeds"), named.get(PACKED_LENGTHS)
    starts = None if given is None or config.is_encoder_decoder else _starts(named, given)
    if starts is None:
        return None if stated is None else _lost()
    rows, width = given.shape[:2]
    ends = torch.cat([starts[1:], starts.new_tensor([rows * width])])
    if stated is not None and not torch.equal(stated.unique()[1:].to(ends), ends):
        return _lost()
    if len(starts) == rows:
        return None
    real = _without_padding(named, config, starts, ends, width)
    packing = Packing.of((rows, width), starts[real], (ends - starts)[real])
    if len(packing.rows) == rows:  # only padding follows each row's one sequence
        mask = torch.arange(width, device=given.device) < packing.mask.sum(1, keepdim=True)
        return Call({"main": tokens_of(given, mask)})
    return Call({"main": packing.tokens(given)}, packing=packing)


def _lost() -> Call:
    return Call(lost=Lost("sequences packed into one row, as in continuous batching"))


def _starts(named: Mapping[str, Any], given: Tensor) -> Tensor | None:
    """Where the position ids begin again, counted through all rows. None unless they are all that
    tells the sequences apart, and otherwise only count up."""
    numbers, mask = named.get("position_ids"), named.get("attention_mask")
    cache = named.get("past_key_values")
    if numbers is None or named.get("cache") is not None:
        return None
    if cache is not None and cache.get_seq_length():
        return None
    if numbers.ndim == 3:  # the text's come first, and then those of pictures
        numbers = numbers[0]
    if numbers.ndim != 2 or numbers.shape[1] != given.shape[1]:
        return None
    if isinstance(mask, Tensor) and mask.ndim == 2 and not mask.all():
        return None
    numbers = numbers.to(given.device).expand(given.shape[:2])
    begins = numbers.diff(prepend=numbers[:, :1]) != 1
    if (begins & (numbers != numbers.min()))[:, 1:].any():
        return None
    return begins.flatten().nonzero()[:, 0]


def _without_padding(
    named: Mapping[str, Any], config: Any, starts: Tensor, ends: Tensor, width: int
) -> Tensor:
    """Which are sequences. TRL numbers a row's padding as one more, which repeats a token and has
    no label."""
    ids, labels = named.get("input_ids"), named.get("labels")
    if ids is None:
        return torch.ones_like(starts, dtype=torch.bool)
    if labels is not None and labels.shape == ids.shape:
        filling = (ids == ids[:, -1:]) & (labels.to(ids.device) == IGNORED)
    else:
        pad = getattr(config.get_text_config(), "pad_token_id", None)
        filling = ids == (-1 if pad is None else pad)
    to_the_end = filling.flip(1).cumprod(1).flip(1).bool().flatten()
    return ~(to_the_end[starts] & (ends % width == 0) & (starts % width != 0))
