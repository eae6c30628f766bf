"""What a cache can be filled with, and reading a saved one."""

from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from safetensors.torch import load_file
from torch import Tensor

import probekit as pk

_LOADERS: dict[str, Any] = {
    ".safetensors": load_file,
    ".npy": lambda path: torch.from_numpy(np.load(path)),
    **dict.fromkeys((".pt", ".pth"), lambda path: torch.load(path, "cpu", weights_only=True)),
}


class Content(pk.Options):
    """Texts, or a saved tensor."""

    texts: Annotated[pk.Many[str], Field(min_length=1)] | None = None
    path: Path | None = None
    """A .safetensors, .npy or .pt file that holds one tensor."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.texts is None) == (self.path is None):
            raise ValueError("give either texts or path")
        if not all(text.strip() for text in self.texts or ()):
            raise ValueError("one of the texts is empty")
        return self


def read_tensor(path: Path) -> Tensor:
    """The one tensor in a file, in float32. Nested lists of tensors are stacked."""
    if path.suffix.lower() not in _LOADERS:
        raise pk.InputError(f"{path} should end in one of {', '.join(_LOADERS)}.")
    try:
        tensor = _stack(_LOADERS[path.suffix.lower()](path))
    except Exception as error:  # each format fails in its own ways
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise pk.InputError(f"Could not read a tensor from {path}: {reason}") from error
    if not tensor.is_floating_point():
        raise pk.InputError(f"{path} holds {tensor.dtype} values. A cache is made of floats.")
    if not tensor.numel() or not tensor.isfinite().all():
        raise pk.InputError(f"The tensor in {path} is empty, or holds NaN or infinity.")
    return tensor.detach().float()


def _stack(value: Any) -> Tensor:
    if isinstance(value, dict):
        if len(value) != 1:
            raise ValueError(f"it holds {len(value)} named entries, and must hold one.")
        return _stack(*value.values())
    if isinstance(value, list | tuple):
        return torch.stack([_stack(each) for each in value])
    return torch.as_tensor(value)
