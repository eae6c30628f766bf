"""The adapter for Hugging Face models: causal, encoder and encoder-decoder."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from probekit.adapters import generation
from probekit.adapters.adapter import Adapter, tokens_of, trial_ids
from probekit.adapters.anatomy import Anatomy, Shortcuts, first_replaced
from probekit.adapters.discovery.survey import Declared
from probekit.adapters.discovery.trial import KEPT
from probekit.adapters.families import FAMILIES
from probekit.adapters.huggingface import prefixes
from probekit.adapters.huggingface.conduct import Conduct, find_conduct
from probekit.adapters.huggingface.following import Follower
from probekit.adapters.huggingface.input_shapes import media_shape
from probekit.adapters.huggingface.keywords import known_keywords, require_known
from probekit.adapters.huggingface.sequences import continued, first_given, flat_mask
from probekit.adapters.huggingface.stand_in import twin
from probekit.adapters.placement import device_of
from probekit.adapters.taps import Softmax
from probekit.ground.changes import Undo, assign
from probekit.ground.randomness import generator, seeded
from probekit.hooks.call import Call, Lost, Prefix
from probekit.tokens.feed import Feed, unpadded
from probekit.tokens.mirrors import on_host
from probekit.tokens.positions import Tokens
from probekit.tokens.sites import Site

_IMPLEMENTATION = "_attn_implementation_internal"
_CROSS_KEYS = re.compile(r"(EncDecAttention|encoder_attn|crossattention)\.[kv](_proj)?$")


class HuggingFaceAdapter(Adapter):
    def __init__(self, root: Any, declared: Declared | None = None) -> None:
        """`root` may be a PEFT model around the Hugging Face one."""
        super().__init__(root, declared)
        self.model = root.get_base_model() if hasattr(root, "get_base_model") else root
        self.config = self.model.config
        self.two_sided = "decoder_input_ids" in self.arguments
        self.causal = bool(self.model.can_generate())
        self.anatomy, self._follower = self._anatomy(), Follower(self.model)

    @cached_property
    def arguments(self) -> Mapping[str, inspect.Parameter]:
        """PEFT passes on by name what its own `forward` does not declare."""
        inner = inspect.signature(self.model.forward).parameters
        own = inspect.signature(self.root.forward).parameters
        if next(iter(own.values())).kind is inspect.Parameter.VAR_POSITIONAL:
            return inner
        by_name = {
            name: each.replace(kind=each.KEYWORD_ONLY)
            for name, each in inner.items()
            if each.kind is not each.VAR_KEYWORD and each.kind is not each.VAR_POSITIONAL
        }
        return {**own, **{name: each for name, each in by_name.items() if name not in own}}

    @property
    def conduct(self) -> Conduct:
        """A family with a table is known to be called in the usual way."""
        numbered = self.causal and "position_ids" in self.arguments and not self.two_sided
        if self.anatomy.stacks or self.weightless:
            return Conduct(0 if numbered else None, pads_left=numbered)
        if "_conduct" not in vars(self):
            after_pad = (getattr(self._text, "pad_token_id", None) or 0) + 1
            firsts = [0, after_pad] * numbered
            self._conduct = find_conduct(self, firsts, self.causal)
        return self._conduct

    @property
    def _text(self) -> Any:
        return self.config if self.two_sided else self.config.get_text_config()

    @property
    def pads_left(self) -> bool:
        return self.conduct.pads_left and self.conduct.first_position is not None

    def pads(self, length: int) -> bool:
        """Long and dynamic RoPE take their frequencies from the longest row of the batch."""
        given = getattr(self._text, "rope_parameters", None) or {}
        for rope in (given, *(each for each in given.values() if isinstance(each, dict))):
            short = rope.get("original_max_position_embeddings") or self.context_length or 0
            if rope.get("rope_type") in ("longrope", "dynamic") and length > short:
                return False
        return self.takes_mask and self.conduct.pads_right

    @property
    def batch_mates_matter(self) -> str | None:
        if any("capacity" in name and value for name, value in vars(self._text).items()):
            return "experts with a capacity drop tokens when others have filled it"
        if reason := super().batch_mates_matter:
            return reason
        return None if self.conduct.rows_alone else "its rows affect each other in a batch"

    def trial_call(self, other_source: bool = False) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if (shape := media_shape(self.model)) is None:
            return super().trial_call(other_source)
        drawn = torch.randn(1, *shape, generator=generator("media", other_source))
        ids = trial_ids(self._text.vocab_size, KEPT - 1, 0)[:1] if self.two_sided else None
        main = None if ids is None else unpadded(ids.to(device_of(self.root)))
        values = drawn.to(device_of(self.root), self.model.dtype)
        return self.unnumbered_call(Feed(main, values=values))

    def unnumbered_call(self, feed: Feed) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.call_by(Conduct(None), feed, {}, None)

    def stand_in(self) -> Adapter | None:
        if "_stand_in" not in vars(self):
            made = None
            with suppress(Exception), seeded("twin"):  # not every configuration can be shrunk
                small = twin(type(self.model), self.config)
                made = HuggingFaceAdapter(small, self.survey.declared)
            self._stand_in = made
        return self._stand_in

    def _anatomy(self) -> Anatomy:
        config = self.config
        if self.survey.declared or not (stacks := FAMILIES.get(config.model_type, ())):
            return Anatomy(self.root)
        if len(stacks) == 2 and not self.two_sided:  # the encoder of T5 alone
            stacks = (replace(stacks[0], stream="main"),)
        holds_stacks = hasattr(self.model, "encoder") and config.model_type == "t5"
        return Anatomy(
            self.model if holds_stacks else self.model.base_model,
            stacks,
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            ("hook_resid_mid",) * getattr(config, "use_parallel_residual", False),
        )

    @property
    def decoder_start(self) -> int | None:
        if not self.two_sided:
            return None
        return generation.start_token(self.generation_config, self.config)

    @property
    def context_length(self) -> int | None:
        names = "max_position_embeddings", "max_target_positions"
        found = (getattr(self._text, name, None) for name in names)
        return next((each for each in found if each and each > 0), None)

    @property
    def vocabulary(self) -> int | None:
        if self.anatomy.stacks:
            return int(self.config.vocab_size)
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

    def given_sites(self) -> Collection[str]:
        return self.anatomy.places.keys()

    def site(self, name: str) -> Site:
        return self.anatomy.site(name) if name in self.anatomy.places else super().site(name)

    def stream(self, path: str) -> str:
        return "source" if self.two_sided and _CROSS_KEYS.search(path) else super().stream(path)

    def shortcuts(self) -> Shortcuts:
        return self.anatomy.shortcuts(self.root) if self.anatomy.stacks else super().shortcuts()

    def head(self) -> nn.Linear | None:
        head = self.model.get_output_embeddings()
        return head if isinstance(head, nn.Linear) else None

    def tokenwise_after_head(self) -> bool:
        return self.conduct.head_narrows

    def elementwise_after_head(self) -> bool:
        return self.conduct.head_is_last and first_replaced([self.root, self.model]) is None

    def logit_caps(self) -> Sequence[float]:
        named = vars(self._text).items()
        return [v for k, v in named if "logit" in k and "cap" in k and "attn" not in k and v]

    def classes(self) -> Mapping[str, int] | None:
        if not type(self.model).__name__.endswith("Classification"):
            return None
        return {name: int(number) for number, name in self.config.id2label.items()}

    def unembed(self, hidden: Tensor) -> Tensor:
        head, stacks = self.head(), self.anatomy.stacks
        if head is None or not stacks or stacks[0].final_norm is None:
            return super().unembed(hidden)
        logits: Tensor = head(self.anatomy.base.get_submodule(stacks[0].final_norm)(hidden))
        cap = getattr(self.config, "final_logit_softcapping", None)
        return logits if cap is None else cap * torch.tanh(logits / cap)

    def preparations(self, site: Site, edits: bool) -> Sequence[Callable[[], Undo]]:
        return [self.show_attention] if isinstance(site.tap, Softmax) else []

    def follow(self) -> Undo:
        return self._follower.watch() if self.causal else super().follow()

    def show_attention(self) -> Undo:
        configs = {id(m.config): m.config for m in self.modules() if hasattr(m, "config")}
        # SDPA leaves out Gemma 2's cap on attention logits. Eager must too, or the logits would move.
        cap = "attn_logit_softcapping"
        capped = [m for m in self.modules() if getattr(m, cap, None) and hasattr(m, "config")]
        uncapped = [m for m in capped if getattr(m.config, _IMPLEMENTATION, None) == "sdpa"]
        undos = [assign(module, cap, None) for module in uncapped]
        undos += [assign(config, _IMPLEMENTATION, "eager") for config in configs.values()]
        return lambda: [undo() for undo in undos]

    def entries(self) -> Sequence[nn.Module]:
        """Its own `generate` calls the encoder apart, and users call the base model."""
        inner = self.model.get_encoder() if self.two_sided else self.model.base_model
        return list(dict.fromkeys([self.root, self.model, inner]))

    def call(
        self, feed: Feed, inputs: Mapping[str, Any], cache: dict[str, Any] | None = None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if inputs:
            require_known(inputs, self._keywords)
        if feed.main is None:
            return super().call(feed, inputs)
        return self.call_by(self.conduct, feed, inputs, cache if self.conduct.caches else None)

    @cached_property
    def _keywords(self) -> frozenset[str] | None:
        known = known_keywords(self.model)
        return known if known is None or self.root is self.model else known | {"adapter_names"}

    def call_by(
        self, conduct: Conduct, feed: Feed, inputs: Mapping[str, Any], cache: dict[str, Any] | None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, named = super().call(feed, inputs)
        if (main := feed.main) is None:
            return args, named
        reads = "input_ids" if feed.values is None else self.model.main_input_name
        named = {reads: args[0]} | named
        if (first := conduct.first_position) is not None:
            named["position_ids"] = main.numbers[:, main.past :].clamp(min=0) + first
        if "past_key_values" in self.arguments:
            named = {"use_cache": cache is not None} | named | (cache or {})
        elif "use_cache" in self.arguments:  # a state of another kind, as in Mamba, is not kept
            named = {"use_cache": False} | named
        if "encoder_outputs" in named:
            del named[reads]
        return (), named

    def for_training(
        self, feed: Feed, named: dict[str, Any], inputs: Mapping[str, Any]
    ) -> dict[str, Any]:
        """No real token of a causal model sees padding on its right. Told of it, transformers waits
        for the device a second time, and cannot use the fastest attention."""
        main, known = feed.main, self.anatomy.stacks and self.config.model_type != "bert"
        one_way = self.pads_left and not getattr(self.config, "use_bidirectional_attention", False)
        if main is None or main.mask.is_cpu or main.past or inputs or not (known and one_way):
            return named
        if not on_host(main.mask)[:, 0].all():
            return named
        return named | {"attention_mask": torch.ones_like(named["attention_mask"])}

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
        previous: Call | None,
        prefix: Prefix | None,
    ) -> Call:
        named, earlier = (
            self.name_arguments(module, args, kwargs),
            previous.streams if previous else {},
        )
        generating, stray = self._follower.current, self._follower.stray
        self._follower.stray = None
        if lost := (generating.lost if generating else stray):
            return Call(lost=lost)
        if named.get("cu_seq_lens_q") is not None:
            return Call(lost=Lost("sequences packed into one row, as in continuous batching"))
        side = "decoder_" * self.two_sided
        given = first_given(named, f"{side}input_ids", f"{side}inputs_embeds")
        if given is None and self.two_sided and named.get("labels") is not None:
            given = F.pad(named["labels"][:, :-1].clamp(min=0), (1, 0), value=self.decoder_start)
        call, cache = Call(), named.get("past_key_values")
        if self.two_sided and (source := _source(named, earlier.get("source"))):
            call.streams["source"] = source
        if given is None:
            return call
        hidden, before = prefix.length if prefix else 0, earlier.get("main")
        if generating and generating.step:
            main = generating.sequence(given, cache, before, hidden)
            call.place, call.tentative = generating.place(len(given)), generating.tentative
            call.ends_unseen, generating.step = generating.ends_unseen, None
        else:
            main = continued(given, named.get(f"{side}attention_mask"), cache, before, hidden)
            if self.two_sided:
                forced = generation.listed(self.generation_config, "forced_bos_token_id")
                main = replace(main, prompt=torch.full_like(main.prompt, 1 + len(forced)))
        call.streams["main"] = main
        return call

    def prepend(
        self, named: dict[str, Any], prefix: Prefix, tokens: Tokens
    ) -> tuple[dict[str, Any], Tokens]:
        if self.two_sided or not self.causal:
            return super().prepend(named, prefix, tokens)
        return prefixes.prepend(self.model, named, prefix, tokens, self.conduct.first_position)

    def drop_prefix(self, output: Any, tokens: Tokens) -> Any:
        return prefixes.drop(output, tokens)


def _source(named: Mapping[str, Any], earlier: Tokens | None) -> Tokens | None:
    """The encoder's tokens. While decoding they are those of an earlier call, once for each beam."""
    given, encoded = first_given(named, "input_ids", "inputs_embeds"), named.get("encoder_outputs")
    if given is None and encoded is None:
        return earlier
    states = encoded[0] if given is None else given  # type: ignore[index]
    own = tokens_of(states, flat_mask(named.get("attention_mask"), 0, states))
    if given is not None:
        return own
    if earlier is None or earlier.ids is None:
        return None
    ids = earlier.ids.repeat_interleave(max(1, len(states) // len(earlier.ids)), 0)
    return replace(own, ids=ids) if ids.shape == own.mask.shape else own
