"""How to call a plain `nn.Module`. The other adapters say only where their models differ.

A plain module is called with token ids, or with its input tensor. What else it can do is read
from the names of its `forward` parameters:

- `attention_mask` (1 at real tokens): it takes padded batches.
- `decoder_input_ids`: it has an encoder and a decoder. It needs a `decoder_start_token_id`
  attribute, and sites under a module named `encoder` count the source's positions.
- `cache`: it decodes step by step. It gets one dict for the whole decoding, empty at first, to
  keep what it likes in, and at later steps only the new token.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from probekit.errors import InputError
from probekit.hooks.changes import Undo
from probekit.hooks.frame import Frame
from probekit.hooks.positions import Tokens
from probekit.hooks.scope import Prefix
from probekit.hooks.sites import Site
from probekit.hooks.taps import first_tensor
from probekit.models.feed import Feed


class Adapter:
    pads_left = False
    """It gives the right answer with padding on the left, as batched decoding needs."""
    causal = True
    """It predicts next tokens, so it can generate. Assumed of a plain module."""
    elementwise_after_head = False

    def __init__(self, root: nn.Module) -> None:
        self.root = root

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
    def stop_tokens(self) -> Sequence[int]:
        stop = getattr(self.root, "eos_token_id", None)
        return [] if stop is None else [stop]

    def modules(self) -> Iterator[nn.Module]:
        return self.root.modules()

    def named_parameters(self, remove_duplicate: bool) -> Iterator[tuple[str, nn.Parameter]]:
        return self.root.named_parameters(remove_duplicate=remove_duplicate)

    def batch_first(self) -> bool:
        return all(getattr(module, "batch_first", True) for module in self.modules())

    def site_names(self) -> Sequence[str]:
        """Names beyond the module paths."""
        return ()

    def site(self, name: str) -> Site:
        raise NotImplementedError

    def stream(self, path: str) -> str:
        inside = self.decoder_start is not None and "encoder" in path.split(".")
        return "source" if inside else "main"

    def blocks(self) -> Sequence[nn.Module]:
        """Layers that follow one another on a single tensor, if they are known to."""
        return ()

    def tokenwise(self) -> Sequence[nn.Module]:
        """Costly modules known to treat each token alone."""
        return ()

    def head(self) -> nn.Linear | None:
        """The unembedding."""
        return None

    def classes(self) -> Mapping[str, int] | None:
        """A classifier's labels, if it is known to be one."""
        return None

    def unembed(self, hidden: Tensor) -> Tensor:
        """Logits from the residual stream `[..., width]`, through the model's own last layers."""
        raise InputError(f"probekit does not know the final norm of a {type(self.root).__name__}.")

    def eager_attention(self) -> Undo:
        """Make attention compute its pattern."""
        return lambda: None

    def editable_attention(self) -> Undo:
        """Make sure that an edit of a pattern either counts or fails."""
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
        if self.takes_mask:
            named["attention_mask"] = feed.mask.long()
        if cache is not None and "cache" in self.arguments:
            named["cache"] = cache
        if feed.source:
            return (feed.ids,), named | {"decoder_input_ids": new}
        return (new,), named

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
        previous: Frame | None,
        prefix: Prefix | None,
    ) -> dict[str, Tokens]:
        """The tokens of a call that probekit did not make itself."""
        named = dict(zip(self.arguments, args, strict=False)) | kwargs
        first = args[0] if args else named.get(next(iter(self.arguments), ""))
        if not isinstance(first, Tensor) or first.ndim != 2 + first.is_floating_point():
            return {}
        if first.ndim == 3 and any(isinstance(each, nn.Conv1d) for each in self.modules()):
            return {}  # its second axis may be channels
        if first.ndim == 3 and not self.batch_first():
            return {}
        text = tokens_of(first, named.get("attention_mask"))
        if (target := named.get("decoder_input_ids")) is None:
            return {"main": text}
        return {"source": text, "main": decoder_tokens(target)}

    def prepend(
        self, named: dict[str, Any], prefix: Prefix, tokens: Tokens
    ) -> tuple[dict[str, Any], Tokens]:
        raise InputError("A prefix needs a Hugging Face causal language model.")

    def drop_prefix(self, output: Any, tokens: Tokens) -> Any:
        raise NotImplementedError


def tokens_of(given: Tensor, mask: Tensor | None) -> Tokens:
    """Ids `[batch, position]` or embeddings `[batch, position, width]`, all of it prompt."""
    if mask is None or mask.shape != given.shape[:2]:
        mask = given.new_ones(given.shape[:2], dtype=torch.bool)
    return Tokens(given if given.ndim == 2 else None, mask.bool(), mask.bool().sum(1))


def decoder_tokens(ids: Tensor) -> Tokens:
    """A decoder's prompt is its start token, and the rest counts as generated."""
    return Tokens(ids, torch.ones_like(ids, dtype=torch.bool), ids.new_ones(len(ids)))


def _signature(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(module.forward).parameters
