"""How to call a plain `nn.Module`. The other adapters say only where their models differ.

A plain module is called with token ids, or with its input tensor. What else it can do is read
from the names of its `forward` parameters:

- `attention_mask` (1 at real tokens): it takes padded batches.
- `src_key_padding_mask` (true at padding), as in `nn.TransformerEncoder`: positions follow it.
- `decoder_input_ids`: it has an encoder and a decoder. It needs a `decoder_start_token_id`
  attribute, and sites under a module named `encoder` count the source's positions.
- `cache`: it decodes step by step. It gets one dict for the whole decoding, empty at first, to
  keep what it likes in, and at later steps only the new token.

Trials show the rest: whether it reads `[position, batch]` ids, and whether a parameter of another
name tells it of padding. A `batch_first` attribute decides the former where no trial can.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from probekit.adapters import generation
from probekit.adapters.anatomy import Anatomy
from probekit.adapters.discovery.axes import TimeFirst, find_time_first
from probekit.adapters.discovery.entrance import Entrance, EntranceSearch
from probekit.adapters.discovery.last_state import find_last_state
from probekit.adapters.discovery.padding import ABOUT_LENGTHS, ABOUT_PADDING, Padding, find_padding
from probekit.adapters.discovery.survey import Declared
from probekit.adapters.discovery.trial import KEPT, CallArguments, isolated
from probekit.adapters.placement import device_of
from probekit.adapters.ranks.data_parallel import Ranks
from probekit.adapters.shortcuts import Head
from probekit.ground.changes import Undo
from probekit.ground.errors import InputError, cause
from probekit.ground.randomness import generator
from probekit.internals import picks_outliers
from probekit.tokens.containers import first_tensor, tensors_in, with_tensor
from probekit.tokens.feed import Feed, unpadded
from probekit.tokens.mirrors import on_host

ABOUT_STATE = re.compile("cache|past|hidden|state|mems|carry|^[hc][x0]?$")
"""The names of parameters that bring what a model has read before. None starts afresh."""
_LENGTH = 5
"""Of the rows in the trials that find out how a model is called."""


class Adapter:
    causal = True
    """It predicts next tokens, so it can generate. Assumed of a plain module."""

    def __init__(self, root: nn.Module, declared: Declared | None = None) -> None:
        self.root, self.ranks = root, Ranks(root, self._find_how_to_call)
        self.lift: Callable[[], AbstractContextManager[Any]] = nullcontext
        """Takes off all interventions for a block. The runner sets it."""
        self.anatomy = Anatomy(self, declared)
        self._paddings: dict[tuple[str, bool], Padding | None] = {}

    def _find_how_to_call(self) -> None:
        """Make the trials that a call would make when it first needs them."""
        with suppress(InputError):  # the call that it concerns will raise it
            self.pads(0)
            _ = self.pads_left, self.time_first
            for name in (*self._required, *self._optional_masks):
                self.padding(name)

    @property
    def pads_left(self) -> bool:
        """It gives the right answer with padding on the left, as batched decoding needs."""
        return False

    def pads(self, length: int) -> bool:
        """Whether a row gets the same result when it is padded on the right to `length` tokens."""
        return self.takes_mask

    @property
    def length_limits(self) -> generation.LengthLimits:
        return generation.LengthLimits()

    @property
    def window(self) -> int | None:
        """How far back some of its layers attend, if they have a sliding window."""
        return None

    @property
    def batch_mates_matter(self) -> str | None:
        """Why a row's result depends on the other rows of its batch, if it does."""
        if any(map(picks_outliers, self.modules())):
            return "8-bit layers choose their outlier columns from the whole batch"
        return "its rows affect each other in a batch" if self.time_first.rows_mix else None

    def require_layout(self, feed: Feed) -> None:
        """Refuse to feed tokens to a model that may take their positions for its batch."""
        if feed.main is not None and self.time_first.unclear:
            raise InputError(
                f"In a {type(self.root).__name__}, tokens affect each other along both axes of the "
                "ids, even in eval mode, so probekit cannot tell which is the batch. Look for a "
                "`view` or `reshape` where a `transpose` is meant. If rows are meant to affect each "
                "other, give the module the attribute `batch_first = True`, or False if it reads "
                "[time, batch]."
            )

    @property
    def weightless(self) -> bool:
        """It is an outline, made without its weights."""
        return device_of(self.root).type == "meta"

    def trial_call(self, other_source: bool = False) -> CallArguments:
        """A short input: two rows of tokens. `other_source` changes only what an encoder reads."""
        survey, device = self.anatomy.survey, device_of(self.root)
        if survey.declared and survey.declared.example is not None:
            return (torch.as_tensor(survey.declared.example).to(device, copy=True),), {}
        if self._known_tokens is None:
            raise InputError("it reads no tokens, so `anatomy` needs an `example`")
        return self._unnumbered_call(self._trial_feed(survey.length, other_source))

    @property
    def _known_tokens(self) -> int | None:
        tables = sorted(m.num_embeddings for m in self.modules() if isinstance(m, nn.Embedding))
        return self.vocabulary or next((n for n in tables if n > 2), None)

    def _trial_feed(self, length: int = _LENGTH, other_source: bool = False) -> Feed:
        size, device = self._known_tokens or _LENGTH, device_of(self.root)
        length = min(length, self.context_length or KEPT)
        feed = Feed(unpadded(trial_ids(size, length, 0).to(device)))
        if self.decoder_start is not None:
            feed.source = unpadded(trial_ids(size, length + 1, 1 + other_source).to(device))
        return feed

    def _unnumbered_call(self, feed: Feed) -> CallArguments:
        """As `call`, resting on nothing that a trial would have to show first. A parameter that
        probekit has no value for gets None, which is how torch's layers start without a state."""
        args, named = self.call(feed, {})
        return args, dict.fromkeys(self._required) | named

    @cached_property
    def _required(self) -> list[str]:
        """The parameters of `forward`, after the first, that have no default and no known meaning."""
        known = "attention_mask", "decoder_input_ids", "cache"
        return [
            name
            for name, p in list(self.arguments.items())[1:]
            if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
            if name not in known
        ]

    @cached_property
    def _optional_masks(self) -> list[str]:
        """The parameters that may tell of padding, where there is no `attention_mask`."""
        others = [] if self.takes_mask else list(self.arguments)[1:]
        return [name for name in others if ABOUT_PADDING.search(name)]

    @cached_property
    def time_first(self) -> TimeFirst:
        """Found once. A model that reads no tokens fails the trial's first pass."""
        if self.weightless or "decoder_input_ids" in self.arguments:
            return TimeFirst()
        if any(map(nn.parameter.is_lazy, self.root.parameters())):  # a pass would draw them
            return TimeFirst()

        def call(ids: Tensor, padding: Tensor | None) -> CallArguments:
            named = {n: padding if ABOUT_PADDING.search(n) else None for n in self._required}
            if self.takes_mask:
                named["attention_mask"] = torch.ones_like(ids)
            return (ids,), named

        ids = self._trial_feed().ids
        needs_padding = any(map(ABOUT_PADDING.search, self._required))
        return find_time_first(self, ids if self._known_tokens else ids % 2, call, needs_padding)

    def padding(self, name: str, like_lengths: bool = False) -> Padding | None:
        """How the parameter of that name tells the model of padding, if a trial shows that it does.
        `like_lengths` says that it was seen to hold what could be the rows' lengths."""
        key = name, like_lengths or bool(ABOUT_LENGTHS.search(name))
        if key not in self._paddings and self._known_tokens:
            feed, others = self._trial_feed(), dict.fromkeys(self._required)
            time_first = self.time_first.ids
            with isolated(self) as trial:

                def run(ids: Tensor, value: Tensor) -> Any:
                    arguments = self.call(_reading(feed, ids), others | {name: value})
                    return self.as_fed(trial.call(arguments=arguments), feed)

                self._paddings[key] = find_padding(trial, run, feed.ids, time_first, key[1])
        return self._paddings.get(key)

    @cached_property
    def entrance(self) -> Entrance:
        """Where soft tokens go in. An error says why they cannot."""
        feed = self._trial_feed()
        try:
            with isolated(self) as trial:
                # A bridge of TransformerLens holds modules that have no path.
                trial.paths = {
                    module: type(module).__name__ for module in self.modules()
                } | trial.paths
                return EntranceSearch(
                    trial,
                    feed.ids,
                    lambda ids: self._unnumbered_call(_reading(feed, ids)),
                    lambda output: self.as_fed(output, feed),
                    self.time_first.flat_output,
                ).find(cuts_output=feed.source is None)
        except InputError as error:
            reason = str(error)
        except Exception as error:  # whatever the model raises at the trial's input
            reason = f"a trial on a few token ids failed ({cause(error):.200})"
        raise InputError(f"A {type(self.root).__name__} cannot be given soft tokens: {reason}.")

    def embedding(self) -> nn.Module:
        """The module whose output a soft token stands for."""
        return self.entrance.table

    @cached_property
    def takes_keys_and_values(self) -> bool:
        """Whether a prompt can follow a key/value cache of transformers."""
        if "past_key_values" not in self.arguments or self.decoder_start is not None:
            return False
        if self.weightless:
            return True
        from transformers import DynamicCache

        feed, cached = self._trial_feed(), {"past_key_values": DynamicCache()}
        start, rest = _reading(feed, feed.ids[:, :2]), Feed(replace(feed.text, past=2))
        # A model may raise anything at being called so.
        with isolated(self) as trial, suppress(Exception):
            whole, _, continued = (
                next(tensors_in(trial.call(arguments=self.call(part, inputs))))
                for part, inputs in ((feed, {}), (start, cached), (rest, cached))
            )
            return trial.close(continued, whole[:, 2:] if whole.ndim == 3 else whole)
        return False

    @cached_property
    def last_state(self) -> str | None:
        """The site of the last hidden state, which the unembedding reads where there is one."""
        head = self.head()
        for path, module in self.root.named_modules():
            if module is head:
                return f"{path}:input"
        if self.weightless:
            return None
        feed = self._trial_feed()
        assert feed.main is not None
        # A model may raise anything at the trial's input.
        with isolated(self) as trial, suppress(Exception):
            trace = trial.run(arguments=self._unnumbered_call(feed))
            tokens = tuple(feed.main.mask.shape)
            return find_last_state(trial, trace, tokens, self._known_tokens, self.body())
        return None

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
        return self.ranks.stored(self.root.named_parameters(remove_duplicate=remove_duplicate))

    def stream(self, path: str) -> str:
        """Whose tokens the module at `path` works on."""
        inside = self.decoder_start is not None and "encoder" in path.split(".")
        return "source" if inside else "main"

    def head(self) -> nn.Linear | None:
        """The unembedding."""
        return None

    def body(self) -> nn.Module | None:
        """The part below the head of a model that has no unembedding, if it is known."""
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
        mask = feed.mask
        if self.time_first.ids:
            new, mask = new.T.contiguous(), mask.T
        if self.takes_mask:
            named["attention_mask"] = mask.long()
        named = {name: None for name in self._required if ABOUT_STATE.search(name)} | named
        named |= self._own_masks(feed, named)
        if cache is not None and "cache" in self.arguments:
            named["cache"] = cache
        if feed.source:
            return (feed.ids,), named | {"decoder_input_ids": new}
        return (new,), named

    def _own_masks(self, feed: Feed, given: Mapping[str, Any]) -> dict[str, Tensor]:
        """The padding of `feed`, for the parameters of other names that are known to take it."""
        names = self._required
        if self._optional_masks and (self.ranks.in_step or not on_host(feed.mask).all()):
            names = [*names, *self._optional_masks]  # all ranks make the trials, or none
        meanings = {name: self.padding(name) for name in names if name not in given}
        return {name: padding.argument(feed.mask) for name, padding in meanings.items() if padding}

    def as_fed(self, output: Any, feed: Feed) -> Any:
        """The output for `feed`, with its first tensor laid out as the feed is: batch first."""
        time_first = self.time_first
        if feed.main is None or not (time_first.output or time_first.flat_output):
            return output
        first = first_tensor(output)
        if first is not None and time_first.flat_output:
            first = first.unflatten(0, (-1, len(feed)))
        if first is None or first.ndim != 3:
            return output
        return with_tensor(output, first.transpose(0, 1).contiguous())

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


def _reading(feed: Feed, ids: Tensor) -> Feed:
    """`feed` with another text, of its last rows."""
    if feed.source is None:
        return Feed(unpadded(ids))
    assert feed.main is not None
    return Feed(feed.main.rows(slice(-len(ids), None)), unpadded(ids))


def trial_ids(vocabulary: int, length: int, salt: int) -> Tensor:
    """Two rows, without the first ids, which are often special."""
    least = 5 if vocabulary > 12 else 0
    return torch.randint(least, min(vocabulary, 100), (2, length), generator=generator("ids", salt))
