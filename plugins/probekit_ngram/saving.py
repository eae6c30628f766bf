"""A reseed is saved with the weights, so that a model that loads them has the new hash too.

What is saved has the reseed built in: a permuted table has its rows in the order in which the model's
own hash reads them. That holds inside the reseed's block, and, if the model was trained there,
afterwards until it is trained with its own hash again.
"""

import hashlib
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

import probekit as pk
from probekit import kit
from probekit_ngram.contexts import SEEDS
from probekit_ngram.periods import Move, Moves, Period, first_column

_KEEPERS: "weakref.WeakKeyDictionary[nn.Module, Keeper]" = weakref.WeakKeyDictionary()
_REORDERED: "weakref.WeakSet[_Spent]" = weakref.WeakSet()
_MARK = "_hash_reseed"
_NOTE = "hash_reseed"
"""The name under which the moves in a saved tensor are noted: in a state dict's metadata, which
`torch.save` keeps, and in the user's cache, for files that have no place for it."""


def require_not_built_in(hooks: pk.Hooks, tensor: Tensor, move: Move) -> None:
    built_in = _moves_in(tensor)
    if built_in and _digest(move) in built_in:
        raise pk.InputError(
            f"These weights were saved or copied under {hooks.name}, so they have its new hash "
            "already. Go on without it, or give another `draw` for a further reseed. To keep an "
            "optimizer's state too, load both inside the block, or use `model.fork`."
        )


def keep(hooks: pk.Hooks, module: nn.Module, key: str, move: Move, obstacle: str | None) -> None:
    """Have `move` saved in the tensor `key` of `module`. `obstacle` says why it cannot be."""

    def begin() -> Callable[[], None]:
        if module not in _KEEPERS:
            _KEEPERS[module] = Keeper(module, key, list(hooks.model.parameters()), obstacle)
        return _KEEPERS[module].begin(move, bool(hooks.stage), hooks.training)

    hooks.change(begin, lifts=False)


class Keeper:
    """A table's hooks for saving and loading. They go when no reseed is on or left to keep.

    The table holds a mark of the current period as an attribute, so a fork puts back the period that
    belongs to its weights, and the hooks stay for as long as a fork has a mark.
    """

    def __init__(
        self, module: nn.Module, key: str, parameters: Sequence[Tensor], obstacle: str | None
    ) -> None:
        self._module, self._key, self._obstacle = weakref.ref(module), key, obstacle
        self._parameters = parameters
        self._on: Moves = ()
        self._periods: weakref.WeakKeyDictionary[_Mark, Period] = weakref.WeakKeyDictionary()
        self._in_stage: Period | None = None
        """A run puts the weights back, so its periods leave no mark."""
        self._will_train = False
        """A trainer has attached a reseed, so what it cannot save is refused from the start."""
        self._watching = False
        self._hooks = ExitStack()
        self._hooks.push(module.register_state_dict_post_hook(self))
        self._hooks.push(module.register_load_state_dict_pre_hook(partial(_call, self, "loading")))

    def begin(self, move: Move, in_stage: bool, training: bool) -> Callable[[], None]:
        outer = self._in_stage
        self._will_train |= training
        self._on = (*self._on, move)
        if in_stage or outer:
            self._in_stage = Period(self._parameters, self._on, self._trained_under())
        else:
            self._mark(self._trained_under())
        return partial(self._end, move, outer)

    def _end(self, move: Move, outer: Period | None) -> None:
        self._on = tuple(other for other in self._on if other is not move)
        self._will_train &= bool(self._on)
        if self._in_stage:
            self._in_stage = outer
        elif (trained := self._trained_under()) or self._on:
            self._mark(trained)
        else:
            vars(self._table).pop(_MARK, None)
        self._leave_if_idle()

    def _mark(self, trained_under: Moves) -> None:
        """Begin a period."""
        mark = _Mark()
        self._periods[mark] = Period(self._parameters, self._on, trained_under)
        weakref.finalize(mark, self._leave_if_idle)
        setattr(self._table, _MARK, mark)
        if not self._watching:
            self._watching = True
            self._hooks.push(self._table.register_forward_hook(partial(_call, self, "looked_up")))

    def _leave_if_idle(self) -> None:
        module = self._module()
        if module is not None and not self._on and not list(self._periods):
            self._hooks.close()
            if _KEEPERS.get(module) is self:
                del _KEEPERS[module]

    @property
    def _table(self) -> nn.Module:
        module = self._module()
        assert module is not None
        return module

    @property
    def _period(self) -> Period | None:
        mark = vars(self._table).get(_MARK)
        return self._in_stage or (self._periods.get(mark) if isinstance(mark, _Mark) else None)

    def _trained_under(self) -> Moves:
        return period.trained_under(self._parameters) if (period := self._period) else ()

    def looked_up(self, *_: Any) -> None:
        if self._in_stage or not torch.is_grad_enabled():
            return
        period = self._period
        if (period.on if period else ()) is not self._on:  # a fork has been restored
            self._mark(self._trained_under())
        if period := self._period:
            period.await_backward(self._parameters)

    def _built_in(self, tensor: Tensor | None, moves: Sequence[Move]) -> Tensor:
        obstacle = "the table is sharded" if hasattr(tensor, "device_mesh") else self._obstacle
        if obstacle or tensor is None:
            raise pk.InputError(
                "Weights that are trained under hash_reseed cannot hold the new hash, because "
                f"{obstacle or 'the table computes its rows'}. In Python, save "
                "`dict(module.named_parameters())`, and enter the same reseed again after loading. "
                'In a recipe, leave out `save_weights`, and give a trainer `save_strategy="no"`.'
            )
        saved = tensor.detach()
        for move in reversed(moves):
            saved = (
                (saved + move) % SEEDS if isinstance(move, int) else saved[move.to(saved.device)]
            )
        if _digest(saved) != _digest(tensor):
            _note_moves(saved, moves)
        return saved

    def __call__(self, _: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        trained = self._trained_under()
        moves = self._on or trained
        if moves and (trained or self._will_train or not self._obstacle):
            state[prefix + self._key] = self._built_in(state.get(prefix + self._key), moves)
            metadata[_NOTE] = list(map(_digest, moves))

    def loading(
        self, _: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any
    ) -> None:
        """Weights that were saved under the reseeds that are on get back the rows that they had."""
        if (loaded := state.get(prefix + self._key)) is None:
            return
        self._start_from(())
        if not self._on or self._obstacle:
            return
        moves = metadata.get(_NOTE) or _moves_in(loaded)
        if moves is None and "version" not in metadata and loaded.any():
            raise pk.InputError(
                "These weights do not say whether they were saved under hash_reseed. Load them "
                "before its block, and do not enter it again if they were."
            )
        if moves != list(map(_digest, self._on)):
            return
        for move in self._on:
            if isinstance(move, int):
                loaded = (loaded - move) % SEEDS
            else:
                loaded = loaded[move.argsort().to(loaded.device)]
        state[prefix + self._key] = loaded
        self._start_from(self._on)

    def _start_from(self, trained_under: Moves) -> None:
        if self._in_stage:
            self._in_stage = Period(self._parameters, self._on, trained_under)
        else:
            self._mark(trained_under)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of a trained model has the reseed built in too."""
        if not (trained := self._trained_under()):
            return _Spent, ()
        tensor = getattr(self._table, self._key)
        return _Spent, (tensor, self._built_in(tensor, self._on or trained))


def _call(keeper: "Keeper | _Spent", method: str, *arguments: Any) -> None:
    """`deepcopy` would bind a keeper's own method to what takes its place in the copy."""
    getattr(keeper, method)(*arguments)


class _Mark:
    def __reduce__(self) -> tuple[Any, ...]:
        return str, ()  # a copy of the model has no periods


class _Spent:
    """A keeper in a copy of its model. Making it gives the copy's tensor its saved value."""

    def __init__(self, tensor: Tensor | None = None, value: Tensor | None = None) -> None:
        self._reordered = None
        """Until an optimizer has been checked against it, or other weights are loaded."""
        if tensor is not None and value is not None:
            tensor.data = value
        if isinstance(tensor, nn.Parameter):
            self._reordered = tensor
            _REORDERED.add(self)
            _check_optimizers()

    def __call__(self, *_: Any) -> None:
        pass

    def looked_up(self, *_: Any) -> None:
        pass

    def loading(self, *_: Any) -> None:
        self._reordered = None

    def require_fresh(self, optimizer: Optimizer) -> None:
        """What an optimizer knows of the rows before its first step, it has from the original."""
        table = self._reordered
        if table is None or not any(
            p is table for g in optimizer.param_groups for p in g["params"]
        ):
            return
        for value in optimizer.state.get(table, {}).values():
            rows = value.to_dense() if isinstance(value, Tensor) and value.ndim else None
            if rows is not None and (rows != rows[:1]).any():
                raise pk.InputError(
                    "This model was copied after training under hash_reseed, so its table has its "
                    "rows in another order than this optimizer's state. Copy both before the "
                    "reseed's block, or branch with `model.fork(optimizer)`."
                )
        self._reordered = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Spent, (self._reordered,)


@cache
def _check_optimizers() -> None:
    """A copy cannot see the optimizer that was copied with it, so every optimizer is asked."""

    def check(optimizer: Optimizer, *_: Any) -> None:
        for spent in list(_REORDERED):
            spent.require_fresh(optimizer)

    register_optimizer_step_pre_hook(check)


def _note_moves(saved: Tensor, moves: Sequence[Move]) -> None:
    text = " ".join(map(_digest, moves))
    with suppress(pk.ProbekitError):  # a cache that is full must not cost the weights
        kit.Cache().file(_NOTE, _digest(saved), lambda path: path.write_text(text, "ascii"))


def _moves_in(tensor: Tensor) -> list[str] | None:
    """The digests of the moves that were built into this tensor when it was saved."""
    note = None if tensor.is_meta else kit.Cache().stored(_NOTE, _digest(tensor))
    return note.read_text("ascii").split() if note else None


def _digest(value: Move) -> str:
    column = kit.whole(first_column(torch.as_tensor(value).detach())).cpu()
    exact = column.float() if column.is_floating_point() else column
    return hashlib.sha256(exact.numpy().tobytes()).hexdigest()[:16]
