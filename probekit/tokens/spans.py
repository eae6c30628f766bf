"""Positions that are named by what stands there."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from probekit.ground.options import Options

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
