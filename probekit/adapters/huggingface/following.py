"""The whole sequence so far, in a call that continues a cache or is a step of `generate`.

The arguments of one step do not say where the prompt ended, which beam a row now is, or, behind a
static cache, where the padding lies. `generate` knows the first, and hands the others to
`prepare_inputs_for_generation`, so both methods are watched while anything is attached.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from probekit.adapters.convention import tokens_of
from probekit.adapters.generation import listed
from probekit.ground.changes import Undo, override
from probekit.ground.errors import InputError
from probekit.hooks.call import Lost
from probekit.tokens.positions import Tokens

_SETTLED = ("greedy_search", "sample")
_TENTATIVE = ("beam_search", "beam_sample", "assisted_generation")


class _Settings:
    """What one call of `generate` will use: its keywords, then its config, then the model's."""

    def __init__(self, model: Any, named: Mapping[str, Any]) -> None:
        self.named, self.configs = named, (named.get("generation_config"), model.generation_config)

    def __getattr__(self, name: str) -> Any:
        stored = (getattr(config, name, None) for config in self.configs)
        return self.named.get(name, next((value for value in stored if value is not None), None))


@dataclass
class Generating:
    """One call of `generate`."""

    mode: str
    lost: Lost | None
    ends: list[int]
    """A row that has written one of these is only filled up."""
    ends_unseen: bool
    """Rows may also end for a reason that their tokens do not show."""
    inputs: int
    """Rows that it was given. Beams and further sequences repeat each of them."""
    width: int
    """Slots of the prompt, padding included. 0 until the first step shows a decoder's opening."""
    mask: Tensor | None
    unseen: int
    """Slots of the prompt that have no ids, being embeddings or in a cache already."""
    forced: int = 0
    """Tokens that are forced after a decoder's start, and count as its prompt."""
    step: tuple[Tensor, Tensor | None] | None = None
    """The ids and mask from which the coming call of the model was prepared."""

    @property
    def tentative(self) -> str | None:
        return self.mode.replace("_", " ") if self.mode in _TENTATIVE else None

    def place(self, rows: int) -> tuple[list[int], int]:
        return [row * self.inputs // rows for row in range(rows)], self.inputs

    def sequence(self, given: Tensor, cache: Any, earlier: Tokens | None, hidden: int) -> Tokens:
        """The tokens of the coming call, of which `given` are new."""
        assert self.step is not None
        (ids, mask), rows = self.step, len(given)
        self.width = self.width or ids.shape[1]
        if cached := _cached_length(cache):
            total = cached - hidden + given.shape[1]
        else:  # no cache yet, none at all, or a state of another kind
            total = max(given.shape[1], ids.shape[1] + self.unseen)
        past = total - given.shape[1]
        if earlier is not None and earlier.mask.shape != (rows, past):
            earlier = None
        if mask is None or mask.shape[1] != total:
            mask = given.new_ones(rows, total, dtype=torch.bool)
            if earlier is not None:
                mask[:, :past] = earlier.mask
        mask = mask.to(given.device, torch.bool)
        whole: Tensor | None = ids.to(given.device)
        if ids.shape[1] != total:
            whole = None if self.tentative else _extended(earlier, given)
        prompt = mask[:, : self.width].sum(1)
        if total < self.width:  # the prompt comes in chunks
            rest = self.width - total if self.mask is None else self.mask[:, total:].sum(1)
            prompt += torch.as_tensor(rest).to(prompt).expand(self.inputs)[self.place(rows)[0]]
        tokens = Tokens(whole, mask, prompt + (self.forced if self.width == 1 else 0), past)
        return replace(tokens, mask=mask & ~self._ended(tokens, ids), growing=True)

    def _ended(self, tokens: Tokens, ids: Tensor) -> Tensor:
        """`[batch, slots]`: a row's EOS and what follows it, which alone it would not be fed."""
        ended, count = torch.zeros_like(tokens.mask), tokens.mask.shape[1] - self.width
        if count > 0 and self.ends and not self.tentative:
            new = ids[:, -count:].to(ended.device)
            ended[:, -count:] = torch.isin(new, new.new_tensor(self.ends)).cumsum(1) > 0
        return ended


class Follower:
    def __init__(self, model: Any) -> None:
        self._model = model
        self.current: Generating | None = None
        self.stray: Lost | None = None
        """Set for a step of a `generate` whose start was not seen, if that step has no cache."""

    def watch(self) -> Undo:
        stack = ExitStack()
        stack.callback(override(self._model, "generate", self._generate))
        stack.callback(override(self._model, "prepare_inputs_for_generation", self._prepare))
        return stack.close

    def _generate(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer = self.current
        if outer is None or outer.mode != "assisted_generation":  # else it drafts for itself
            named = dict(zip(inspect.signature(generate).parameters, args, strict=False)) | kwargs
            self.current = _start(self._model, named, args)
        assert self.current is not None
        lost = self.current.lost
        try:
            return generate(*args, **kwargs)
        finally:
            self.current = outer
            if lost and lost.refusal:  # continuous batching would swallow it, in another thread
                raise lost.refusal

    def _prepare(self, prepare: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.current is not None:
            side = "decoder_" if self._model.config.is_encoder_decoder else ""
            ids = args[0] if args else first_given(kwargs, f"{side}input_ids", "input_ids")
            self.current.step = ids, kwargs.get(f"{side}attention_mask")
        elif kwargs.get("use_cache") is False:
            reason = "use_cache=False, in a `generate` that was looked up before the block"
            self.stray = Lost(reason)
        return prepare(*args, **kwargs)


def _start(model: Any, named: Mapping[str, Any], args: tuple[Any, ...]) -> Generating:
    from transformers import GenerationConfig

    settings: Any = _Settings(model, named)
    mode = GenerationConfig.get_generation_mode(settings, named.get("assistant_model")).value
    eos = [] if settings.eos_token_id is None else settings.eos_token_id
    lost, ends = _lost(settings, mode), torch.as_tensor(eos).flatten().tolist()
    ends_unseen = bool(settings.stop_strings or settings.stopping_criteria)
    ids = args[0] if args else first_given(named, "inputs", "input_ids")
    mask = named.get("attention_mask")
    shaped = first_given({**named, "ids": ids}, "attention_mask", "inputs_embeds", "ids")
    if model.config.is_encoder_decoder:
        shaped = first_given(named, model.main_input_name) if shaped is None else shaped
        rows = len(shaped if shaped is not None else (named.get("encoder_outputs") or [[0]])[0])
        given = named.get("decoder_input_ids") is not None  # they count as generated
        forced = len(listed(settings, "forced_bos_token_id"))
        return Generating(mode, lost, ends, ends_unseen, rows, int(given), None, 0, forced)
    rows, width, unseen = 1, 1, 0
    if shaped is not None:
        rows, width = shaped.shape[:2]
        unseen = width if ids is None else width - ids.shape[1]
    padded = ids is not None and settings.pad_token_id in ids.flatten().tolist()
    if settings.prefill_chunk_size and mask is None and padded:
        lost = Lost("prefill_chunk_size without an attention_mask")
    return Generating(mode, lost, ends, ends_unseen, rows, width, mask, unseen)


def _lost(settings: Any, mode: str) -> Lost | None:
    paged = settings.cache_implementation == "paged"
    reasons = {
        mode.replace("_", " "): mode not in (*_SETTLED, *_TENTATIVE),
        "custom_generate": settings.custom_generate is not None,
        'continuous batching (cache_implementation="paged")': paged,
        "token_healing": settings.token_healing,
        "guidance_scale": settings.guidance_scale not in (None, 1),
    }
    return next((Lost(reason) for reason, holds in reasons.items() if holds), None)


def first_given(named: Mapping[str, Any], *names: str) -> Any:
    return next((named[name] for name in names if named.get(name) is not None), None)


def _cached_length(cache: Any) -> int:
    return 0 if cache is None else int(cache.get_seq_length())


def continued(given: Tensor, mask: Any, cache: Any, earlier: Tokens | None, hidden: int) -> Tokens:
    """`earlier` is the sequence of the call before. The cache's first `hidden` are a prefix."""
    cached, width = _cached_length(cache), given.shape[1]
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
    return Tokens(_extended(earlier, given), flat, prompt, past, growing=True)


def _extended(earlier: Tokens | None, given: Tensor) -> Tensor | None:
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
