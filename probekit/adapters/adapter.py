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
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from probekit.adapters import generation
from probekit.adapters.anatomy import Anatomy
from probekit.adapters.discovery.survey import Declared
from probekit.adapters.discovery.trial import KEPT, CallArguments
from probekit.adapters.placement import device_of
from probekit.adapters.shortcuts import Head
from probekit.ground.changes import Undo
from probekit.ground.errors import InputError
from probekit.ground.randomness import generator
from probekit.internals import picks_outliers
from probekit.tokens.containers import first_tensor
from probekit.tokens.feed import Feed, unpadded


class Adapter:
    causal = True
    """It predicts next tokens, so it can generate. Assumed of a plain module."""

    def __init__(self, root: nn.Module, declared: Declared | None = None) -> None:
        self.root = root
        self.lift: Callable[[], AbstractContextManager[Any]] = nullcontext
        """Takes off all interventions for a block. The runner sets it."""
        self.anatomy = Anatomy(self, declared)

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
        if any(map(picks_outliers, self.modules())):
            return "8-bit layers choose their outlier columns from the whole batch"
        return None

    @property
    def weightless(self) -> bool:
        """It is an outline, made without its weights."""
        return device_of(self.root).type == "meta"

    def trial_call(self, other_source: bool = False) -> CallArguments:
        """A short input: two rows of tokens. `other_source` changes only what an encoder reads."""
        survey, device = self.anatomy.survey, device_of(self.root)
        if survey.declared and survey.declared.example is not None:
            return (torch.as_tensor(survey.declared.example).to(device, copy=True),), {}
        tables = sorted(m.num_embeddings for m in self.modules() if isinstance(m, nn.Embedding))
        if (size := self.vocabulary or next((n for n in tables if n > 2), None)) is None:
            raise InputError("it reads no tokens, so `anatomy` needs an `example`")
        length = min(survey.length, self.context_length or KEPT)
        feed = Feed(unpadded(trial_ids(size, length, 0).to(device)))
        if self.decoder_start is not None:
            feed.source = unpadded(trial_ids(size, length + 1, 1 + other_source).to(device))
        return self._unnumbered_call(feed)

    def _unnumbered_call(self, feed: Feed) -> CallArguments:
        """As `call`, resting on nothing that a trial would have to show first."""
        return self.call(feed, {})

    def show_attention(self) -> Undo:
        """Have attention compute its pattern in the open, if the model can be told to."""
        return lambda: None

    @property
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

    def stream(self, path: str) -> str:
        """Whose tokens the module at `path` works on."""
        inside = self.decoder_start is not None and "encoder" in path.split(".")
        return "source" if inside else "main"

    def head(self) -> nn.Linear | None:
        """The unembedding."""
        return None

    def narrowable_head(self) -> Head | None:
        """The unembedding, if it is known to work on some of the positions alone."""
        return None

    def classes(self) -> Mapping[str, int] | None:
        """A classifier's labels, if it is known to be one."""
        return None

    def logit_caps(self) -> Sequence[float]:
        """Soft caps that may stand between its head and its logits."""
        return ()

    def call(
        self, feed: Feed, inputs: Mapping[str, Any], cache: dict[str, Any] | None = None
    ) -> CallArguments:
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
        logits = getattr(output, "logits", None)
        if logits is None and isinstance(output, dict):
            logits = output.get("logits")
        elif not hasattr(output, "logits"):
            logits = first_tensor(output)
        if not isinstance(logits, Tensor):
            raise InputError(f"A {type(self.root).__name__} returns no logits to measure.")
        return logits


def trial_ids(vocabulary: int, length: int, salt: int) -> Tensor:
    """Two rows, without the first ids, which are often special."""
    least = 5 if vocabulary > 12 else 0
    return torch.randint(least, min(vocabulary, 100), (2, length), generator=generator("ids", salt))
