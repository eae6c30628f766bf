"""Whether an artifact meets the model that it was made on, a fine-tuned copy of it, or another.

The artifact holds a few values of each parameter. They know a model under any name and in any dtype.
"""

import base64
import re
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

SAMPLED = ("weights", "weight_samples", "model_size")
"""What an artifact's `about` says of its model's weights."""
_OF_THE_FIRST, _OF_EACH, _MOST_PARAMETERS = 64, 16, 512
_RELATED = 0.5
"""The greatest distance, as a share of their length. That of independent weights is about 1.4."""
_OUTER_PARTS = re.compile(r"^.*?\.(?=\d+\.)|^.*\.(?=[^.]+\.[^.]+$)")
"""Of a name: those before the first number, or else all but the last two."""


def samples_of(root: nn.Module) -> dict[str, Any]:
    """`weights` is of the first matrix, as a rule the embedding; `weight_samples` of the rest."""
    first, others = _parameters(root)
    keys = list(others)[:: -(-len(others) // _MOST_PARAMETERS) or 1]
    packed = (_sample(others[key], _OF_EACH).numpy().astype("<f4").tobytes() for key in keys)
    samples = {key: base64.b64encode(x).decode() for key, x in zip(keys, packed, strict=True)}
    return dict(zip(SAMPLED, (_first_sample(first).tolist(), samples, _size(root)), strict=True))


def likeness(root: nn.Module, about: Mapping[str, Any]) -> Literal["same", "tuned", "other"]:
    """What cannot be compared, such as a model without its weights, counts as the same."""
    first, others = _parameters(root)
    ours, theirs = _first_sample(first), torch.tensor(about.get("weights", []))
    if not len(ours) or not len(theirs):
        return "same"
    pairs = {
        key: (_sample(others[key], _OF_EACH), _unpacked(packed))
        for key, packed in about.get("weight_samples", {}).items()
        if key in others
    }
    # Norms and biases start alike in all models, and so does a matrix of zeros.
    telling = (pair for key, pair in pairs.items() if others[key].ndim > 1 and _varies(pair[1]))
    related = [_are_related(*pair) for pair in telling]
    if related and not any(related):
        return "other"
    if not _are_related(ours, theirs) and sum(related) <= len(related) / 2:
        return "other"
    resized = bool(pairs) and about.get("model_size") != _size(root)  # as by an adapter
    equal = all(_are_equal(*pair) for pair in [(ours, theirs), *pairs.values()])
    return "same" if equal and not resized else "tuned"


def _parameters(root: nn.Module) -> tuple[Tensor, dict[str, Tensor]]:
    """The first matrix, and the others by their shape and the end of their name, which stays when
    the model is put inside another."""
    floats = {name: p for name, p in root.named_parameters() if p.is_floating_point()}
    first = next((p for p in floats.values() if p.ndim > 1), torch.empty(0))
    others: dict[str, Tensor] = {}
    for name, parameter in floats.items():
        absent = parameter.is_meta or nn.parameter.is_lazy(parameter)
        if parameter is first or absent or parameter.layout != torch.strided:
            continue
        key = f"{_OUTER_PARTS.sub('', name.replace('.base_layer.', '.'))} {[*parameter.shape]}"
        while key in others:  # as in an encoder and a decoder
            key += "'"
        others[key] = parameter
    return first, others


def _size(root: nn.Module) -> int:
    return sum(p.numel() for p in root.parameters() if not nn.parameter.is_lazy(p))


def _first_sample(first: Tensor) -> Tensor:
    return torch.empty(0) if first.is_meta else _spread(first, _OF_THE_FIRST).float().cpu()


def _sample(parameter: Tensor, count: int) -> Tensor:
    return _spread(parameter, count)[: count + 1].float().cpu()


def _spread(parameter: Tensor, count: int) -> Tensor:
    return parameter.detach().flatten()[:: max(1, parameter.numel() // count) | 1]


def _unpacked(packed: str) -> Tensor:
    return torch.from_numpy(np.frombuffer(base64.b64decode(packed), "<f4").astype(np.float32))


def _are_related(ours: Tensor, theirs: Tensor) -> bool:
    return len(ours) == len(theirs) and bool(ours.dist(theirs) <= _RELATED * theirs.norm())


def _are_equal(ours: Tensor, theirs: Tensor) -> bool:
    """But for rounding to the narrowest dtype that one of them may have been through."""
    if len(ours) != len(theirs):
        return False
    if torch.equal(ours, theirs):
        return True
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        if any(torch.equal(x.to(dtype).float(), x) for x in (ours, theirs)):
            break
    return torch.allclose(ours, theirs, 0.6 * torch.finfo(dtype).eps, 1e-7, equal_nan=True)


def _varies(sample: Tensor) -> bool:
    return bool((sample != sample[:1]).any())
