"""Following the tokens through transformers' own `generate`.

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
from torch import Tensor

from probekit.adapters.generation import listed
from probekit.adapters.huggingface.sequences import cached_length, extended, first_given
from probekit.ground.changes import Undo, override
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
    inputs: int
    """Rows that it was given. Beams and further sequences repeat each of them."""
    width: int
    """Slots of the prompt, padding included. 0 until the first step shows a decoder's opening."""
    mask: Tensor | None
    unseen: int
    """Slots of the prompt that have no ids, being embeddings or in a cache already."""
    forced: int = 0
    """Tokens that are forced after a decoder's start, and count as its prompt."""
    ends: tuple[int, ...] = ()
    """A row that has written one of these is only filled up."""
    ends_unseen: bool = False
    """Rows may also end for a reason that their tokens do not show."""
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
        if cached := cached_length(cache):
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
            whole = None if self.tentative else extended(earlier, given)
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
            names = inspect.signature(generate).parameters
            named = dict(zip(names, args, strict=False)) | kwargs
            self.current = _with_ends(_start(self._model, named, args), self._model, named)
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
            self.stray = Lost(
                "use_cache=False, in a `generate` that was looked up before the block"
            )
        return prepare(*args, **kwargs)


def _start(model: Any, named: Mapping[str, Any], args: tuple[Any, ...]) -> Generating:
    from transformers import GenerationConfig

    settings: Any = _Settings(model, named)
    mode = GenerationConfig.get_generation_mode(settings, named.get("assistant_model")).value
    ids = args[0] if args else first_given(named, "inputs", "input_ids")
    mask = named.get("attention_mask")
    shaped = first_given({**named, "ids": ids}, "attention_mask", "inputs_embeds", "ids")
    if model.config.is_encoder_decoder:
        shaped = first_given(named, model.main_input_name) if shaped is None else shaped
        rows = len(shaped if shaped is not None else (named.get("encoder_outputs") or [[0]])[0])
        given = named.get("decoder_input_ids") is not None  # they count as generated
        forced = len(listed(settings, "forced_bos_token_id"))
        return Generating(mode, _lost(settings, mode), rows, int(given), None, 0, forced)
    rows, width, unseen = 1, 1, 0
    if shaped is not None:
        rows, width = shaped.shape[:2]
        unseen = width if ids is None else width - ids.shape[1]
    lost = _lost(settings, mode)
    padded = ids is not None and settings.pad_token_id in ids.flatten().tolist()
    if settings.prefill_chunk_size and mask is None and padded:
        lost = Lost("prefill_chunk_size without an attention_mask")
    return Generating(mode, lost, rows, width, mask, unseen)


def _with_ends(generating: Generating, model: Any, named: Mapping[str, Any]) -> Generating:
    settings = _Settings(model, named)
    ends = torch.as_tensor([] if settings.eos_token_id is None else settings.eos_token_id)
    unseen = bool(settings.stop_strings or settings.stopping_criteria)
    return replace(generating, ends=tuple(ends.flatten().tolist()), ends_unseen=unseen)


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
