"""Finding named positions in the prompts of one batch, once."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from probekit.data.columns import whole_numbers
from probekit.data.splits import Split, name_of
from probekit.encoding.prompts import PromptEncoder
from probekit.encoding.turns import find_turn
from probekit.ground.errors import InputError
from probekit.tokens.positions import Span, Tokens

T = TypeVar("T")


@dataclass(eq=False)
class Locator:
    encoder: PromptEncoder
    read_ids: Callable[[], list[list[int]]]
    prompts: Sequence[Any] | None = None
    """As they were given, if that is known."""
    examples: Split | None = None
    _tables: dict[Span, Tensor] = field(default_factory=dict)
    _offsets: dict[int, tuple[str, list[tuple[int, int]]]] = field(default_factory=dict)

    @classmethod
    def of(cls, encoder: PromptEncoder, tokens: Tokens, examples: Split | None = None) -> "Locator":
        """For prompts that are known only by their ids."""

        def read_ids() -> list[list[int]]:
            if tokens.ids is None or (tokens.mask.sum(1) < tokens.prompt).any():
                raise InputError(
                    "A named position needs each whole prompt's ids, and this call has none."
                )
            rows = zip(tokens.ids, tokens.mask, tokens.prompt, strict=True)
            return [ids[mask][:length].tolist() for ids, mask, length in rows]

        return cls(encoder, read_ids, examples=examples)

    @cached_property
    def _rows(self) -> list[list[int]]:
        return self.read_ids()

    def __call__(self, span: Span) -> Tensor:
        """`[batch, longest prompt]`, by each token's number in its row."""
        if span not in self._tables:
            table = torch.zeros(len(self._rows), max(map(len, self._rows)), dtype=torch.bool)
            for row, value in enumerate(self._values(span)):
                try:
                    table[row, self._numbers(span, row, value)] = True
                except _Absent as problem:
                    raise InputError(f"{name_of(self.examples, row)}: {problem}") from None
            self._tables[span] = table
        return self._tables[span]

    def _values(self, span: Span) -> list[Any]:
        if (column := span.span or span.column) is None:
            return [span.text or span.role] * len(self._rows)
        if self.examples is None:
            raise InputError(
                f'The position {span} reads the column "{column}", and the model was given no '
                "examples. Call it on mappings, or give the literal `text`."
            )
        return self.examples.column(column)

    def _numbers(self, span: Span, row: int, value: Any) -> list[int]:
        length = len(self._rows[row])
        if span.column:
            given = whole_numbers(value)
            if given is None or not all(-length <= number < length for number in given):
                raise _Absent(
                    f'"{span.column}" holds {value!r:.60}, which is not among its {length} tokens.'
                )
            numbers = sorted(number % length for number in given)
        else:
            numbers = self._overlapping(span, row, value)
        numbers = {"first": numbers[:1], "last": numbers[-1:], None: numbers}[span.take]
        if not 0 <= numbers[0] + span.shift <= numbers[-1] + span.shift < length:
            raise _Absent(f"the position {span} lies outside its {length} tokens.")
        return [number + span.shift for number in numbers]

    def _overlapping(self, span: Span, row: int, value: Any) -> list[int]:
        ids = self._rows[row]
        prompt = ids if self.prompts is None else self.prompts[row]
        if row not in self._offsets:
            self._offsets[row] = self.encoder.offsets(prompt, ids)
        text, ranges = self._offsets[row]
        if span.role:
            what, messages = f"a turn of the {value}", self.encoder.messages(prompt) or ()
            turns = [index for index, message in enumerate(messages) if message["role"] == value]
            index = _chosen(turns, span.occurrence, what, text)
            if (characters := find_turn(self.encoder.chat_text, messages, index, text)) is None:
                raise _Absent(
                    f"the content of turn {index}, which is the {value}'s, is empty or cannot be "
                    "found in what the chat template prints. Name its tokens with `text` or `span`."
                )
        else:
            wanted = str(value).strip() if span.span else value
            what = f'"{wanted}"' + (f' (the column "{span.span}")' if span.span else "")
            characters = _chosen(_matches(text, wanted), span.occurrence, what, text)
        start, end = characters
        numbers = [n for n, (a, b) in enumerate(ranges) if max(a, start) < min(b, end)]
        if not numbers:
            raise _Absent(f"no token of its prompt holds {what}.")
        return list(range(numbers[0], numbers[-1] + 1))


class _Absent(Exception):
    """What is wrong with one row."""


def _matches(text: str, wanted: str) -> list[tuple[int, int]]:
    """Whole words if there are any, so that `Ann` is not found in `Anna` as well."""
    spans = [match.span() for match in re.finditer(re.escape(wanted), text)] if wanted else []

    def inside_word(at: int) -> bool:
        return 0 < at < len(text) and text[at - 1].isalnum() and text[at].isalnum()

    return [span for span in spans if not any(map(inside_word, span))] or spans


def _chosen(matches: list[T], occurrence: int | None, what: str, text: str) -> T:
    if not matches:
        raise _Absent(f"its prompt does not have {what}. The prompt is {text!r:.200}.")
    if occurrence is None and len(matches) > 1:
        raise _Absent(f"its prompt has {what} {len(matches)} times. Choose one with `occurrence`.")
    if not -len(matches) <= (occurrence or 0) < len(matches):
        raise _Absent(
            f"its prompt has {what} {len(matches)} time(s), so no occurrence {occurrence}. They "
            "count from 0."
        )
    return matches[occurrence or 0]
