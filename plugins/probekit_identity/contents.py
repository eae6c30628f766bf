"""What a cache can be filled with, and reading a saved one."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator
from torch import Tensor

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


def read_tensor(path: Path) -> Tensor:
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
