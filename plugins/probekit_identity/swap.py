"""`cache_swap`: a cache before every prompt, and its placebos."""

from collections.abc import Sequence
from functools import reduce
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Literal, Self

import torch
from einops import rearrange
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

import probekit as pk
from probekit import kit


class Content(pk.Options):
    """Texts, or a saved tensor."""

    texts: Annotated[pk.Many[str], Field(min_length=1)] | None = None
    """The texts that the cache is made from."""
    path: Path | None = None
    """A .safetensors, .npy or .pt file that holds one tensor."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.texts is None) == (self.path is None):
            raise ValueError("give either texts or path")
        if not all(text.strip() for text in self.texts or ()):
            raise ValueError("one of the texts is empty")
        return self


class Held(nn.Module):
    """A fixed tensor behind a call, which makes it a site."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.tensor = nn.Buffer(tensor.detach().float().clone().contiguous())

    def forward(self) -> Tensor:
        return self.tensor.clone()


class SoftTokens(nn.Module):
    """`content` `[length, width]` through a `projection` that starts as the identity.

    The projection has no bias, so the content is its only input and zeros stay zeros.
    """

    def __init__(self, content: Tensor) -> None:
        super().__init__()
        self.content = Held(content)
        self.projection = nn.Linear(content.shape[1], content.shape[1], bias=False)
        nn.init.eye_(self.projection.weight)

    def forward(self) -> Tensor:
        return self.projection(self.content())

    def prefix(self) -> pk.Prefix:
        return pk.Prefix(len(self.content.tensor), embeddings=self)


class KeysAndValues(nn.Module):
    """`keys.N` and `values.N` of layer N, each `[1, key/value heads, length, head width]`."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        """`tensors` are each layer's keys, then its values."""
        super().__init__()
        self.length = tensors[0].shape[2]
        self.keys = nn.ModuleList(map(Held, tensors[0::2]))
        self.values = nn.ModuleList(map(Held, tensors[1::2]))

    def layers(self) -> list[tuple[Tensor, Tensor]]:
        return [(keys(), values()) for keys, values in zip(self.keys, self.values, strict=True)]

    def prefix(self) -> pk.Prefix:
        return pk.Prefix(self.length, cache=self.layers)


class CacheSwap(pk.Intervention):
    """Put a cache before every prompt, or a placebo in its place.

    With `match`, the content takes the reference's length and norm, so only its direction differs.
    Positions and pooling still count the prompt alone, and the unedited model has no prefix.
    """

    kind: Literal["embedding", "kv"] = "embedding"
    """Soft tokens behind a trainable projection, or the keys and values of a prefix text."""
    content: Content | Literal["noise", "zeros"]
    """`{texts: [...]}`, `{path: ...}`, `noise` (Gaussian, drawn from the seed) or `zeros`."""
    match: Content | None = None
    """The reference content. Each soft token, and each layer's keys and values apart, takes its norm."""
    tokens: PositiveInt | Literal["all"] | None = None
    """How many soft tokens: each text is cut into that many runs, and each run is averaged. `all`
    keeps every token of the joined texts. Default: 1, or as many as a saved tensor has."""
    decay: Annotated[float, Field(ge=0, le=1)] = 0.9
    """The decay of the moving average over the texts' embeddings, which starts at the first text."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if isinstance(self.content, str) and self.match is None:
            raise ValueError(f"{self.content} needs `match`, to take a length and a norm from")
        if self.kind == "kv" and self.tokens is not None:
            raise ValueError("`tokens` counts soft tokens; a kv cache is as long as its text")
        return self

    def check(self, model: pk.Model, data: pk.Data) -> None:
        if self.kind == "kv" and not model.traits.takes_keys_and_values:
            raise pk.InputError(
                "This model's prompts cannot follow a key/value cache. Use `kind: embedding`."
            )
        if self.kind == "embedding" and not model.traits.weightless:
            model.traits.embedding()

    def build(
        self, model: pk.Model, data: pk.Data, generator: torch.Generator
    ) -> SoftTokens | KeysAndValues:
        self.check(model, data)
        make = self._soft_tokens if self.kind == "embedding" else self._keys_and_values
        matched = self.match or self.content
        assert isinstance(matched, Content)
        parts = reference = make(model, matched, None)
        if self.content == "zeros":
            parts = [torch.zeros_like(part) for part in reference]
        elif self.content == "noise":
            parts = [torch.randn(part.shape, generator=generator) for part in reference]
        elif self.content != matched:
            length = len(reference) if self.kind == "embedding" else reference[0].shape[2]
            parts = make(model, self.content, length)
        parts = [_with_norm(part, like) for part, like in zip(parts, reference, strict=True)]
        return SoftTokens(torch.stack(parts)) if self.kind == "embedding" else KeysAndValues(parts)

    def attach(self, hooks: pk.Hooks) -> None:
        hooks.structural = False  # the prefix is the experiment, so a baseline must not have it
        hooks.prepend(hooks.built.prefix())

    def _soft_tokens(self, model: pk.Model, content: Content, length: int | None) -> list[Tensor]:
        """One `[width]` vector for each soft token."""
        table = model.traits.embedding()

        def embed(ids: list[int]) -> Tensor:
            with model.trial():  # there a sharded table is whole
                return table(torch.tensor([ids], device=model.device))[0].float().cpu()

        length = length or (self.tokens if isinstance(self.tokens, int) else None)
        if content.path:
            return list(_saved_tokens(content.path, length, embed([0]).shape[1]))
        assert content.texts
        if self.tokens == "all":
            return list(embed(_joined_ids(model, content.texts, length)))
        length, by_text = length or 1, []
        for text, ids in zip(content.texts, model.encode(content.texts, False), strict=True):
            if len(ids) < length:
                raise pk.InputError(f'"{text}" has {len(ids)} tokens: too few to make {length}.')
            by_text.append(torch.stack([run.mean(0) for run in embed(ids).tensor_split(length)]))
        return list(reduce(lambda average, means: means.lerp(average, self.decay), by_text))

    def _keys_and_values(
        self, model: pk.Model, content: Content, length: int | None
    ) -> list[Tensor]:
        """Each layer's keys, then its values: `[1, key/value heads, length, head width]`."""
        if content.path:
            return _saved_cache(content.path, length, _cache_of(model, [0]))
        assert content.texts
        return _cache_of(model, _joined_ids(model, content.texts, length))


def _with_norm(part: Tensor, like: Tensor) -> Tensor:
    return part * (like.norm() / part.norm()) if part.any() else part


def _joined_ids(model: pk.Model, texts: Sequence[str], length: int | None) -> list[int]:
    """The texts as lines of one, with no token added; cut or repeated to `length`."""
    [ids] = model.encode(["\n".join(texts)], special=False)
    return list(islice(cycle(ids), length or len(ids)))


def _cache_of(model: pk.Model, ids: list[int]) -> list[Tensor]:
    from transformers import DynamicCache

    cache = DynamicCache()  # one made from the model's configuration would crop sliding windows
    kinds = getattr(getattr(model, "config", None), "layer_types", None) or ()
    if all(kind in ("full_attention", "sliding_attention", "chunked_attention") for kind in kinds):
        model([ids], past_key_values=cache, use_cache=True)
    if not cache.layers:
        raise pk.InputError(
            "This model does not keep keys and values in every layer. Use `kind: embedding`."
        )
    return [part.float().cpu() for layer in cache.layers for part in (layer.keys, layer.values)]


def _saved_tokens(path: Path, length: int | None, width: int) -> Tensor:
    saved = _read_tensor(path)
    rows = torch.atleast_2d(saved[0] if saved.ndim == 3 and len(saved) == 1 else saved)
    if rows.shape != (length or len(rows), width):
        raise pk.InputError(
            f"{path} has the shape {list(saved.shape)}, and the soft tokens need "
            f"[{length or 'length'}, {width}]."
        )
    return rows


def _saved_cache(path: Path, length: int | None, like: list[Tensor]) -> list[Tensor]:
    saved = _read_tensor(path)
    cache = saved.squeeze(2) if saved.ndim == 6 else saved
    layers, (_, heads, _, width) = len(like) // 2, like[0].shape
    if cache.ndim != 5 or cache.shape != (layers, 2, heads, length or cache.shape[3], width):
        raise pk.InputError(
            f"{path} has the shape {list(saved.shape)}, and this model's keys and values need "
            f"[{layers}, 2, {heads}, {length or 'length'}, {width}]."
        )
    return list(rearrange(cache, "layer pair head token width -> (layer pair) 1 head token width"))


def _read_tensor(path: Path) -> Tensor:
    """The one tensor in a file, in float32. Nested lists of tensors are stacked."""
    tensors = kit.read_tensors(path)
    if len(tensors) != 1:
        raise pk.InputError(f"{path} holds {len(tensors)} named entries, and must hold one.")
    [tensor] = tensors.values()
    if not tensor.is_floating_point():
        raise pk.InputError(f"{path} holds {tensor.dtype} values. A cache is made of floats.")
    if not tensor.numel() or not tensor.isfinite().all():
        raise pk.InputError(f"The tensor in {path} is empty, or holds NaN or infinity.")
    return tensor.float()
