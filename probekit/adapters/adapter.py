"""How to call a plain `nn.Module`. The other adapters say only where their models differ.

A plain module is called with token ids, or with its input tensor. What else it can do is read
from the names of its `forward` parameters:

- `attention_mask` (1 at real tokens): it takes padded batches.
- `src_key_padding_mask` (true at padding), as in `nn.TransformerEncoder`: positions follow it.
- `decoder_input_ids`: it has an encoder and a decoder. It needs a `decoder_start_token_id`
  attribute, and sites under a module named `encoder` count the source's positions.
- `cache`: it decodes step by step. It gets one dict for the whole decoding, empty at first, to
  keep what it likes in, and at later steps only the new token.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from probekit.adapters import generation
from probekit.adapters.anatomy import Shortcuts
from probekit.adapters.discovery.survey import FINER, Declared, Survey
from probekit.adapters.discovery.trial import KEPT
from probekit.adapters.placement import device_of
from probekit.ground.changes import Undo
from probekit.ground.errors import InputError
from probekit.ground.randomness import generator
from probekit.hooks.call import Call, Prefix
from probekit.tokens.containers import first_tensor
from probekit.tokens.feed import Feed, unpadded
from probekit.tokens.positions import Tokens
from probekit.tokens.sites import Site


class Adapter:
    causal = True
    """It predicts next tokens, so it can generate. Assumed of a plain module."""

    def __init__(self, root: nn.Module, declared: Declared | None = None) -> None:
        self.root = root
        self.lift: Callable[[], AbstractContextManager[Any]] = nullcontext
        """Takes off all interventions for a block. The runner sets it."""
        self.survey = Survey(self, declared)
        """What running the model shows."""

    @property
    def pads_left(self) -> bool:
        """It gives the right answer with padding on the left, as batched decoding needs."""
        return False

    def pads(self, length: int) -> bool:
        """Whether a row gets the same result when it is padded on the right to `length` tokens."""
        return self.takes_mask

    @property
    def batch_mates_matter(self) -> str | None:
        """Why a row's result depends on the other rows of its batch, if it does."""
        if any(getattr(getattr(m, "state", None), "threshold", 0) for m in self.modules()):
            return "8-bit layers choose their outlier columns from the whole batch"
        return None

    @property
    def weightless(self) -> bool:
        """It is an outline, made without its weights."""
        return device_of(self.root).type == "meta"

    def trial_call(self, other_source: bool = False) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A short input: two rows of tokens. `other_source` changes only what an encoder reads."""
        if (declared := self.survey.declared) and declared.example is not None:
            return (torch.as_tensor(declared.example).to(device_of(self.root), copy=True),), {}
        tables = sorted(m.num_embeddings for m in self.modules() if isinstance(m, nn.Embedding))
        if (size := self.vocabulary or next((n for n in tables if n > 2), None)) is None:
            raise InputError("it reads no tokens, so `anatomy` needs an `example`")
        length, two_sided = (
            min(self.survey.length, self.context_length or KEPT),
            self.decoder_start is not None,
        )
        main = unpadded(trial_ids(size, length, 0).to(device_of(self.root)))
        source = unpadded(trial_ids(size, length + 1, 1 + other_source).to(main.mask.device))
        return self.unnumbered_call(Feed(main, source if two_sided else None))

    def unnumbered_call(self, feed: Feed) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """As `call`, resting on nothing that a trial would have to show first."""
        return self.call(feed, {})

    def show_attention(self) -> Undo:
        """Have attention compute its pattern in the open, if the model can be told to."""
        return lambda: None

    def stand_in(self) -> "Adapter | None":
        """For an outline, a small model of the same anatomy that can be run."""
        return None

    @cached_property
    def arguments(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.root.forward).parameters

    @property
    def takes_mask(self) -> bool:
        return "attention_mask" in self.arguments

    @property
    def decoder_start(self) -> int | None:
        """The decoder's first token, if the model has an encoder and a decoder."""
        if "decoder_input_ids" not in self.arguments:
            return None
        start = getattr(self.root, "decoder_start_token_id", None)
        if start is None:
            raise InputError("A module with a decoder needs a `decoder_start_token_id` attribute.")
        return int(start)

    @property
    def context_length(self) -> int | None:
        return getattr(self.root, "context_length", None)

    @property
    def vocabulary(self) -> int | None:
        """How many token ids it can read, if that is known."""
        return None

    @property
    def pad_token(self) -> int | None:
        """The token by which the model itself tells padding, if it does."""
        return None

    @property
    def generation_config(self) -> Any:
        """transformers' own, if the model has one."""
        return None

    @property
    def stop_tokens(self) -> Sequence[int]:
        return generation.listed(self.generation_config or self.root, "eos_token_id")

    def modules(self) -> Iterator[nn.Module]:
        return self.root.modules()

    def named_parameters(self, remove_duplicate: bool) -> Iterator[tuple[str, nn.Parameter]]:
        return self.root.named_parameters(remove_duplicate=remove_duplicate)

    def batch_first(self) -> bool:
        return all(getattr(module, "batch_first", True) for module in self.modules())

    def site_names(self) -> Sequence[str]:
        """Names beyond the module paths, but for the finer ones."""
        names = self.given_sites() or self.discovered(inner=True) or ()
        return [name for name in names if self.given_sites() or not name.endswith(FINER)]

    def given_sites(self) -> Collection[str]:
        """The names that are known without running the model."""
        return ()

    def site(self, name: str) -> Site:
        return (self.discovered(inner=True) or {})[name]

    def discovered(self, inner: bool) -> Mapping[str, Site] | None:
        """See `Survey.sites`. None for an outline of which nothing can be learnt."""
        if not self.weightless:
            return self.survey.sites(inner)
        other = self.stand_in()
        return (other and other.survey.sites(inner)) or None

    def stream(self, path: str) -> str:
        inside = self.decoder_start is not None and "encoder" in path.split(".")
        return "source" if inside else "main"

    def shortcuts(self) -> Shortcuts:
        """What shared work may skip in the model as it is now."""
        surveyed = self.stand_in() if self.weightless else self
        return surveyed.survey.shortcuts() if surveyed else Shortcuts()

    def traceable(self) -> bool:
        """False if watching its torch calls would miss some, or turn off a fused path."""
        opaque = nn.MultiheadAttention, torch.jit.ScriptModule
        return not any(isinstance(module, opaque) for module in self.modules())

    def head(self) -> nn.Linear | None:
        """The unembedding."""
        return None

    def tokenwise_after_head(self) -> bool:
        """Whether the head is known to work when it is given only some of the positions."""
        return False

    def elementwise_after_head(self) -> bool:
        """Whether each logit is known to depend on that output of the head alone."""
        return False

    def classes(self) -> Mapping[str, int] | None:
        """A classifier's labels, if it is known to be one."""
        return None

    def unembed(self, hidden: Tensor) -> Tensor:
        """Logits from the residual stream `[..., width]`, through the model's own last layers."""
        if (tail := self.survey.tail(self.logit_caps())) is None:
            raise InputError(
                f"probekit does not know the final norm of a {type(self.root).__name__}: no chain of "
                "its modules leads from the last block to its logits."
            )
        return tail(hidden)

    def logit_caps(self) -> Sequence[float]:
        """Soft caps that may stand between its head and its logits."""
        return ()

    def preparations(self, site: Site, edits: bool) -> Sequence[Callable[[], Undo]]:
        """Changes to the model without which the site would not fire, or its edit not count."""
        return ()

    def follow(self) -> Undo:
        """Start watching whatever `read_call` needs beyond the arguments of a call."""
        return lambda: None

    def entries(self) -> Sequence[nn.Module]:
        """The modules through which a call may come in."""
        return [self.root]

    def call(
        self, feed: Feed, inputs: Mapping[str, Any], cache: dict[str, Any] | None = None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments that run `feed`. `cache` is the state of a decoding."""
        if feed.main is None:
            return (feed.values,), dict(inputs)
        assert feed.main.ids is not None
        new, named = feed.main.ids[:, feed.main.past :], dict(inputs)
        if feed.values is not None:  # an encoder of sound or pictures, and a decoder of tokens
            return (feed.values,), named | {"decoder_input_ids": new}
        if self.takes_mask:
            named["attention_mask"] = feed.mask.long()
        if cache is not None and "cache" in self.arguments:
            named["cache"] = cache
        if feed.source:
            return (feed.ids,), named | {"decoder_input_ids": new}
        return (new,), named

    def for_training(
        self, feed: Feed, named: dict[str, Any], inputs: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The arguments of a training pass, without what only slows it down."""
        return named

    def keep(self, output: Any, cache: dict[str, Any]) -> bool:
        """Take from one step of decoding what the next needs. False if nothing is cached."""
        return "cache" in self.arguments

    def logits(self, output: Any) -> Tensor:
        named = isinstance(output, dict) or hasattr(output, "logits")
        logits = getattr(output, "logits", None) if named else first_tensor(output)
        if logits is None and isinstance(output, dict):
            logits = output.get("logits")
        if not isinstance(logits, Tensor):
            raise InputError(f"A {type(self.root).__name__} returns no logits to measure.")
        return logits

    def name_arguments(self, module: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
        declared = self.arguments if module is self.root else _signature(module)
        names = [name for name, p in declared.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
        if len(args) > len(names):
            raise InputError("Inputs can be edited only where `forward` names its parameters.")
        return dict(zip(names, args, strict=False)) | dict(kwargs)

    def read_call(
        self,
        module: nn.Module,
        args: Any,
        kwargs: Any,
        previous: Call | None,
        prefix: Prefix | None,
    ) -> Call:
        """The tokens of a call that probekit did not make itself."""
        named = dict(zip(self.arguments, args, strict=False)) | kwargs
        first = args[0] if args else named.get(next(iter(self.arguments), ""))
        if not isinstance(first, Tensor) or first.ndim != 2 + first.is_floating_point():
            return Call()
        if first.ndim == 3 and any(isinstance(each, nn.Conv1d) for each in self.modules()):
            return Call()  # its second axis may be channels
        if first.is_nested or (first.ndim == 3 and not self.batch_first()):
            return Call()
        mask, pads = named.get("attention_mask"), named.get("src_key_padding_mask")
        if mask is None and pads is None and _has_other_mask(named, first):
            return Call()  # which of its values means padding is not known
        text = tokens_of(first, mask if pads is None else pads == 0)
        if (target := named.get("decoder_input_ids")) is None:
            return Call({"main": text})
        return Call({"source": text, "main": decoder_tokens(target)})

    def prepend(
        self, named: dict[str, Any], prefix: Prefix, tokens: Tokens
    ) -> tuple[dict[str, Any], Tokens]:
        """The arguments of a call with `prefix` before its prompts, and its tokens."""
        raise InputError("A prefix needs a Hugging Face causal language model.")

    def drop_prefix(self, output: Any, tokens: Tokens) -> Any:
        """The output of such a call, without the prefix's positions."""
        raise NotImplementedError


def trial_ids(vocabulary: int, length: int, salt: int) -> Tensor:
    """Two rows, without the first ids, which are often special."""
    least = 5 if vocabulary > 12 else 0
    return torch.randint(least, min(vocabulary, 100), (2, length), generator=generator("ids", salt))


def tokens_of(given: Tensor, mask: Tensor | None) -> Tokens:
    """Ids `[batch, position]` or embeddings `[batch, position, width]`, all of it prompt."""
    if mask is None or mask.shape != given.shape[:2]:
        mask = given.new_ones(given.shape[:2], dtype=torch.bool)
    return Tokens(given if given.ndim == 2 else None, mask.bool(), mask.bool().sum(1))


def decoder_tokens(ids: Tensor) -> Tokens:
    """A decoder's prompt is its start token, and the rest counts as generated."""
    return Tokens(ids, torch.ones_like(ids, dtype=torch.bool), ids.new_ones(len(ids)))


def _has_other_mask(named: Mapping[str, Any], given: Tensor) -> bool:
    masks = (value for name, value in named.items() if "mask" in name or "pad" in name)
    return any(
        isinstance(mask, Tensor) and mask.shape == given.shape[:2] and len(mask.unique()) > 1
        for mask in masks
    )


def _signature(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(module.forward).parameters
