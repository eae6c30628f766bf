"""What the hooks are told about the calls of a plain module, also those that its user makes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from probekit.adapters import prefixing
from probekit.adapters.adapter import Adapter
from probekit.adapters.discovery.padding import ABOUT_PADDING, as_tensor, may_pad
from probekit.adapters.discovery.splits import Splits
from probekit.adapters.discovery.trial import IN_TRIAL
from probekit.ground.changes import Undo, override
from probekit.ground.errors import InputError
from probekit.hooks.call import Call, Prefix
from probekit.hooks.tracking import Arguments, Finish
from probekit.tokens.positions import Tokens
from probekit.tokens.sites import Site, Visit


class PlainConvention:
    """`hooks.tracking.Convention` explains each method."""

    fills: Mapping[str, int] = {"attention_mask": 1, "src_key_padding_mask": 0, "token_type_ids": 0}
    """What a prefix has in the arguments that hold a value for each token."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter, self.root = adapter, adapter.root
        self.ranks, self._splits = adapter.ranks, Splits(adapter)

    def entries(self) -> Sequence[nn.Module]:
        return [self.root]

    def follow(self) -> Undo:
        return lambda: None

    def preparations(self, site: Site, edits: bool) -> Sequence[Callable[[], Undo]]:
        return ()

    def gathering(self, site: Site, visit: Visit) -> Visit:
        return self._splits.gathering(site, visit)

    def batch_first(self, site: Site) -> bool:
        return self.adapter.time_first.shows_batch_first(site) or self._is_all_batch_first()

    def _is_all_batch_first(self) -> bool:
        stated = all(getattr(module, "batch_first", True) for module in self.adapter.modules())
        return stated and not self.adapter.time_first.taps

    def traceable(self) -> bool:
        opaque = nn.MultiheadAttention, torch.jit.ScriptModule
        return not any(isinstance(module, opaque) for module in self.adapter.modules())

    def name_arguments(self, module: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
        declared = self.adapter.arguments
        if module is not self.root:
            declared = inspect.signature(module.forward).parameters
        names = [name for name, p in declared.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
        if len(args) > len(names):
            raise InputError("Inputs can be edited only where `forward` names its parameters.")
        return dict(zip(names, args, strict=False)) | dict(kwargs)

    def read_call(
        self, module: nn.Module, args: Any, kwargs: Any, last: Call | None, prefix: Prefix | None
    ) -> Call:
        declared = self.adapter.arguments
        named = dict(zip(declared, args, strict=False)) | kwargs
        first = args[0] if args else named.get(next(iter(declared), ""))
        if IN_TRIAL.get() or not isinstance(first, Tensor) or not self._is_by_token(first):
            return Call()
        mask, pads = named.get("attention_mask"), named.get("src_key_padding_mask")
        if first.ndim == 2 and self.adapter.time_first.ids:
            first = first.T
            mask = mask.T if mask is not None and mask.ndim == 2 else mask
        if pads is not None:
            mask = pads == 0
        elif mask is None or mask.shape != first.shape[:2]:
            with self._trying(named):
                mask, unread = self._other_mask(named, first)
            if unread:
                return Call(unread_mask=unread)
        text = tokens_of(first, mask)
        if (target := named.get("decoder_input_ids")) is None:
            return Call({"main": text})
        # A decoder's prompt is its start token, and the rest counts as generated.
        real = torch.ones_like(target, dtype=torch.bool)
        return Call({"source": text, "main": Tokens(target, real, target.new_ones(len(target)))})

    def _trying(self, named: Arguments) -> AbstractContextManager[None]:
        """Only a rank whose batch is padded tries what the other arguments mean."""
        return self.ranks.together() if len(named) > 1 else nullcontext()

    def _other_mask(self, named: Arguments, given: Tensor) -> tuple[Tensor | None, str | None]:
        """The real tokens, by an argument of the user's own naming. Or the name of one that may tell
        of padding, and is not understood."""
        unread, first = None, next(iter(self.adapter.arguments), "")
        for name, argument in named.items():
            value = None if name == first else as_tensor(argument)
            if value is None or not may_pad(name, value, *given.shape[:2]):
                continue
            padding = self.adapter.padding(name, value.ndim == 1) if given.ndim == 2 else None
            if padding and (mask := padding.mask(value, given)) is not None:
                return mask, None
            if padding or ABOUT_PADDING.search(name):
                unread = name
        return None, unread

    def _is_by_token(self, x: Tensor) -> bool:
        """Whether it is ids `[batch, position]` or embeddings `[batch, position, width]`."""
        if x.is_nested:
            return False
        if not x.is_floating_point():
            return x.ndim == 2
        if x.ndim != 3 or any(isinstance(m, nn.Conv1d) for m in self.adapter.modules()):
            return False  # before a convolution, the second axis may be channels
        return self._is_all_batch_first()

    def refuse_unseen_calls(self, is_seen: Callable[[], bool]) -> Undo:
        def checked(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if not is_seen():
                raise InputError(
                    "This call reaches the model's `forward` without its hooks, so it would lack "
                    "the prefix. Call the model itself, and decode with the wrapper's `generate`."
                )
            return forward(*args, **kwargs)

        return override(self.root, "forward", checked)

    def prepend(
        self, named: Arguments, prefix: Prefix, call: Call, stack: ExitStack
    ) -> tuple[Arguments, Finish]:
        adapter, reads = self.adapter, next(iter(self.adapter.arguments), "")
        stream = "main" if adapter.decoder_start is None else "source"
        tokens = call.streams.get(stream)
        if tokens is None or tokens.ids is None:
            raise InputError(
                "A prefix needs a call with token ids, of which probekit can tell the padding. Call "
                "the wrapper on texts, or name the module's mask `attention_mask`."
            )
        prefixing.require_room(adapter, prefix, tokens)
        if prefix.cache and not adapter.takes_keys_and_values:
            raise InputError("This model's prompts follow no key/value cache. Use soft tokens.")
        continues = "main" in call.streams and call.streams["main"].past > 0
        if not continues:
            prefixing.require_start(named)
        others = {name: value for name, value in named.items() if self._follows_text(name)}
        named = named | prefixing.lengthened(adapter, others, tokens, prefix.length, self.fills)
        if prefix.cache:
            return self._after_cache(named, prefix, tokens), lambda output: output
        if tokens.past:
            return named, lambda output: output
        call.streams[stream] = tokens = replace(tokens, prefix=prefix.length)
        if named.get(reads) is None:  # an encoder has read it in an earlier call
            return named, lambda output: output
        named[reads], require_done = prefixing.with_stand_ins(adapter, named[reads], prefix, stack)

        def finish(output: Any) -> Any:
            if not continues:
                require_done()
            if stream == "source":  # a decoder will need the encoder's states whole
                return output
            rows = len(tokens.mask)
            return adapter.entrance.without_prefix(output, prefix.length, rows, tokens.width)

        return named, finish

    def _follows_text(self, name: str) -> bool:
        """Whether an argument beside the ids may have to grow with the text."""
        return name != next(iter(self.adapter.arguments)) and not name.startswith("decoder_")

    def _after_cache(self, named: Arguments, prefix: Prefix, tokens: Tokens) -> Arguments:
        from transformers import DynamicCache

        if named.get("past_key_values") is None:
            named["past_key_values"] = DynamicCache()
        dtype = next(p.dtype for p in self.root.parameters() if p.is_floating_point())
        prefixing.fill_cache(named["past_key_values"], prefix, len(tokens.mask), dtype, self.root)
        return named


def tokens_of(given: Tensor, mask: Tensor | None) -> Tokens:
    """Ids `[batch, position]` or embeddings `[batch, position, width]`, all of it prompt."""
    if mask is None or mask.shape != given.shape[:2]:
        mask = given.new_ones(given.shape[:2], dtype=torch.bool)
    return Tokens(given if given.ndim == 2 else None, mask.bool(), mask.bool().sum(1))
