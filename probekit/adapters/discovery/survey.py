"""All that is found by running one model. Each part is worked out when it is first needed."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from probekit.adapters.discovery import attention, branch_inputs, branches, savings
from probekit.adapters.discovery.blocks import LISTS, Block, embedding_of, find_stacks, offer_stream
from probekit.adapters.discovery.trial import KEPT, Subject, Trace, Trial, isolated
from probekit.adapters.ranks.shards import whole
from probekit.adapters.shortcuts import Shortcuts
from probekit.adapters.taps import Input
from probekit.ground.errors import InputError, cause
from probekit.ground.interrupts import uninterrupted
from probekit.ground.options import Many, Options
from probekit.tokens.sites import Site

T = TypeVar("T")
OF_THE_STREAM = "hook_resid_pre", *branches.MIDDLES, "hook_resid_post", *branches.NAMES
FINER = *attention.FINER, *branch_inputs.FINER
ALL = *OF_THE_STREAM, *attention.NAMES, "mlp.hook_post", *branch_inputs.FINER
_LENGTHS = KEPT - 1, 3, 2  # a model's context may be very short
_NAME = re.compile(r"((?:encoder_|decoder_)?blocks\.\d+)\.(.+)")


class Declared(Options):
    """Parts of a model's anatomy, for where the search finds none. They are verified like any."""

    blocks: Many[str] = ()
    """The path of the list of blocks, or each block's own."""
    hook_attn_out: str | None = None
    """The path, within a block, of the module whose output attention adds to the stream."""
    hook_mlp_out: str | None = None
    """Likewise, of the module whose output the MLP adds."""
    example: Any = None
    """A batch `[batch, position, ...]`, for a module that reads no tokens."""

    @property
    def branches(self) -> dict[str, str]:
        return {name: path for name in branches.NAMES if (path := getattr(self, name, None))}


@dataclass
class _Findings:
    parts: Sequence[tuple[nn.Module, tuple[Any, ...]]]
    """The model's modules at the time, by which a change of its structure is noticed."""
    blocks: list[Block] = field(default_factory=list)
    embeddings: dict[str, Site] = field(default_factory=dict)
    failure: str = "no list of its modules passes one `[batch, position, width]` tensor along"
    gates: list[Any] = field(default_factory=list)
    answers: dict[str, Any] = field(default_factory=dict)

    def holds_still(self) -> bool:
        same = all(held == (type(module), *module.children()) for module, held in self.parts)
        return same and _gates(self.blocks) == self.gates


class Survey:
    def __init__(self, subject: Subject, declared: Declared | None = None) -> None:
        self._subject, self.declared = subject, declared
        self._findings: _Findings | None = None
        self.length = _LENGTHS[0]
        """Of a trial's rows of tokens."""

    def sites(self, inner: bool) -> dict[str, Site]:
        """Without `inner`, those of the stream and its branches are enough."""
        findings = self._current()
        if inner:
            self._once("inner", _look_inside, None)
        named = {site.name: site for block in findings.blocks for site in block.sites.values()}
        return findings.embeddings | named

    def why_not(self, name: str) -> str | None:
        if (parts := _NAME.fullmatch(name)) is None or parts[2] not in ALL:
            return None
        self.sites(inner=parts[2] not in OF_THE_STREAM)
        findings = self._current()
        if not findings.blocks:
            advice = "Use module paths, or declare `anatomy`."
            return f"No blocks were found: {findings.failure}. {advice}"
        reasons = (block.lacks.get(parts[2]) for block in findings.blocks if block.name == parts[1])
        reason = next(reasons, None)
        return f"That block lacks it: {reason}." if reason else None

    def shortcuts(self) -> Shortcuts:
        return self._once("shortcuts", savings.find_shortcuts, Shortcuts())

    def tail(self, caps: Sequence[float]) -> savings.Tail | None:
        return self._once("tail", lambda t, _, blocks: savings.find_tail(t, blocks[-1], caps), None)

    @uninterrupted
    def _once(self, key: str, find: Callable[[Trial, Trace, list[Block]], T], otherwise: T) -> T:
        findings = self._current()
        if key in findings.answers or not findings.blocks:
            return findings.answers.get(key, otherwise)
        findings.answers[key] = otherwise
        try:
            with isolated(self._subject) as trial, _keeping_inputs(trial, findings.blocks):
                findings.answers[key] = find(trial, trial.run(), findings.blocks)
        except Exception as error:  # whatever the model raises under an edit
            for block in findings.blocks:
                block.deny(f"a trial failed ({cause(error):.200})", *ALL)
        except BaseException:  # Ctrl-C: half an answer must not pass for the whole
            self._findings = None
            raise
        return findings.answers[key]

    def _current(self) -> _Findings:
        if self._findings is None or not self._findings.holds_still():
            stated, failures = self._declared_blocks(), []
            modules = self._subject.root.modules()
            parts = [(module, (type(module), *module.children())) for module in modules]
            for length in _LENGTHS:
                self.length, findings = length, _Findings(parts)
                try:
                    self._search(findings, stated)
                    break
                except Exception as error:  # whatever the model raises at the trial's input
                    failures.append(f"a trial on {self.length} tokens failed ({cause(error):.200})")
                    findings = _Findings(parts, failure=failures[0])
            findings.gates = _gates(findings.blocks)
            if self.declared:
                _require(self.declared, findings)
            self._findings = findings
        return self._findings

    @uninterrupted
    def _search(self, findings: _Findings, stated: Sequence[nn.Module]) -> None:
        with isolated(self._subject) as trial:
            clean = trial.run()
            stacks = find_stacks(trial, clean, stated)
            if not stacks:
                return
            findings.blocks = [block for stack in stacks for block in stack]
            paths = self.declared.branches if self.declared else {}
            with _keeping_inputs(trial, findings.blocks):
                adding = branches.offer_branches(trial, clean, findings.blocks, paths)
            for stack in stacks:
                offer_stream(trial, stack, adding)
                if site := embedding_of(trial, clean, stack[0]):
                    findings.embeddings[site.name] = site

    def _declared_blocks(self) -> list[nn.Module]:
        paths, root = self.declared.blocks if self.declared else (), self._subject.root
        try:
            modules = [root.get_submodule(path) for path in paths]
        except AttributeError as error:
            raise InputError(f"anatomy: {error}.") from None
        if len(modules) == 1 and isinstance(modules[0], LISTS):
            return list(modules[0].children())
        return modules


def _look_inside(trial: Trial, clean: Trace, blocks: list[Block]) -> None:
    attention.offer_attention(trial, blocks)
    branch_inputs.offer_inputs(trial, clean, blocks)


@contextmanager
def _keeping_inputs(trial: Trial, blocks: Sequence[Block]) -> Iterator[None]:
    def keep(block: Block, x: Tensor) -> Tensor:
        block.clean = x.clone()
        return x

    try:
        trial.run([(Input(block.module), partial(keep, block)) for block in blocks])
        yield
    finally:
        for block in blocks:
            block.clean = None


def _gates(blocks: Sequence[Block]) -> list[Any]:
    """A block's own parameters may scale its branches, which then stop adding up as they change."""
    gates = (gate for block in blocks for gate in block.module.parameters(recurse=False))
    return [whole(gate.detach()).tolist() for gate in gates if gate.ndim < 2 and not gate.is_meta]


def _require(declared: Declared, findings: _Findings) -> None:
    if not findings.blocks:
        raise InputError(f"The declared anatomy does not hold: {findings.failure}.")
    for block in findings.blocks:
        for name, path in {"hook_resid_post": "", **declared.branches}.items():
            site = block.sites.get(name)
            if site is None or site.module is not block.module.get_submodule(path):
                reason = block.lacks.get(name, f'the output of "{path}" is not that branch')
                raise InputError(f"The declared {block.name}.{name} does not hold: {reason}.")
