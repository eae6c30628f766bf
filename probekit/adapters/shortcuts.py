"""What a pass may leave out, and the check that a module runs a library's own code."""

import inspect
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class Shortcuts:
    blocks: Sequence[nn.Module] = ()
    """Layers that a cell may skip, up to the first that it edits."""
    tokenwise: Sequence[nn.Module] = ()
    """Costly modules that need only compute the tokens whose input has changed."""
    withdrawn: str | None = None
    """Why there are none, where the model's family has some."""
    members: int | None = None
    """The length of the tuple that a block returns, if it returns one."""
    closing: Collection[nn.Module] = ()
    """Modules of the last block that come after the last mixing of tokens."""


@dataclass(frozen=True)
class Head:
    """An unembedding that works when it is given only some of the positions."""

    module: nn.Linear
    by_columns: bool
    """It may also leave out tokens of the vocabulary."""


def passed_on(members: int | None, forward: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In place of the `forward` of a block that is skipped."""
    return x if members is None else (x, *[None] * (members - 1))


def first_rows(rows: int, total: int, value: Any) -> Any:
    """One of a block's arguments, for the first `rows` of a batch of `total`."""
    if isinstance(value, tuple):
        return tuple(first_rows(rows, total, member) for member in value)
    by_row = isinstance(value, torch.Tensor) and value.ndim > 1 and len(value) == total
    return value[:rows] if by_row else value


def first_replaced(modules: Iterable[nn.Module]) -> nn.Module | None:
    """The first module whose class has a `forward` that is not that of a known library."""
    return next((module for module in modules if not _is_stock(type(module).forward)), None)


@lru_cache(maxsize=1024)
def _is_stock(function: Any) -> bool:
    """By where its code lies, since `functools.wraps` gives a patch the original's names."""
    code, packages = getattr(function, "__code__", None), Path(inspect.getfile(torch)).parents[1]
    if code is None:
        return False
    folders = Path(code.co_filename).parents
    of_a_library = any(
        folder.name in ("torch", "transformers", "peft", "bitsandbytes")
        and (folder.parent == packages or (folder / "modeling_utils.py").exists())
        for folder in folders
    )
    wrapped = getattr(function, "__wrapped__", None)
    return of_a_library and (wrapped is None or _is_stock(wrapped))
