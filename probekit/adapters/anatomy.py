"""Where a model's named sites lie, and which shortcuts of shared work hold for it.

A table describes a library's own code. So each shortcut is checked against the model as it is now,
and withdrawn if any of that code was replaced.
"""

import inspect
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import nn

from probekit.adapters.taps import TAPS
from probekit.tokens.sites import Layout, Site


@dataclass(frozen=True, eq=False)
class Stack:
    """One list of blocks. Paths start at the base model, and a block's at the block."""

    blocks: str
    sites: Mapping[str, str]
    """Each name's path; after a colon may stand its tap (see `taps.TAPS`)."""
    tokenwise: tuple[str, ...]
    """Modules of a block that treat each token alone. The last two follow its attention pattern."""
    embed: str
    final_norm: str | None = None
    name: str = "blocks"
    stream: str = "main"
    skippable: bool = True
    """The blocks follow one another on a single tensor."""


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


def passed_on(members: int | None, forward: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In place of the `forward` of a block that is skipped."""
    return x if members is None else (x, *[None] * (members - 1))


def first_rows(rows: int, total: int, value: Any) -> Any:
    """One of a block's arguments, for the first `rows` of a batch of `total`."""
    if isinstance(value, tuple):
        return tuple(first_rows(rows, total, each) for each in value)
    by_row = isinstance(value, torch.Tensor) and value.ndim > 1 and len(value) == total
    return value[:rows] if by_row else value


@dataclass(frozen=True)
class Anatomy:
    base: nn.Module
    stacks: tuple[Stack, ...] = ()
    head_width: int | None = None
    lacks: tuple[str, ...] = ()
    """Sites of the table that this configuration does not have."""

    def blocks(self, stack: Stack) -> list[nn.Module]:
        return list(attrgetter(stack.blocks)(self.base))

    @property
    def places(self) -> Mapping[str, tuple[Stack, str]]:
        """Each site's name, with its stack and its path from the base model."""
        counts = tuple(len(attrgetter(stack.blocks)(self.base)) for stack in self.stacks)
        return _places(self.stacks, counts, self.lacks)

    def site(self, name: str) -> Site:
        stack, where = self.places[name]
        path, _, tap = where.partition(":")
        layout = Layout(
            stack.stream,
            self.head_width if name.endswith("hook_z") else None,
            pattern=tap == "softmax",
            keys="source" if "cross_attn" in name else None,
        )
        blocks = self.blocks(stack)
        module = self.base.get_submodule(path.rstrip("."))
        return Site(name, TAPS[tap](module), layout, known=len(set(blocks)) == len(blocks))

    def shortcuts(self, root: nn.Module) -> Shortcuts:
        if not self.stacks:
            return Shortcuts()
        if (other := first_replaced(root.modules())) is not None:
            return Shortcuts(withdrawn=f"a {type(other).__name__} runs code of its own")
        tokenwise = [
            block.get_submodule(path)
            for stack in self.stacks
            for block in self.blocks(stack)
            for path in stack.tokenwise
        ]
        blocks = [block for stack in self.stacks for block in self.blocks(stack)]
        if len({*blocks, *tokenwise}) < len(blocks) + len(tokenwise):
            return Shortcuts(withdrawn="the model runs one layer several times")
        if not all(stack.skippable for stack in self.stacks):
            return Shortcuts((), tokenwise)
        closing = [part for module in tokenwise[-2:] for part in module.modules()]
        return Shortcuts(blocks, tokenwise, closing=closing)


@lru_cache(maxsize=64)
def _places(
    stacks: tuple[Stack, ...], counts: tuple[int, ...], lacks: tuple[str, ...]
) -> dict[str, tuple[Stack, str]]:
    places: dict[str, tuple[Stack, str]] = {}
    for stack, count in zip(stacks, counts, strict=True):
        places["hook_embed" if stack is stacks[0] else "hook_decoder_embed"] = stack, stack.embed
        for index in range(count):
            for name, path in stack.sites.items():
                if name not in lacks:
                    places[f"{stack.name}.{index}.{name}"] = stack, f"{stack.blocks}.{index}.{path}"
    return places


def first_replaced(modules: Iterable[nn.Module]) -> nn.Module | None:
    """The first module whose class has a `forward` that is not that of a known library."""
    return next((each for each in modules if not _is_stock(type(each).forward)), None)


@lru_cache(maxsize=1024)
def _is_stock(function: Any) -> bool:
    """By where its code lies, since `functools.wraps` gives a patch the original's names."""
    code, packages = getattr(function, "__code__", None), Path(inspect.getfile(torch)).parents[1]
    if code is None:
        return False
    folders = Path(code.co_filename).parents
    own = any(
        folder.name in ("torch", "transformers", "peft", "bitsandbytes")
        and (folder.parent == packages or (folder / "modeling_utils.py").exists())
        for folder in folders
    )
    return own and (not hasattr(function, "__wrapped__") or _is_stock(function.__wrapped__))
