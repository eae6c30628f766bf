"""Short passes through a model that leave it as it was, and what each module saw in them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from probekit.adapters.module_state import ModuleState
from probekit.adapters.precision import full_float32
from probekit.adapters.ranks.data_parallel import Ranks
from probekit.adapters.ranks.tensor_parallel import unsplit
from probekit.ground.changes import Hook, Undo
from probekit.ground.interrupts import interruptibly, restoring
from probekit.ground.randomness import generator, seeded
from probekit.internals import compiler_is_loaded
from probekit.tokens.containers import first_tensor, tensors_in, with_tensor
from probekit.tokens.sites import Tap

KEPT = 8
"""A trace keeps this many positions of each tensor. A trial's tokens are no more."""
_QUANTIZED = 0.03
"""The relative error that is allowed where weights are whole numbers."""
IN_TRIAL = ContextVar("in_trial", default=False)
"""The calls of a trial are not followed, since reading a call may take a trial itself."""
Edit = Callable[[Tensor], Tensor]
Edits = Sequence[tuple[Tap, Edit]]
CallArguments = tuple[tuple[Any, ...], dict[str, Any]]
"""By position, and by name."""


class Subject(Protocol):
    """What a trial must be told about a model. `adapters.adapter.Adapter` explains each."""

    root: nn.Module
    ranks: Ranks
    lift: Callable[[], AbstractContextManager[Any]]

    def trial_call(self, other_source: bool = False) -> CallArguments: ...

    def stream(self, path: str) -> str: ...

    def logits(self, output: Any) -> Tensor: ...

    def show_attention(self) -> Undo: ...


def _real(x: Tensor) -> Tensor:
    """A complex number becomes two, where a cast would drop its imaginary part."""
    x = x.detach()
    return torch.cat([x.real, x.imag], -1) if x.is_complex() else x


@dataclass
class Value:
    """The first positions of a tensor, on the CPU, and what the whole was like."""

    data: Tensor | None = None
    shape: tuple[int, ...] = ()
    floats: bool = False

    @classmethod
    def of(cls, value: Any) -> "Value":
        x = first_tensor(value)
        if x is None or x.is_nested or x.is_sparse:
            return cls()
        data = None
        if x.ndim == 3 or (x.ndim == 2 and len(x) <= KEPT**2):
            kept = x[:, :KEPT] if x.ndim == 3 else x
            data = _real(kept).to("cpu", torch.float32, copy=True)
        return cls(data, tuple(x.shape), x.is_floating_point())

    @property
    def flat(self) -> bool:
        """Rows and positions share one axis."""
        return len(self.shape) == 2

    def by_token(self, stream: "Value") -> Tensor | None:
        """`[batch, position, width]`, if it has an entry for each token of `stream`."""
        if self.data is None or not self.floats:
            return None
        if self.flat and self.shape[0] == stream.shape[0] * stream.shape[1]:
            return self.data.unflatten(0, stream.shape[:2])[:, :KEPT]
        return self.data if self.shape[:-1] == stream.shape[:2] else None


@dataclass
class Seen:
    """One module's first call. `start` and `end` order it among the others."""

    start: int
    x: Value
    simple: bool
    """It got one tensor, by position, and nothing else."""
    end: int = 0
    y: Value = field(default_factory=Value)
    returned: Sequence[tuple[int, ...]] = ()
    """The shapes of all the tensors that it returned."""
    members: int | None = None
    """The length of the tuple that it returned, if it returned one."""
    calls: int = 1


@dataclass
class Trace:
    seen: dict[nn.Module, Seen] = field(default_factory=dict)
    running: list[nn.Module] = field(default_factory=list)
    output: Any = None

    def __getitem__(self, module: nn.Module) -> Seen:
        return self.seen[module]

    def once(self, modules: Any) -> list[nn.Module]:
        """Those that ran exactly once, in the order in which they began."""
        ran = (module for module in modules if module in self.seen and self[module].calls == 1)
        return sorted(ran, key=lambda module: self[module].start)


class Trial:
    def __init__(self, subject: Subject) -> None:
        self.subject, self.root = subject, subject.root
        self.paths = {module: path for path, module in self.root.named_modules()}
        dtypes = {parameter.dtype for parameter in self.root.parameters()}
        errors = [4 * torch.finfo(d).eps if d.is_floating_point else _QUANTIZED for d in dtypes]
        self.tolerance = max([1e-4, *errors])
        self._draws = count()

    def close(self, one: Tensor | None, other: Tensor | None) -> bool:
        """To rounding, at every token."""
        if one is None or other is None or one.shape != other.shape:
            return False
        one, other = (_real(x).to("cpu", torch.float32) for x in (one, other))
        return bool(((one - other).norm(dim=-1) <= self.tolerance * other.norm(dim=-1)).all())

    def noise(self, like: Tensor, size: float) -> Tensor:
        drawn = torch.randn(like.shape, generator=generator("trial", next(self._draws)))
        return (size * drawn).to(like)

    def disturbed(self, x: Tensor, size: float) -> Tensor:
        return x + self.noise(x, size)

    def run(
        self,
        edits: Edits = (),
        trace: Trace | None = None,
        other_source: bool = False,
        arguments: CallArguments | None = None,
    ) -> Trace:
        """The trace shows each tensor after its edits. `arguments` replace the usual input."""
        arguments = arguments or self.subject.trial_call(other_source)  # it may make trials too
        trace, clock = trace or Trace(), count()

        def before(module: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> None:
            trace.running.append(module)
            if module in trace.seen:
                trace[module].calls += 1
            else:
                simple = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
                trace.seen[module] = Seen(next(clock), Value.of((args, kwargs)), simple)

        def after(module: nn.Module, args: Any, output: Any) -> None:
            trace.running.pop()
            if (seen := trace[module]).calls == 1:
                seen.end, seen.y = next(clock), Value.of(output)
                seen.returned = [tuple(x.shape) for x in tensors_in(output) if not x.is_nested]
                seen.members = len(output) if isinstance(output, tuple | list) else None

        def edited(edit: Edit, value: Any) -> Any:
            return with_tensor(value, edit(next(tensors_in(value))))

        with ExitStack() as stack:
            for tap, edit in edits:
                stack.callback(tap.install(partial(edited, edit)))
            for module in self.paths:
                stack.push(module.register_forward_pre_hook(Hook(before), with_kwargs=True))
                stack.push(module.register_forward_hook(Hook(after)))
            trace.output = self.call(arguments=arguments)
        return trace

    def call(self, other_source: bool = False, arguments: CallArguments | None = None) -> Any:
        args, named = arguments or self.subject.trial_call(other_source)
        return interruptibly(self.root, *args, **named)


def other_tokens(ids: Tensor) -> Tensor:
    """Ids that the model can read too, and that differ from these at every position."""
    return torch.where(ids == ids.max(), ids.min(), ids.max())


@restoring
def plainly(subject: Subject) -> Iterator[None]:
    """The model computes as it would in one process, and without TF32."""
    with subject.ranks.apart(), unsplit(subject.root), full_float32():
        yield


@restoring
def isolated(subject: Subject) -> Iterator[Trial]:
    """In eval mode and without interventions. The model and the random state are put back."""
    with ExitStack() as stack:
        stack.enter_context(subject.lift())
        stack.enter_context(plainly(subject))
        stack.callback(IN_TRIAL.reset, IN_TRIAL.set(True))
        stack.enter_context(seeded("trial"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for kind in {parameter.device.type for parameter in subject.root.parameters()} - {"meta"}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        if compiler_is_loaded():
            stack.push(torch.compiler.set_stance("force_eager"))
        stack.callback(ModuleState({"model": subject.root}).restore)
        for module in subject.root.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        yield Trial(subject)
