"""Knowing which call of the model is under way, also when the user calls their own module."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from probekit.ground.changes import Undo
from probekit.ground.errors import InputError
from probekit.hooks.call import Call, Prefix
from probekit.tokens.containers import first_tensor
from probekit.tokens.positions import Span, Tokens
from probekit.tokens.sites import Site, Visit

Arguments = dict[str, Any]
Finish = Callable[[Any], Any]
"""Gives the output of a call without the positions of its prefix."""
Locate = Callable[[Tokens], Callable[[Span], Tensor]]
"""Gives the means to find named positions in tokens whose text was not seen."""


class Ranks(Protocol):
    """The processes that run the model. `adapters.ranks.data_parallel.Ranks` explains each."""

    def together(self) -> AbstractContextManager[None]: ...

    def apart(self) -> AbstractContextManager[None]: ...

    def watch(self) -> Undo: ...

    @property
    def in_step(self) -> bool: ...


class Convention(Protocol):
    """What the hooks must be told about a model."""

    root: nn.Module

    @property
    def ranks(self) -> Ranks: ...

    def gathering(self, site: Site, visit: Visit) -> Visit:
        """What the site's tap must call, so that `visit` gets the tensor of all ranks."""

    def entries(self) -> Sequence[nn.Module]:
        """The modules through which a call may come in."""

    def follow(self) -> Undo:
        """Start watching whatever `read_call` needs beyond the arguments of a call."""

    def read_call(
        self,
        module: nn.Module,
        args: Any,
        kwargs: Any,
        previous: Call | None,
        prefix: Prefix | None,
    ) -> Call:
        """The tokens of a call that probekit did not make itself."""

    def name_arguments(self, module: nn.Module, args: Any, kwargs: Any) -> Arguments: ...

    def prepend(
        self, named: Arguments, prefix: Prefix, call: Call, stack: ExitStack
    ) -> tuple[Arguments, Finish]:
        """The arguments of `call` with `prefix` before its prompts, which its tokens then show.
        `stack` closes when the call ends."""

    def refuse_unseen_calls(self, is_seen: Callable[[], bool]) -> Undo:
        """Make it an error to run the model other than through one of the entries."""

    def preparations(self, site: Site, edits: bool) -> Sequence[Callable[[], Undo]]:
        """Changes to the model without which the site would not fire, or its edit not count."""

    def batch_first(self, site: Site) -> bool:
        """Whether its first axis is known to be the batch, where the sizes do not tell."""

    def traceable(self) -> bool:
        """False if watching its torch calls would miss some, or turn off a fused path."""


class CallTracker:
    def __init__(self, convention: Convention, locate: Locate) -> None:
        self._convention, self._locate = convention, locate
        self.call: Call | None = None
        self.announced: Call | None = None
        """Set by callers that know more than the arguments of the call would show."""
        self.step: int | None = None
        """Set by the trainer. Without it, calls in training mode are counted."""
        self.counted = 0
        self.entered: nn.Module | None = None
        self._previous: Call | None = None
        self._prefixed = ExitStack()
        self._finish: Finish | None = None

    def begin(
        self, module: nn.Module, args: Any, kwargs: Any, prefix: Prefix | None
    ) -> Call | None:
        """None if the module is only a part of the call that is under way."""
        if module is not self._convention.root and self.entered is not None:
            return None
        self._release()  # after Ctrl-C, torch calls no hook at the end of a pass
        self.entered, self.call = module, None
        if module.training and torch.is_grad_enabled():
            self.counted += 1
        counted = self.counted if module.training else 0
        known = self.announced or self._read(module, args, kwargs, prefix)
        first = first_tensor((args, kwargs))
        self.call = replace(
            known,
            streams=dict(known.streams),
            rows=first.size(0) if first is not None and first.ndim else None,
            step=counted if self.step is None else self.step,
            firings=Counter(),
            given=first,
            with_grad=torch.is_grad_enabled(),
        )
        for tokens in self.call.streams.values():
            self.call.rows = len(tokens.mask)
        return self.call

    def reread(self, named: Arguments, prefix: Prefix | None) -> None:
        """Follow an edit of the inputs, keeping what the caller knew of prompts and cached tokens."""
        assert self.call is not None and self.entered is not None
        self._require_unpacked("The model's inputs cannot be edited")
        read = self._read(self.entered, (), named, prefix).streams
        streams = read | self.call.streams
        for name, new in read.items():
            old = streams[name]
            if old.width != new.width:
                streams[name] = new
            elif old.ids is not None and new.ids is not None:
                ids = torch.cat([old.ids[:, : old.past], new.ids[:, new.past :]], 1)
                streams[name] = replace(old, ids=ids)
        self.call.streams = streams

    def _read(self, module: nn.Module, args: Any, kwargs: Any, prefix: Prefix | None) -> Call:
        call = self._convention.read_call(module, args, kwargs, self._previous, prefix)
        if text := call.streams.get("source") or call.streams.get("main"):
            text.spans = self._locate(text)
        return call

    def prepend(self, named: Arguments, prefix: Prefix) -> Arguments:
        """The arguments of the call under way, with `prefix` before its prompts."""
        assert self.call is not None
        if self.call.lost:
            raise self.call.lost.refuse("A prefix")
        self._require_unpacked("A prefix cannot be added")
        named, self._finish = self._convention.prepend(named, prefix, self.call, self._prefixed)
        return named

    def _require_unpacked(self, refusal: str) -> None:
        if self.call is not None and self.call.packing:
            raise InputError(
                f"{refusal} where sequences are packed into one row. Turn packing and "
                "`padding_free` off."
            )

    def without_prefix(self, output: Any) -> Any:
        return output if self._finish is None else self._finish(output)

    def refuse_unseen_calls(self) -> Undo:
        """A prefix is added as a call comes in, so a call that comes another way would lack it."""
        return self._convention.refuse_unseen_calls(lambda: self.entered is not None)

    def _release(self) -> None:
        self._prefixed.close()
        self._finish = None

    def end(self) -> None:
        self._release()
        self._previous, self.call, self.entered = self.call, None, None

    def current(self, replaying: bool) -> Call:
        """An empty call if a module was reached by some other way than the model's entries."""
        return self.call if self.call and (self.entered is not None or replaying) else Call()

    def reset(self) -> None:
        self._release()
        self.call = self._previous = self.entered = None
        self.counted = 0

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For calls of the model from inside a call."""
        saved = self.call, self.announced, self.entered, self._previous
        self.call = self.announced = self.entered = self._previous = None
        prefixed, finish = self._prefixed, self._finish
        self._prefixed, self._finish = ExitStack(), None
        try:
            yield
        finally:
            self._release()
            self._prefixed, self._finish = prefixed, finish
            self.call, self.announced, self.entered, self._previous = saved
