"""`context.state`: one intervention's state, as one firing reads and writes it."""

from collections.abc import Hashable, Iterator, MutableMapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from probekit.ground.errors import InputError
from probekit.hooks.call import Call
from probekit.hooks.scope import Scope
from probekit.hooks.states import Values


class NeedsSteps(InputError):
    """One step of decoding feeds the next, so the steps cannot be computed in one pass."""


@dataclass(eq=False)
class StateView(MutableMapping[str, Tensor]):
    scope: Scope
    call: Call
    rule: Hashable
    site: str
    rows: int
    found: Values
    """The state before the firing. It stays as it is, so that the firing can be repeated."""
    with_grad: bool
    """Whether gradients were on when the site fired."""
    own: dict[str, Tensor] = field(init=False)
    """The state now. These are copies, which a plugin may change in place."""
    written: bool = field(init=False, default=False)
    _by_row: dict[int, "StateView"] = field(init=False)

    def __post_init__(self) -> None:
        if any(x.requires_grad for x in self.found.values()):
            self._require_gradients()
        self.own, self._by_row = {}, {}
        self.take_back()

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise _Missing(
                f'{self.scope.name} has no state "{name}" at "{self.site}". Write it at a site that '
                "runs earlier, or read it with `state.get`."
            )
        return self.own[name]

    def __contains__(self, name: object) -> bool:
        if name in self.own:
            return True
        self._require_complete()
        self.call.states.missed.setdefault((self.scope, str(name)), (self.rule, self.site))
        return False

    def __setitem__(self, name: str, value: Tensor) -> None:
        if not isinstance(value, Tensor) or value.shape[:1] != (self.rows,):
            given = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise InputError(
                f'{self.scope.name}\'s state "{name}" must be a tensor [{self.rows}, ...], with one '
                f"entry for each sequence, and is {given}."
            )
        if value.is_floating_point():
            self._require_gradients()
        reader, site = self.call.states.missed.pop((self.scope, name), (self.rule, self.site))
        if reader is not self.rule and self._spans_steps():
            raise NeedsSteps(
                f'{self.scope.name} looks for its state "{name}" at "{site}", before '
                f'"{self.site}" writes it. It would be there in the next step of decoding, but this '
                "forward pass reads several steps at once. Write it at a site that runs earlier, "
                "or generate with the key/value cache."
            )
        self.own[name] = value.clone()  # the model may go on to change its tensor in place
        self.written = True

    def __delitem__(self, name: str) -> None:
        del self.own[name]

    def __iter__(self) -> Iterator[str]:
        self._require_complete()
        return iter(self.own)

    def __len__(self) -> int:
        self._require_complete()
        return len(self.own)

    def take_back(self) -> None:
        """Undo all that the firing has written."""
        self.own.clear()
        with torch.set_grad_enabled(self.with_grad):
            self.own.update({name: x.clone() for name, x in self.found.items()})

    def of_row(self, row: int) -> "StateView":
        """For an edit that is called one row at a time. `join_rows` must follow."""
        if row not in self._by_row:
            found = {name: x[row : row + 1] for name, x in self.found.items()}
            self._by_row[row] = replace(self, rows=1, found=found)
        return self._by_row[row]

    def join_rows(self) -> None:
        parts = [self.of_row(row).own for row in range(self.rows)]
        self.written = any(view.written for view in self._by_row.values())
        self.own.clear()
        for name in dict.fromkeys(name for part in parts for name in part):
            if len({part[name].shape if name in part else None for part in parts}) > 1:
                raise InputError(
                    f'{self.scope.name} must write its state "{name}" for every sequence, and in '
                    "the same shape."
                )
            self.own[name] = torch.cat([part[name] for part in parts])

    def _spans_steps(self) -> bool:
        main = self.call.streams.get("main")
        if main is None or main.width == 1:
            return False
        return bool(main.host.select(["generated"]).any())

    def _require_complete(self) -> None:
        if reason := self.call.states.lost.get(self.scope):
            raise InputError(
                f"{self.scope.name} keeps state for each sequence, and {reason}. Use the "
                "wrapper's own `generate`."
            )

    def _require_gradients(self) -> None:
        if self.call.with_grad and not self.with_grad:
            raise InputError(
                f'No gradient could flow through {self.scope.name}\'s state, because "{self.site}" '
                "runs with gradients off, as under reentrant gradient checkpointing. Checkpoint "
                "with `use_reentrant=False`, or make the whole forward pass under `torch.no_grad()`."
            )


class _Missing(InputError, KeyError):
    """A KeyError, so that `get` and `setdefault` work."""

    def __str__(self) -> str:
        return str(self.args[0])
