"""Which slots of a padded, possibly cached batch a list of positions means.

Positions count each row's real tokens from 0. The last prompt token belongs to `prompt`, although
it is the one that predicts the first new token; `generated` are the tokens fed after it.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from numbers import Integral
from typing import Annotated, Any, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import BeforeValidator, Field, model_validator
from torch import Tensor

from probekit.ground.errors import InputError
from probekit.ground.options import Options, as_tuple, refuse_mask, validate
from probekit.tokens.mirrors import mirrored, on_device, on_host

_SLICE = r"^(-?\d+)?:(-?\d+)?$"
_WORDS = ("prefix", "prompt", "generated", "all")
Name = Annotated[str, Field(min_length=1)] | None


class Span(Options):
    """Tokens of each row's prompt. Give one of `span`, `text`, `role` and `column`."""

    span: Name = None
    """The tokens that overlap this column's text."""
    text: Name = None
    """The tokens that overlap this text."""
    role: Name = None
    """The content of a chat's turn: `system`, `user`, `assistant` or `tool`."""
    column: Name = None
    """A column of token numbers, one or several in each row."""
    occurrence: int | None = None
    """Which match, from 0, or from -1 at the end. It is needed where there are several."""
    take: Literal["first", "last"] | None = None
    """Only that token of it."""
    shift: int = 0
    """Move it by so many tokens."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(kind is not None for kind in (self.span, self.text, self.role, self.column)) != 1:
            raise ValueError("give one of `span`, `text`, `role` and `column`")
        if self.column and self.occurrence is not None:
            raise ValueError("`occurrence` chooses among matches of a text, and `column` has none")
        return self

    def __str__(self) -> str:
        stated = self.model_dump(exclude_defaults=True).items()
        return "{" + ", ".join(f"{key}: {value!r}" for key, value in stated) + "}"


def as_position(value: Any) -> Any:
    """A checked position, from however Python or a recipe writes one."""
    refuse_mask(value)
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, slice) and value.step is None:
        value = ":".join("" if end is None else str(end) for end in (value.start, value.stop))
    if isinstance(value, Mapping):
        for key in value:
            if re.fullmatch(r"-?\d+", str(key)):  # as YAML reads `[1:]`
                raise InputError(f'a position has no key "{key}". A slice needs quotes: "1:".')
        return validate(Span, "a position", value)
    if isinstance(value, str) and value not in _WORDS and not re.match(f"{_SLICE}|^-?\\d+$", value):
        raise InputError(
            f'"{value}" is not a position. Give a token\'s number, a slice such as "1:", '
            f"{', '.join(_WORDS)}, or a named position such as {{span: subject}}"
        )
    return value


def as_positions(value: Any) -> Any:
    """One or several as a tuple, and None as it is."""
    return None if value is None else tuple(map(as_position, as_tuple(value)))


Position = Annotated[
    int
    | Literal["prefix", "prompt", "generated", "all"]
    | Annotated[str, Field(pattern=_SLICE)]
    | Span,
    BeforeValidator(as_position),
]
ALL: tuple[Position, ...] = ("all",)


def is_named(position: Position) -> bool:
    """Whether it is a slice or a span, whose tokens pair up by their rank within it."""
    return isinstance(position, Span | Mapping) or (isinstance(position, str) and ":" in position)


def passes_the_prompt(position: Position) -> bool:
    """Whether it goes on into generated tokens, however long the prompt is."""
    return isinstance(position, str) and (position in ("all", "generated") or position[-1:] == ":")


@dataclass(eq=False)
class Tokens:
    """The sequence so far. A call of the model sees `prefix` soft tokens, then slots `past` on."""

    ids: Tensor | None
    """`[batch, slots]`; None where the model was given embeddings, or an unseen cache."""
    mask: Tensor
    prompt: Tensor
    """`[batch]`: how many of a row's real tokens are its prompt."""
    past: int = 0
    prefix: int = 0
    growing: bool = False
    """More tokens may follow, so a position beyond the end is not yet an error."""
    spans: Callable[[Span], Tensor] | None = None
    """Finds a named position: `[rows, longest prompt]`, by each token's number in its row."""
    origin: Tensor | None = None
    """For each row, its row in what `spans` gives. Default: the same."""

    @property
    def origins(self) -> Tensor:
        return mirrored(_counted, self.prompt) if self.origin is None else self.origin

    @property
    def host(self) -> "Tokens":
        """The same without ids, on the CPU, where it can be asked without waiting for the device."""
        if self.mask.is_cpu:
            return self
        mask, prompt, origin = map(on_host, (self.mask, self.prompt, self.origins))
        return replace(self, ids=None, mask=mask, prompt=prompt, origin=origin)

    @property
    def prompts(self) -> "Tokens":
        """The prompts alone, padded on the right, so that a token's slot is its number."""
        numbers = torch.arange(int(self.prompt.max()), device=self.prompt.device)
        mask = numbers < self.prompt[:, None]
        return Tokens(None, mask, self.prompt, spans=self.spans, origin=self.origin)

    @property
    def width(self) -> int:
        return self.prefix + self.mask.shape[1] - self.past

    @cached_property
    def numbers(self) -> Tensor:
        """`[batch, slots]`: each slot's position among its row's real tokens; -1 at pads."""
        return torch.where(self.mask, self.mask.cumsum(1) - 1, -1)

    def visible(self, values: Tensor, fill: int) -> Tensor:
        """`[batch, slots]` to `[batch, width]`, with `fill` at the prefix."""
        values = values[:, self.past :]
        return F.pad(values, (self.prefix, 0), value=fill) if self.prefix else values

    def rows(self, rows: slice) -> "Tokens":
        ids = None if self.ids is None else self.ids[rows]
        mask, prompt, origin = (
            mirrored(lambda x: x[rows], tensor) for tensor in (self.mask, self.prompt, self.origins)
        )
        return replace(self, ids=ids, mask=mask, prompt=prompt, origin=origin)

    def take(self, rows: Tensor) -> "Tokens":
        """The rows with these numbers, which are on the CPU."""
        ids = None if self.ids is None else self.ids[on_device(rows, self.ids.device)]
        mask, prompt, origin = (
            mirrored(lambda x: x[on_device(rows, x.device)], tensor)
            for tensor in (self.mask, self.prompt, self.origins)
        )
        return replace(self, ids=ids, mask=mask, prompt=prompt, origin=origin)

    def followed_by(self, new: Tensor, live: Sequence[bool], cached: bool) -> "Tokens":
        """One step of decoding later. To a row that has ended, its `[batch]` `new` token is padding."""
        assert self.ids is not None
        if all(live):
            mask = mirrored(lambda mask: F.pad(mask, (0, 1), value=True), self.mask)
        else:
            column = _column(tuple(live))
            mask = mirrored(lambda m: torch.cat([m, on_device(column, m.device)], 1), self.mask)
        ids = torch.cat([self.ids, new[:, None]], 1)
        return replace(self, ids=ids, mask=mask, past=self.mask.shape[1] if cached else 0)

    def select(self, positions: Sequence[Position]) -> Tensor:
        """`[batch, width]`, true at the chosen positions."""
        chosen = self._one(positions[0])
        for position in positions[1:]:
            chosen = chosen | self._one(position)
        return chosen

    def gather(self, positions: Sequence[Position]) -> tuple[Tensor, Tensor]:
        """Slot numbers `[batch, n]` in the order written, and which of them a row really has."""
        parts = [compact(self._one(position)) for position in positions]
        return torch.cat([p[0] for p in parts], 1), torch.cat([p[1] for p in parts], 1)

    def _one(self, position: Position) -> Tensor:
        if position == "all":
            return self.visible(self.mask, True)
        if position == "prefix":
            return self.visible(torch.zeros_like(self.mask), True)
        numbers, prompt = self.visible(self.numbers, -1), self.prompt[:, None]
        if position == "prompt":
            return (numbers >= 0) & (numbers < prompt)
        if position == "generated":
            return numbers >= prompt
        position = as_position(position)
        if isinstance(position, Span):
            if self.spans is None:
                raise InputError(
                    f"The position {position} lies in the prompt's text, and these tokens have none. "
                    "In a model with an encoder and a decoder, name a site of the encoder."
                )
            table = F.pad(on_device(self.spans(position), numbers.device)[self.origins], (1, 1))
            return table.gather(1, (numbers + 1).clamp(max=table.shape[1] - 1))
        if isinstance(position, str) and (ends := re.match(_SLICE, position)):
            start, stop = (_bound(end, prompt) for end in ends.groups())
            chosen = (numbers >= 0) & (numbers >= (0 if start is None else start))
            return chosen if stop is None else chosen & (numbers < stop)
        if not isinstance(position, Integral):
            raise InputError(f"{position!r} is not a position. Give a token's number, or a slice.")
        position = int(position)
        if position < 0 or not self.growing:
            lengths = on_host(self.prompt) if position < 0 else on_host(self.mask).sum(1)
            shortest = int(lengths.min())
            if not -shortest <= position < shortest:
                raise InputError(
                    f"Position {position} lies outside an input of {shortest} tokens. "
                    "Positions count from 0, or from -1 at the end of each prompt."
                )
        return numbers == (prompt + position if position < 0 else position)


@lru_cache(maxsize=1)
def _column(live: tuple[bool, ...]) -> Tensor:
    """Kept, so that it goes to the device only when a row has just ended."""
    return torch.tensor(live)[:, None]


def _counted(rows: Tensor) -> Tensor:
    return torch.arange(len(rows), device=rows.device)


def _bound(written: str | None, prompt: Tensor) -> Tensor | int | None:
    if written is None:
        return None
    return int(written) + prompt if int(written) < 0 else int(written)


def compact(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """A `[batch, width]` mask as slot numbers `[batch, most]`, and which of those are real."""
    slots = (~chosen).to(torch.uint8).argsort(dim=1, stable=True)[:, : int(chosen.sum(1).max())]
    return slots, chosen.gather(1, slots)


def take(x: Tensor, slots: Tensor, axis: int = 1) -> Tensor:
    """Each row's own `slots` `[batch, n]` of `x`, along `axis`."""
    rows = torch.arange(len(x), device=x.device)[:, None]
    return x.movedim(axis, 1)[rows, slots.to(x.device)].movedim(1, axis)


def spread(chosen: Tensor, x: Tensor, axis: int = 1) -> Tensor:
    """A `[batch, position]` mask, shaped to broadcast against `x`."""
    return chosen.to(x.device).view(*chosen.shape, *[1] * (x.ndim - 2)).movedim(1, axis)
