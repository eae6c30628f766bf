"""A reseed is saved with the weights, so that a model that loads them has the new hash too.

What is saved has the reseed built in: a permuted table has its rows in the order in which the model's
own hash reads them. That holds inside the reseed's block, and afterwards for as long as the weights
are those that were trained there.
"""

import hashlib
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import probekit as pk
from probekit import kit
from probekit_ngram.contexts import SEEDS

Move = Tensor | int
"""What a reseed does: it sends each id to a row, or adds a number to the hash's seed."""

_KEEPERS: "weakref.WeakKeyDictionary[nn.Module, Keeper]" = weakref.WeakKeyDictionary()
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
        return _KEEPERS[module].begin(move, in_stage=bool(hooks.stage))

    hooks.change(begin, lifts=False)


class Keeper:
    """A table's hook for `state_dict`. It goes when the last reseed ends, unless the model has learnt."""

    def __init__(
        self, module: nn.Module, key: str, parameters: Sequence[Tensor], obstacle: str | None
    ) -> None:
        self._module, self._key, self._obstacle = weakref.ref(module), key, obstacle
        self._parameters = parameters
        self._columns = self._first_columns()
        self._on: list[Move] = []
        self._trained_under: list[Move] = []
        self._in_stage = False
        self._hooks = ExitStack()
        self._hooks.push(module.register_state_dict_post_hook(self))
        self._hooks.push(module.register_load_state_dict_pre_hook(self.loading))

    def begin(self, move: Move, in_stage: bool) -> Callable[[], None]:
        self._notice_training()
        self._on.append(move)
        before, self._in_stage = self._in_stage, in_stage
        return partial(self._end, move, before, self._trained_under if in_stage else None)

    def _end(self, move: Move, in_stage: bool, trained_under: list[Move] | None) -> None:
        self._notice_training()
        self._on = [other for other in self._on if other is not move]
        self._in_stage = in_stage
        if trained_under is not None:  # a run puts the weights back
            self._trained_under = trained_under
        if not self._on and not self._trained_under:
            self._hooks.close()
            del _KEEPERS[self._table]

    @property
    def _table(self) -> nn.Module:
        module = self._module()
        assert module is not None
        return module

    def _first_columns(self) -> list[Tensor]:
        """A step of training changes one of them. A move to another device or dtype is no change."""
        held = (p.detach() for p in self._parameters if p.numel() and not p.is_meta)
        return [_first_column(weight).to("cpu", copy=True) for weight in held]

    def _notice_training(self) -> None:
        columns, self._columns = self._columns, self._first_columns()
        pairs = zip(columns, self._columns, strict=False)
        if not all(torch.equal(then.to(now.dtype), now) for then, now in pairs):
            self._trained_under = list(self._on)

    def _built_in(self, tensor: Tensor | None, moves: Sequence[Move]) -> Tensor:
        if self._obstacle or tensor is None:
            raise pk.InputError(
                "Weights that are trained under hash_reseed cannot hold the new hash, because "
                f"{self._obstacle or 'the table computes its rows'}. In Python, save "
                "`dict(module.named_parameters())`, and enter the same reseed again after loading. "
                "In a recipe, leave out `save_weights`."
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
        self._notice_training()
        trained, moves = self._trained_under or self._in_stage, self._on or self._trained_under
        if moves and (trained or not self._obstacle):
            state[prefix + self._key] = self._built_in(state.get(prefix + self._key), moves)
            metadata[_NOTE] = list(map(_digest, moves))

    def loading(
        self, _: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any
    ) -> None:
        """Weights that were saved under the reseeds that are on get back the rows that they had."""
        if (loaded := state.get(prefix + self._key)) is None:
            return
        self._trained_under = []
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
        state[prefix + self._key], self._trained_under = loaded, list(self._on)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of a trained model has the reseed built in too."""
        self._notice_training()
        if not self._trained_under:
            return _Spent, ()
        tensor = getattr(self._table, self._key)
        return _Spent, (tensor, self._built_in(tensor, self._on or self._trained_under))


class _Spent:
    """A keeper in a copy of its model. Making it gives the copy's tensor its saved value."""

    def __init__(self, tensor: Tensor | None = None, value: Tensor | None = None) -> None:
        if tensor is not None and value is not None:
            tensor.data = value

    def __call__(self, *_: Any) -> None:
        pass

    def loading(self, *_: Any) -> None:
        pass


def _note_moves(saved: Tensor, moves: Sequence[Move]) -> None:
    text = " ".join(map(_digest, moves))
    with suppress(pk.ProbekitError):  # a cache that is full must not cost the weights
        kit.Cache().file(_NOTE, _digest(saved), lambda path: path.write_text(text, "ascii"))


def _moves_in(tensor: Tensor) -> list[str] | None:
    """The digests of the moves that were built into this tensor when it was saved."""
    note = None if tensor.is_meta else kit.Cache().stored(_NOTE, _digest(tensor))
    return note.read_text("ascii").split() if note else None


def _first_column(tensor: Tensor) -> Tensor:
    return tensor[..., 0] if tensor.ndim > 1 else tensor


def _digest(value: Move) -> str:
    column = _first_column(torch.as_tensor(value).detach()).cpu()
    exact = column.float() if column.is_floating_point() else column
    return hashlib.sha256(exact.numpy().tobytes()).hexdigest()[:16]
