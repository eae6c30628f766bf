"""Soft tokens, or keys and values, before every prompt of a causal model."""

import copy
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from probekit.ground.errors import InputError
from probekit.hooks.call import Prefix
from probekit.tokens.positions import Tokens


def prepend(
    model: Any, named: dict[str, Any], prefix: Prefix, tokens: Tokens, first: int | None
) -> tuple[dict[str, Any], Tokens]:
    """`first` is the first position id, if the model is given them."""
    soft = prefix.length if prefix.embeddings and not tokens.past else 0
    _check(model, prefix, tokens)
    named["attention_mask"] = F.pad(tokens.mask.long(), (prefix.length, 0), value=1)
    if first is not None:
        numbers = (named["attention_mask"].cumsum(1) - 1).clamp(min=0) + first
        named["position_ids"] = numbers[:, prefix.length - soft + tokens.past :]
    rows = len(tokens.mask)
    if prefix.embeddings and soft:
        ids, embedded = named.pop("input_ids", None), named.get("inputs_embeds")
        embedded = model.get_input_embeddings()(ids) if embedded is None else embedded
        front = prefix.embeddings().to(embedded).expand(rows, -1, -1)
        named["inputs_embeds"] = torch.cat([front, embedded], 1)
        if named.get("labels") is not None:  # as without a prefix, the first is not scored
            named["labels"] = F.pad(named["labels"][:, 1:], (soft + 1, 0), value=-100)
    elif prefix.cache and not tokens.past:
        from transformers import DynamicCache

        if named.get("past_key_values") is None:
            named["past_key_values"] = DynamicCache(config=model.config)
        for layer, pair in enumerate(prefix.cache()):
            keys, values = (t.to(model.dtype).expand(rows, -1, -1, -1) for t in pair)
            named["past_key_values"].update(keys, values, layer)
    return named, replace(tokens, prefix=soft)


def _check(model: Any, prefix: Prefix, tokens: Tokens) -> None:
    total = prefix.length + int(tokens.mask.sum(1).max())
    limit = getattr(model.config, "max_position_embeddings", None)
    if limit and total > limit:
        raise InputError(f"Prefix and prompt have {total} tokens, and the model reads {limit}.")
    if prefix.cache and model.training and model.is_gradient_checkpointing:
        raise InputError("Gradient checkpointing drops a key/value prefix. Turn it off.")
    window = getattr(model.config, "sliding_window", None)
    if window and prefix.length + tokens.mask.shape[1] > window and not tokens.mask[:, 0].all():
        raise InputError(
            "Padding between a prefix and its prompt would use up the model's sliding window. "
            "Run prompts of one length together, or one at a time."
        )


def drop(output: Any, tokens: Tokens) -> Any:
    def cut(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(cut, value))
        whole = isinstance(value, Tensor) and value.ndim == 3 and value.shape[1] == tokens.width
        return value[:, tokens.prefix :] if whole else value

    if not isinstance(output, dict):
        return cut(output)
    output = copy.copy(output)
    for key in list(output):
        output[key] = cut(output[key])
    return output
