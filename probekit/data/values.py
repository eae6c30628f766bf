"""Texts that remember what their file or recipe said of them, so that nobody has to guess it later."""

from typing import Any, Self


class Untyped(str):
    """A cell of a CSV that may stand for a number or a list. Such a file cannot say which."""

    __slots__ = ()


class ClassName(str):
    """The name of a class in a `datasets.ClassLabel`, with the `number` that it has there."""

    number: int

    def __new__(cls, name: str, number: int) -> Self:
        text = super().__new__(cls, name)
        text.number = number
        return text

    def __reduce__(self) -> tuple[type[Self], tuple[str, int]]:
        return type(self), (str(self), self.number)


class Filled(str):
    """A text of a recipe into which axes have put their values. Its `parts` are in turn what was
    written and a value, so that whoever reads it as code can keep the values out of the code."""

    parts: list[Any]

    def __new__(cls, parts: list[Any]) -> Self:
        text = super().__new__(cls, "".join(map(str, parts)))
        text.parts = parts
        return text

    def __reduce__(self) -> tuple[type[Self], tuple[list[Any]]]:
        return type(self), (self.parts,)
