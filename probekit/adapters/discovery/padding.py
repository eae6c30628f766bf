"""What an argument of the user's own naming says about padding, found by trying each meaning."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

import torch
from torch import Tensor

from probekit.adapters.discovery.trial import Trial, other_tokens
from probekit.tokens.containers import tensors_in

Run = Callable[[Tensor, Tensor], Any]
"""The model's output for ids `[batch, position]` and a value of the argument."""
ABOUT_PADDING = re.compile("mask|pad|len")
"""The names that suggest it. An argument of any other name may tell of padding too."""
ABOUT_LENGTHS = re.compile("len|size|count|^n$")


@dataclass(frozen=True)
class Padding:
    form: Literal["true at tokens", "true at padding", "lengths"]
    dtype: torch.dtype = torch.long
    time_first: bool = False

    def argument(self, mask: Tensor) -> Tensor:
        """From a mask `[batch, position]` that is false at padding."""
        if self.form == "lengths":
            return mask.sum(1).cpu()  # torch packs sequences only by lengths on the CPU
        value = (mask if self.form == "true at tokens" else ~mask).to(self.dtype)
        return value.T if self.time_first else value

    def mask(self, value: Tensor, like: Tensor) -> Tensor | None:
        """The other way. None unless it leaves each row of `like` one run of tokens."""
        value = value.to(like.device)
        if self.form == "lengths":
            if value.shape != like.shape[:1]:
                return None
            return torch.arange(like.shape[1], device=like.device) < value[:, None]
        value = value.T if self.time_first and value.ndim == 2 else value
        if value.shape != like.shape or not ((value == 0) | (value == 1)).all():
            return None
        mask = value == int(self.form == "true at tokens")
        runs = mask[:, 0] + (mask[:, 1:] & ~mask[:, :-1]).sum(1)
        return mask if (runs == 1).all() else None


def as_tensor(value: Any) -> Tensor | None:
    """An argument that could tell of padding: a tensor, or a list of lengths."""
    if isinstance(value, list | tuple) and value and all(type(n) is int for n in value):
        return torch.tensor(value)
    return value if isinstance(value, Tensor) and not value.is_nested else None


def may_pad(name: str, value: Tensor, rows: int, width: int) -> bool:
    """Whether an argument sets some tokens apart, as a mask or a list of lengths would."""
    named_so = bool(ABOUT_PADDING.search(name))
    if value.ndim == 1 and not value.is_floating_point():
        if len(value) != rows:
            return "len" in name
        return bool(
            (value != width).any()
            and (named_so or ABOUT_LENGTHS.search(name) or value.max() == width)
        )
    if value.ndim > 2 and value.shape[-2:] == (width, width):  # a real token attends to itself
        value = value.diagonal(0, -2, -1)
    elif value.ndim < 2 or value.numel() != rows * width:
        return False
    is_mask = named_so or ((value == 0) | (value == 1)).all()
    return bool(is_mask and value.min() != value.max())


def find_padding(
    trial: Trial, run: Run, ids: Tensor, time_first: bool, lengths: bool
) -> Padding | None:
    """Without `lengths` none are tried: as classes they may be out of range, which halts a GPU."""
    meanings = [*_masks(time_first), Padding("lengths")] if lengths else _masks(time_first)
    for padding in meanings:
        with suppress(Exception):  # whatever the model raises at being called so
            if _holds(trial, padding, run, ids):
                return padding
    return None


def _masks(time_first: bool) -> Iterator[Padding]:
    orders = (False, True) if time_first else (False,)
    for dtype, turned in product((torch.bool, torch.long, torch.float32), orders):
        yield Padding("true at tokens", dtype, turned)
        yield Padding("true at padding", dtype, turned)


def _holds(trial: Trial, padding: Padding, run: Run, ids: Tensor) -> bool:
    """A padded row must get what it gets alone, and the argument must be what hides the padding."""

    def last_row(tokens: Tensor, mask: Tensor, slots: slice) -> Tensor:
        result = next(tensors_in(run(tokens, padding.argument(mask))))[-1]
        return result[slots] if result.ndim > 1 else result

    def hides(slot: int, slots: slice) -> bool:
        changed, mask = ids.clone(), whole.clone()
        changed[-1, slot], mask[-1, slot] = other_tokens(ids)[-1, slot], False

        def is_blind(given: Tensor) -> bool:
            return trial.close(last_row(changed, given, slots), last_row(ids, given, slots))

        return is_blind(mask) and not is_blind(whole)

    whole, kept = torch.ones_like(ids, dtype=torch.bool), slice(ids.shape[1] - 2)
    shortened = whole.clone()
    shortened[-1, -2:] = False
    alone = last_row(ids[-1:, kept], whole[-1:, kept], kept)
    if not trial.close(last_row(ids, shortened, kept), alone):
        return False
    if hides(-1, slice(-1)) or hides(-1, slice(None)):
        return True
    # No token of a causal model sees padding on its right, so only padding on the left can tell.
    return padding.form != "lengths" and hides(0, slice(1, None))
