"""A site is a name, a tap that reaches its tensor, and a layout that names the tensor's axes."""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from probekit.ground.changes import Undo
from probekit.ground.errors import InputError
from probekit.tokens.containers import first_tensor, members

Visit = Callable[[Any], Any]
DEPTH = ContextVar("depth", default=0)
"""An edit may run the model again, as a patch does. A tap keeps its notes of each depth apart."""


@dataclass(frozen=True)
class Tap:
    """A way into a module. Sites with equal taps share one installation, and so one order."""

    module: nn.Module
    reruns: ClassVar[bool] = False
    """It calls the module's `forward` itself, so shared work must leave that alone."""

    def install(self, visit: Visit) -> Undo:
        """Whenever the module runs, pass the tensor or its container through `visit`, and go on
        with what that returns."""
        raise NotImplementedError


@dataclass(frozen=True)
class Layout:
    """Which part of what a tap reaches is the site's tensor, and what its axes are."""

    stream: str = "main"
    """Whose tokens its positions are: `source` in an encoder that feeds a decoder."""
    head_width: int | None = None
    pattern: bool = False
    """`[batch, head, query, key]`, and not `[batch, position, ...]`."""
    keys: str | None = None
    """Whose tokens a pattern attends to, if not those of its own stream."""
    member: int | None = None
    """Which member of a container holds the tensor. Default: the first that holds any."""
    units: tuple[int, ...] | None = None
    """Only these entries of the last axis."""
    columns: Sequence[int] | None = None
    """In a fused projection, the entries of the last axis that are this site's, head by head."""
    head: int | None = None
    """Only this head, which keeps its axis."""

    @property
    def position_axis(self) -> int:
        return 2 if self.pattern else 1

    @property
    def head_axis(self) -> int | None:
        if self.pattern:
            return 1
        return 2 if self.head_width else None

    def view(self, x: Tensor) -> Tensor:
        """The tensor as users see it: heads that the model keeps joined get an axis."""
        return self.cut(self.with_heads(x))

    def cut(self, x: Tensor) -> Tensor:
        """Its head and units, out of a tensor that has all of them."""
        x = self._of_head(x)
        return x if self.units is None else x[..., self._units(x)]

    @property
    def is_whole(self) -> bool:
        return self.units is None and self.head is None

    def with_heads(self, x: Tensor) -> Tensor:
        x = x if self.columns is None else x[..., self._columns]
        return x.unflatten(-1, (-1, self.head_width)) if self.head_width and x.ndim == 3 else x

    def merge(self, x: Tensor, edited: Tensor) -> Tensor:
        """The model's tensor `x`, with `edited` in the place of its view."""
        if not self.is_whole:
            edited, part = self.with_heads(x).clone(), edited
            units: Any = slice(None) if self.units is None else self._units(edited)
            self._of_head(edited)[..., units] = part
        if self.columns is None:
            return edited.reshape(x.shape)
        whole = x.clone()
        whole[..., self._columns] = edited.flatten(2)
        return whole

    @property
    def _columns(self) -> Any:
        span = self.columns
        return slice(span.start, span.stop) if isinstance(span, range) else list(span or ())

    def _of_head(self, x: Tensor) -> Tensor:
        if self.head is None or self.head_axis is None:
            return x
        if self.head >= (count := x.shape[self.head_axis]):
            raise InputError(f"The site has heads 0 to {count - 1}, so no head {self.head}.")
        return x.narrow(self.head_axis, self.head, 1)

    def _units(self, x: Tensor) -> list[int]:
        if wrong := [unit for unit in self.units or () if unit >= x.shape[-1]]:
            raise InputError(f"The site has units 0 to {x.shape[-1] - 1}, so no unit {wrong[0]}.")
        return list(self.units or ())


@dataclass(frozen=True)
class Site:
    name: str
    tap: Tap
    layout: Layout = Layout()
    known: bool = False
    """From the model's anatomy: it fires once in a pass, its layout is certain, and it is used."""
    frames: bool = False
    """Its positions are the patches of a picture or the frames of a sound, and none is padding."""
    stands_for: str | None = None
    """Of a short name, the long one."""

    @property
    def long_name(self) -> str:
        """Its name written out: `blocks.3.hook_mlp_out` for `m3`, and a number for `last`."""
        return self.stands_for or self.name

    @property
    def module(self) -> nn.Module:
        return self.tap.module

    @property
    def in_encoder(self) -> bool:
        """Whether it goes with the tokens of an encoder that feeds a decoder, also by its path."""
        return self.layout.stream == "source"

    @property
    def stream(self) -> str | None:
        """Whose tokens its positions are: `main`, or `source` in an encoder that feeds a decoder.
        None where the model's anatomy does not say."""
        return self.layout.stream if self.known else None

    @property
    def pattern(self) -> bool:
        return self.layout.pattern

    @property
    def tensor(self) -> Hashable:
        """Equal for two names of one tensor, whichever head and units they take."""
        return self.tap, self.layout.member or 0, self.layout.columns

    @property
    def has_heads(self) -> bool:
        """Whether its tensor has an axis of heads."""
        return self.layout.head_axis is not None

    @property
    def head(self) -> int | None:
        """The head that its name picks, as `a4.h7` does. None for all."""
        return self.layout.head

    @property
    def units(self) -> tuple[int, ...] | None:
        """The entries of the last axis that its name picks, as `[17]` does. None for all."""
        return self.layout.units

    def feeds_only(self, other: "Site") -> bool:
        """Whether this input of the heads feeds `other` alone. That of a query may feed a gate too."""
        return bool(getattr(self.tap, "layout", other.layout) == other.layout)

    def pick(self, value: Any) -> Tensor:
        """Its tensor, out of what the tap reached."""
        if (member := self.layout.member) is not None:
            keys = members(value)
            if member >= len(keys) and (member or keys):
                held = f"members 0 to {len(keys) - 1}" if keys else "one tensor and no members"
                raise InputError(f'There is no site "{self.name}": its module returns {held}.')
            value = value[keys[member]] if keys else value
        if (tensor := first_tensor(value)) is None:
            raise InputError(f'The site "{self.name}" holds no tensor.')
        return tensor
