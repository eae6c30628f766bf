"""All that is found by running one model. Each part is worked out when it is first needed."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import nn

from probekit.adapters.anatomy import Shortcuts
from probekit.adapters.discovery import attention, branches, savings
from probekit.adapters.discovery.blocks import (
    Block,
    find_embedding,
    find_stacks,
    keep_inputs,
    offer_stream,
)
from probekit.adapters.discovery.branch_inputs import offer_inputs
from probekit.adapters.discovery.trial import KEPT, Subject, Trace, Trial, isolated
from probekit.adapters.taps import Output
from probekit.ground.errors import InputError, cause
from probekit.ground.interrupts import uninterrupted
from probekit.ground.options import Many, Options
from probekit.tokens.containers import first_tensor
from probekit.tokens.sites import Layout, Site

T = TypeVar("T")
OF_THE_STREAM = (
    *(f"hook_resid_{each}" for each in ("pre", "mid", "mid2", "post")),
    *branches.NAMES,
)
FINER = (
    *(f"attn.hook_{each}" for each in ("q", "k", "v", "result")),
    *(f"hook_{each}_input" for each in "qkv"),
    "hook_attn_branch_in",
    "hook_mlp_in",
)
ALL = (*OF_THE_STREAM, "attn.hook_pattern", "attn.hook_z", "mlp.hook_post", *FINER)
_LENGTHS = KEPT - 1, 3, 2  # a model's context may be very short
_NAME = re.compile(r"((?:encoder_|decoder_)?blocks\.\d+)\.(.+)")


class Declared(Options):
    """Parts of a model's anatomy, for where the search finds none. They are verified like any."""

    blocks: Many[str] = ()
    """The path of the list of blocks, or each block's own."""
    hook_attn_out: str | None = None
    """The path, within a block, of the module whose output attention adds to the stream."""
    hook_mlp_out: str | None = None
    example: Any = None
    """A batch `[batch, position, ...]`, for a module that reads no tokens."""

    @property
    def branches(self) -> dict[str, str]:
        return {name: path for name in branches.NAMES if (path := getattr(self, name, None))}


@dataclass
class _Found:
    parts: Sequence[tuple[Any, ...]]
    """The model's modules at the time, by which a change of its structure is noticed."""
    stacks: list[list[Block]] = field(default_factory=list)
    embeddings: dict[str, Site] = field(default_factory=dict)
    failure: str = "no list of its modules passes one `[batch, position, width]` tensor along"
    gates: list[Any] = field(default_factory=list)
    answers: dict[str, Any] = field(default_factory=dict)

    @property
    def blocks(self) -> list[Block]:
        return [block for stack in self.stacks for block in stack]

    def holds_still(self) -> bool:
        same = all(each[1:] == (type(each[0]), *each[0].children()) for each in self.parts)
        return same and _gates(self.blocks) == self.gates


class Survey:
    def __init__(self, subject: Subject, declared: Declared | None = None) -> None:
        self._subject, self.declared = subject, declared
        self._found: _Found | None = None
        self.length = _LENGTHS[0]
        """Of a trial's rows of tokens."""

    def sites(self, inner: bool) -> dict[str, Site]:
        """Without `inner`, those of the stream and its branches are enough."""
        found = self._outline()
        if inner:
            self._once("inner", _look_inside, None)
        named = {site.name: site for block in found.blocks for site in block.sites.values()}
        return found.embeddings | named

    def why_not(self, name: str) -> str | None:
        if (parts := _NAME.fullmatch(name)) is None or parts[2] not in ALL:
            return None
        self.sites(inner=parts[2] not in OF_THE_STREAM)
        found = self._outline()
        if not found.blocks:
            return f"No blocks were found: {found.failure}. Use module paths, or declare `anatomy`."
        reasons = (block.lacks.get(parts[2]) for block in found.blocks if block.name == parts[1])
        reason = next(reasons, None)
        return reason and f"That block lacks it: {reason}."

    def shortcuts(self) -> Shortcuts:
        return self._once("shortcuts", savings.find_shortcuts, Shortcuts())

    def tail(self, caps: Sequence[float] = ()) -> savings.Tail | None:
        return self._once("tail", lambda t, _, blocks: savings.find_tail(t, blocks[-1], caps), None)

    def _once(self, key: str, find: Callable[[Trial, Trace, list[Block]], T], otherwise: T) -> T:
        found = self._outline()
        if key not in found.answers:
            self._answer(found, key, find, otherwise)
        answer: T = found.answers[key]
        return answer

    @uninterrupted
    def _answer(
        self, found: _Found, key: str, find: Callable[[Trial, Trace, list[Block]], T], otherwise: T
    ) -> None:
        found.answers[key] = otherwise
        if not found.blocks:
            return
        try:
            with self._trial(found.blocks) as trial:
                found.answers[key] = find(trial, trial.run(), found.blocks)
        except Exception as error:  # whatever the model raises under an edit
            for block in found.blocks:
                unknown = (name for name in ALL if name not in block.lacks)
                block.deny(f"a trial failed ({cause(error):.200})", *unknown)
        except BaseException:  # Ctrl-C: half an answer must not pass for the whole
            self._found = None
            raise

    @contextmanager
    def _trial(self, blocks: Sequence[Block]) -> Iterator[Trial]:
        with isolated(self._subject) as trial:
            keep_inputs(trial, blocks)
            try:
                yield trial
            finally:
                for block in blocks:
                    block.clean = None

    def _outline(self) -> _Found:
        if self._found is None or not self._found.holds_still():
            stated, failures = self._declared_blocks(), []
            for length in _LENGTHS:
                self.length, found = length, _Found(_parts(self._subject.root))
                try:
                    self._search(found, stated)
                    break
                except Exception as error:  # whatever the model raises at the trial's input
                    failures.append(f"a trial on {self.length} tokens failed ({cause(error):.200})")
                    found = _Found(found.parts, failure=failures[0])
            found.gates = _gates(found.blocks)
            if self.declared:
                _require(self.declared, found)
            self._found = found
        return self._found

    @uninterrupted
    def _search(self, found: _Found, stated: Sequence[nn.Module]) -> None:
        with isolated(self._subject) as trial:
            clean = trial.run()
            found.stacks = find_stacks(trial, clean, stated)
            if not found.stacks:
                return
            keep_inputs(trial, found.blocks)
            paths = self.declared.branches if self.declared else {}
            adding = branches.offer_branches(trial, clean, found.blocks, paths)
            args, named = self._subject.trial_call()
            for stack in found.stacks:
                offer_stream(trial, stack, adding)
                decoder = stack[0].name.startswith("decoder")
                ids = named.get("decoder_input_ids") if decoder else first_tensor((args, named))
                if (table := find_embedding(trial, clean, stack[0], ids)) is not None:
                    name = "hook_decoder_embed" if decoder else "hook_embed"
                    found.embeddings[name] = Site(
                        name, Output(table), Layout(stack[0].stream), True
                    )
        for block in found.blocks:
            block.clean = None

    def _declared_blocks(self) -> list[nn.Module]:
        paths, root = self.declared.blocks if self.declared else (), self._subject.root
        try:
            modules = [root.get_submodule(path) for path in paths]
        except AttributeError as error:
            raise InputError(f"anatomy: {error}.") from None
        listed = isinstance(modules and modules[0], nn.ModuleList | nn.Sequential | nn.ModuleDict)
        return list(modules[0].children()) if listed and len(modules) == 1 else modules


def _look_inside(trial: Trial, clean: Trace, blocks: list[Block]) -> None:
    attention.offer_attention(trial, blocks)
    offer_inputs(trial, clean, blocks)


def _parts(root: nn.Module) -> list[Any]:
    return [(module, type(module), *module.children()) for module in root.modules()]


def _gates(blocks: Sequence[Block]) -> list[Any]:
    """A block's own parameters may scale its branches, which then stop adding up as they change."""
    own = (each for block in blocks for each in block.module.parameters(recurse=False))
    return [each.tolist() for each in own if each.ndim < 2 and not each.is_meta]


def _require(declared: Declared, found: _Found) -> None:
    if not found.blocks:
        raise InputError(f"The declared anatomy does not hold: {found.failure}.")
    for block in found.blocks:
        for name, path in {"hook_resid_post": "", **declared.branches}.items():
            site = block.sites.get(name)
            if site is None or site.module is not block.module.get_submodule(path):
                reason = block.lacks.get(name, f'the output of "{path}" is not that branch')
                raise InputError(f"The declared {block.name}.{name} does not hold: {reason}.")
