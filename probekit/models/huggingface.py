"""The adapter for Hugging Face models: causal, encoder and encoder-decoder."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from probekit.errors import InputError
from probekit.hooks.changes import Undo, assign
from probekit.hooks.frame import Frame
from probekit.hooks.positions import Tokens
from probekit.hooks.scope import Prefix
from probekit.hooks.sites import Site
from probekit.models.adapter import Adapter, tokens_of
from probekit.models.families import FAMILIES, Stack
from probekit.models.feed import Feed

_CROSS_KEYS = re.compile(r"(EncDecAttention|encoder_attn|crossattention)\.[kv](_proj)?$")


class HuggingFaceAdapter(Adapter):
    def __init__(self, root: Any) -> None:
        super().__init__(root)
        self.model, self.config = root, root.config
        self.two_sided = "decoder_input_ids" in self.arguments
        self.causal = bool(root.can_generate())
        self.pads_left = self.causal and "position_ids" in self.arguments and not self.two_sided
        self.stacks = FAMILIES.get(self.config.model_type, ())
        if len(self.stacks) == 2 and not self.two_sided:  # the encoder of T5 alone
            self.stacks = (replace(self.stacks[0], stream="main"),)
        self.elementwise_after_head = bool(self.stacks)

    @property
    def decoder_start(self) -> int | None:
        if not self.two_sided:
            return None
        for holder in (getattr(self.model, "generation_config", None), self.config):
            if (start := getattr(holder, "decoder_start_token_id", None)) is not None:
                return int(start)
        raise InputError("The model's configuration has no decoder_start_token_id.")

    @property
    def context_length(self) -> int | None:
        return getattr(self.config, "max_position_embeddings", None)

    @property
    def vocabulary(self) -> int | None:
        return self.config.vocab_size if self.stacks else None

    @property
    def pad_token(self) -> int | None:
        """A causal classifier finds each row's last token by it, and not by the mask."""
        return getattr(self.config, "pad_token_id", None) if self.classes() else None

    @property
    def stop_tokens(self) -> Sequence[int]:
        stop = getattr(getattr(self.model, "generation_config", None), "eos_token_id", None)
        return [] if stop is None else [stop] if isinstance(stop, int) else list(stop)

    @cached_property
    def _table(self) -> dict[str, tuple[Stack, str]]:
        table: dict[str, tuple[Stack, str]] = {}
        parallel = getattr(self.config, "use_parallel_residual", False)
        for stack in self.stacks:
            embed = "hook_embed" if stack is self.stacks[0] else "hook_decoder_embed"
            table[embed] = stack, stack.embed
            for index in range(len(self._at(stack.blocks))):
                for name, path in stack.sites.items():
                    if name != "hook_resid_mid" or not parallel:
                        where = f"{stack.blocks}.{index}.{path}"
                        table[f"{stack.name}.{index}.{name}"] = stack, where
        return table

    def _at(self, path: str) -> Any:
        encoder_alone = hasattr(self.model, "encoder") and self.config.model_type == "t5"
        base = self.model if encoder_alone else self.model.base_model
        return base.get_submodule(path.rstrip("."))

    def site_names(self) -> Sequence[str]:
        return self._table.keys()  # type: ignore[return-value]

    def site(self, name: str) -> Site:
        stack, where = self._table[name]
        path, _, side = where.partition(":")
        head_width = None
        if name.endswith("hook_z"):
            split = self.config.hidden_size // self.config.num_attention_heads
            head_width = getattr(self.config, "head_dim", None) or split
        return Site(
            name,
            self._at(path),
            side or "output",  # type: ignore[arg-type]
            stack.stream,
            head_width,
            pattern=side == "softmax",
            keys="source" if "cross_attn" in name else None,
            known=True,
        )

    def stream(self, path: str) -> str:
        return "source" if self.two_sided and _CROSS_KEYS.search(path) else super().stream(path)

    def blocks(self) -> Sequence[nn.Module]:
        single = len(self.stacks) == 1 and self.config.model_type != "t5"
        return list(self._at(self.stacks[0].blocks)) if single else ()

    def tokenwise(self) -> Sequence[nn.Module]:
        return [
            block.get_submodule(path)
            for stack in self.stacks
            for block in self._at(stack.blocks)
            for path in stack.tokenwise
        ]

    def head(self) -> nn.Linear | None:
        head = self.model.get_output_embeddings()
        return head if isinstance(head, nn.Linear) else None

    def classes(self) -> Mapping[str, int] | None:
        if not type(self.model).__name__.endswith("Classification"):
            return None
        return {name: int(number) for number, name in self.config.id2label.items()}

    def unembed(self, hidden: Tensor) -> Tensor:
        head = self.head()
        if head is None or not self.stacks or self.stacks[0].final_norm is None:
            return super().unembed(hidden)
        logits: Tensor = head(self._at(self.stacks[0].final_norm)(hidden))
        cap = getattr(self.config, "final_logit_softcapping", None)
        return logits if cap is None else cap * torch.tanh(logits / cap)

    def eager_attention(self) -> Undo:
        configs = {id(m.config): m.config for m in self.modules() if hasattr(m, "config")}
        undos = [assign(c, "_attn_implementation_internal", "eager") for c in configs.values()]
        return lambda: [undo() for undo in undos]

    def entries(self) -> Sequence[nn.Module]:
        """Its own `generate` calls the encoder apart, and users call the base model."""
        inner = self.model.get_encoder() if self.two_sided else self.model.base_model
        return list(dict.fromkeys([self.root, inner]))

    def call(
        self, feed: Feed, inputs: Mapping[str, Any], cache: dict[str, Any] | None = None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, named = super().call(feed, inputs)
        main = feed.main
        if main is None:
            return args, named
        named["input_ids"] = args[0]
        if self.pads_left:
            named["position_ids"] = main.numbers[:, main.past :].clamp(min=0)
        if "past_key_values" in self.arguments:
            named = {"use_cache": cache is not None} | named | (cache or {})
        elif "use_cache" in self.arguments:  # a state of another kind, as in Mamba, is not kept
            named = {"use_cache": False} | named
        if "encoder_outputs" in named:
            del named["input_ids"]
        return (), named

    def keep(self, output: Any, cache: dict[str, Any]) -> bool:
        if output.get("past_key_values") is None:
            return False
        cache["past_key_values"] = output["past_key_values"]
        if self.two_sided:
            cache["encoder_outputs"] = (output["encoder_last_hidden_state"],)
        return True

    def read_call(
        self,
        module: nn.Module,
        args: Any,
        kwargs: Any,
        previous: Frame | None,
        prefix: Prefix | None,
    ) -> dict[str, Tokens]:
        named = self.name_arguments(module, args, kwargs)
        given = _first(named, "input_ids", "inputs_embeds")
        mask, cache = named.get("attention_mask"), named.get("past_key_values")
        earlier = previous.streams if previous else {}
        if not self.two_sided:
            if given is None:
                return {}
            hidden = prefix.length if prefix else 0
            return {"main": _continued(given, mask, cache, earlier.get("main"), hidden)}
        source = earlier.get("source") if given is None else tokens_of(given, mask)
        streams = {"source": source} if source else {}
        target = _first(named, "decoder_input_ids", "decoder_inputs_embeds")
        if target is None and named.get("labels") is not None:
            start = self.decoder_start
            target = F.pad(named["labels"][:, :-1].clamp(min=0), (1, 0), value=start)
        if target is not None:
            main = _continued(
                target, named.get("decoder_attention_mask"), cache, earlier.get("main")
            )
            streams["main"] = replace(main, prompt=torch.ones_like(main.prompt))
        return streams

    def prepend(
        self, named: dict[str, Any], prefix: Prefix, tokens: Tokens
    ) -> tuple[dict[str, Any], Tokens]:
        if self.two_sided or not self.causal:
            return super().prepend(named, prefix, tokens)
        soft = prefix.length if prefix.embeddings and not tokens.past else 0
        self._check_prefix(prefix, tokens)
        named["attention_mask"] = F.pad(tokens.mask.long(), (prefix.length, 0), value=1)
        if "position_ids" in self.arguments:
            numbers = (named["attention_mask"].cumsum(1) - 1).clamp(min=0)
            named["position_ids"] = numbers[:, prefix.length - soft + tokens.past :]
        rows = len(tokens.mask)
        if prefix.embeddings and soft:
            ids, embedded = named.pop("input_ids", None), named.get("inputs_embeds")
            embedded = self.model.get_input_embeddings()(ids) if embedded is None else embedded
            front = prefix.embeddings().to(embedded).expand(rows, -1, -1)
            named["inputs_embeds"] = torch.cat([front, embedded], 1)
            if named.get("labels") is not None:  # as without a prefix, the first is not scored
                named["labels"] = F.pad(named["labels"][:, 1:], (soft + 1, 0), value=-100)
        elif prefix.cache and not tokens.past:
            from transformers import DynamicCache

            if named.get("past_key_values") is None:
                named["past_key_values"] = DynamicCache(config=self.config)
            for layer, pair in enumerate(prefix.cache()):
                keys, values = (t.to(self.model.dtype).expand(rows, -1, -1, -1) for t in pair)
                named["past_key_values"].update(keys, values, layer)
        return named, replace(tokens, prefix=soft)

    def _check_prefix(self, prefix: Prefix, tokens: Tokens) -> None:
        total = prefix.length + int(tokens.mask.sum(1).max())
        if self.context_length and total > self.context_length:
            raise InputError(
                f"Prefix and prompt have {total} tokens, and the model reads {self.context_length}."
            )
        if prefix.cache and self.model.training and self.model.is_gradient_checkpointing:
            raise InputError("Gradient checkpointing drops a key/value prefix. Turn it off.")
        window = getattr(self.config, "sliding_window", None)
        if window and prefix.length + tokens.mask.shape[1] > window and not tokens.mask[:, 0].all():
            raise InputError(
                "Padding between a prefix and its prompt would use up the model's sliding window. "
                "Run prompts of one length together, or one at a time."
            )

    def drop_prefix(self, output: Any, tokens: Tokens) -> Any:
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


def _first(named: Mapping[str, Any], *names: str) -> Tensor | None:
    return next((named[name] for name in names if named.get(name) is not None), None)


def _continued(
    given: Tensor, mask: Tensor | None, cache: Any, earlier: Tokens | None, hidden: int = 0
) -> Tokens:
    """The whole sequence of a call that may continue a cache, whose first `hidden` are a prefix."""
    cached = 0 if cache is None else int(cache.get_seq_length())
    if not cached:
        return replace(tokens_of(given, mask), growing=cache is not None)
    past = cached - hidden
    if earlier is not None and earlier.mask.shape != (len(given), past):
        earlier = None
    if earlier is None and hidden:
        raise InputError("This cache was not filled with the prefix in place. Start a new one.")
    if mask is None or mask.shape != (len(given), past + given.shape[1]):
        before = earlier.mask if earlier else given.new_ones(len(given), past, dtype=torch.bool)
        mask = F.pad(before, (0, given.shape[1]), value=True)
    mask, ids = mask.bool(), None
    if earlier is not None and earlier.ids is not None and given.ndim == 2:
        ids = torch.cat([earlier.ids, given], 1)
    return Tokens(ids, mask, earlier.prompt if earlier else mask.sum(1), past, growing=True)
