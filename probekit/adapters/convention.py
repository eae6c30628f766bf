"""What the hooks are told about the calls of a plain module, also those that its user makes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from probekit.adapters.adapter import Adapter
from probekit.ground.changes import Undo
from probekit.ground.errors import InputError
from probekit.hooks.call import Call, Prefix
from probekit.tokens.positions import Tokens
from probekit.tokens.sites import Site


class PlainConvention:
    """`hooks.tracking.Convention` explains each method."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter, self.root = adapter, adapter.root

    def entries(self) -> Sequence[nn.Module]:
        return [self.root]

    def follow(self) -> Undo:
        return lambda: None

    def preparations(self, site: Site, edits: bool) -> Sequence[Callable[[], Undo]]:
        return ()

    def batch_first(self) -> bool:
        return all(getattr(module, "batch_first", True) for module in self.adapter.modules())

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
        if not isinstance(first, Tensor) or not self._is_by_token(first):
            return Call()
        mask, pads = named.get("attention_mask"), named.get("src_key_padding_mask")
        if mask is None and pads is None and _has_other_mask(named, first):
            return Call()  # which of its values means padding is not known
        text = tokens_of(first, mask if pads is None else pads == 0)
        if (target := named.get("decoder_input_ids")) is None:
            return Call({"main": text})
        # A decoder's prompt is its start token, and the rest counts as generated.
        real = torch.ones_like(target, dtype=torch.bool)
        return Call({"source": text, "main": Tokens(target, real, target.new_ones(len(target)))})

    def _is_by_token(self, x: Tensor) -> bool:
        """Whether it is ids `[batch, position]` or embeddings `[batch, position, width]`."""
        if x.is_nested:
            return False
        if not x.is_floating_point():
            return x.ndim == 2
        if x.ndim != 3 or any(isinstance(m, nn.Conv1d) for m in self.adapter.modules()):
            return False  # before a convolution, the second axis may be channels
        return self.batch_first()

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


def _has_other_mask(named: Mapping[str, Any], given: Tensor) -> bool:
    masks = (value for name, value in named.items() if "mask" in name or "pad" in name)
    return any(
        isinstance(mask, Tensor) and mask.shape == given.shape[:2] and len(mask.unique()) > 1
        for mask in masks
    )
