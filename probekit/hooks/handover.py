"""Handing state from one call to the next, where someone else's loop decodes.

Such a loop passes on an object that the model returned: the key/value cache, or an encoder's output.
The state is filed under that object, so it goes to the call that really continues these sequences.
Where a call goes on from an earlier one in any other way, its state is marked as lost.
"""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from probekit.hooks.call import Call
from probekit.hooks.scope import Scope
from probekit.hooks.states import Owner, States, Values, take_rows
from probekit.hooks.tracking import Arguments
from probekit.tokens.containers import tensors_in
from probekit.tokens.positions import Tokens

_UNSEEN = "did not see this key/value cache being filled"
_UNFOLLOWED = "this call goes on from an earlier one by a cache that probekit cannot follow"
_DEPTH_OF_A_CACHE = 8


@dataclass(frozen=True)
class _Left:
    """What one call left behind."""

    values: Mapping[Owner, Values]
    rows: int
    tokens: Tokens | None
    """None after a call of an encoder alone."""
    inputs: Sequence[int] | None
    """Which of the caller's inputs each row was."""
    held: Sequence[weakref.ref[Tensor]]
    """The cache's tensors, which are replaced if its rows are reordered."""


@dataclass(frozen=True)
class _Given:
    """The arguments of a call, as they were when it began."""

    tensors: set[int]
    blanks: list[Any]
    """Empty containers, which a model may fill as its cache."""


class Handover:
    def __init__(self) -> None:
        self._left = WeakIdKeyDictionary()
        self._made = WeakIdKeyDictionary()
        """The tensors that came out of calls with state."""
        self._given: dict[Call, _Given] = {}

    def begin(self, call: Call, scopes: Sequence[Scope], args: Any, kwargs: Arguments) -> None:
        """Give a call the state that `scopes` had at the end of the one that it continues."""
        main = call.streams.get("main")
        if not scopes or (call.feed.main and call.feed.main.growing):
            return  # where the runner decodes, it hands the state on itself
        arguments = [*args, *kwargs.values()]
        blanks = [value for value in arguments if isinstance(value, dict | list) and not value]
        self._given[call] = _Given(set(map(id, tensors_in(arguments))), blanks)
        for carrier in [value for value in arguments if value in self._left]:
            left = self._left[carrier]
            if main and (left.tokens is not None) == (main.past > 0):
                call.states = _continued(call, main, scopes, carrier, left)
                return
        if main and main.past:
            call.states.lost.update(dict.fromkeys(scopes, _UNSEEN))
        elif self._goes_on(args, kwargs, bool(main and main.growing)):
            call.states.lost.update(dict.fromkeys(scopes, _UNFOLLOWED))

    def _goes_on(self, args: Any, kwargs: Arguments, cache_is_empty: bool) -> bool:
        """Whether a call is given some memory of earlier tokens, which its tokens do not show."""
        others = [*args[1:], *kwargs.values()]  # the first may be the result of an earlier call
        if cache_is_empty:  # it may keep its tensors, to be used again
            others = [value for value in others if value not in self._left]
        elif any(_is_filled_cache(name, value) for name, value in kwargs.items()):
            return True
        return bool(self._made) and any(tensor in self._made for tensor in _tensors(others))

    def end(self, call: Call, scopes: Sequence[Scope], output: Any) -> None:
        """File the state that `scopes` have at the end of a call."""
        states, main, given = call.states, call.streams.get("main"), self._given.pop(call, None)
        if given is None or output is None or call.rows is None:
            return
        if states.values or _UNFOLLOWED in states.lost.values():
            for tensor in _tensors([output, *given.blanks]):
                if id(tensor) not in given.tensors:
                    self._made[tensor] = None
        values: dict[Owner, Values] = {
            scope: states.values.get(scope, {}) for scope in scopes if scope not in states.lost
        }
        inputs = call.place[0] if call.place else None
        for carrier in _members(output) if main else [output]:
            tensors = _tensors(carrier) if any(values.values()) else ()
            left = _Left(values, call.rows, main, inputs, [weakref.ref(x) for x in tensors])
            with suppress(TypeError):  # a tuple or a number cannot be followed
                self._left[carrier] = left


def _continued(
    call: Call, main: Tokens, scopes: Sequence[Scope], carrier: object, left: _Left
) -> States:
    lost: dict[Owner, str] = {scope: _UNSEEN for scope in scopes if scope not in left.values}
    cause = call.tentative or "a change to the key/value cache"
    if left.tokens is not None and left.tokens.mask.shape[1] != main.past:
        return States(lost=dict.fromkeys(scopes, f"{cause} has taken tokens back or added some"))
    if not any(left.values.values()):
        return States(lost=lost)
    if (rows := _earlier_rows(call, main, carrier, left)) is None:
        return States(lost=dict.fromkeys(scopes, f"{cause} may have reordered the sequences"))
    return States({owner: take_rows(values, rows) for owner, values in left.values.items()}, lost)


def _earlier_rows(call: Call, main: Tokens, carrier: object, left: _Left) -> Tensor | None:
    """For each row, the row of the earlier call that it continues. None if that is not known."""
    rows = len(main.mask)
    if left.tokens is None and call.place:  # `generate` repeats an encoder's rows for each beam
        return torch.tensor(call.place[0]) if call.place[1] == left.rows else None
    if left.tokens is not None and call.tentative:
        if main.ids is None or left.tokens.ids is None or not call.place or not left.inputs:
            return None
        # Beams of one input that have the same tokens have the same state.
        same = (main.ids[:, None, : main.past] == left.tokens.ids).all(2).cpu()
        same &= torch.tensor(call.place[0])[:, None] == torch.tensor(left.inputs)
        return same.int().argmax(1) if same.any(1).all() else None
    untouched = [id(tensor()) for tensor in left.held] == list(map(id, _tensors(carrier)))
    return torch.arange(rows) if untouched and rows == left.rows else None


def _is_filled_cache(name: str, value: Any) -> bool:
    """For one that the model hands over out of sight, as through an attribute."""
    if isinstance(value, Tensor) or not ("cache" in name or "past" in name):
        return False
    return any(tensor.ndim > 1 and tensor.numel() for tensor in _tensors(value))


def _members(output: Any) -> list[Any]:
    if not isinstance(output, Mapping | tuple):
        return []
    members = output.values() if isinstance(output, Mapping) else output
    return [member for member in members if not isinstance(member, Tensor | tuple | None)]


def _tensors(value: Any, depth: int = _DEPTH_OF_A_CACHE) -> Iterator[Tensor]:
    """Also those in the attributes of objects."""
    if isinstance(value, Tensor):
        yield value
    elif depth:
        named = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for member in value if isinstance(value, list | tuple) else named.values():
            yield from _tensors(member, depth - 1)
