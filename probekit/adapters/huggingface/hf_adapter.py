"""The adapters for Hugging Face models: causal, encoder and encoder-decoder, also under PEFT."""

import inspect
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeGuard

import torch
from torch import nn

from probekit.adapters import generation
from probekit.adapters.adapter import Adapter, trial_ids
from probekit.adapters.discovery.axes import TimeFirst
from probekit.adapters.discovery.survey import Declared
from probekit.adapters.discovery.trial import KEPT, CallArguments
from probekit.adapters.families import CROSS_KEYS
from probekit.adapters.huggingface.conduct import Conduct, find_conduct
from probekit.adapters.huggingface.stand_in import shrunken
from probekit.adapters.placement import device_of
from probekit.adapters.shortcuts import Head, first_replaced
from probekit.ground.changes import Undo, assign
from probekit.ground.errors import InputError, suggest
from probekit.ground.randomness import generator, seeded
from probekit.internals import ATTENTION_KIND
from probekit.tokens.feed import Feed, unpadded


class HuggingFaceAdapter(Adapter):
    def __init__(self, root: Any, declared: Declared | None = None) -> None:
        """`root` may be a PEFT model around the Hugging Face one."""
        super().__init__(root, declared)
        self.model = root.get_base_model() if hasattr(root, "get_base_model") else root
        self.config = self.model.config
        self.two_sided = "decoder_input_ids" in self.arguments
        self.causal = bool(self.model.can_generate())
        self.decoder_only = self.causal and not self.two_sided
        self.time_first = TimeFirst()
        if self.decoder_only:
            self.takes_keys_and_values = "past_key_values" in self.arguments
        self._conduct: Conduct | None = None

    @cached_property
    def arguments(self) -> Mapping[str, inspect.Parameter]:
        """PEFT passes on by name what its own `forward` does not declare."""
        inner = inspect.signature(self.model.forward).parameters
        outer = inspect.signature(self.root.forward).parameters
        if next(iter(outer.values())).kind is inspect.Parameter.VAR_POSITIONAL:
            return inner
        by_name = {
            name: parameter.replace(kind=parameter.KEYWORD_ONLY)
            for name, parameter in inner.items()
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            and name not in outer
        }
        return {**outer, **by_name}

    @property
    def conduct(self) -> Conduct:
        if self.weightless:
            return self._usual_conduct
        self._conduct = self._conduct or self._find_conduct()
        return self._conduct

    @property
    def _usual_conduct(self) -> Conduct:
        numbered = self.decoder_only and "position_ids" in self.arguments
        return Conduct(0 if numbered else None, pads_left=numbered)

    def _find_conduct(self) -> Conduct:
        if self._usual_conduct.first_position is None:
            return find_conduct(self, self._call_by, [])
        after_pad = (getattr(self._text, "pad_token_id", None) or 0) + 1
        return find_conduct(self, self._call_by, [0, after_pad])

    @property
    def _text(self) -> Any:
        return self.config if self.two_sided else self.config.get_text_config()

    @property
    def pads_left(self) -> bool:
        return self.conduct.pads_left and self.conduct.first_position is not None

    def pads(self, length: int) -> bool:
        """Long and dynamic RoPE take their frequencies from the longest row of the batch."""
        if any(length > switch for switch in self._rope_switches()):
            return False
        return self.takes_mask and self.conduct.pads_right

    def _rope_switches(self) -> tuple[int, ...]:
        given = getattr(self._text, "rope_parameters", None) or {}
        ropes = given, *(value for value in given.values() if isinstance(value, dict))
        return tuple(
            rope.get("original_max_position_embeddings") or self.context_length or 0
            for rope in ropes
            if rope.get("rope_type") in ("longrope", "dynamic")
        )

    @property
    def length_limits(self) -> generation.LengthLimits:
        """A floor is the length from which attention is sharpened, and is counted in slots. Its effect
        starts too small for a trial to tell from rounding in 16 bits."""
        named = vars(self._text).items()
        floors = [value - 1 for name, value in named if "floor" in name and _is_length(value)]
        return generation.LengthLimits(min(floors, default=math.inf), self._rope_switches())

    @property
    def window(self) -> int | None:
        names = "sliding_window", "sliding_window_size", "window_size", "attention_chunk_size"
        sizes = (getattr(self._text, name, None) for name in names)
        return min(filter(_is_length, sizes), default=None) if self.decoder_only else None

    @property
    def batch_mates_matter(self) -> str | None:
        if any("capacity" in name and value for name, value in vars(self._text).items()):
            return "experts with a capacity drop tokens when others have filled it"
        if reason := super().batch_mates_matter:
            return reason
        return None if self.conduct.rows_alone else "its rows affect each other in a batch"

    def trial_call(self, other_source: bool = False) -> CallArguments:
        if (shape := media_shape(self.model)) is None:
            return super().trial_call(other_source)
        drawn = torch.randn(1, *shape, generator=generator("media", other_source))
        device, main = device_of(self.root), None
        if self.two_sided:
            main = unpadded(trial_ids(self._text.vocab_size, KEPT - 1, 0)[:1].to(device))
        return self._unnumbered_call(Feed(main, values=drawn.to(device, self.model.dtype)))

    def _unnumbered_call(self, feed: Feed) -> CallArguments:
        return self._call_by(Conduct(None), feed, {}, None)

    @cached_property
    def stand_in(self) -> Adapter | None:
        with suppress(Exception), seeded("twin"):  # not every configuration can be shrunk
            return type(self)(shrunken(type(self.model), self.config), self.anatomy.survey.declared)
        return None

    @property
    def decoder_start(self) -> int | None:
        if not self.two_sided:
            return None
        return generation.start_token(self.generation_config, self.config)

    @property
    def context_length(self) -> int | None:
        names = "max_position_embeddings", "max_target_positions"
        lengths = (getattr(self._text, name, None) for name in names)
        return next((length for length in lengths if length and length > 0), None)

    @property
    def vocabulary(self) -> int | None:
        with suppress(NotImplementedError, AttributeError):
            return getattr(self.model.get_input_embeddings(), "num_embeddings", None)
        return None

    @property
    def pad_token(self) -> int | None:
        """A causal classifier finds each row's last token by it, and not by the mask."""
        return getattr(self.config, "pad_token_id", None) if self.classes() else None

    @property
    def generation_config(self) -> Any:
        return getattr(self.model, "generation_config", None)

    def stream(self, path: str) -> str:
        return "source" if self.two_sided and CROSS_KEYS.search(path) else super().stream(path)

    def embedding(self) -> nn.Module:
        return self.model.get_input_embeddings() if self.decoder_only else super().embedding()

    def padding(self, name: str, like_lengths: bool = False) -> None:
        """transformers has one name for that."""

    def head(self) -> nn.Linear | None:
        head = self.model.get_output_embeddings()
        return head if isinstance(head, nn.Linear) else None

    def body(self) -> nn.Module | None:
        return self.model.base_model if self.model.get_output_embeddings() is None else None

    def narrowable_head(self) -> Head | None:
        if (head := self.head()) is None or not self.conduct.head_narrows:
            return None
        last = self.conduct.head_is_last and first_replaced([self.root, self.model]) is None
        return Head(head, by_columns=last and type(head) is nn.Linear)

    def logit_caps(self) -> Sequence[float]:
        named = vars(self._text).items()
        return [v for k, v in named if "logit" in k and "cap" in k and "attn" not in k and v]

    def classes(self) -> Mapping[str, int] | None:
        if not type(self.model).__name__.endswith("Classification"):
            return None
        return {name: int(number) for number, name in self.config.id2label.items()}

    def show_attention(self) -> Undo:
        configs = {id(m.config): m.config for m in self.modules() if hasattr(m, "config")}
        # SDPA leaves out a cap on attention logits. Eager must too, or the logits would move.
        cap = "attn_logit_softcapping"
        capped = [m for m in self.modules() if getattr(m, cap, None) and hasattr(m, "config")]
        uncapped = [m for m in capped if getattr(m.config, ATTENTION_KIND, None) == "sdpa"]
        undos = [assign(module, cap, None) for module in uncapped]
        undos += [assign(config, ATTENTION_KIND, "eager") for config in configs.values()]
        return lambda: [undo() for undo in undos]

    def call(
        self, feed: Feed, inputs: Mapping[str, Any], cache: dict[str, Any] | None = None
    ) -> CallArguments:
        for name in inputs:
            if self._keywords and name not in self._keywords:
                hint = suggest(name, sorted(self._keywords))
                raise InputError(f'The model would ignore "{name}" in `inputs`. {hint}')
        if feed.main is None:
            return super().call(feed, inputs)
        return self._call_by(self.conduct, feed, inputs, cache if self.conduct.caches else None)

    @cached_property
    def _keywords(self) -> set[str] | None:
        """Those that some layer reads: transformers' models take any, and drop the others. None if
        the user wrote the model, which may then read anything."""
        from transformers.utils import TransformersKwargs

        if not type(self.model).__module__.startswith("transformers."):
            return None
        known = {"return_dict", *TransformersKwargs.__annotations__}
        for kind in {type(layer) for layer in self.model.modules()}:
            known.update(list(inspect.signature(kind.forward).parameters)[1:])
        return known if self.root is self.model else known | {"adapter_names"}

    def _call_by(
        self, conduct: Conduct, feed: Feed, inputs: Mapping[str, Any], cache: dict[str, Any] | None
    ) -> CallArguments:
        args, named = super().call(feed, inputs)
        if (main := feed.main) is None:
            return args, named
        reads = "input_ids" if feed.values is None else self.model.main_input_name
        named = {reads: args[0]} | named
        if (first := conduct.first_position) is not None:
            named["position_ids"] = main.numbers[:, main.past :].clamp(min=0) + first
        if "past_key_values" in self.arguments:
            named = {"use_cache": cache is not None} | named | (cache or {})
        elif "use_cache" in self.arguments:  # a state of another kind is not kept
            named = {"use_cache": False} | named
        if "encoder_outputs" in named:
            del named[reads]
        return (), named

    def keep(self, output: Any, cache: dict[str, Any]) -> bool:
        if output.get("past_key_values") is None:
            return False
        cache["past_key_values"] = output["past_key_values"]
        if self.two_sided:
            cache["encoder_outputs"] = (output["encoder_last_hidden_state"],)
        return True


class PromptedAdapter(Adapter):
    """A causal model with a learnt prompt or prefix, whose tokens only PEFT's own `forward` follows.
    It is called as a plain module, within the limits of the model under it."""

    def __init__(self, root: Any, declared: Declared | None = None) -> None:
        super().__init__(root, declared)
        self._base = HuggingFaceAdapter(root.get_base_model())
        self._added = int(root.active_peft_config.num_virtual_tokens)
        self.time_first = TimeFirst()

    @property
    def context_length(self) -> int | None:
        whole = self._base.context_length
        return None if whole is None else whole - self._added

    @property
    def vocabulary(self) -> int | None:
        return self._base.vocabulary

    @property
    def stop_tokens(self) -> Sequence[int]:
        return self._base.stop_tokens


def _is_length(value: Any) -> TypeGuard[int]:
    return isinstance(value, int | float) and not isinstance(value, bool) and value >= 1


def media_shape(model: Any) -> tuple[int, ...] | None:
    """Of one picture or sound. None for a model that reads tokens."""
    config, reads = model.config, model.main_input_name
    if reads == "pixel_values":
        config = getattr(config, "encoder", config)
        size = getattr(config, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        return getattr(config, "num_channels", 3), *sides
    if reads == "input_features" and hasattr(config, "max_source_positions"):
        return getattr(config, "num_mel_bins", 80), 2 * config.max_source_positions
    return (8000,) if reads == "input_values" else None
