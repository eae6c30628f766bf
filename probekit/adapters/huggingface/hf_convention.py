"""What the hooks are told about the calls of a Hugging Face model, also inside its `generate`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from probekit.adapters import generation, prefixing
from probekit.adapters.convention import PlainConvention, tokens_of
from probekit.adapters.huggingface.following import Follower, continued, first_given, flat_mask
from probekit.adapters.huggingface.hf_adapter import HuggingFaceAdapter
from probekit.adapters.huggingface.packed import packed_call
from probekit.adapters.taps import Softmax
from probekit.ground.changes import Undo
from probekit.ground.errors import InputError
from probekit.hooks.call import Call, Prefix
from probekit.hooks.tracking import Arguments, Finish
from probekit.tokens.containers import Path, mapped
from probekit.tokens.feed import IGNORED
from probekit.tokens.positions import Tokens
from probekit.tokens.sites import Site


class HuggingFaceConvention(PlainConvention):
    adapter: HuggingFaceAdapter
    fills = {**PlainConvention.fills, "labels": IGNORED}

    def __init__(self, adapter: HuggingFaceAdapter) -> None:
        super().__init__(adapter)
        self._model, self._two_sided = adapter.model, adapter.two_sided
        self._follower = Follower(adapter.model)

    def entries(self) -> Sequence[nn.Module]:
        """Its own `generate` calls the encoder apart, and users call the base model."""
        inner = self._model.get_encoder() if self._two_sided else self._model.base_model
        return list(dict.fromkeys([self.root, self._model, inner]))

    def follow(self) -> Undo:
        return self._follower.watch() if self.adapter.causal else super().follow()

    def preparations(self, site: Site, edits: bool) -> Sequence[Callable[[], Undo]]:
        return [self.adapter.show_attention] if isinstance(site.tap, Softmax) else []

    def read_call(
        self, module: nn.Module, args: Any, kwargs: Any, last: Call | None, prefix: Prefix | None
    ) -> Call:
        named = self.name_arguments(module, args, kwargs)
        earlier = last.streams if last else {}
        generating, stray = self._follower.current, self._follower.stray
        self._follower.stray = None
        if lost := (generating.lost if generating else stray):
            return Call(lost=lost)
        if not generating and (packed := packed_call(named, self._model.config)):
            return packed
        side = "decoder_" if self._two_sided else ""
        given = first_given(named, f"{side}input_ids", f"{side}inputs_embeds")
        if given is None and self._two_sided and named.get("labels") is not None:
            start = self.adapter.decoder_start
            given = F.pad(named["labels"][:, :-1].clamp(min=0), (1, 0), value=start)
        call, cache = Call(), named.get("past_key_values")
        hidden, before = prefix.length if prefix else 0, earlier.get("main")
        if self._two_sided:
            if source := _source(named, earlier.get("source"), hidden):
                call.streams["source"] = source
            hidden = 0  # the prefix stands in the encoder
        if given is None:
            return call
        if generating and generating.step:
            main = generating.sequence(given, cache, before, hidden)
            call.place, call.tentative = generating.place(len(given)), generating.tentative
            call.ends_unseen, generating.step = generating.ends_unseen, None
        else:
            main = continued(given, named.get(f"{side}attention_mask"), cache, before, hidden)
            if self._two_sided:
                forced = generation.listed(self.adapter.generation_config, "forced_bos_token_id")
                main = replace(main, prompt=torch.full_like(main.prompt, 1 + len(forced)))
        call.streams["main"] = main
        return call

    def refuse_unseen_calls(self, is_seen: Callable[[], bool]) -> Undo:
        return lambda: None  # any call comes through the base model or the encoder

    def _follows_text(self, name: str) -> bool:
        of_decoder = self._two_sided and name in ("labels", "position_ids", "cache_position")
        return super()._follows_text(name) and not of_decoder

    def prepend(
        self, named: Arguments, prefix: Prefix, call: Call, stack: ExitStack
    ) -> tuple[Arguments, Finish]:
        """A decoder takes embeddings in the place of ids, so it needs no stand-ins."""
        model = self._model
        if prefix.cache and model.training and model.is_gradient_checkpointing:
            raise InputError("Gradient checkpointing drops a key/value prefix. Turn it off.")
        if not self.adapter.decoder_only:
            return super().prepend(named, prefix, call, stack)
        first, tokens = self.adapter.conduct.first_position, call.streams["main"]
        soft = prefix.length if prefix.embeddings and not tokens.past else 0
        prefixing.require_room(self.adapter, prefix, tokens)
        _require_whole_window(self.adapter.window, prefix, tokens)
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
                named["labels"] = F.pad(named["labels"][:, 1:], (soft + 1, 0), value=IGNORED)
        elif prefix.cache and not tokens.past:
            from transformers import DynamicCache

            if named.get("past_key_values") is None:
                named["past_key_values"] = DynamicCache(config=model.config)
            prefixing.fill_cache(named["past_key_values"], prefix, rows, model.dtype, model)
        call.streams["main"] = tokens = replace(tokens, prefix=soft)

        def cut(_: Path, x: Tensor) -> Tensor:
            return x[:, soft:] if x.ndim == 3 and x.shape[1] == tokens.width else x

        return named, lambda output: mapped(output, cut) if soft else output


def _require_whole_window(window: int | None, prefix: Prefix, tokens: Tokens) -> None:
    if window and prefix.length + tokens.mask.shape[1] > window and not tokens.mask[:, 0].all():
        raise InputError(
            "Padding between a prefix and its prompt would use up the model's sliding window. "
            "Pad on the right, or decode with the wrapper's own `generate`, which runs prompts of "
            "one length together."
        )


def _source(named: Mapping[str, Any], earlier: Tokens | None, hidden: int) -> Tokens | None:
    """The encoder's tokens. While decoding they are those of an earlier call, once for each beam.
    The first `hidden` of the encoder's states are a prefix."""
    given, encoded = first_given(named, "input_ids", "inputs_embeds"), named.get("encoder_outputs")
    if given is None and encoded is None:
        return earlier
    states = encoded[0][:, hidden:] if given is None else given  # type: ignore[index]
    if hidden and given is None and not (earlier and earlier.prefix):
        raise InputError("These `encoder_outputs` were not computed with the prefix in place.")
    tokens = tokens_of(states, flat_mask(named.get("attention_mask"), 0, states))
    if given is not None:
        return tokens
    if earlier is None or earlier.ids is None:
        return None
    ids = earlier.ids.repeat_interleave(max(1, len(states) // len(earlier.ids)), 0)
    return replace(tokens, ids=ids) if ids.shape == tokens.mask.shape else tokens
